"""The back end for NVIDIA GPUs from Ampere on: Triton kernels, called through jax-triton."""

import dataclasses
import functools
import math

import jax
import numpy as np
from jax import lax

from pallas_kernels import tuned
from pallas_kernels.backends import Kernels, Unavailable, reference
from pallas_kernels.quantized.reference import QuantizedOps
from pallas_kernels.triton_support.target import Target

INSTALL = 'install them with: pip install ".[cuda]"'
# XLA's own kernels may start early too, and their read-only loads do not wait for the kernel ahead. That is safe only
# behind a kernel that releases the next one as it ends, and ours release it as they begin.
OVERLAP_OPTIONS = {"xla_gpu_enable_pdl": False}


def load(*, exact: bool = True, layer_bytes: int = 0) -> Kernels:
    """Launches that overlap cannot be replayed from a graph, so they pay only if a layer outlasts the host's work."""
    in_graphs = find_target()
    kernels = build(in_graphs, exact=exact)
    if layer_bytes < in_graphs.tuned.get("overlap_from", math.inf) or not (target := find_target(overlap=True)).overlap:
        return kernels
    return dataclasses.replace(build(target, exact=exact), fallback=lambda: kernels)


def find_target(*, overlap: bool = False) -> Target:
    """Describes this process's first GPU, or raises `Unavailable`. Launches overlap if they can and `overlap`."""
    device = jax.local_devices()[0]
    if device.platform != "gpu" or "cuda" not in device.client.platform_version.lower():
        raise Unavailable(
            f"the triton kernels need an NVIDIA GPU, but JAX runs on {device.device_kind}. "
            f"If there is one, JAX lacks its CUDA packages; {INSTALL}"
        )
    try:
        from pallas_kernels.triton_support import launch
    except ImportError as error:
        raise Unavailable(f"the triton kernels need triton and jax-triton ({error}); {INSTALL}") from error
    major, minor = map(int, device.compute_capability.split("."))
    if major < 8:
        raise Unavailable(
            f"the triton kernels need compute capability 8.0, and {device.device_kind} has {major}.{minor}; "
            "use the reference kernels"
        )
    overlap = overlap and major == 9 and _has_launcher()
    copy_engine = major >= 9 and (overlap or launch.PASSES_DESCRIPTORS)
    run, sizes = functools.partial(launch.run, overlap=overlap), tuned.read(device.device_kind)
    return Target(10 * major + minor, device.core_count, copy_engine, run, sizes, overlap)


def _has_launcher() -> bool:
    from pallas_kernels.triton_support import overlap

    try:
        overlap.launcher()
    except Unavailable:
        return False
    return True


def build(target: Target, *, exact: bool = True) -> Kernels:
    """The ops for `target`, which need not be a device of this machine."""
    import triton

    from pallas_kernels.attention import triton as attention
    from pallas_kernels.low_rank import triton as low_rank
    from pallas_kernels.matmul import triton as matmul
    from pallas_kernels.moe import triton as moe
    from pallas_kernels.norm import triton as norm
    from pallas_kernels.quantized import triton as quantized
    from pallas_kernels.rotary import triton as rotary
    from pallas_kernels.sampling import triton as sampling

    mode = ("exact" if exact else "fast") + ", overlapped" * target.overlap
    orders = {dim: (sizes["keys"], sizes["split"]) for dim, sizes in sorted(target.tuned.get("attention", {}).items())}
    return Kernels(
        name="triton",
        numerics=f"triton {triton.__version__}, sm_{target.capability}, {mode}, keys {orders}",
        pack=matmul.pack,
        unpack=matmul.unpack,
        packed_shape=tuple,
        matmul=functools.partial(matmul.matmul if exact else matmul.fastest_matmul, target),
        matmul_per_head=functools.partial(matmul.matmul_per_head, target),
        take_rows=matmul.take_rows,
        route=functools.partial(moe.route, target),
        route_by_group=functools.partial(moe.route_by_group, target),
        apply_experts=functools.partial(moe.apply_experts, target),
        add_low_rank=functools.partial(low_rank.add_low_rank, target),
        rms_norm=functools.partial(norm.rms_norm, target),
        rotate_and_store=functools.partial(rotary.rotate_and_store, target),
        rotate_and_store_latent=functools.partial(rotary.rotate_and_store_latent, target),
        plan_attention=functools.partial(attention.plan_attention, target),
        attention=functools.partial(attention.attention, target),
        sample=functools.partial(sampling.sample, target),
        logsumexp=functools.partial(sampling.logsumexp, target),
        quantized=QuantizedOps(
            matmul=functools.partial(quantized.matmul, target),
            apply_experts=functools.partial(quantized.apply_experts, target),
        ),
        allocate=lax.empty,
        activation_dtype=np.dtype,
        page_size=128,
        unrolled_tokens=512,
        compiler_options=OVERLAP_OPTIONS if target.overlap else {},
        fallback=reference.load,
    )
