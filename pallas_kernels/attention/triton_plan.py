"""Work lists for the Triton attention kernels, made once per step.

A sequence with few new tokens is *narrow*: each split of its keys is a work item of its own, and a token with several
splits gets a run of slots in a scratch buffer, to be merged. Every other sequence is *wide*: an item is a tile of its
queries over all their keys. Sequences that no longer fit the scratch buffer become wide, which changes no bit.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.attention.reference import RaggedBatch

NARROW_TOKENS = 16
SCRATCH_SLOTS = 4096  # each holds float32 [heads, head_dim]
FIELDS = 8


class Work(NamedTuple):
    """Lists of int32 `[items, FIELDS]`. An item with no tokens ends its list, and so does the last one."""

    narrow: Array  # tokens, first row, its position, sequence, split, first slot or -1, slots per token
    wide: Array | None  # tokens, first row, its position, sequence; None if no sequence can be wide
    merges: Array | None  # 1, row, its position, first slot; None if no sequence can have two splits


def scratch_slots(tokens: int, page_table: Array, page_size: int, split: int) -> int:
    sequences, max_pages = page_table.shape
    splits = -(-max_pages * page_size // split)
    wanted = min(tokens, sequences * NARROW_TOKENS) * splits if splits > 1 else 0
    return wanted if tokens <= NARROW_TOKENS else min(wanted, SCRATCH_SLOTS)  # the smallest steps save a launch


def list_work(batch: RaggedBatch, tokens: int, page_size: int, split: int, narrow_tile: int, wide_tile: int) -> Work:
    """The tiles are in tokens."""
    sequences = len(batch.kv_lengths)
    capacity = scratch_slots(tokens, batch.page_table, page_size, split)
    starts, lengths = batch.query_starts[:-1], batch.kv_lengths
    counts = jnp.where(lengths > 0, jnp.diff(batch.query_starts), 0)
    positions, splits = lengths - counts, -(-lengths // split)

    short = counts <= NARROW_TOKENS
    slots = jnp.where(short & (splits > 1), counts * splits, 0)
    slot_ends = _running_sum(slots)
    narrow = short & ((slots == 0) | (slot_ends <= capacity))
    first_slots = slot_ends - slots

    def tiles(chosen: Array, size: int) -> Array:
        return jnp.where(chosen, -(-counts // size), 0)

    most_tiles = min(tokens, sequences * -(-NARROW_TOKENS // narrow_tile))
    owner, index, real = _expand(tiles(narrow, narrow_tile) * splits, most_tiles + capacity)
    stride = jnp.maximum(splits[owner], 1)
    offset, part = index // stride * narrow_tile, index % stride
    slot = jnp.where(stride > 1, first_slots[owner] + offset * stride + part, -1)
    taken = jnp.minimum(counts[owner] - offset, narrow_tile)
    narrow_items = _items(real, taken, starts[owner] + offset, positions[owner] + offset, owner, part, slot, stride)

    wide_items = merges = None
    if tokens > NARROW_TOKENS:
        wide_tiles = tiles(~narrow, wide_tile)
        owner, index, real = _expand(wide_tiles, min(tokens, tokens // wide_tile + sequences))
        offset = (wide_tiles[owner] - 1 - index) * wide_tile  # later tiles see more keys, so they start first
        taken = jnp.minimum(counts[owner] - offset, wide_tile)
        wide_items = _items(real, taken, starts[owner] + offset, positions[owner] + offset, owner)
    if capacity:
        owner, index, real = _expand(jnp.where(narrow & (slots > 0), counts, 0), min(tokens, capacity // 2))
        slot = first_slots[owner] + index * splits[owner]
        merges = _items(real, jnp.ones_like(index), starts[owner] + index, positions[owner] + index, slot)
    return Work(narrow_items, wide_items, merges)


def _running_sum(values: Array) -> Array:
    index = jnp.arange(len(values))
    return jnp.where(index <= index[:, None], values, 0).sum(axis=1)  # one fused kernel, unlike `cumsum`


def _expand(sizes: Array, most: int) -> tuple[Array, Array, Array]:
    """Numbers the items of all sequences: each one's sequence, its index there, and whether it exists."""
    item = jnp.arange(most + 1)
    before = _running_sum(sizes) <= item[:, None]
    owner = before.sum(axis=1)
    return jnp.minimum(owner, len(sizes) - 1), item - jnp.where(before, sizes, 0).sum(axis=1), owner < len(sizes)


def _items(real: Array, *fields: Array) -> Array:
    padding = (jnp.zeros_like(fields[0]),) * (FIELDS - len(fields))
    return jnp.where(real[:, None], jnp.stack(fields + padding, axis=1), 0).astype(jnp.int32)
