"""Ragged paged attention in Triton and Mosaic GPU, beside the dense attention of cuDNN and of torch.

All workloads share one pool of pages and three token buckets. Each of a graph's calls has its own shuffle of the pool,
and its plan is made beforehand, as the engine makes one for all of its layers.
"""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.gpu.ceilings import copy_bandwidth
from benchmarks.gpu.timing import Record, Timed, Timer, beside, measure, normal, torch_seconds
from benchmarks.gpu.workloads import HEADS, KV_HEADS, WORKLOADS, Workload, batch_of
from pallas_kernels import Kernels, load

HEAD_DIM, PAGE_SIZE, PAGES = 128, 128, 4096
CALLS = {16: 32, 512: 8, 8192: 8}  # per graph, by token bucket


@functools.cache
def planner(kernels: Kernels, tokens: int, cache_shape: tuple[int, ...]) -> Callable[..., Any]:
    return jax.jit(functools.partial(kernels.plan_attention, tokens=tokens, heads=HEADS, cache_shape=cache_shape))


def paged(kernels: Kernels, cache: Array, workload: Workload) -> Timed:
    def attend(queries: Array, cache: Array, zero: Array, plan: Any) -> Array:
        return kernels.attention(queries, cache, zero, plan, scale=HEAD_DIM**-0.5, window=zero)

    tokens = min(tokens for tokens in CALLS if tokens >= sum(workload.counts))
    plan = planner(kernels, tokens, cache.shape)
    plans = [plan(batch_of(workload, PAGE_SIZE, PAGES, tokens, seed)) for seed in range(CALLS[tokens])]
    return Timed(attend, (normal((tokens, HEADS, HEAD_DIM)), cache, jnp.int32(0)), plans, like=(kernels.name, tokens))


def dense(workload: Workload) -> dict[str, Timed | Timer]:
    sequences, count, length = len(workload.counts), workload.counts[0], workload.lengths[0]
    copies = min(max(2**17 // (sequences * length), 1), 32)  # enough to outgrow the L2 cache
    pairs = [[normal((sequences, length, KV_HEADS, HEAD_DIM), seed=2 * i + j) for j in (0, 1)] for i in range(copies)]
    queries = normal((sequences, count, HEADS, HEAD_DIM))
    variants = [(queries, *pairs[i % copies]) for i in range(max(copies, 4))]

    def cudnn(variant: Any) -> Array:
        return jax.nn.dot_product_attention(*variant, is_causal=count > 1, implementation="cudnn")

    def sdpa() -> float:
        import torch

        attend = functools.partial(
            torch.nn.functional.scaled_dot_product_attention, is_causal=count > 1, enable_gqa=True
        )
        tensors = [[torch.from_dlpack(x).transpose(1, 2) for x in variant] for variant in variants]
        return torch_seconds([functools.partial(attend, *three) for three in tensors])

    return {"cudnn": Timed(cudnn, (), variants)} | ({"torch": sdpa} if importlib.util.find_spec("torch") else {})


def run(record: Record, names: tuple[str, ...] = ("triton",)) -> None:
    """The dense baselines are left out when there are two back ends."""
    back_ends = [load(name) for name in names]
    cache, cases = normal((1, PAGES, KV_HEADS, 2, PAGE_SIZE, HEAD_DIM), seed=1), {}
    for name, workload in WORKLOADS.items():
        is_dense = len(set(workload.lengths)) == 1 and workload.counts[0] in (1, workload.lengths[0])
        cases[name] = {k.name: paged(k, cache, workload) for k in back_ends} | (
            dense(workload) if is_dense and len(names) == 1 else {}
        )
    for name, times in measure(cases, record):
        workload, rates = WORKLOADS[name], {}
        read = sum(workload.lengths) * KV_HEADS * 2 * HEAD_DIM * cache.itemsize
        for who in times.keys() & {"triton", "mosaic"}:
            rates[f"{who}_tflops"] = workload.operations(HEAD_DIM) / times[who] / 1e6
            rates[f"{who}_share_of_copy"] = read / times[who] * 1e6 / copy_bandwidth()
        record(name, **beside(times), **dict(sorted(rates.items())))


def mosaic(record: Record) -> None:
    run(record, ("triton", "mosaic"))
