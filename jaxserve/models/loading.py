"""Turns a model's recipes into sharded arrays. For an accelerator, the host holds one layer of one shard at a time."""

import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxserve.models.checkpoint import Checkpoint
from jaxserve.models.staged import Staged
from jaxserve.models.storage import Tensor
from jaxserve.models.weights import Matrix, Source, Vector, logical_axes, shard_counts, shard_shape
from jaxserve.protocol import ConfigError
from pallas_kernels import Kernels
from pallas_kernels.quantized import form
from pallas_kernels.quantized.form import Quantized
from pallas_kernels.quantized.quantizer import quantize
from pallas_kernels.sampling.noise import mix
from sharding import Layout
from sharding.spans import Span, extent

Recipe = Matrix | Vector | np.ndarray  # an ndarray is a constant that every device gets
# Gives part of a source's matrix or vector. It is told the layer and perhaps the expert, and the slices.
# For a recipe with a scheme the columns are whole groups, and what is given in that scheme is kept as it is.
Read = Callable[[Matrix | Vector, Source, tuple[int, ...], tuple[slice, ...]], np.ndarray | Quantized]
PREDICTOR = "eh_proj.weight"  # marks a layer past the last, which guesses a further token and is not used
ALIGNMENT = 64  # bytes; a CPU device adopts an array so aligned without copying it


def load_weights(
    recipes: Sequence[Recipe], read: Read | None, layout: Layout, kernels: Kernels, dtype: np.dtype
) -> list[Any]:
    """An array or a `Quantized` per recipe. This process reads only its own shards. Without `read` they are random."""
    arrays: list[Any] = []
    for index, recipe in enumerate(recipes):
        if isinstance(recipe, np.ndarray):
            arrays.append(jax.make_array_from_callback(recipe.shape, layout.sharding(), recipe.__getitem__))
        elif read is None:
            arrays.append(_random(recipe, index, layout, kernels, dtype))
        else:
            arrays.append(_read(recipe, read, layout, kernels, dtype))
    return jax.block_until_ready(arrays)


def stage_weights(
    recipes: Sequence[Recipe], read: Read, layout: Layout, kernels: Kernels, dtype: np.dtype
) -> list[Any]:
    """What `load_weights` gives, with a `Staged` for each array. No device is touched."""

    def stage(recipe: Recipe) -> Any:
        if isinstance(recipe, np.ndarray):
            return Staged(recipe.shape, layout.sharding(), [(recipe, layout.mesh.local_devices)])
        like, structure = jax.tree.flatten(abstract(recipe, layout, kernels, dtype))
        layers, shards = recipe.stack[0].spans[0].size, _shards(recipe, read, layout, kernels, dtype)
        stacks = [(_stacked(values, layers), devices) for values, devices in shards]
        each = (Staged(a.shape, a.sharding, [(own[i], on) for own, on in stacks]) for i, a in enumerate(like))
        return jax.tree.unflatten(structure, each)

    return [stage(recipe) for recipe in recipes]


def abstract(recipe: Recipe, layout: Layout, kernels: Kernels, dtype: np.dtype) -> Any:
    """The shape and sharding of each array that a recipe becomes."""
    if isinstance(recipe, np.ndarray):
        return jax.ShapeDtypeStruct(recipe.shape, recipe.dtype, sharding=layout.sharding())
    shard, sharding = shard_shape(recipe), layout.sharding(*logical_axes(recipe))

    def whole(shard: tuple[int, ...], dtype: np.dtype) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(_global_shape(shard, shard_counts(recipe)), dtype, sharding=sharding)

    if isinstance(recipe, Matrix) and recipe.scheme:
        one = replace(kernels.quantized.packed_like(shard[-2:], recipe.shard_scheme), dtype=dtype.name)
        return jax.tree.map(lambda part: whole((*shard[:-2], *part.shape), part.dtype), one)
    if isinstance(recipe, Matrix) and recipe.packed:
        shard = (*shard[:-2], *kernels.packed_shape(shard[-2:]))
    return whole(shard, _type_of(recipe, dtype))


def reader(checkpoint: Checkpoint) -> Read:
    def read(recipe: Matrix | Vector, source: Source, place: tuple[int, ...], index: tuple[slice, ...]) -> Any:
        scheme = recipe.scheme if isinstance(recipe, Matrix) else None
        if scheme and (kept := checkpoint.quantized(source.stored, place, index, scheme)):
            return kept
        value = source.stored.read(checkpoint, place, index, extent(source.rows).stop)
        return value if isinstance(recipe, Matrix) else value.astype(np.float32) + recipe.offset

    return read


def bytes_per_device(recipes: Sequence[Recipe], dtype: np.dtype) -> int:
    """What the arrays will take, before the kernels' padding."""

    def size(recipe: Matrix | Vector) -> int:
        *rows, inputs = shard_shape(recipe)
        if isinstance(recipe, Matrix) and recipe.scheme:
            return math.prod(rows) * recipe.shard_scheme.row_bytes(inputs)
        return math.prod(rows) * inputs * _type_of(recipe, dtype).itemsize

    return sum(recipe.nbytes if isinstance(recipe, np.ndarray) else size(recipe) for recipe in recipes)


