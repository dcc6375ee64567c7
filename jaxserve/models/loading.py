"""Turns a model's recipes into sharded arrays. For an accelerator, the host holds one layer of one shard at a time."""

import functools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding

from jaxserve.models.checkpoint import Checkpoint
from jaxserve.models.shards import Span
from jaxserve.models.storage import Tensor
from jaxserve.models.weights import Matrix, Source, Vector, stacked
from jaxserve.protocol import ConfigError
from pallas_kernels import Kernels
from pallas_kernels.sampling.noise import mix
from sharding import partition_spec

Recipe = Matrix | Vector | np.ndarray  # an ndarray is a constant that every device gets
ALIGNMENT = 64  # bytes; a CPU device adopts an array so aligned without copying it


def load_weights(
    recipes: Sequence[Recipe], checkpoint: Checkpoint | None, mesh: Mesh, kernels: Kernels, dtype: np.dtype
) -> list[Array]:
    """One array per recipe. Without a checkpoint the weights are random, and the same every time."""
    arrays = []
    for index, recipe in enumerate(recipes):
        if isinstance(recipe, np.ndarray):
            arrays.append(jax.device_put(recipe, NamedSharding(mesh, partition_spec())))
        elif checkpoint is None:
            arrays.append(_random(recipe, index, mesh, kernels, dtype))
        else:
            arrays.append(_read(recipe, checkpoint, mesh, kernels, dtype))
    return jax.block_until_ready(arrays)


def bytes_per_device(recipes: Sequence[Recipe], dtype: np.dtype) -> int:
    """What the matrices and tables will take, before the kernels' padding."""
    entries = sum(math.prod(stacked(r)) * r.rows * r.columns[0].size for r in recipes if isinstance(r, Matrix))
    return entries * dtype.itemsize + sum(r.nbytes for r in recipes if isinstance(r, np.ndarray))


def check_checkpoint(recipes: Sequence[Recipe], checkpoint: Checkpoint) -> None:
    """Refuses, before anything is read, weights that are missing, of another shape, or that no layer would use."""
    expected = set()
    for name, shape, types in _tensors(recipes):
        checkpoint.check(name, shape, types)
        expected.add(name)
    for name in checkpoint.names():
        if name not in expected and re.fullmatch(r"model\.layers\..*\.(weight|bias)", name):
            raise ConfigError(f"the weights in {checkpoint.folder} hold {name}, which config.json does not call for")


def _tensors(recipes: Sequence[Recipe]) -> Iterator[Tensor]:
    for recipe in recipes:
        if not isinstance(recipe, np.ndarray):
            columns = (_length(recipe.columns),) if isinstance(recipe, Matrix) else ()
            for source in recipe.sources:
                for layer in range(recipe.layers):
                    yield from source.stored.tensors(layer, recipe.experts, (_length(source.rows), *columns))


def _length(spans: Sequence[Span]) -> int:
    return max(span.stop for span in spans)


def _layout(recipe: Matrix | Vector, mesh: Mesh) -> tuple[NamedSharding, tuple[int, ...]]:
    """The array's sharding, and how many shards lie along each of its leading axes."""
    leading = ("layers", "experts")[: len(stacked(recipe))]
    counts = (*[1] * len(leading), len(recipe.sources[0].rows))
    if isinstance(recipe, Matrix):
        return NamedSharding(mesh, partition_spec(*leading, *recipe.axes)), (*counts, len(recipe.columns))
    return NamedSharding(mesh, partition_spec(*leading, recipe.axis)), counts


def _global_shape(shard: tuple[int, ...], counts: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size * count for size, count in zip(shard, counts + (1,) * len(shard), strict=False))


