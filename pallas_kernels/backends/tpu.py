"""The back end for TPUs: attention and the experts in Pallas, and the reference's other ops."""

import dataclasses
import functools

import jax
import numpy as np

from pallas_kernels.backends import Kernels, Unavailable, reference

MATMUL_ROWS = 256  # at a time: each tile reads the weights again, so it has to be tall enough to hide that


def load(*, exact: bool = True, layer_bytes: int = 0) -> Kernels:
    if (device := jax.local_devices()[0]).platform != "tpu":
        raise Unavailable(
            f"the tpu kernels need a TPU, but JAX runs on {device.device_kind}. "
            'If there is one, install its packages with: pip install ".[tpu]"'
        )
    return build()


def build() -> Kernels:
    """The ops, which can be lowered or interpreted without a TPU."""
    from pallas_kernels.attention import tpu as attention
    from pallas_kernels.moe import tpu as moe

    plain = reference.load()
    return dataclasses.replace(
        plain,
        name="tpu",
        numerics=f"keys {attention.KEYS}",
        matmul=functools.partial(plain.matmul, tile=MATMUL_ROWS),
        apply_experts=moe.apply_experts,
        plan_attention=attention.plan_attention,
        attention=attention.attention,
        activation_dtype=np.dtype,
        page_size=128,
        fallback=reference.load,
    )
