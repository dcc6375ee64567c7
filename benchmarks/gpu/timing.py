"""Times device work: several calls in one CUDA graph, replayed, so that the gaps between kernels count."""

import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.sampling.noise import mix
from pallas_kernels.selftest.timing import seconds

Record = Callable[..., None]
# Matmuls go to cuBLAS with its own choice of kernel, and even a short program becomes a graph.
OPTIONS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0, "xla_gpu_graph_min_graph_size": 1}


@dataclass
class Timed:
    """`function(*arguments, variant)`, called once per variant. Variants should differ, and outgrow the L2 cache."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    variants: Sequence[Any]
    options: dict[str, Any] = field(default_factory=lambda: OPTIONS)

    def compile(self) -> Callable[[], float]:
        """Returns what measures the seconds per call."""
        function = jax.jit(self.function)

        def calls(arguments: tuple[Any, ...], variants: Sequence[Any]) -> Array:
            results = lax.optimization_barrier([function(*arguments, variant) for variant in variants])
            return jnp.stack([x[(0,) * x.ndim].astype(jnp.float32) for x in jax.tree.leaves(results)])

        program = jax.jit(calls).lower(self.arguments, self.variants).compile(self.options)
        jax.block_until_ready(program(self.arguments, self.variants))  # loads the kernels and records the graph
        return lambda: seconds(lambda: program(self.arguments, self.variants)) / len(self.variants)


def measure(cases: dict[str, dict[str, Timed]], record: Record) -> Iterator[tuple[str, dict[str, float]]]:
    """Compiles every case's contenders at once, then yields their microseconds. A failure is recorded and left out."""
    with ThreadPoolExecutor() as pool:
        compiled = {name: {who: pool.submit(t.compile) for who, t in case.items()} for name, case in cases.items()}
    for name, contenders in compiled.items():
        times = {}
        for who, future in contenders.items():
            try:
                times[who] = future.result()() * 1e6
            except Exception as error:
                record(f"{name}, {who}", error=repr(error)[:300])
        if "triton" in times:
            yield name, times


def beside(times: dict[str, float]) -> dict[str, float]:
    """Every contender's time, and our speed as a multiple of theirs."""
    ratios = {f"speed_vs_{who}": time / times["triton"] for who, time in times.items() if who != "triton"}
    return {f"{who}_us": time for who, time in times.items()} | ratios


@functools.partial(jax.jit, static_argnums=(0, 1))
def normal(shape: tuple[int, ...], dtype: Any = jnp.bfloat16, seed: int = 0, scale: float = 1.0) -> Array:
    """Normal numbers from a hash of their index: quick to compile, and a longer array starts with a shorter one."""
    bits = mix(jnp.uint32(seed) + 1)
    for axis in range(len(shape)):
        bits = mix(bits + lax.broadcasted_iota(jnp.uint32, shape, axis))
    radius = jnp.sqrt(-2 * jnp.log(((bits >> 16) + 0.5) / 65536))
    return (scale * radius * jnp.cos((bits & 0xFFFF) * (2 * jnp.pi / 65536))).astype(dtype)


def indices(count: int, modulus: int) -> list[Array]:
    """Layer indices on the device, for use as variants."""
    return [jax.device_put(jnp.int32(i % modulus)) for i in range(count)]
