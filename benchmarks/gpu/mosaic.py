"""Mosaic GPU attention beside the Triton kernel and cuDNN's dense attention, on the `attention` section's workloads.

Mosaic kernels are slow to trace, so all workloads share one pool of pages and three token buckets. Each of a graph's
calls has its own shuffle of the pool, and its plan is made beforehand, as the engine makes one for all of its layers.
"""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from benchmarks.gpu.attention import HEADS, KV_HEADS, MAX_CONTEXT, MAX_SEQUENCES, WORKLOADS, Workload, cudnn
from benchmarks.gpu.ceilings import copy_bandwidth
from benchmarks.gpu.timing import OPTIONS, Record, normal, seconds
from pallas_kernels import Kernels, RaggedBatch
from pallas_kernels.backends import mosaic, triton

HEAD_DIM, PAGE_SIZE, PAGES = 128, 128, 4096
CALLS = {16: 32, 512: 8, 8192: 8}  # per graph, by token bucket


def bucket(workload: Workload) -> int:
    return min(tokens for tokens in CALLS if tokens >= sum(workload.counts))


def batches(workload: Workload) -> list[RaggedBatch]:
    tokens = bucket(workload)
    spare = (0,) * (min(tokens, MAX_SEQUENCES) - len(workload.counts))
    starts, lengths = np.cumsum((0, *workload.counts, *spare)), np.array(workload.lengths + spare)
    held = np.arange(MAX_CONTEXT // PAGE_SIZE) * PAGE_SIZE < lengths[:, None]
    tables = np.zeros((CALLS[tokens], *held.shape), np.int32)
    for seed, table in enumerate(tables):
        table[held] = np.random.default_rng(seed).permutation(PAGES)[: held.sum()]
    return [RaggedBatch(*(jnp.asarray(a, jnp.int32) for a in (starts, lengths, table))) for table in tables]


def compile_timer(kernels: Kernels, cache: Array, like: Workload) -> Callable[[Workload], float]:
    """Returns what measures the seconds per call, for any workload in the bucket of `like`."""
    queries = normal((bucket(like), HEADS, HEAD_DIM))
    plan = jax.jit(functools.partial(kernels.plan_attention, tokens=len(queries), heads=HEADS, cache_shape=cache.shape))
    attend = jax.jit(functools.partial(kernels.attention, scale=HEAD_DIM**-0.5))

    def calls(queries: Array, cache: Array, plans: list[Any], zero: Array) -> Array:
        results = lax.optimization_barrier([attend(queries, cache, zero, each, window=zero) for each in plans])
        return jnp.stack([result[0, 0, 0] for result in results])

    zero = jnp.int32(0)  # the layer and the window are run-time values in the engine
    lowered: Any = jax.jit(calls).lower(queries, cache, [plan(batch) for batch in batches(like)], zero)
    program = lowered.compile(OPTIONS)

    def measure(workload: Workload) -> float:
        plans = [plan(batch) for batch in batches(workload)]
        return seconds(lambda: program(queries, cache, plans, zero)) / len(plans)

    return measure


def compile_cudnn(workload: Workload) -> Callable[[Workload], float]:
    measure = cudnn(workload, min(max(2**17 // sum(workload.lengths), 1), 32)).compile()
    return lambda _: measure()


def run(record: Record) -> None:
    contenders = {"mosaic": mosaic.load(), "triton": triton.load()}
    cache = normal((1, PAGES, KV_HEADS, 2, PAGE_SIZE, HEAD_DIM), seed=1)
    with ThreadPoolExecutor() as pool:
        examples = {bucket(workload): workload for workload in WORKLOADS.values()}
        timers = {
            tokens: {who: pool.submit(compile_timer, kernels, cache, like) for who, kernels in contenders.items()}
            for tokens, like in examples.items()
        }
        dense = {
            name: {"cudnn": pool.submit(compile_cudnn, workload)}
            for name, workload in WORKLOADS.items()
            if len(set(workload.lengths)) == 1 and workload.counts[0] in (1, workload.lengths[0])
        }
    record("copy of 2 GiB", gb_per_s=copy_bandwidth() / 1e9)
    for name, workload in WORKLOADS.items():
        times = {}
        for who, timer in (timers[bucket(workload)] | dense.get(name, {})).items():
            try:
                times[who] = timer.result()(workload)
            except Exception as error:
                record(f"{name}, {who}", error=repr(error)[:300])
        if taken := times.get("mosaic"):
            read = sum(workload.lengths) * KV_HEADS * 2 * HEAD_DIM * cache.itemsize
            record(
                name,
                **{f"{who}_us": time * 1e6 for who, time in times.items()},
                **{f"speed_vs_{who}": time / taken for who, time in times.items() if who != "mosaic"},
                tflops=workload.operations(HEAD_DIM) / taken / 1e12,
                share_of_copy=read / taken / copy_bandwidth(),
            )
