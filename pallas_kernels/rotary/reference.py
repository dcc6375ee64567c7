"""The signature of rotary embedding with the cache write, in plain JAX.

The cache is `[layers, pages, kv_heads, 2, page_size, head_dim]`, keys then values. The order of the elements inside
one `[2, page_size, head_dim]` block is the back end's own, shared between this op and its attention.
"""

import jax.numpy as jnp
from jax import Array

from pallas_kernels.norm.reference import normalize
from pallas_kernels.tiles import map_row_tiles

ROW_TILE = 16


def rotate_and_store(
    qkv: Array,  # [tokens, (heads + 2 * kv_heads) * head_dim]: all queries, then keys, then values
    rotation: Array,  # float32 [tokens, head_dim]: the cosines of each token's angles, then the sines
    cache: Array,
    layer: Array | int,
    destinations: Array,  # int32 [tokens]: page * page_size + offset, or -1 to store nothing
    rows: Array | int,
    *,
    head_norms: Array | None = None,  # float32 [layers, 2, head_dim]: RMSNorm weights for queries and keys
    eps: float = 1e-6,
) -> tuple[Array, Array]:  # queries [tokens, heads, head_dim] in qkv's dtype, and the cache, updated in place
    """Normalizes each query and key head if asked, rotates its halves, and stores keys and values."""
    (_, pages, kv_heads, _, page_size, width), head_dim = cache.shape, rotation.shape[1]
    half = head_dim // 2

    def rotate(x: Array, rotation: Array, which: int) -> Array:
        x = x.astype(jnp.float32)
        if head_norms is not None:
            x = normalize(x, head_norms[layer, which], eps)
        cos, sin = rotation[:, None, :half], rotation[:, None, half:]
        low, high = x[..., :half], x[..., half:]
        return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)

    def split_and_rotate(qkv: Array, rotation: Array) -> tuple[Array, Array]:
        x = qkv.reshape(len(qkv), -1, head_dim)
        q, k, v = x[:, : -2 * kv_heads], x[:, -2 * kv_heads : -kv_heads], x[:, -kv_heads:]
        kv = jnp.stack([rotate(k, rotation, 1).astype(cache.dtype), v.astype(cache.dtype)], axis=2)
        return rotate(q, rotation, 0).astype(qkv.dtype), kv

    queries, kv = map_row_tiles(split_and_rotate, (qkv, rotation), rows, ROW_TILE)
    kv = jnp.pad(kv, [(0, 0)] * 3 + [(0, width - head_dim)])  # see `Kernels.head_alignment`
    stored = (destinations >= 0) & (jnp.arange(len(qkv)) < rows)
    page = jnp.where(stored, destinations // page_size, pages)
    return queries, cache.at[layer, page, :, :, destinations % page_size].set(kv, mode="drop")