def check_checkpoint(recipes: Sequence[Recipe], checkpoint: Checkpoint) -> None:
    """Refuses, before anything is read, weights that are missing, of another shape, or that no layer would use."""
    names, expected = dict.fromkeys(checkpoint.names()), set()
    for name, shape, types in tensors(recipes):
        checkpoint.check(name, shape, types)
        expected.add(name)
    for name in names:
        layer = None if name in expected else re.fullmatch(r"(model\.layers\.[^.]*)\.(.*\.)?(weight|bias)", name)
        if layer and f"{layer[1]}.{PREDICTOR}" not in names:
            raise ConfigError(f"the weights in {checkpoint.folder} hold {name}, which config.json does not call for")


def tensors(recipes: Sequence[Recipe]) -> Iterator[Tensor]:
    """What the recipes call for."""
    for recipe in recipes:
        if not isinstance(recipe, np.ndarray):
            columns = (extent(recipe.columns).stop,) if isinstance(recipe, Matrix) else ()
            layers, *experts = (extent(axis.spans) for axis in recipe.stack)
            for source in recipe.sources:
                shape = (extent(source.rows).stop, *columns)
                for layer in layers:
                    yield from source.stored.tensors(layer, len(experts[0]) if experts else 0, shape)


def _type_of(recipe: Matrix | Vector, dtype: np.dtype) -> np.dtype:
    return dtype if isinstance(recipe, Matrix) else np.dtype(np.float32)


def _global_shape(shard: tuple[int, ...], counts: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size * count for size, count in zip(shard, counts + (1,) * len(shard), strict=False))


def _read_quantized(recipe: Matrix, read: Read, source: Source, place: Any, rows: Span, columns: Span) -> Quantized:
    """It reads every group that the columns touch, so a weight has the same code and scale on any mesh."""
    shape, scheme, inputs = (rows.size, columns.size), recipe.scheme, extent(recipe.columns).stop
    if None in place or rows.start == rows.stop or columns.start == columns.stop:
        return form.zeroed(shape, recipe.shard_scheme)
    assert scheme is not None
    group = scheme.group or inputs
    first, stop = columns.start // group * group, min(-(-columns.stop // group) * group, inputs)
    value = read(recipe, source, place, (slice(rows.start, rows.stop), slice(first, stop)))
    value = value if isinstance(value, Quantized) else quantize(value, scheme)
    if value.scheme != scheme:
        raise ConfigError(f"{source.stored.name} is stored as {value.scheme}, but the model's config says {scheme}")
    return form.cut(value, columns.start - first, columns.stop - first, shape, recipe.shard_scheme.group)


def _shards(
    recipe: Matrix | Vector, read: Read, layout: Layout, kernels: Kernels, dtype: np.dtype
) -> list[tuple[Iterator[list[np.ndarray]], list[Any]]]:
    """For each of this process's shards: its packed layers, which are read as they are asked for, and its devices."""

    def read_padded(source: Source, place: tuple[Any, ...], spans: tuple[Span, ...]) -> np.ndarray:
        if None in place or any(span.start == span.stop for span in spans):
            return np.zeros([span.size for span in spans], _type_of(recipe, dtype))
        value = read(recipe, source, place, tuple(slice(span.start, span.stop) for span in spans))
        value = form.dequantize(value) if isinstance(value, Quantized) else value
        value = value.astype(_type_of(recipe, dtype), copy=False)
        padding = [(0, span.size - (span.stop - span.start)) for span in spans]
        return np.pad(value, padding) if any(after for _, after in padding) else value

    def read_one(place: tuple[int | None, ...], row_shard: int, column_shard: int = 0) -> Any:
        columns = (recipe.columns[column_shard],) if isinstance(recipe, Matrix) else ()
        if isinstance(recipe, Matrix) and recipe.scheme:
            each = [_read_quantized(recipe, read, s, place, s.rows[row_shard], *columns) for s in recipe.sources]
            return kernels.quantized.pack(_join(np.concatenate, each), gated=recipe.gated)
        parts = [read_padded(source, place, (source.rows[row_shard], *columns)) for source in recipe.sources]
        joined = np.concatenate(parts) if len(parts) > 1 else parts[0]
        return kernels.pack(joined, gated=recipe.gated) if isinstance(recipe, Matrix) and recipe.packed else joined

    def read_layers(shard: tuple[int, ...]) -> Iterator[list[np.ndarray]]:
        layers, *experts = (_entries(axis.spans[i]) for axis, i in zip(recipe.stack, shard, strict=False))
        own = shard[len(recipe.stack) :]
        for layer in layers:
            each = [read_one((layer, e), *own) for e in experts[0]] if experts else None
            yield jax.tree.leaves(_join(np.stack, each) if each else read_one((layer,), *own))

    sharding, counts = layout.sharding(*logical_axes(recipe)), shard_counts(recipe)
    devices: dict[tuple[int, ...], list[Any]] = {}
    for device, index in sharding.addressable_devices_indices_map(counts).items():
        devices.setdefault(tuple(part.start or 0 for part in index), []).append(device)  # type: ignore[union-attr]
    return [(read_layers(shard), holders) for shard, holders in devices.items()]


