"""The residual sum and RMSNorm in Triton: one program per row, so the order of its sum depends on the width alone."""

# Triton gives a meaning to the annotations of a kernel, so its tensors have none.
# ruff: noqa: ANN001, ANN202

import triton
import triton.language as tl
from jax import Array

from pallas_kernels.triton_support.target import Target, Write, check_float, scalar


def rms_norm(
    target: Target, x: Array, residual: Array, weights: Array, layer: Array | int, rows: Array | int, *, eps: float
) -> tuple[Array, Array]:
    tokens, hidden = x.shape
    check_float("x", x.dtype)
    if residual.shape != x.shape or weights.shape[1:] != (hidden,):
        raise ValueError(
            f"x {x.shape} needs a residual like it and weights [layers, {hidden}]; "
            f"got {residual.shape} and {weights.shape}"
        )
    block = triton.next_power_of_2(hidden)
    normalized, total = target.launch(
        _rms_norm,
        x,
        residual,
        weights,
        scalar(layer),
        scalar(rows),
        Write(x.shape, x.dtype),
        Write(x.shape, x.dtype),
        grid=(tokens,),
        warps=min(max(block // 512, 1), 16),
        HIDDEN=hidden,
        BLOCK=block,
        EPS=float(eps),
    )
    return normalized, total


@triton.jit
def _rms_norm(
    x,
    residual,
    weights,
    layer_at,
    rows_at,
    normalized,
    total,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    EPS: tl.constexpr,
):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    layer = tl.load(layer_at)
    inside = (columns < HIDDEN) & (row < tl.load(rows_at))
    at = row.to(tl.int64) * HIDDEN + columns
    weight = tl.load(weights + layer * HIDDEN + columns, inside, 0.0)
    exact = tl.load(x + at, inside, 0.0).to(tl.float32) + tl.load(residual + at, inside, 0.0).to(tl.float32)
    rounded = exact.to(total.dtype.element_ty)
    tl.store(total + at, rounded, inside)
    value = rounded.to(tl.float32)
    result = value * tl.rsqrt(tl.sum(value * value, 0) / HIDDEN + EPS) * weight
    tl.store(normalized + at, result.to(normalized.dtype.element_ty), inside)
