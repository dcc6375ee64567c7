"""LoRA adapters on the devices. Each has a place in every bank, and a token's adapter is data, so none compiles."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jaxserve.models.decoder import CausalLM
from jaxserve.models.layers import Linear, Pass
from jaxserve.models.loading import Recipe
from jaxserve.models.peft import Adapter
from jaxserve.models.weights import Matrix, Target, target_of
from jaxserve.protocol import ConfigError
from jaxserve.runner.shapes import Shapes
from pallas_kernels.low_rank.reference import Bank, Groups
from sharding import Layout
from sharding.spans import Spans, extent

Banks = dict[str, Bank]  # by `Linear.name`


@dataclass(frozen=True)
class Chosen:
    """The `Adapters` of one step."""

    banks: Banks
    groups: Groups

    def add(self, run: Pass, linear: Linear, y: Array, x: Array, layer: Array | int) -> Array:
        widths, activation = tuple(rows for _, rows in linear.parts), linear.activation if linear.gated else ""
        bank = self.banks[linear.name]
        return run.kernels.add_low_rank(y, x, bank, layer, self.groups, run.rows, widths=widths, activation=activation)


def targets(model: CausalLM) -> dict[str, Target]:
    linears = (module for _, module in nnx.iter_graph(model) if isinstance(module, Linear))
    return dict(sorted((linear.name, linear.target) for linear in linears if linear.target))


def ungated(recipes: Sequence[Recipe]) -> list[Recipe]:
    """An adapter's term comes between a product and its activation, so the kernels must keep those apart."""
    return [replace(each, gated=False) if isinstance(each, Matrix) and target_of(each) else each for each in recipes]


def bank_specs(model: CausalLM, layout: Layout) -> dict[str, Any]:
    def specs(target: Target) -> Any:
        outputs, inputs = target.axes
        each = (("layers", None, None, None, inputs), ("layers", None, None, outputs), ("layers",))
        return Bank(*(layout.spec(*axes) for axes in each))  # type: ignore[arg-type]

    return {name: specs(target) for name, target in targets(model).items()}


def new_banks(model: CausalLM, shapes: Shapes, dtype: np.dtype) -> Banks:
    """One device's."""

    def bank(target: Target) -> Bank:
        stack, parts, rank = (target.layers.spans[0].size, shapes.adapters), len(target.rows), shapes.adapter_rank
        return Bank(
            jnp.zeros((*stack, parts, rank, target.columns[0].size), dtype),
            jnp.zeros((*stack, rank, sum(rows[0].size for rows in target.rows)), dtype),
            jnp.zeros((*stack, parts), jnp.int32),
        )

    return {name: bank(target) for name, target in targets(model).items()}


def layer_shapes(target: Target, rank: int) -> list[tuple[tuple[int, ...], Any]]:
    """What `set_layer` takes for one bank: a `Bank`'s entry for every shard, and where it goes."""
    parts, outputs = len(target.rows), sum(rows[0].size for rows in target.rows)
    return [
        ((len(target.columns), parts, rank, target.columns[0].size), np.float32),
        ((len(target.rows[0]), rank, outputs), np.float32),
        ((parts,), np.int32),
        ((2,), np.int32),  # the stage that holds the layer, or -1, and its index there
    ]


def set_layer(layout: Layout, wanted: Mapping[str, Target], banks: Banks, place: Array, *arrays: Array) -> Banks:
    """One layer of one adapter, in every bank."""

    def write(stack: Array, value: Array, stage: Array, layer: Array) -> Array:
        bits = f"uint{8 * stack.dtype.itemsize}"  # or XLA on a CPU would widen the whole stack
        new, old = (lax.bitcast_convert_type(each, bits) for each in (value.astype(stack.dtype)[None, None], stack))
        at = (layer, place, *[jnp.int32(0)] * value.ndim)
        new = jnp.where(stage == layout.index("layers"), new, lax.dynamic_slice(old, at, new.shape))
        return lax.bitcast_convert_type(lax.dynamic_update_slice(old, new, at), stack.dtype)

    updated = {}
    for index, (name, target) in enumerate(wanted.items()):
        down, up, ranks, (stage, layer) = arrays[4 * index : 4 * index + 4]
        outputs, inputs = (layout.index(axis) if axis else 0 for axis in target.axes)
        own = (down[inputs], up[outputs], ranks)
        updated[name] = Bank(*(write(*pair, stage, layer) for pair in zip(banks[name], own, strict=True)))
    return updated


def check(adapter: Adapter, wanted: Mapping[str, Target], dtype: np.dtype) -> None:
    """Refuses an adapter of which any part would be ignored or could not be held."""
    sizes = {
        module.format(layer): (extent(rows).stop, extent(target.columns).stop)
        for target in wanted.values()
        for module, rows in zip(target.modules, target.rows, strict=True)
        for layer in extent(target.layers.spans)
    }
    for name, (a, b, scale) in adapter.matrices.items():
        if name not in sizes:
            kinds = ", ".join(sorted({module.rpartition(".")[2] for module in sizes}))
            raise ConfigError(
                f"the adapter changes {name!r:.200}, which this model does not have or cannot adapt; LoRA is served "
                f"on its layers' {kinds}"
            )
        if (b.shape, a.shape) != ((sizes[name][0], len(a)), (len(a), sizes[name][1])):
            raise ConfigError(
                f"the adapter's matrices for {name} have shapes {list(b.shape)} and {list(a.shape)}, but that weight "
                f"has {list(sizes[name])}; it was made for another model"
            )
        with np.errstate(over="ignore", invalid="ignore"):
            if not all(np.isfinite(each.astype(dtype)).all() for each in (a, b.astype(np.float32) * scale)):
                raise ConfigError(f"the adapter's matrices for {name} hold NaN, or values that {dtype} cannot hold")


def layers_of(adapter: Adapter, wanted: Mapping[str, Target], rank: int) -> Iterator[list[np.ndarray]]:
    """`set_layer`'s arrays for every layer, adapted or not, so that nothing of the place's last adapter stays."""
    for layer in range(max(extent(target.layers.spans).stop for target in wanted.values())):
        yield [array for target in wanted.values() for array in _layer(adapter, target, layer, rank)]


def _layer(adapter: Adapter, target: Target, layer: int, rank: int) -> list[np.ndarray]:
    down, up, ranks, where = (np.zeros(*each) for each in layer_shapes(target, rank))
    stages = [(i, layer - span.start) for i, span in enumerate(target.layers.spans) if span.start <= layer < span.stop]
    where[:], first = stages[0] if stages else (-1, 0), 0
    for part, (module, rows) in enumerate(zip(target.modules, target.rows, strict=True)):
        if stages and (found := adapter.matrices.get(module.format(layer))):
            ranks[part] = len(found.a)
            _share_out(found.a, target.columns, down[:, part])
            _share_out(found.b.T.astype(np.float32) * np.float32(found.scale), rows, up[:, :, first:])
        first += rows[0].size
    return [down, up, ranks, where]


def _share_out(matrix: np.ndarray, columns: Spans, shards: np.ndarray) -> None:
    for shard, (start, stop, _) in zip(shards, columns, strict=True):
        shard[: len(matrix), : stop - start] = matrix[:, start:stop]
