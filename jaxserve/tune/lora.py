"""The adapter that is being learnt."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxserve.models.layers import Linear, Pass
from jaxserve.models.peft import Adapter, LowRank
from jaxserve.models.weights import Matrix, target_of
from jaxserve.protocol import ConfigError
from jaxserve.tune import ops, placement
from jaxserve.tune.blueprint import Blueprint, Weights
from sharding import Layout
from sharding.spans import extent


class Projection(NamedTuple):
    layers: range
    outputs: int
    inputs: int


class Lora:
    """Its weights are a stack of A and one of B for each projection, named as in `_names`."""

    def __init__(self, blueprint: Blueprint[Any], rank: int, alpha: float | None, modules: str | None) -> None:
        self.rank, self.scale = rank, (alpha or 2 * rank) / rank
        targets = (target_of(recipe) for recipe in blueprint.recipes.values() if isinstance(recipe, Matrix))
        found = {
            module: Projection(extent(target.layers.spans), rows[0].size, target.columns[0].size)
            for target in targets
            if target
            for module, rows in zip(target.modules, target.rows, strict=True)
        }
        known = sorted({module.rpartition(".")[2] for module in found})
        wanted = known if modules is None else [name.strip() for name in modules.split(",")]
        if unknown := [name for name in wanted if name not in known]:
            raise ConfigError(f"lora_modules names {unknown[0]!r:.80}, but this model has {', '.join(known)}")
        self.projections = {module: each for module, each in found.items() if module.rpartition(".")[2] in wanted}
        self.layers = {name: each.layers for module, each in self.projections.items() for name in _names(module)}

    def initial(self, seed: int, layout: Layout) -> Weights:
        """As PEFT starts one: A is uniform and B is zero, so it adds nothing."""
        generator, weights = np.random.default_rng(seed), dict[str, np.ndarray]()
        for module, (layers, outputs, inputs) in self.projections.items():
            a = generator.uniform(-1, 1, (len(layers), self.rank, inputs)).astype(np.float32) / math.sqrt(inputs)
            weights |= dict(zip(_names(module), (a, np.zeros((len(layers), outputs, self.rank), a.dtype)), strict=True))
        return {
            name: jax.device_put(values, placement.matrix_sharding(layout, values.shape, [None] * 3))
            for name, values in weights.items()
        }

    def adapter(self, weights: Mapping[str, Any]) -> Adapter:
        """A copy on the host."""
        return Adapter(
            {
                module.format(layer): LowRank(a, b, self.scale)
                for module, each in self.projections.items()
                for layer, a, b in zip(each.layers, *(np.array(weights[n]) for n in _names(module)), strict=True)
            }
        )


@dataclass(frozen=True)
class Learning:
    """One layer's `Adapters`."""

    weights: Mapping[str, Any]
    scale: float

    def add(self, run: Pass, linear: Linear, y: Array, x: Array, layer: Array | int) -> Array:
        """The projections that a `Linear` joins share one product for A, and one for a block-diagonal B."""
        a_parts, b_parts, row = [], [], 0
        for module, rows in linear.parts:
            a, b = _names(module)
            if a in self.weights:
                a_parts.append(self.weights[a][layer])
                b_parts.append(jnp.pad(self.weights[b][layer] * self.scale, [(row, y.shape[1] - row - rows), (0, 0)]))
            row += rows
        if a_parts:
            low = ops.einsum("tk,rk->tr", x, jnp.concatenate(a_parts)).astype(x.dtype)
            y = y + ops.einsum("tr,nr->tn", low, jnp.concatenate(b_parts, axis=1))
        return ops.activate(y, linear.activation) if linear.gated else y


def _names(module: str) -> tuple[str, str]:
    stem = module.partition("{}.")[2]
    return f"{stem}.lora_A", f"{stem}.lora_B"
