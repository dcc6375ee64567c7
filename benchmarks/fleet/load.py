"""One real replica under more than it can serve: what each tenant gets, and what the refused are told."""

import asyncio
import contextlib
import random
import time
from collections import Counter
from collections.abc import AsyncIterator

import psutil

from benchmarks.batch.prompts import prompt
from benchmarks.fleet.processes import Json, Node, Processes, Refused, percentiles

SLOTS, SECONDS, WINDOW = 16, 60, 10
_draw = random.Random(0)


def request(words: int = 32, tokens: int = 32) -> Json:
    return {"prompt": prompt(_draw, words), "max_tokens": tokens, "ignore_eos": True}


@contextlib.asynccontextmanager
async def callers(gateway: Node, key: str, count: int, served: Counter[str], *shape: int) -> AsyncIterator[None]:
    """Each sends its next request when the last has ended."""

    async def call() -> None:
        while True:
            counted, body = 0, request(*shape) | {"stream_options": {"continuous_usage_stats": True}}
            try:
                async for chunk in gateway.stream(body, key):
                    served[key] += chunk["usage"]["total_tokens"] - counted
                    counted = chunk["usage"]["total_tokens"]
                served["requests"] += 1
            except Refused:
                await asyncio.sleep(0.5)

    tasks = [asyncio.create_task(call()) for _ in range(count)]
    yield
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


async def fairness(fleet: Processes) -> Json:
    replica, weights = await fleet.replica(f"--max-num-seqs={SLOTS}"), {"a": 1, "b": 2, "c": 5}
    tiers = {name: {"weight": weight} for name, weight in (weights | {"quiet": 1}).items()}
    gateway, served = await fleet.gateway([replica], fleet.redis, tiers=tiers), Counter[str]()

    async def quiet() -> dict[str, float]:
        times = []
        for _ in range(100):
            await asyncio.sleep(_draw.uniform(0.1, 0.3))
            times.append(await gateway.first_token(request(tokens=4), "quiet"))
        return percentiles(times)

    idle = await quiet()
    async with callers(gateway, "a", 100, served):
        await asyncio.sleep(5)
        began, before = time.monotonic(), await replica.metric("jaxserve:steps_total")
        flooded = await quiet()
        step = 1000 * (time.monotonic() - began) / (await replica.metric("jaxserve:steps_total") - before)
    async with (
        callers(gateway, "a", 60, served),
        callers(gateway, "b", 20, served, 128, 8),
        callers(gateway, "c", 20, served, 8, 64),
    ):
        await asyncio.sleep(10)
        served.clear()
        await asyncio.sleep(SECONDS)
        total = sum(served[name] for name in weights)
        shares = {
            name: round(served[name] / total / (weight / sum(weights.values())), 3) for name, weight in weights.items()
        }
    latency = {"idle": idle, "beside a flood": flooded, "mean step ms": round(step, 1)}
    return latency | {"bound ms": round(2 * idle["p95 ms"] + 3 * step), "share of tokens over share of weight": shares}


async def overload(fleet: Processes) -> Json:
    replica = await fleet.replica(f"--max-num-seqs={SLOTS}")
    gateway, served = (
        await fleet.gateway([replica], fleet.redis, "--max-queue-seconds=2", "--max-queue=32"),
        Counter[str](),
    )
    async with callers(gateway, "", 2 * SLOTS, served):
        await asyncio.sleep(10)
        served.clear()
        await asyncio.sleep(30)
        capacity = served["requests"] / 30
    finished, statuses = Counter[int](), Counter[str]()
    refusals, waits, memory = list[float](), list[float](), list[int]()

    async def arrive() -> None:
        sent = time.perf_counter()
        try:
            waits.append(await gateway.first_token(request()))
            finished[int((time.perf_counter() - began) // WINDOW)] += 1
        except Refused as refusal:
            refusals.append(1000 * (time.perf_counter() - sent))
            statuses[f"{refusal.status} with{'out' * (not refusal.retry_after)} Retry-After"] += 1

    async with asyncio.TaskGroup() as group:
        due = began = time.perf_counter()
        while (due := due + _draw.expovariate(10 * capacity)) < began + SECONDS + WINDOW:
            await asyncio.sleep(due - time.perf_counter())
            group.create_task(arrive())
            if due > began + WINDOW * (len(memory) + 0.9):
                memory.append(round(psutil.Process(gateway.process.pid).memory_info().rss / 1e6))
    return {
        "capacity, requests/s": round(capacity, 2),
        "finished over capacity, per 10 s": [
            round(finished[i] / WINDOW / capacity, 2) for i in range(1, SECONDS // WINDOW + 1)
        ],
        "first token of those admitted": percentiles(waits),
        "refusals": dict(statuses) | percentiles(refusals),
        "gateway's MB, per 10 s": memory,
    }
