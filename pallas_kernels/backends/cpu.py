"""The C++ back end for CPUs: float32 arithmetic over 16- or 32-bit weights and cache, and integer over codes."""

import functools
import platform

import jax
import numpy as np
from jax import Array

from pallas_kernels.activation import cpu as activation
from pallas_kernels.attention import cpu as attention
from pallas_kernels.attention.reference import plan_attention
from pallas_kernels.backends import Kernels, Unavailable
from pallas_kernels.bidirectional import cpu as bidirectional
from pallas_kernels.low_rank import cpu as low_rank
from pallas_kernels.matmul import cpu as matmul
from pallas_kernels.moe import cpu as moe
from pallas_kernels.native.library import call, instruction_sets, set_thread_count, thread_count
from pallas_kernels.norm import cpu as norm
from pallas_kernels.pooling import cpu as pooling
from pallas_kernels.quantized import cpu as quantized
from pallas_kernels.quantized.reference import QuantizedOps
from pallas_kernels.rotary import cpu as rotary
from pallas_kernels.sampling import cpu as sampling

__all__ = ["instruction_sets", "load", "set_thread_count", "thread_count"]


def allocate(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """Writes nothing, so the system supplies memory only as pages are used."""
    return call("allocate", jax.ShapeDtypeStruct(shape, dtype), ())


def load(*, exact: bool = True, layer_bytes: int = 0, isa: str | None = None, vnni: bool = True) -> Kernels:
    """`isa` forces one of `instruction_sets()`; the default is the fastest. These kernels are always exact.

    With `vnni`, the `avx512` path multiplies integer codes by VNNI if the CPU has it, which changes no bit.
    """
    available = instruction_sets()
    isa = isa or available[-1]
    if isa not in available:
        raise Unavailable(f"this CPU cannot run the {isa!r} kernels; choose from {', '.join(available)}")
    return Kernels(
        name="cpu",
        numerics=f"{platform.machine()}-{isa}",
        pack=matmul.pack,
        unpack=matmul.unpack,
        packed_shape=matmul.packed_shape,
        matmul=functools.partial(matmul.matmul, isa=isa),
        matmul_per_head=functools.partial(matmul.matmul_per_head, isa=isa),
        take_rows=matmul.take_rows,
        route=functools.partial(moe.route, isa=isa),
        route_by_group=functools.partial(moe.route_by_group, isa=isa),
        apply_experts=functools.partial(moe.apply_experts, isa=isa),
        add_low_rank=functools.partial(low_rank.add_low_rank, isa=isa),
        rms_norm=functools.partial(norm.rms_norm, isa=isa),
        rotate_and_store=functools.partial(rotary.rotate_and_store, isa=isa),
        rotate_and_store_latent=functools.partial(rotary.rotate_and_store_latent, isa=isa),
        plan_attention=plan_attention,
        attention=functools.partial(attention.attention, isa=isa),
        sample=functools.partial(sampling.sample, isa=isa),
        logsumexp=functools.partial(sampling.logsumexp, isa=isa),
        layer_norm=functools.partial(norm.layer_norm, isa=isa),
        pointwise=functools.partial(activation.pointwise, isa=isa),
        bidirectional_attention=functools.partial(bidirectional.bidirectional_attention, isa=isa),
        pool=functools.partial(pooling.pool, isa=isa),
        quantized=QuantizedOps(
            pack=quantized.pack,
            unpack=quantized.unpack,
            packed_like=quantized.packed_like,
            matmul=functools.partial(quantized.matmul, isa=isa, vnni=vnni),
            take_rows=quantized.take_rows,
            apply_experts=functools.partial(quantized.apply_experts, isa=isa, vnni=vnni),
        ),
        allocate=allocate,
        activation_dtype=lambda weights: np.dtype(np.float32),
    )
