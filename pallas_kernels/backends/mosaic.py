"""The back end for Hopper GPUs: the triton back end, with attention in Pallas Mosaic GPU."""

import dataclasses

import jax

from pallas_kernels.backends import Kernels, Unavailable, triton

OLDEST_JAX = (0, 11, 2)


def load(*, exact: bool = True) -> Kernels:
    check_jax()
    target = triton.find_target()
    if target.capability != 90:
        raise Unavailable(
            f"the mosaic kernels need a Hopper GPU (H100, H200), not {jax.local_devices()[0].device_kind}; "
            "use the triton kernels"
        )
    return with_mosaic_attention(triton.build(target, exact=exact))


def check_jax() -> None:
    if jax.__version_info__ < OLDEST_JAX:
        raise Unavailable(
            f"the mosaic kernels need JAX {'.'.join(map(str, OLDEST_JAX))} or newer, found {jax.__version__}; "
            "upgrade it (with Python 3.12) or use the triton kernels"
        )


def with_mosaic_attention(kernels: Kernels) -> Kernels:
    """`kernels` must store keys and values in the reference's layout."""
    from pallas_kernels.attention import mosaic, mosaic_plan

    return dataclasses.replace(
        kernels,
        name="mosaic",
        numerics=f"{kernels.numerics}, mosaic splits of {mosaic_plan.SPLIT_KEYS}",
        plan_attention=mosaic_plan.plan_attention,
        attention=mosaic.attention,
    )
