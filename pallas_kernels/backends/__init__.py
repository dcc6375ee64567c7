"""A back end is one implementation of every op, with the layouts that they share."""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jax import Array

from pallas_kernels.activation.reference import pointwise
from pallas_kernels.bidirectional.reference import bidirectional_attention
from pallas_kernels.low_rank.reference import add_low_rank
from pallas_kernels.norm.reference import layer_norm
from pallas_kernels.pooling.reference import pool
from pallas_kernels.quantized.reference import QuantizedOps

PLATFORMS = {"cpu": "cpu", "triton": "gpu", "mosaic": "gpu", "tpu": "tpu"}  # where each tuned back end runs
BACKENDS = ("reference", *PLATFORMS)


class Unavailable(RuntimeError):
    """A back end cannot run here. The message says why, and what to install."""


@dataclass(frozen=True, eq=False)
class Kernels:
    """One back end's ops. Each has the signature of the function of the same name in its folder's `reference.py`."""

    name: str
    numerics: str  # all else about this back end that can change a bit: instruction set, compiler version, mode
    pack: Callable[..., np.ndarray]
    unpack: Callable[..., np.ndarray]
    packed_shape: Callable[[tuple[int, ...]], tuple[int, ...]]
    matmul: Callable[..., Array]
    matmul_per_head: Callable[..., Array]
    take_rows: Callable[..., Array]
    route: Callable[..., tuple[Array, Array]]
    route_by_group: Callable[..., tuple[Array, Array]]
    apply_experts: Callable[..., Array]
    rms_norm: Callable[..., tuple[Array, Array]]
    rotate_and_store: Callable[..., tuple[Array, Array]]
    rotate_and_store_latent: Callable[..., tuple[Array, Array]]
    plan_attention: Callable[..., Any]
    attention: Callable[..., Array]
    sample: Callable[..., tuple[Array, Array]]
    logsumexp: Callable[..., Array]
    allocate: Callable[[tuple[int, ...], np.dtype], Array]  # under jit: an array whose contents are unspecified
    activation_dtype: Callable[[np.dtype], np.dtype]  # what the ops take and return, given the weights' dtype
    add_low_rank: Callable[..., Array] = add_low_rank
    # An encoder's ops, for which a back end need not have kernels of its own.
    layer_norm: Callable[..., Array] = layer_norm
    pointwise: Callable[..., Array] = pointwise
    bidirectional_attention: Callable[..., Array] = bidirectional_attention
    pool: Callable[..., Array] = pool
    quantized: QuantizedOps = field(default_factory=QuantizedOps)  # the reference's, unless it has its own
    dtypes: tuple[str, ...] = ("bfloat16", "float16", "float32")  # that the weights and the cache may have
    latent_attention: bool = True  # whether `attention` reads a cache of latents; if not, it raises
    page_size: int = 16  # the page size that the ops are tuned for; any power of two from 16 to 256 works
    head_alignment: int = 1  # the cache is fastest with its last axis padded to a multiple of this
    unrolled_tokens: int = 0  # steps up to this size are so short that a loop over the layers would show
    compiler_options: Mapping[str, Any] = field(default_factory=dict)  # that programs with these ops need from XLA
    fallback: Callable[[], "Kernels"] | None = None  # for an accelerator's kernels: what to use if they fail a check


def load(name: str, *, exact: bool = True, layer_bytes: int = 0) -> Kernels:
    """Returns a back end, or raises `Unavailable`. Without `exact` it may trade batch invariance for speed.

    `layer_bytes`, the weights that a token reads in one layer on one device, tells a GPU how best to launch.
    """
    if name not in BACKENDS:
        raise ValueError(f"unknown kernels {name!r}; choose from {', '.join(BACKENDS)}")
    return importlib.import_module(f"pallas_kernels.backends.{name}").load(exact=exact, layer_bytes=layer_bytes)
