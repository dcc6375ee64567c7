"""The first half of a step: prefill and decode together, on one flat token axis."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxserve.models.decoder import AttentionSpec, CausalLM
from jaxserve.models.layers import Attend, Pass
from jaxserve.protocol.step import FROM_SLOT, Chunk
from jaxserve.runner.shapes import Shapes
from jaxserve.runner.state import State
from pallas_kernels import RaggedBatch


class Batch(NamedTuple):
    """Views of the one int32 array that carries a step to the device."""

    token_ids: Any  # [tokens]
    owners: Any  # [tokens]: the sequence of each token
    slots: Any  # [sequences]
    starts: Any  # [sequences]
    query_starts: Any  # [sequences + 1]
    page_updates: Any  # [3, n], as `set_pages` takes them


def _sizes(shapes: Shapes, tokens: int) -> list[int]:
    sequences = shapes.sequences(tokens)
    return [tokens, tokens, sequences, sequences, sequences + 1, 3 * page_update_room(shapes, tokens)]


def page_update_room(shapes: Shapes, tokens: int) -> int:
    """Enough for the pages that a step fills, and for short cached prefixes. Longer ones are sent apart."""
    return shapes.sequences(tokens) + tokens // shapes.page_size + 64


def packed_size(shapes: Shapes, tokens: int) -> int:
    return sum(_sizes(shapes, tokens))


def unpack(packed: Any, shapes: Shapes, tokens: int) -> Batch:
    edges = itertools.accumulate(_sizes(shapes, tokens), initial=0)
    batch = Batch(*(packed[start:stop] for start, stop in itertools.pairwise(edges)))
    return batch._replace(page_updates=batch.page_updates.reshape(3, -1))


def pack(chunks: Sequence[Chunk], page_updates: np.ndarray, shapes: Shapes, tokens: int) -> np.ndarray:
    packed = np.zeros(packed_size(shapes, tokens), np.int32)
    batch, used = unpack(packed, shapes, tokens), len(chunks)
    counts = [len(chunk.token_ids) for chunk in chunks]
    rows = sum(counts)
    batch.token_ids[:rows] = [token for chunk in chunks for token in chunk.token_ids]
    batch.owners[:rows] = np.repeat(np.arange(used), counts)
    batch.slots[:] = batch.page_updates[0] = shapes.spare_slot
    batch.slots[:used] = [chunk.slot for chunk in chunks]
    batch.starts[:used] = [chunk.start for chunk in chunks]
    batch.query_starts[1 : used + 1] = np.cumsum(counts)
    batch.query_starts[used + 1 :] = rows
    batch.page_updates[:, : page_updates.shape[1]] = page_updates
    return packed


def page_updates(chunks: Sequence[Chunk], shapes: Shapes) -> np.ndarray:
    updates = [(c.slot, c.first_page + i, page) for c in chunks if c.pages for i, page in enumerate(c.pages)]
    for slot, place, page in updates:  # JAX would clamp these without a word
        if not (0 <= page < shapes.num_pages and place < shapes.max_pages):
            raise IndexError(
                f"page {page} at place {place} of slot {slot} is out of range: "
                f"the pool has {shapes.num_pages} pages and a sequence at most {shapes.max_pages}"
            )
    return np.array(updates, np.int32).reshape(-1, 3).T


def forward(model: CausalLM, run: Pass, state: State, batch: Batch, page_size: int) -> State:
    """Stores the batch's keys and values, and leaves its last hidden states in `state.hidden`."""
    counts, resumed = jnp.diff(batch.query_starts), batch.starts == FROM_SLOT
    starts = jnp.where(resumed, state.lengths[batch.slots], batch.starts)
    skipped = (resumed & state.done[batch.slots]) | (counts == 0)
    lengths = jnp.where(skipped, starts, starts + counts)
    ragged = RaggedBatch(batch.query_starts, jnp.where(skipped, 0, lengths), state.page_table[batch.slots])

    row, slot = jnp.arange(len(batch.token_ids)), batch.slots[batch.owners]
    real = (row < run.rows) & ~skipped[batch.owners]
    positions = jnp.where(real, (starts - batch.query_starts[:-1])[batch.owners] + row, 0)
    pages = state.page_table[slot, positions // page_size]
    destinations = jnp.where(real, pages * page_size + positions % page_size, -1)
    ids = jnp.where(batch.token_ids == FROM_SLOT, state.last_tokens[slot], batch.token_ids)

    def paged_attention(spec: AttentionSpec, cache: Array) -> Attend:
        plan = run.kernels.plan_attention(ragged, tokens=len(ids), heads=spec.heads, cache_shape=cache.shape)

        def attend(
            qkv: Array, cache: Array, layer: Array, *, rotation: Array, head_norms: Array | None, **extras: Any
        ) -> tuple[Array, Array]:
            queries, cache = run.kernels.rotate_and_store(
                qkv, rotation, cache, layer, destinations, run.rows, head_norms=head_norms, eps=spec.norm_eps
            )
            out = run.kernels.attention(queries, cache, layer, plan, scale=spec.scale, soft_cap=spec.soft_cap, **extras)
            return out.reshape(len(out), -1), cache

        return attend

    hidden, caches, _ = model(run, model.embed(run, ids), positions, state.caches, paged_attention)
    return state._replace(
        caches=tuple(caches),
        hidden=lax.dynamic_update_slice_in_dim(state.hidden, hidden, 0, 0),
        lengths=state.lengths.at[batch.slots].set(lengths),
        done=state.done.at[batch.slots].set(skipped),
    )
