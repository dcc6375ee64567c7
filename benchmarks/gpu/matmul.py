"""The batch-invariant matmul beside cuBLAS, on Llama-3.1-8B's matrices.

`cublas` is the bare product with a separate weight array: no slicing of a stack, and no gate. `xla` is the whole op.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from benchmarks.gpu.ceilings import copy_bandwidth
from benchmarks.gpu.timing import Record, Timed, beside, indices, measure, normal
from pallas_kernels import load
from pallas_kernels.matmul.triton import xla_matmul


class Matrix(NamedTuple):
    outputs: int
    inputs: int
    role: str = "plain"  # or "gated", or "head"

    @property
    def settings(self) -> dict[str, Any]:
        gated, out_dtype = self.role == "gated", jnp.float32 if self.role == "head" else None
        return {"features": self.outputs // (1 + gated), "gated": gated, "out_dtype": out_dtype}

    @property
    def layers(self) -> int:
        """Enough that no weight is still in the L2 cache when its turn comes again."""
        return 1 if self.role == "head" else max(2, min(2**27 // (self.outputs * self.inputs), 32))

    def calls(self, tokens: int) -> int:
        return max(2, min(2**38 // (max(tokens, 256) * self.outputs * self.inputs), 32))


LLAMA_8B = {
    "qkv": Matrix(6144, 4096),
    "out": Matrix(4096, 4096),
    "gate and up": Matrix(28672, 4096, "gated"),
    "down": Matrix(4096, 14336),
    "head": Matrix(128256, 4096, "head"),
}


def stack(matrix: Matrix) -> Array:
    return normal((matrix.layers, matrix.outputs, matrix.inputs), seed=1, scale=matrix.inputs**-0.5)


def timed(op: Callable[..., Array], matrix: Matrix, x: Array, weights: Array) -> Timed:
    def call(weights: Array, rows: Array, variant: tuple[Array, Array]) -> Array:
        return op(variant[0], weights, variant[1], rows, **matrix.settings)

    # Each call has `x` as a parameter of its own, or XLA would merge its products with a stack of one layer.
    variants = [(x, layer) for layer in indices(matrix.calls(len(x)), matrix.layers)]
    return Timed(call, (weights, jnp.int32(len(x))), variants)


def run(record: Record) -> None:
    kernels, cases, work = load("triton"), {}, {}
    for role, matrix in LLAMA_8B.items():
        weights = stack(matrix)
        separate = [normal(weights.shape[1:], seed=seed, scale=matrix.inputs**-0.5) for seed in range(matrix.layers)]
        product = functools.partial(jnp.einsum, "tk,nk->tn", preferred_element_type=matrix.settings["out_dtype"])
        for tokens in (16, 256) if matrix.role == "head" else (16, 128, 512, 2048, 8192):
            name, x = f"{role} {matrix.outputs}x{matrix.inputs}, {tokens} rows", normal((tokens, matrix.inputs))
            cases[name] = {
                "triton": timed(kernels.matmul, matrix, x, weights),
                "cublas": Timed(product, (x,), [separate[i % matrix.layers] for i in range(matrix.calls(tokens))]),
                "xla": timed(xla_matmul, matrix, x, weights),
            }
            work[name] = tokens, matrix.outputs * matrix.inputs
    for name, times in measure(cases, record):
        (tokens, size), taken = work[name], times["triton"] / 1e6
        rates = {"tflops": 2 * tokens * size / taken / 1e12, "share_of_copy": 2 * size / taken / copy_bandwidth()}
        record(name, **beside(times), **rates)
