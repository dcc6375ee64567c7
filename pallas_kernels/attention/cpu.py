"""Ragged paged attention on a CPU. The kernel is in cpu.h."""

import numpy as np
from jax import Array

from pallas_kernels.attention.reference import RaggedBatch
from pallas_kernels.native.library import call, like


def attention(
    queries: Array,
    cache: Array,
    layer: Array | int,
    plan: RaggedBatch,
    *,
    scale: float,
    window: Array | int = 0,
    isa: str,
) -> Array:
    return call("attention", like(queries), (queries, cache, *plan), (layer, window), isa=isa, scale=np.float32(scale))