def _read(recipe: Matrix | Vector, checkpoint: Checkpoint, mesh: Mesh, kernels: Kernels, dtype: np.dtype) -> Array:
    def read_one(place: tuple[int, ...], row_shard: int, column_shard: int = 0) -> np.ndarray:
        columns, kind = ((recipe.columns[column_shard],), dtype) if isinstance(recipe, Matrix) else ((), np.float32)
        parts = [_read_padded(checkpoint, s, place, (s.rows[row_shard], *columns), kind) for s in recipe.sources]
        joined = np.concatenate(parts) if len(parts) > 1 else parts[0]
        return kernels.pack(joined, gated=recipe.gated) if isinstance(recipe, Matrix) else joined + recipe.offset

    def read_layers(shard: tuple[int, ...]) -> Iterator[np.ndarray]:
        for layer in range(recipe.layers):
            experts = [read_one((layer, expert), *shard) for expert in range(recipe.experts)]
            yield np.stack(experts) if experts else read_one((layer,), *shard)

    sharding, counts = _layout(recipe, mesh)
    devices: dict[tuple[int, ...], list[Any]] = {}
    for device, index in sharding.addressable_devices_indices_map(counts).items():
        shard = tuple(part.start or 0 for part in index[len(stacked(recipe)) :])  # type: ignore[index]
        devices.setdefault(shard, []).append(device)
    stack = _stack_on_host if mesh.devices.flat[0].platform == "cpu" else _stack_on_devices
    buffers = [b for shard, holders in devices.items() for b in stack(read_layers(shard), recipe.layers, holders)]
    return jax.make_array_from_single_device_arrays(_global_shape(buffers[0].shape, counts), sharding, buffers)


def _stack_on_host(values: Iterator[np.ndarray], layers: int, devices: list[Any]) -> list[Array]:
    for layer, value in enumerate(values):
        if layer == 0:
            stack = _aligned_empty((layers, *value.shape), value.dtype)
        stack[layer] = value
    return jax.block_until_ready([jax.device_put(stack, device) for device in devices])


def _stack_on_devices(values: Iterator[np.ndarray], layers: int, devices: list[Any]) -> list[Array]:
    for layer, value in enumerate(values):
        if layer == 0:
            stacks = [jnp.zeros((layers, *value.shape), value.dtype, device=device) for device in devices]
        stacks = [_set_layer(stack, value, layer) for stack in jax.block_until_ready(stacks)]
    return stacks


@functools.partial(jax.jit, donate_argnums=0)
def _set_layer(stack: Array, value: Array, layer: Array) -> Array:
    return lax.dynamic_update_index_in_dim(stack, value, layer, 0)


def _read_padded(
    checkpoint: Checkpoint, source: Source, place: tuple[int, ...], spans: tuple[Span, ...], dtype: Any
) -> np.ndarray:
    if any(span.start == span.stop for span in spans):
        return np.zeros([span.size for span in spans], dtype)
    index = tuple(slice(span.start, span.stop) for span in spans)
    value = source.stored.read(checkpoint, place, index, _length(source.rows)).astype(dtype, copy=False)
    padding = [(0, span.size - (span.stop - span.start)) for span in spans]
    return np.pad(value, padding) if any(after for _, after in padding) else value


def _aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def _random(recipe: Matrix | Vector, seed: int, mesh: Mesh, kernels: Kernels, dtype: np.dtype) -> Array:
    sharding, counts = _layout(recipe, mesh)
    if isinstance(recipe, Vector):
        shard = (*stacked(recipe), sum(source.rows[0].size for source in recipe.sources))
        return jax.device_put(np.full(_global_shape(shard, counts), recipe.neutral, np.float32), sharding)
    packed = kernels.pack(np.zeros((recipe.rows, recipe.columns[0].size), dtype), gated=recipe.gated)
    shape = _global_shape((*stacked(recipe), *packed.shape), counts)
    bound = math.sqrt(3 / (recipe.columns[0].size * len(recipe.columns)))  # keeps activations near unit variance

    @functools.partial(jax.jit, out_shardings=sharding)
    def uniform() -> Array:
        # A hash of each element's index fuses into one pass with no scratch, which matters at 70B.
        bits = jnp.uint32(seed + 1)
        for axis in range(len(shape)):
            bits = mix(bits + lax.broadcasted_iota(jnp.uint32, shape, axis) * jnp.uint32(0x9E3779B9))
        return (((bits >> 8).astype(jnp.float32) * 2.0**-23 - 1) * bound).astype(dtype)

    return uniform()
