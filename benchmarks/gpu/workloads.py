"""Batches for attention, with Llama-3.1-8B's heads and shuffled pages."""

import functools
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from benchmarks.gpu.timing import Timed, indices, normal
from pallas_kernels import Kernels, RaggedBatch

HEADS, KV_HEADS, MAX_CONTEXT, MAX_SEQUENCES = 32, 8, 131072, 512
CACHED_TOKENS = 2**20


class Workload(NamedTuple):
    counts: tuple[int, ...]  # new tokens per sequence
    lengths: tuple[int, ...]

    @property
    def tokens(self) -> int:
        return max(16, 1 << (sum(self.counts) - 1).bit_length())

    def operations(self, head_dim: int) -> int:
        pairs = sum(count * length - count * (count - 1) // 2 for count, length in zip(*self, strict=True))
        return 4 * pairs * HEADS * head_dim


def uniform(sequences: int, count: int, length: int) -> Workload:
    return Workload((count,) * sequences, (length,) * sequences)


def ragged(sequences: int) -> Workload:
    return Workload((1,) * sequences, tuple(np.random.default_rng(0).integers(64, 2000, sequences).tolist()))


WORKLOADS = {
    **{
        f"decode {sequences} x {length}": uniform(sequences, 1, length)
        for sequences, length in [(1, 1024), (1, 8192), (1, 131072), (16, 2048), (64, 4096), (256, 1024)]
    },
    "decode 256 x 64..2000": ragged(256),
    "prefill 16 x 512": uniform(16, 512, 512),
    "prefill 2 x 4096": uniform(2, 4096, 4096),
    "prefill 1 x 8192": uniform(1, 8192, 8192),
    "prefill 2048 after 30720": uniform(1, 2048, 32768),
    "mixed: 300 decodes, 8 x 986": Workload(*(a + b for a, b in zip(ragged(300), uniform(8, 986, 986), strict=True))),
}


def batch_of(workload: Workload, page_size: int, pages: int, tokens: int = 0, seed: int = 0) -> RaggedBatch:
    sequences = min(tokens or workload.tokens, MAX_SEQUENCES)
    spare = (0,) * (sequences - len(workload.counts))
    table = np.zeros((sequences, MAX_CONTEXT // page_size), np.int32)
    held = -(-np.array(workload.lengths + spare) // page_size)
    table[np.arange(table.shape[1]) < held[:, None]] = np.random.default_rng(seed).permutation(pages)[: held.sum()]
    starts = np.cumsum((0, *workload.counts, *spare), dtype=np.int32)
    return RaggedBatch(*jax.device_put((starts, np.array(workload.lengths + spare, np.int32), table)))


@functools.cache
def cache_for(workload: Workload, head_dim: int, page_size: int) -> Array:
    """A cache with as many layers of this workload as fit, so that repeated calls miss the L2 cache."""
    pages = sum(-(-length // page_size) for length in workload.lengths)
    layers = max(1, min(CACHED_TOKENS // 8 // (pages * page_size), 32))
    return normal((layers, pages, KV_HEADS, 2, page_size, head_dim), seed=1)


def timed(kernels: Kernels, workload: Workload, head_dim: int = 128) -> Timed:
    cache, queries = cache_for(workload, head_dim, kernels.page_size), normal((workload.tokens, HEADS, head_dim))
    batch = batch_of(workload, kernels.page_size, cache.shape[1])

    def attend(queries: Array, cache: Array, batch: RaggedBatch, layer: Array) -> Array:
        # The plan is the same in every call, so XLA makes it once, as the engine does for a step's layers.
        plan = kernels.plan_attention(batch, tokens=len(queries), heads=HEADS, cache_shape=cache.shape)
        return kernels.attention(queries, cache, layer, plan, scale=head_dim**-0.5)

    return Timed(attend, (queries, cache, batch), indices(32 if max(workload.counts) == 1 else 8, len(cache)))
