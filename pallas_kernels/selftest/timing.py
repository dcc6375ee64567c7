"""Times calls on the device, and measures the ceilings that they are compared with."""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels import Unavailable
from pallas_kernels.native import ceilings as native
from pallas_kernels.selftest.cases import Call

CALLS = 8  # in one program, so that its dispatch is shared among them


class Ceilings(NamedTuple):
    bytes_per_second: float
    operations_per_second: float


def seconds(call: Callable[[], Any], duration: float = 0.01) -> float:
    """The median of three runs of about `duration`, each of calls queued back to back, after a warm-up."""

    def mean_of(count: int) -> float:
        started = time.perf_counter()
        for _ in range(count - 1):
            call()
        jax.block_until_ready(call())
        return (time.perf_counter() - started) / count

    mean_of(1)
    count = max(2, round(duration / mean_of(1)))
    return statistics.median(mean_of(count) for _ in range(3))


def trace_timed(call: Call) -> tuple[Any, Callable[[Any], float]]:
    """A program to compile, and what then takes it and measures the seconds per call."""
    layers = [jnp.int32(i % call.layers) for i in range(max(CALLS, call.layers))]
    function = jax.jit(call.function)

    def calls(state: Any, layers: list[Array], copies: list[Any]) -> Any:
        results = []
        for layer, arguments in zip(layers, copies, strict=True):  # or XLA would merge calls that are alike
            result, state = function(layer, state, *arguments)
            results.append(result)
        return state, [x[(0,) * x.ndim] for x in jax.tree.leaves(lax.optimization_barrier(results))]

    copies, state = [call.arguments] * len(layers), [jax.tree.map(jnp.copy, call.state)]

    def measure(program: Any) -> float:
        def advance() -> Any:
            state[0], results = program(state[0], layers, copies)
            return results

        return seconds(advance) / len(layers)

    return jax.jit(calls, donate_argnums=0).trace(state[0], layers, copies), measure


@functools.cache
def ceilings(dtype: np.dtype) -> Ceilings:
    """A CPU's reads and float32 multiply-adds; an accelerator's copy, read plus written, and XLA's large matmul."""
    on_cpu = jax.default_backend() == "cpu"
    if on_cpu:
        with contextlib.suppress(Unavailable):
            return Ceilings(native.read_bandwidth(passes=10), native.multiply_add_peak(passes=50))
    side = 2048 if on_cpu else 8192
    square = jax.random.normal(jax.random.key(0), (side, side), dtype)
    large = jnp.tile(square, (8, 1))
    multiply = jax.jit(functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST))
    return Ceilings(copy_bandwidth(large), 2 * side**3 / seconds(lambda: multiply(square, square), 0.03))


def copy_bandwidth(large: Array) -> float:
    """Bytes read plus written per second. XLA's elementwise kernel alone falls short of an H200's memory."""
    return 2 * large.nbytes / min(seconds(functools.partial(jax.jit(f), large), 0.03) for f in (jnp.copy, jnp.negative))
