"""Random sequences in a paged cache, and their attention in float64."""

import functools

import jax
import numpy as np

from pallas_kernels import RaggedBatch
from tests.pallas_kernels.arrays import F32, compiled, normal, padded, wide

LAYER = 1


@functools.cache
def planned_attention(kernels, scale, soft_cap=0):
    def attend(queries, cache, layer, batch, window, sinks=None):
        plan = kernels.plan_attention(batch, tokens=len(queries), heads=queries.shape[1], cache_shape=cache.shape)
        return kernels.attention(
            queries, cache, layer, plan, scale=scale, window=window, soft_cap=soft_cap, sinks=sinks
        )

    return jax.jit(attend)


class PagedSequences:
    """Pages are shuffled, everything else in the cache is NaN, and unused page table entries are junk."""

    def __init__(
        self, kernels, lengths, dtype, heads, kv_heads, head_dim, page_size=16, spread=1.0, soft_cap=0, sinks=False
    ):
        rng, activation = np.random.default_rng(sum(lengths)), kernels.activation_dtype(dtype)
        self.kernels, self.lengths, self.scale = kernels, lengths, 0.9 * head_dim**-0.5
        self.queries = [normal(rng, (length, heads, head_dim), activation, spread) for length in lengths]
        self.kv = [normal(rng, (length, 2, kv_heads, head_dim), dtype) for length in lengths]
        self.soft_cap, self.page_size = soft_cap, page_size
        self.sinks = normal(rng, (2, heads), F32, 2) + 4 if sinks else None
        held = [-(-length // page_size) for length in lengths]
        pages = sum(held) + 2
        self.page_table = rng.choice([-1, -(2**31), 2**31 - 1, pages, 0], (len(held), max(held) + 1)).astype(np.int32)
        owned = np.split(rng.permutation(pages), np.cumsum(held))
        destinations = []
        for row, ids, length in zip(self.page_table, owned, lengths, strict=False):
            row[: len(ids)] = ids
            destinations.extend(ids[i // page_size] * page_size + i % page_size for i in range(length))

        kv, total = np.concatenate(self.kv).reshape(sum(lengths), -1), sum(lengths)
        qkv = np.concatenate([np.zeros((total, heads * head_dim), activation), kv.astype(activation)], axis=1)
        unturned = np.tile(np.repeat(np.array([1, 0], F32), head_dim // 2), (total, 1))
        stale = np.full((2, pages, kv_heads, 2, page_size, head_dim), np.nan, dtype)
        store = compiled(kernels.rotate_and_store)
        _, self.cache = store(qkv, unturned, stale, LAYER, np.array(destinations, np.int32), total)

    def forget_before(self, sequence, position):
        """As when the pages behind a window are freed."""
        freed = self.page_table[sequence, : position // self.page_size]
        self.cache = self.cache.at[:, freed].set(np.nan)
        freed[:] = 2**30

    def attend(self, chunks, tokens, window=0, slots=None):
        """The back end's result for each `(sequence, start, end)`. A sequence of None owns rows but has length 0."""
        spare = (slots or len(chunks)) - len(chunks)
        junk = np.full((tokens, *self.queries[0].shape[1:]), np.nan, self.queries[0].dtype)
        queries = np.concatenate([(junk if i is None else self.queries[i])[start:end] for i, start, end in chunks])
        starts = np.cumsum([0] + [end - start for _, start, end in chunks] + [0] * spare, dtype=np.int32)
        lengths = np.array([0 if i is None else end for i, _, end in chunks] + [0] * spare, np.int32)
        unused = np.full_like(self.page_table[0], 2**30)
        table = np.stack([unused if i is None else self.page_table[i] for i, _, _ in chunks] + [unused] * spare)
        attend = planned_attention(self.kernels, self.scale, self.soft_cap)
        out = attend(
            padded(queries, tokens), self.cache, LAYER, RaggedBatch(starts, lengths, table), window, self.sinks
        )
        assert (out.shape, out.dtype) == (junk.shape, junk.dtype)
        return np.split(np.asarray(out), starts[1:])[: len(chunks)]

    def expected(self, sequence, start, end, window=0):
        queries = wide(self.queries[sequence])
        kv = np.repeat(wide(self.kv[sequence]), queries.shape[1] // self.kv[sequence].shape[2], axis=2)
        rows = []
        for position in range(start, end):
            seen = kv[max(0, position + 1 - window) if window else 0 : position + 1]
            scores = np.einsum("hd,khd->hk", queries[position], seen[:, 0]) * self.scale
            scores = self.soft_cap * np.tanh(scores / self.soft_cap) if self.soft_cap else scores
            scores = scores if self.sinks is None else np.c_[scores, self.sinks[LAYER]]
            weights = np.exp(scores - scores.max(axis=1, keepdims=True))
            shares = (weights / weights.sum(axis=1, keepdims=True))[:, : len(seen)]
            rows.append(np.einsum("hk,khd->hd", shares, seen[:, 1]))
        return np.stack(rows)