def _read(recipe: Matrix | Vector, read: Read, layout: Layout, kernels: Kernels, dtype: np.dtype) -> Any:
    sharding, counts = layout.sharding(*logical_axes(recipe)), shard_counts(recipe)
    stack = _stack_on_host if layout.mesh.devices.flat[0].platform == "cpu" else _stack_on_devices
    layers, shards = recipe.stack[0].spans[0].size, _shards(recipe, read, layout, kernels, dtype)
    buffers = [buffer for values, holders in shards for buffer in stack(values, layers, holders)]
    arrays = [
        jax.make_array_from_single_device_arrays(_global_shape(part[0].shape, counts), sharding, list(part))
        for part in zip(*buffers, strict=True)
    ]
    return jax.tree.unflatten(jax.tree.structure(abstract(recipe, layout, kernels, dtype)), arrays)


def _join(function: Callable[..., np.ndarray], values: list[Any]) -> Any:
    return jax.tree.map(lambda *parts: function(parts), *values)


def _entries(span: Span) -> list[int | None]:
    """None stands for padding."""
    return [i if i < span.stop else None for i in range(span.start, span.start + span.size)]


def _stacked(values: Iterator[list[np.ndarray]], layers: int) -> list[np.ndarray]:
    """A stack for each of a layer's arrays."""
    for layer, parts in enumerate(values):
        if layer == 0:
            stacks = [_aligned_empty((layers, *part.shape), part.dtype) for part in parts]
        for stack, part in zip(stacks, parts, strict=True):
            stack[layer] = part
    return stacks


def _stack_on_host(values: Iterator[list[np.ndarray]], layers: int, devices: list[Any]) -> list[list[Array]]:
    stacks = _stacked(values, layers)
    return jax.block_until_ready([jax.device_put(stacks, device) for device in devices])


def _stack_on_devices(values: Iterator[list[np.ndarray]], layers: int, devices: list[Any]) -> list[list[Array]]:
    for layer, parts in enumerate(values):
        if layer == 0:
            stacks = [[jnp.zeros((layers, *p.shape), p.dtype, device=device) for p in parts] for device in devices]
        stacks = [
            [_set_layer(stack, part, layer) for stack, part in zip(own, parts, strict=True)]
            for own in jax.block_until_ready(stacks)
        ]
    return stacks


@functools.partial(jax.jit, donate_argnums=0)
def _set_layer(stack: Array, value: Array, layer: Array) -> Array:
    return lax.dynamic_update_index_in_dim(stack, value, layer, 0)


def _aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def _random(recipe: Matrix | Vector, seed: int, layout: Layout, kernels: Kernels, dtype: np.dtype) -> Any:
    """The same every time."""
    like = abstract(recipe, layout, kernels, dtype)
    if isinstance(recipe, Vector):
        neutral = np.full(shard_shape(recipe), recipe.neutral, np.float32)
        return jax.make_array_from_callback(like.shape, like.sharding, lambda _: neutral)
    bound = math.sqrt(3 / (recipe.columns[0].size * len(recipe.columns)))  # keeps activations near unit variance

    def hashed(shape: tuple[int, ...]) -> Array:
        """A hash of each element's index fuses into one pass with no scratch, which matters at 70B."""
        bits = jnp.uint32(seed + 1)
        for axis in range(len(shape)):
            bits = mix(bits + lax.broadcasted_iota(jnp.uint32, shape, axis) * jnp.uint32(0x9E3779B9))
        return bits

    @functools.partial(jax.jit, out_shardings=jax.tree.map(lambda part: part.sharding, like))
    def uniform() -> Any:
        if not isinstance(like, Quantized):
            return (((hashed(like.shape) >> 8).astype(jnp.float32) * 2.0**-23 - 1) * bound).astype(dtype)
        # Any byte holds codes in any layout. Without its highest exponent bit, an FP8 code is finite and below 2.
        mask, largest = {"int8": (0xFF, 128), "int4": (0xFF, 8), "fp8": (0xBF, 1)}[like.scheme.codes]
        codes = (hashed(like.codes.shape) >> 24 & mask).astype(jnp.uint8).view(like.codes.dtype)
        zeros = None if like.zeros is None else jnp.zeros_like(like.zeros)
        return replace(like, codes=codes, scales=jnp.full_like(like.scales, bound / largest), zeros=zeros)

    return uniform()
