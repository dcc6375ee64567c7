"""Ragged paged attention for TPUs, in Pallas. It reads the reference's cache layout.

Layout: XLA gathers queries into tiles of one sequence's tokens; a row is one head of one token.
Grid: the real tiles, in turn. A page, with all its KV heads, is one DMA. While one block of pages is multiplied the
next arrives in a second buffer, also across the end of a tile.
Sums: keys are walked in blocks aligned to absolute position, and decode runs the tile that prefill runs. A block that a
row cannot see leaves its sums as they were. Keys are not split, since one core walks all the tiles.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.attention.reference import MASKED, RaggedBatch, check_extras
from pallas_kernels.matmul.tpu import LANES

ROWS, KEYS = 64, 256


class Plan(NamedTuple):
    real: Array  # how many tiles are real
    positions: Array  # int32 [tiles + 1]: of each tile's first token
    ends: Array  # int32 [tiles + 1]: the position after its last token, or 0 if it is not real
    sequences: Array  # int32 [tiles + 1]
    sources: Array  # int32 [tiles, tokens of a tile]: rows of the queries
    places: Array  # int32 [2, tokens]: each token's tile, and its place there
    page_table: Array  # int32 [sequences, 1, max_pages]


def plan_attention(batch: RaggedBatch, *, tokens: int, heads: int, cache_shape: tuple[int, ...]) -> Plan:
    _, _, kv_heads, _, page_size, _ = cache_shape
    if heads % kv_heads:
        raise ValueError(f"{heads} query heads are not a multiple of {kv_heads} KV heads")
    if page_size < 16 or KEYS % page_size:
        raise ValueError(f"page size {page_size} is not a power of two from 16 to {KEYS}")
    size, starts, lengths = max(ROWS // (heads // kv_heads), 1), batch.query_starts, batch.kv_lengths
    counts = jnp.where(lengths > 0, jnp.diff(starts), 0)
    tile_counts = -(-counts // size)
    tile_ends = jnp.cumsum(tile_counts)
    first_tiles = tile_ends - tile_counts

    tile = jnp.arange(min(tokens, tokens // size + len(lengths)) + 1)
    sequence = (tile_ends[:-1] <= tile[:, None]).sum(axis=1)
    real, offset = tile < tile_ends[-1], (tile - first_tiles[sequence]) * size
    positions = jnp.where(real, (lengths - counts)[sequence] + offset, 0)
    ends = jnp.where(real, jnp.minimum(positions + size, lengths[sequence]), 0)
    sources = jnp.minimum((starts[sequence] + offset)[:-1, None] + jnp.arange(size), tokens - 1)

    row = jnp.arange(tokens)
    owner = (starts[1:-1] <= row[:, None]).sum(axis=1)
    within = row - starts[owner]
    places = jnp.stack([jnp.minimum(first_tiles[owner] + within // size, len(sources) - 1), within % size])
    return Plan(tile_ends[-1], positions, ends, sequence, sources, places, jnp.asarray(batch.page_table)[:, None])


def attention(
    queries: Array,
    cache: Array,
    layer: Array | int,
    plan: Plan,
    *,
    scale: float,
    window: Array | int = 0,
    soft_cap: float = 0.0,
    sinks: Array | None = None,
) -> Array:
    """See `reference.attention`."""
    check_extras(queries, cache, soft_cap, sinks)
    (_, heads, given), (_, _, kv_heads, _, page_size, head_dim) = queries.shape, cache.shape
    if head_dim not in (given, given + -given % LANES):
        raise ValueError(f"queries have head size {given}, but the cache has {head_dim}")
    queries = jnp.pad(queries, ((0, 0), (0, 0), (0, head_dim - given)))
    (tiles, size), group, pages = plan.sources.shape, heads // kv_heads, KEYS // page_size
    rows = -(-size * group // 16) * 16
    precision = lax.Precision.HIGHEST if queries.dtype == jnp.float32 else None

    def product(a: Array, b: Array, axis: int) -> Array:
        dimensions = (((1,), (axis,)), ((), ()))
        return lax.dot_general(a, b.astype(a.dtype), dimensions, precision, preferred_element_type=jnp.float32)

    def ragged_paged_attention(*refs: Any) -> None:
        positions, ends, _, scalars, table, next_table, q, sink, cache, out = refs[:10]
        buffers, arrived, next_buffer, peak, mass, weighted = refs[10:]
        tile, reach = pl.program_id(0), scalars[1]

        def first_key(tile: Array) -> Array:
            return jnp.maximum(positions[tile] - reach + 1, 0)

        def copy_pages(tile: Array, table: Any, block: Array, buffer: Array | int, action: str) -> None:
            """Starts or awaits the pages of a block that a tile sees."""
            first = jnp.maximum(block * pages, first_key(tile) // page_size)

            @pl.loop(first, jnp.minimum((block + 1) * pages, pl.cdiv(ends[tile], page_size)))
            def copy_page(page: Array) -> None:
                source, target = cache.at[scalars[0], table[0, page]], buffers.at[buffer, page - block * pages]
                getattr(pltpu.make_async_copy(source, target, arrived.at[buffer]), action)()

        first, end = first_key(tile), ends[tile]
        first_block, end_block = first // KEYS, pl.cdiv(end, KEYS)

        @pl.when(tile == 0)
        def begin() -> None:
            next_buffer[0] = 0
            copy_pages(tile, table, first_block, 0, "start")

        peak[...] = jnp.full(peak.shape, MASKED, jnp.float32)
        mass[...], weighted[...] = jnp.zeros(mass.shape, jnp.float32), jnp.zeros(weighted.shape, jnp.float32)

        @pl.loop(first_block, end_block)
        def attend_block(block: Array) -> None:
            buffer, last = next_buffer[0], block + 1 == end_block
            next_buffer[0] = 1 - buffer
            pl.when(~last)(lambda: copy_pages(tile, table, block + 1, 1 - buffer, "start"))
            pl.when(last)(lambda: copy_pages(tile + 1, next_table, first_key(tile + 1) // KEYS, 1 - buffer, "start"))
            copy_pages(tile, table, block, buffer, "wait")

            row, column = (lax.broadcasted_iota(jnp.int32, (rows, KEYS), axis) for axis in (0, 1))
            ahead = positions[tile] - block * KEYS - column  # of the tile's first token
            # Token `row // group` sees a key if 0 <= ahead + token < reach; these say so without a division.
            visible = (row >= -jnp.clip(ahead, -rows, 0) * group) & (row < jnp.clip(reach - ahead, 0, rows) * group)
            key = block * KEYS + lax.broadcasted_iota(jnp.int32, (KEYS, head_dim), 0)

            @pl.loop(0, kv_heads)
            def attend_head(head: Array) -> None:
                k, v = (buffers[buffer, :, head, half].reshape(KEYS, head_dim) for half in (0, 1))
                v = jnp.where((key >= first) & (key < end), v.astype(jnp.float32), 0)  # 0 does not cancel a NaN
                scores = product(q[head], k, 1) * scale
                scores = jnp.where(visible, soft_cap * jnp.tanh(scores / soft_cap) if soft_cap else scores, MASKED)
                top = jnp.maximum(peak[head], scores.max(axis=1, keepdims=True))
                weights, decay = jnp.where(visible, jnp.exp(scores - top), 0), jnp.exp(peak[head] - top)
                peak[head], mass[head] = top, mass[head] * decay + weights.sum(axis=1, keepdims=True)
                weighted[head] = weighted[head] * decay + product(weights.astype(q.dtype), v, 0)

        out[...] = (weighted[...] / (mass[...] + jnp.exp(sink[...] - peak[...]))).astype(out.dtype)

    def padded(per_row: Array) -> Array:
        return jnp.pad(per_row, [(0, 0)] * (per_row.ndim - 2) + [(0, rows - size * group), (0, 0)])

    def table_row(ahead: int) -> Any:
        shape = (None, *plan.page_table.shape[1:])
        return pl.BlockSpec(shape, lambda t, _p, _e, owners, _s: (owners[t + ahead], 0, 0), memory_space=pltpu.SMEM)

    tiled = queries[plan.sources].reshape(tiles, size, kv_heads, group, head_dim).swapaxes(1, 2)
    tiled = padded(tiled.reshape(tiles, kv_heads, size * group, head_dim))
    sink = jnp.full(heads, -jnp.inf, jnp.float32) if sinks is None else jnp.asarray(sinks)[layer]
    sink = padded(jnp.tile(sink.reshape(kv_heads, group, 1), (1, size, 1)))
    scalars = jnp.stack([jnp.int32(layer), jnp.where(window > 0, window, 2**30).astype(jnp.int32)])
    one_tile, per_row = pl.BlockSpec((None, *tiled.shape[1:]), lambda t, *_: (t, 0, 0, 0)), (kv_heads, rows, 1)
    buffers = pltpu.VMEM((2, pages, *cache.shape[2:]), cache.dtype)
    out = pl.pallas_call(
        ragged_paged_attention,
        out_shape=jax.ShapeDtypeStruct(tiled.shape, queries.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=4,
            grid=(jnp.maximum(plan.real, 1),),
            in_specs=[
                table_row(0),
                table_row(1),
                one_tile,
                pl.BlockSpec(per_row, lambda *_: (0, 0, 0)),
                pl.BlockSpec(memory_space=pl.ANY),
            ],
            out_specs=one_tile,
            scratch_shapes=[
                buffers,
                pltpu.SemaphoreType.DMA((2,)),
                pltpu.SMEM((1,), jnp.int32),
                *(pltpu.VMEM(shape, jnp.float32) for shape in (per_row, per_row, tiled.shape[1:])),
            ],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("arbitrary",)),
    )(plan.positions, plan.ends, plan.sequences, scalars, plan.page_table, plan.page_table, tiled, sink, cache)
    by_token = out[:, :, : size * group].reshape(tiles, kv_heads, size, group, head_dim)
    return by_token[plan.places[0], :, plan.places[1]].reshape(queries.shape)[..., :given]
