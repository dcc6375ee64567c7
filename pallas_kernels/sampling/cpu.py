"""Sampling on a CPU. The kernels are in cpu.h."""

import jax
import numpy as np
from jax import Array

from pallas_kernels.native.library import call, like


def logsumexp(logits: Array, rows: Array | int, *, isa: str) -> Array:
    return call("logsumexp", like(logits, (len(logits),)), (logits,), (rows,), isa=isa)


def sample(
    logits: Array,
    rows: Array | int,
    temperature: Array,
    top_k: Array,
    top_p: Array,
    min_p: Array,
    keys: Array,
    *,
    isa: str,
) -> tuple[Array, Array]:
    results = (jax.ShapeDtypeStruct((len(logits),), np.int32), like(logits, (len(logits),)))
    tokens, floors = call("sample", results, (logits, temperature, top_k, top_p, min_p, keys), (rows,), isa=isa)
    return tokens, floors
