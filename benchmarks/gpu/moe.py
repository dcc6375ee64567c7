"""Mixture-of-experts dispatch beside `lax.ragged_dot` and torch's grouped matmul, with uniform random routing.

Every contender computes both products and the activation between them. Ours also gathers its rows and scatters its
results; the others are given sorted rows. `dispatch_us` is all of ours: route, sort, both products and combine.
"""

import functools
import importlib.util
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from benchmarks.gpu.ceilings import copy_bandwidth
from benchmarks.gpu.timing import Record, Timed, normal, seconds
from pallas_kernels.backends.triton import find_target
from pallas_kernels.moe import triton as ops
from pallas_kernels.moe.tiles import choose_tiles
from pallas_kernels.triton_support.target import Target

MODELS = {"Mixtral-8x7B": (8, 2, 4096, 14336), "Qwen3-30B-A3B": (128, 8, 2048, 768)}
TOKENS = (1, 64, 1024, 8192)
RAGGED_DOT_BYTES = 2**32  # XLA masks a copy of the rows per expert; past this size it is left out
ROWS_BY_OUTPUTS = lax.RaggedDotDimensionNumbers((((1,), (2,)), ((), ())), [0], [0])


class Routing(NamedTuple):
    logits: Array
    order: Array  # this and `spans` as `sort_by_expert` returns them
    spans: Array


class Case(NamedTuple):
    top_k: int
    x: Array
    gate_up: Array
    down: Array
    routings: list[Routing]


def routing(tokens: int, experts: int, top_k: int, seed: int) -> Routing:
    logits = np.random.default_rng(seed).standard_normal((tokens, experts), np.float32)
    choices = np.argsort(-logits, axis=1)[:, :top_k].ravel()
    counts = np.bincount(choices, minlength=experts)
    order, spans = np.argsort(choices, kind="stable"), np.stack([np.cumsum(counts) - counts, counts])
    return Routing(jnp.asarray(logits), jnp.asarray(order, jnp.int32), jnp.asarray(spans, jnp.int32))


def contenders(target: Target, case: Case) -> dict[str, Callable[[], Callable[[], float]]]:
    """Each compiles, and returns what measures its seconds per call."""
    top_k, x, gate_up, down, routings = case
    _, experts, hidden, intermediate = down.shape
    first, second = choose_tiles(target, len(x) * top_k, experts, x.itemsize)

    def products(x: Array, gate_up: Array, down: Array, routed: Routing) -> Array:
        activations = ops.grouped_matmul(target, x, gate_up, 0, routed.order, routed.spans, first, activation="silu")
        return ops.grouped_matmul(target, activations, down, 0, routed.order, routed.spans, second)

    def dispatch(x: Array, gate_up: Array, down: Array, routed: Routing) -> Array:
        choices, gates = ops.route(target, routed.logits, len(x), top_k=top_k)
        return ops.apply_experts(target, x, choices, gates, gate_up, down, 0, len(x))

    def ragged_dot(rows: Array, gate_up: Array, down: Array, routed: Routing) -> Array:
        gate, up = jnp.split(lax.ragged_dot_general(rows, gate_up[0], routed.spans[1], ROWS_BY_OUTPUTS), 2, axis=1)
        return lax.ragged_dot_general(jax.nn.silu(gate) * up, down[0], routed.spans[1], ROWS_BY_OUTPUTS)

    rows = normal((len(x) * top_k, hidden))
    found = {
        "triton": Timed(products, (x, gate_up, down), routings).compile,
        "dispatch": Timed(dispatch, (x, gate_up, down), routings).compile,
    }
    if experts * len(rows) * max(hidden, intermediate) * x.itemsize <= RAGGED_DOT_BYTES:
        found["ragged_dot"] = Timed(ragged_dot, (rows, gate_up, down), routings).compile
    if importlib.util.find_spec("torch"):
        found["torch"] = functools.partial(torch_grouped_mm, rows, case)
    return found


def torch_grouped_mm(sorted_rows: Array, case: Case) -> Callable[[], float]:
    import torch

    def measure() -> float:
        rows, gate_up, down = map(torch.from_dlpack, (sorted_rows, case.gate_up, case.down))
        group_ends = [torch.tensor(np.cumsum(np.asarray(r.spans)[1], dtype=np.int32)).cuda() for r in case.routings]

        def calls() -> None:
            for ends in group_ends:
                gate, up = torch._grouped_mm(rows, gate_up[0].mT, ends).chunk(2, dim=1)
                torch._grouped_mm(torch.nn.functional.silu(gate) * up, down[0].mT, ends)

        def replay() -> SimpleNamespace:
            graph.replay()
            return SimpleNamespace(block_until_ready=torch.cuda.synchronize)

        calls()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            calls()
        return seconds(replay) / len(group_ends)

    return measure


def run(record: Record) -> None:
    target, cases = find_target(), {}
    for model, (experts, top_k, hidden, intermediate) in MODELS.items():
        gate_up = normal((1, experts, 2 * intermediate, hidden), seed=1, scale=hidden**-0.5)
        down = normal((1, experts, hidden, intermediate), seed=2, scale=intermediate**-0.5)
        for tokens in TOKENS:
            routings = [routing(tokens, experts, top_k, seed) for seed in range(8 if tokens < 1024 else 2)]
            cases[f"{model}, {tokens} tokens"] = Case(top_k, normal((tokens, hidden)), gate_up, down, routings)
    with ThreadPoolExecutor() as pool:
        timers = {
            name: {who: pool.submit(build) for who, build in contenders(target, case).items()}
            for name, case in cases.items()
        }
    record("copy of 2 GiB", gb_per_s=copy_bandwidth() / 1e9)
    for name, case in cases.items():
        times = {}
        for who, timer in timers[name].items():
            try:
                times[who] = timer.result()()
            except Exception as error:
                record(f"{name}, {who}", error=repr(error)[:300])
        if taken := times.get("triton"):
            per_expert = (case.gate_up.size + case.down.size) // case.down.shape[1]
            active = np.mean([np.count_nonzero(np.asarray(routed.spans)[1]) for routed in case.routings])
            record(
                name,
                **{f"{who}_us": time * 1e6 for who, time in times.items()},
                **{f"speed_vs_{who}": times[who] / taken for who in ("ragged_dot", "torch") if who in times},
                tflops=2 * len(case.x) * case.top_k * per_expert / taken / 1e12,
                share_of_copy=float(active * per_expert * case.down.itemsize / taken / copy_bandwidth()),
            )
