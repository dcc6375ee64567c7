"""Compares a back end with the reference on the device at hand, and can time it."""

import dataclasses
import os
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import Kernels, load
from pallas_kernels.quantized.form import Scheme
from pallas_kernels.selftest import timing
from pallas_kernels.selftest.cases import Case, Sizes, all_cases

__all__ = ["Result", "Sizes", "check", "check_all"]

SCHEMES = (Scheme("int8", 32), Scheme("int4", 128, zeros=True), Scheme("fp8", 0, scales="float32"))


class Result(NamedTuple):
    op: str
    shape: str
    failure: str  # empty if it passed
    error: float | None = None  # the largest, as a share of the reference's largest value
    seconds: float | None = None
    roofline: float | None = None  # the least time that the device's measured ceilings allow, over `seconds`
    reference_seconds: float | None = None  # of one call, its dispatch included


def check_all(kernels: Kernels, dtype: Any, ops: Collection[str] | None = None) -> Iterator[Result]:
    """Every op at full size, timed, the products also quantized; then small, with what some families add."""
    full = _full_sizes(kernels, dtype)
    yield from check(kernels, dataclasses.replace(full, schemes=SCHEMES, adapter_rank=16), timed=True, ops=ops)
    small = {"hidden": 256, "mlp": 192, "expert_mlp": 192, "rows": (16,), "batches": (((1, 1100), (20, 23)),)}
    extras = {"window": 100, "soft_cap": 5.0, "sinks": True, "biases": True, "head_norms": True, "footprint": 0}
    for head_dim, activation, own in ((64, "clamped", {"experts"}), (256, "gelu", {"matmul", "rotary"})):
        sizes = dataclasses.replace(full, **small, **extras, head_dim=head_dim, activation=activation)  # type: ignore[arg-type]
        wanted = own | {"attention"}
        yield from check(kernels, sizes, ops=wanted & set(ops or wanted))
    if kernels.latent_attention:
        latent = {"kv_heads": 1, "head_dim": 576, "latent": 512, "latent_head_dim": 128, "groups": 8, "top_groups": 4}
        wanted = {"matmul", "rotary", "route", "attention"}
        yield from check(kernels, dataclasses.replace(full, **small, **latent), ops=wanted & set(ops or wanted))  # type: ignore[arg-type]


def _full_sizes(kernels: Kernels, dtype: Any) -> Sizes:
    """Large enough to fill the device: a small model's on a CPU, and elsewhere Llama-3.1-8B's with Qwen3's experts."""
    shared = {"dtype": jnp.dtype(dtype), "page_size": kernels.page_size, "footprint": 2**28, "top_k": 8}
    if jax.default_backend() == "cpu":
        model = {"hidden": 1024, "mlp": 4096, "heads": 16, "kv_heads": 8, "head_dim": 64, "vocabulary": 49_152}
        steps = {"rows": (1, 256), "batches": (((1, 1024),) * 16, ((512, 512),))}
        return Sizes(**shared, **model, **steps, experts=32, expert_mlp=512)  # type: ignore[arg-type]
    model = {"hidden": 4096, "mlp": 14_336, "heads": 32, "kv_heads": 8, "head_dim": 128, "vocabulary": 128_256}
    steps = {"rows": (16, 4096), "batches": (((1, 1024),) * 128, ((4096, 4096),))}
    return Sizes(**shared, **model, **steps, experts=128, expert_mlp=768)  # type: ignore[arg-type]


def check(
    kernels: Kernels, sizes: Sizes, *, timed: bool = False, ops: Collection[str] | None = None
) -> Iterator[Result]:
    """One result per case, of all ops or of `ops`. A kernel that raises is a failure like any other."""
    activations, reference = kernels.activation_dtype(sizes.dtype), load("reference")
    trials = [_Trial(case) for case in all_cases(sizes, activations) if ops is None or case.op in ops]
    # Tracing starts Triton's compiles, so it all comes first. Mosaic GPU is lowered in one thread only.
    for trial in trials:
        trial.attempt(trial.trace, kernels, reference, timed)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for trial in trials:
            trial.attempt(trial.compile, pool, dict(kernels.compiler_options))
    while trials:
        trial = trials.pop(0)
        trial.attempt(trial.compare, 4 * float(jnp.finfo(activations).eps) + 1e-4)
        if timed:
            trial.attempt(trial.time, activations)
        yield trial.result


class _Trial:
    """One case on its way. Its programs are ours, the reference's, and perhaps ours repeated for timing."""

    def __init__(self, case: Case) -> None:
        self.case, self.result = case, Result(case.op, case.shape, "")

    def attempt(self, stage: Callable[..., None], *arguments: Any) -> None:
        try:
            if not self.result.failure:
                stage(*arguments)
        except Exception as error:
            self.result = self.result._replace(failure=f"{type(error).__name__}: {' '.join(str(error).split()):.300}")

    def trace(self, kernels: Kernels, reference: Kernels, timed: bool) -> None:
        calls = [self.case.prepare(ops) for ops in (kernels, reference)]
        self.calls = [call._replace(arguments=jax.device_put(call.arguments)) for call in calls]
        self.programs = [jax.jit(c.function).trace(np.int32(0), c.state, *c.arguments) for c in self.calls]
        if timed:
            repeated, self.measure = timing.trace_timed(self.calls[0])
            self.programs.append(repeated)

    def compile(self, pool: ThreadPoolExecutor, options: dict[str, Any]) -> None:
        self.compiled = [pool.submit(traced.lower().compile, options) for traced in self.programs]

    def run(self, which: int) -> list[Any]:
        call, program = self.calls[which], self.compiled[which].result()
        return jax.block_until_ready(
            jax.tree.leaves(program(np.int32(call.layers - 1), call.state, *call.arguments)[0])
        )

    def compare(self, tolerance: float) -> None:
        error = _error(*jax.device_get([self.run(0), self.run(1)]))
        failure = "" if error <= tolerance + self.case.slack else f"it differs from the reference by {error:.2g}"
        self.result = self.result._replace(failure=failure, error=error)

    def time(self, activations: np.dtype) -> None:
        started = time.perf_counter()
        self.run(1)
        theirs = time.perf_counter() - started
        ours, most = self.measure(self.compiled[2].result()), timing.ceilings(activations)
        least = max(self.case.bytes / most.bytes_per_second, self.case.operations / most.operations_per_second)
        self.result = self.result._replace(seconds=ours, roofline=least / ours, reference_seconds=theirs)


def _error(ours: list[np.ndarray], theirs: list[np.ndarray]) -> float:
    """Integers are ids, so one that differs counts as wholly wrong. So does NaN."""
    errors = []
    for a, b in zip(ours, theirs, strict=True):
        if np.issubdtype(b.dtype, np.integer):
            errors.append(float((a != b).any()))
        else:
            a, b = a.astype(np.float32), b.astype(np.float32)
            errors.append(float(np.nan_to_num(np.abs(a - b).max() / np.abs(b).max(), nan=1.0)))
    return max(errors)
