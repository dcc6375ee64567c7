"""The back end for TPUs: attention and the experts in Pallas, and the reference's other ops."""

import dataclasses

import jax
import numpy as np

from pallas_kernels.backends import Kernels, Unavailable, reference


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
    from pallas_kernels.matmul import tpu as matmul
    from pallas_kernels.moe import tpu as moe

    return dataclasses.replace(
        reference.load(),
        name="tpu",
        numerics=f"keys {attention.KEYS}",
        pack=matmul.pack,
        matmul=matmul.matmul,
        take_rows=matmul.take_rows,
        apply_experts=moe.apply_experts,
        plan_attention=attention.plan_attention,
        attention=attention.attention,
        activation_dtype=np.dtype,
        page_size=128,
        head_alignment=matmul.LANES,  # or XLA stores the cache transposed, and copies it for every call
        fallback=reference.load,
    )
