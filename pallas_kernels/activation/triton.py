"""The gated activations, for the end of a Triton matmul."""

# Triton gives a meaning to the annotations of a kernel, so its tensors have none.
# ruff: noqa: ANN001, ANN201

import triton
import triton.language as tl

from pallas_kernels.activation import reference

GELU_LINEAR, GELU_CUBIC = tl.constexpr(reference.GELU_LINEAR), tl.constexpr(reference.GELU_CUBIC)
CLAMP, CLAMPED_SLOPE = tl.constexpr(reference.CLAMP), tl.constexpr(reference.CLAMPED_SLOPE)


@triton.jit
def activate(pairs, ACTIVATION: tl.constexpr):
    """Columns alternate between a gate and what it multiplies."""
    gate, up = tl.split(tl.reshape(pairs, (pairs.shape[0], pairs.shape[1] // 2, 2)))
    slope = gate
    if ACTIVATION == "gelu":
        slope = gate * (GELU_LINEAR + GELU_CUBIC * gate * gate)
    elif ACTIVATION == "clamped":  # with `where`, since the GPU's minimum would drop a NaN
        gate = tl.where(gate > CLAMP, CLAMP, gate)
        up = tl.where(up > CLAMP, CLAMP, tl.where(up < -CLAMP, -CLAMP, up)) + 1
        slope = gate * CLAMPED_SLOPE
    return gate / (1 + tl.exp(-slope)) * up
