"""Compares a back end with the reference on the device at hand, and can time it."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import Kernels, load
from pallas_kernels.selftest import timing
from pallas_kernels.selftest.cases import Call, Case, Sizes, cases

__all__ = ["Result", "Sizes", "check", "standard_sizes"]


class Result(NamedTuple):
    op: str
    shape: str
    failure: str  # empty if it passed
    error: float | None = None  # the largest, as a share of the reference's largest value
    seconds: float | None = None
    roofline: float | None = None  # the least time that the device's measured ceilings allow, over `seconds`


def standard_sizes(kernels: Kernels, dtype: Any) -> Sizes:
    """Large enough to fill the device: a small model's on a CPU, and elsewhere Llama-3.1-8B's with Qwen3's experts."""
    shared = {"dtype": jnp.dtype(dtype), "page_size": kernels.page_size, "footprint": 2**28, "top_k": 8}
    if jax.default_backend() == "cpu":
        model = {"hidden": 1024, "mlp": 4096, "heads": 16, "kv_heads": 8, "head_dim": 64, "vocabulary": 49_152}
        steps = {"rows": (1, 256), "batches": (((1, 1024),) * 16, ((512, 512),))}
        return Sizes(**shared, **model, **steps, experts=32, expert_mlp=512)  # type: ignore[arg-type]
    model = {"hidden": 4096, "mlp": 14_336, "heads": 32, "kv_heads": 8, "head_dim": 128, "vocabulary": 128_256}
    steps = {"rows": (16, 4096), "batches": (((1, 1024),) * 128, ((4096, 4096),))}
    return Sizes(**shared, **model, **steps, experts=128, expert_mlp=768)  # type: ignore[arg-type]


def check(kernels: Kernels, sizes: Sizes, *, timed: bool = False) -> Iterator[Result]:
    """One result per case. A kernel that raises is a failure like any other."""
    activations, reference = kernels.activation_dtype(sizes.dtype), load("reference")
    tolerance = 4 * float(jnp.finfo(activations).eps) + 1e-4

    def begin(case: Case, pool: ThreadPoolExecutor) -> Callable[[], Result]:
        """Only compiling is left to other threads: Mosaic GPU must not be lowered in two at once."""
        ours, theirs = case.prepare(kernels), case.prepare(reference)
        programs = [pool.submit(_lower(call).compile) for call in (ours, theirs)]
        if timed:
            lowered, measure = timing.lower_timed(ours)
            programs.append(pool.submit(lowered.compile))

        def finish() -> Result:
            error = _error(*(_run(p.result(), call) for p, call in zip(programs, (ours, theirs), strict=False)))
            failure = "" if error <= tolerance else f"it differs from the reference by {error:.2g}"
            if not timed:
                return Result(case.op, case.shape, failure, error)
            taken, most = measure(programs[2].result()), timing.ceilings(activations)
            least = max(case.bytes / most.bytes_per_second, case.operations / most.operations_per_second)
            return Result(case.op, case.shape, failure, error, taken, least / taken)

        return finish

    def guarded(case: Case, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            return Result(case.op, case.shape, f"{type(error).__name__}: {' '.join(str(error).split()):.300}")

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        begun = [(case, guarded(case, begin, case, pool)) for case in cases(sizes, activations)]
    while begun:
        case, rest = begun.pop(0)
        yield rest if isinstance(rest, Result) else guarded(case, rest)


def _lower(call: Call) -> Any:
    return jax.jit(call.function).lower(np.int32(0), call.state, *call.arguments)


def _run(program: Any, call: Call) -> list[np.ndarray]:
    return jax.device_get(jax.tree.leaves(program(np.int32(call.layers - 1), call.state, *call.arguments)[0]))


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
