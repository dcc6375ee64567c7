"""Attention without a cache, over rows of packed examples."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxserve.models.decoder import AttentionSpec
from jaxserve.models.latent import AttendLatents
from jaxserve.models.layers import Attend
from jaxserve.tune.batches import Batch
from jaxserve.tune.ops import einsum
from jaxserve.tune.placement import constrain
from pallas_kernels.attention.reference import MASKED
from pallas_kernels.norm.reference import normalize
from sharding import Layout

MIN_BLOCK, MAX_BLOCKS = 256, 8  # a block of queries meets only the keys up to its end, and each block is compiled
KEPT_LENGTH = 1024  # the scores of longer rows are computed again in the backward pass, a block at a time


def dense_attention(spec: AttentionSpec, batch: Batch, layout: Layout) -> Attend | AttendLatents:
    """For the batch's rows laid end to end on the token axis."""
    rows, length = batch.tokens.shape

    def over_rows(q: Array, k: Array, v: Array, window: Any, sinks: Array | None) -> Array:
        """Each is `[tokens, its heads, features]`."""
        q = q.reshape(rows, length, spec.kv_heads, -1, q.shape[2]).transpose(0, 2, 3, 1, 4)
        k, v = (x.reshape(rows, length, *x.shape[1:]).swapaxes(1, 2) for x in (k, v))
        q, k, v = (constrain(x, layout, "batch", "heads") for x in (q, k, v))
        size, blocks = max(MIN_BLOCK, -(-length // MAX_BLOCKS)), []
        for start in range(0, length, size):
            block = functools.partial(_block, spec, start, min(start + size, length))
            blocks.append((jax.checkpoint(block) if length > KEPT_LENGTH else block)(q, k, v, batch, window, sinks))
        return jnp.concatenate(blocks, axis=3).transpose(0, 3, 1, 2, 4).reshape(rows * length, spec.heads, -1)

    def attend(
        qkv: Array, cache: Any, layer: Array, *, rotation: Array, window: Array, head_norms: Any, sinks: Any
    ) -> tuple[Array, Any]:
        q, k, v = jnp.split(qkv.reshape(len(qkv), -1, spec.head_dim), [spec.heads, spec.heads + spec.kv_heads], axis=1)
        if head_norms is not None:
            q, k = (normalize(x.astype(jnp.float32), head_norms[layer, i], spec.norm_eps) for i, x in enumerate((q, k)))
        q, k = (turned(x, rotation).astype(v.dtype) for x in (q, k))
        return over_rows(q, k, v, window, None if sinks is None else sinks[layer]).reshape(len(qkv), -1), cache

    def attend_latents(
        queries: Array, turning: Array, latents: Array, cache: Any, layer: Array, **given: Array
    ) -> tuple[Array, Any]:
        turning = turned(turning, given["rotation"]).astype(queries.dtype)
        v = normalize(latents.astype(jnp.float32), given["norms"][layer], spec.norm_eps).astype(queries.dtype)[:, None]
        q, k = jnp.concatenate([queries, turning[:, :-1]], axis=2), jnp.concatenate([v, turning[:, -1:]], axis=2)
        return over_rows(q, k, v, given["window"], None), cache

    return attend_latents if spec.latent_size else attend


def turned(x: Array, rotation: Array) -> Array:  # [tokens, heads, features], and [tokens, cosines | sines]
    (low, high), (cos, sin) = jnp.split(x, 2, axis=2), jnp.split(rotation[:, None], 2, axis=2)
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], axis=2)


def visible(batch: Batch, start: int, stop: int, window: Any) -> Array:  # [rows, queries from start, keys from 0]
    """A token sees what precedes it in its own example's trunk, and in its own branch."""

    def pairs(values: Array) -> tuple[Array, Array]:
        return values[:, start:stop, None], values[:, None, :stop]

    (mine, theirs), (branch, other) = pairs(batch.examples), pairs(batch.branches)
    behind = jnp.subtract(*pairs(batch.positions))
    return (mine == theirs) & ((other == 0) | (other == branch)) & (behind >= 0) & ((behind < window) | (window == 0))


def _block(
    spec: AttentionSpec, start: int, stop: int, q: Array, k: Array, v: Array, batch: Batch, window: Any, sinks: Any
) -> Array:
    """`q` is `[rows, kv_heads, group, length, features]`, as is the result for its part of the length."""
    scores = einsum("rhgqd,rhkd->rhgqk", q[:, :, :, start:stop], k[:, :, :stop]) * spec.scale
    scores = spec.soft_cap * jnp.tanh(scores / spec.soft_cap) if spec.soft_cap else scores
    scores = jnp.where(visible(batch, start, stop, window)[:, None, None], scores, MASKED)
    peak = jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True))
    if sinks is not None:
        sinks = sinks.reshape(spec.kv_heads, -1, 1, 1)
        peak = jnp.maximum(peak, jax.lax.stop_gradient(sinks))
    weights = jnp.exp(scores - peak)
    mass = weights.sum(axis=-1, keepdims=True) + (0 if sinks is None else jnp.exp(sinks - peak))
    return (einsum("rhgqk,rhkd->rhgqd", weights.astype(v.dtype), v[:, :, :stop]) / mass).astype(v.dtype)
