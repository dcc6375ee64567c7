"""Llama-3.1-8B's 32 layers and head from the kernels alone, with random weights, under several ways of launching."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from benchmarks.gpu import attention
from benchmarks.gpu.ceilings import copy_bandwidth
from benchmarks.gpu.matmul import LLAMA_8B
from benchmarks.gpu.timing import Record, normal, seconds
from pallas_kernels import Kernels, RaggedBatch, load

LAYERS, HIDDEN, HEAD_DIM, CACHED_TOKENS = 32, 4096, 128, 196_608
IN_GRAPHS = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE"
LAUNCHES: dict[str, tuple[bool, dict[str, Any]]] = {  # whether the scan is unrolled, and XLA's options
    "unrolled": (True, {}),
    "scan": (False, {}),
    "scan in one graph": (False, {"xla_gpu_enable_command_buffer": IN_GRAPHS}),
    "scan unrolled by the graph": (
        False,
        {"xla_gpu_enable_command_buffer": IN_GRAPHS, "xla_gpu_command_buffer_unroll_loops": True},
    ),
    "scan without graphs": (False, {"xla_gpu_graph_min_graph_size": 10**6}),
}
WORKLOADS = {
    "decode 1 x 256": attention.uniform(1, 1, 256),
    "decode 1 x 1024": attention.uniform(1, 1, 1024),
    "decode 64 x 1024": attention.uniform(64, 1, 1024),
    "decode 256 x 512": attention.uniform(256, 1, 512),
    "decode 512 x 320": attention.uniform(512, 1, 320),
    "prefill 8 x 1024": attention.uniform(8, 1024, 1024),
}


def step(kernels: Kernels, unroll: bool, cache: Array, weights: dict[str, Array], x: Array, batch: RaggedBatch) -> Any:
    tokens, rows, page_size = len(x), batch.query_starts[-1], cache.shape[4]
    row = jnp.arange(tokens)
    sequence = (batch.query_starts[1:-1] <= row[:, None]).sum(axis=1)
    position = batch.kv_lengths[sequence] - batch.query_starts[sequence + 1] + row
    destinations = batch.page_table[sequence, position // page_size] * page_size + position % page_size
    angles = position[:, None] * 500000.0 ** (-jnp.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    rotation = jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=1)
    plan = kernels.plan_attention(batch, tokens=tokens, heads=attention.HEADS, cache_shape=cache.shape)

    def project(role: str, x: Array, layer: Array | int, rows: Array = rows) -> Array:
        return kernels.matmul(x, weights[role], layer, rows, **LLAMA_8B[role].settings)

    def block(carry: tuple[Array, Array, Array], layer: Array) -> tuple[Any, None]:
        x, residual, cache = carry
        x, residual = kernels.rms_norm(x, residual, weights["norm"], layer, rows, eps=1e-5)
        queries, cache = kernels.rotate_and_store(project("qkv", x, layer), rotation, cache, layer, destinations, rows)
        x = kernels.attention(queries, cache, layer, plan, scale=HEAD_DIM**-0.5).reshape(tokens, -1)
        x, residual = kernels.rms_norm(project("out", x, layer), residual, weights["norm"], layer, rows, eps=1e-5)
        return (project("down", project("gate and up", x, layer), layer), residual, cache), None

    (x, residual, cache), _ = lax.scan(block, (x, jnp.zeros_like(x), cache), jnp.arange(LAYERS), unroll=unroll)
    last, count = batch.query_starts[1:] - 1, (batch.kv_lengths > 0).sum()
    x, _ = kernels.rms_norm(x[last], residual[last], weights["norm"], 0, count, eps=1e-5)
    off, keys = jnp.zeros(len(x)), jnp.zeros((len(x), 2), jnp.uint32)
    return cache, kernels.sample(project("head", x, 0, count), count, off, off.astype(jnp.int32), off + 1, off, keys)[0]


def run(record: Record) -> None:
    kernels = load("triton")
    weights = {
        role: normal((1 if role == "head" else LAYERS, m.outputs, m.inputs), seed=1, scale=m.inputs**-0.5)
        for role, m in LLAMA_8B.items()
    }
    streamed = sum(weight.nbytes for weight in weights.values())
    weights["norm"] = jnp.ones((LAYERS, HIDDEN))
    pages = CACHED_TOKENS // kernels.page_size
    cache = normal((LAYERS, pages, attention.KV_HEADS, 2, kernels.page_size, HEAD_DIM))
    inputs = {
        name: (weights, normal((workload.tokens, HIDDEN)), attention.batch_of(workload, kernels.page_size, pages))
        for name, workload in WORKLOADS.items()
    }
    steps = {unroll: jax.jit(functools.partial(step, kernels, unroll), donate_argnums=0) for unroll in (False, True)}

    def build(name: str, launch: str) -> Any:
        unroll, options = LAUNCHES[launch]
        return steps[unroll].lower(cache, *inputs[name]).compile(options or None)

    def advance(program: Callable[..., Any], name: str) -> Array:
        nonlocal cache
        cache, tokens = program(cache, *inputs[name])
        return tokens

    cases = [("decode 1 x 1024", launch) for launch in LAUNCHES] + [(name, "unrolled") for name in WORKLOADS]
    with ThreadPoolExecutor() as pool:
        programs = {case: pool.submit(build, *case) for case in dict.fromkeys(cases)}
    for (name, launch), future in programs.items():
        try:
            program, workload = future.result(), WORKLOADS[name]
            taken = seconds(functools.partial(advance, program, name), 0.1)
        except Exception as error:
            record(f"{name}, {launch}", error=repr(error)[:300])
            continue
        read = streamed + sum(workload.lengths) * cache.nbytes // CACHED_TOKENS
        record(
            f"{name}, {launch}",
            ms=taken * 1e3,
            tokens_per_s=sum(workload.counts) / taken,
            share_of_copy=read / taken / copy_bandwidth(),
            scratch_mb=program.memory_analysis().temp_size_in_bytes / 1e6,
        )
