"""Times device work: several calls in one CUDA graph, replayed, so that the gaps between kernels count."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.sampling.noise import mix
from pallas_kernels.selftest.timing import seconds

Record = Callable[..., None]
Timer = Callable[[], float]  # measures the seconds per call
# Matmuls go to cuBLAS with its own choice of kernel and are not merged, and even a short program becomes a graph.
OPTIONS: dict[str, Any] = {
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_autotune_level": 0,
    "xla_gpu_dot_merger_threshold_mb": 0,
    "xla_gpu_graph_min_graph_size": 1,
}


@dataclass
class Timed:
    """`function(*arguments, variant)`, called once per variant. Variants should differ, and outgrow the L2 cache."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    variants: Sequence[Any]
    like: Any = None  # calls with an equal value here have equal shapes, and share one program

    def trace(self) -> Any:
        function = jax.jit(self.function)

        def calls(arguments: tuple[Any, ...], variants: Sequence[Any]) -> Array:
            results = lax.optimization_barrier([function(*arguments, variant) for variant in variants])
            return jnp.stack([x[(0,) * x.ndim].astype(jnp.float32) for x in jax.tree.leaves(results)])

        return jax.jit(calls).trace(self.arguments, self.variants)

    def seconds(self, program: Any) -> float:
        return seconds(lambda: program(self.arguments, self.variants)) / len(self.variants)


def torch_seconds(calls: Sequence[Callable[[], Any]]) -> float:
    import torch

    def replay() -> SimpleNamespace:
        graph.replay()
        return SimpleNamespace(block_until_ready=torch.cuda.synchronize)

    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    return seconds(replay) / len(calls)


def compile_all(tracers: Mapping[Any, Callable[[], Any]], options: dict[str, Any]) -> dict[Any, Future[Any]]:
    """Tracing starts Triton's compiles, so it all comes first. Mosaic GPU is lowered in one thread only."""
    with ThreadPoolExecutor(1) as in_turn, ThreadPoolExecutor() as pool:
        traced = {key: in_turn.submit(trace) for key, trace in tracers.items()}
        lowered = {key: in_turn.submit(lambda t: t.result().lower(), t) for key, t in traced.items()}
        return {key: pool.submit(lambda t: t.result().compile(options), t) for key, t in lowered.items()}


def measure(cases: Mapping[str, Mapping[str, Timed | Timer]], record: Record) -> Iterator[tuple[str, dict[str, float]]]:
    """Compiles every case's contenders, then yields their microseconds. A failure is recorded and left out."""
    tracers = {t.like or id(t): t.trace for case in cases.values() for t in case.values() if isinstance(t, Timed)}
    compiled = compile_all(tracers, OPTIONS)
    for name, contenders in cases.items():
        times = {}
        for who, t in contenders.items():
            try:
                times[who] = 1e6 * (t.seconds(compiled[t.like or id(t)].result()) if isinstance(t, Timed) else t())
            except Exception as error:
                record(f"{name}, {who}", error=repr(error)[:300])
        if "triton" in times:
            yield name, times
        else:
            record(name, **{f"{who}_us": time for who, time in times.items()})


def beside(times: dict[str, float]) -> dict[str, float]:
    """Every contender's time, and the Triton kernel's speed as a multiple of theirs."""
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
