"""Sums across devices with one order of addition. An all-reduce's order varies with the size of its input."""

import functools

import jax.numpy as jnp
from jax import Array, lax

SCATTER_ABOVE_BYTES = 1 << 18  # below this, one exchange of everything beats two exchanges of parts


def ordered_sum(x: Array, axis: str) -> Array:
    """Inside `shard_map`: the sum of `x` over mesh axis `axis`, added in float32 in rank order."""
    ranks = lax.axis_size(axis)
    if ranks == 1:
        return x
    if ranks == 2 or x.size % ranks or x.size * x.dtype.itemsize <= SCATTER_ABOVE_BYTES:
        return _add_in_order(lax.all_gather(x, axis))
    part = _add_in_order(lax.all_to_all(x.reshape(ranks, -1), axis, 0, 0))
    return lax.all_gather(part, axis).reshape(x.shape)


def _add_in_order(parts: Array) -> Array:
    return functools.reduce(jnp.add, list(parts.astype(jnp.float32))).astype(parts.dtype)
