"""What the gateway itself costs, over a scripted replica. Calls go directly and through it in turn."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from statistics import median

import grpc
import psutil

from benchmarks.fleet.processes import Json, Node, Processes, percentiles
from jaxserve.api.grpc import inference_pb2 as pb
from jaxserve.api.grpc.inference_pb2_grpc import InferenceStub

CALLS, TOKENS = 1000, 200
STREAMS = (128, 512)  # the second are offered 20,000 chunks a second, which saturates a core
STEP_SECONDS = 0.025  # for the rate: each stream gets one token a step, so that every chunk is a write of its own
LIMITED = {"a": {"requests_per_minute": 10**9, "tokens_per_minute": 10**9, "concurrency": 10**6}}
KEY = (("authorization", "Bearer a"),)


async def measure(fleet: Processes) -> Json:
    direct = await Node(fleet, ["tests.fleet.drawn", "serve", "0"]).start()
    plain, limited = await fleet.gateway([direct]), await fleet.gateway([direct], fleet.redis, tiers=LIMITED)
    nodes = {"direct": direct, "gateway": plain, "gateway with limits in Redis": limited}
    paced = await fleet.gateway(
        [await Node(fleet, ["tests.fleet.drawn", "serve", str(STEP_SECONDS), "--max-num-seqs=512"]).start()],
        fleet.redis,
        tiers=LIMITED,
    )
    channels = {
        node: grpc.aio.insecure_channel(node.address, [("grpc.enable_http_proxy", 0)])
        for node in (*nodes.values(), paced)
    }
    stubs = {node: InferenceStub(channel) for node, channel in channels.items()}

    async def over_http(node: Node, tokens: int = 1, **body: int) -> None:
        body_ = {"prompt": "Name three rivers. " * 5, "max_tokens": tokens, "stream": True} | body
        async with fleet.http.post(f"{node.url}/v1/completions", json=body_, headers=dict(KEY)) as reply:
            assert (await reply.read()).endswith(b"[DONE]\n\n")

    async def over_grpc(node: Node, tokens: int = 1) -> None:
        request = pb.GenerateRequest(text="Name three rivers. " * 5, sampling={"max_tokens": tokens})
        assert len([reply async for reply in stubs[node].GenerateStream(request, metadata=KEY)]) == tokens

    async def latencies(call: Callable[[Node], Awaitable[None]], *names: str) -> dict[str, list[float]]:
        times: dict[str, list[float]] = {name: [] for name in names}
        for _ in range(CALLS):
            for name in names:
                began = time.perf_counter()
                await call(nodes[name])
                times[name].append(1000 * (time.perf_counter() - began))
        return times

    async def rate(call: Callable[[Node, int], Awaitable[None]], streams: int) -> float:
        before = sum(psutil.Process(paced.process.pid).cpu_times()[:2])
        await asyncio.gather(*(call(paced, TOKENS) for _ in range(streams)))
        return streams * TOKENS / (sum(psutil.Process(paced.process.pid).cpu_times()[:2]) - before)

    figures: Json = {}
    for api, call in (("http", over_http), ("grpc", over_grpc)):
        medians = {name: median(times) for name, times in (await latencies(call, *nodes)).items()}
        base = medians.pop("direct")
        figures[api] = {
            "direct, median ms": round(base, 2),
            "added ms": {n: round(m - base, 2) for n, m in medians.items()},
        }
        figures[api]["chunks per second of the gateway's CPU"] = {
            f"{streams} streams": round(median([await rate(call, streams) for _ in range(3)])) for streams in STREAMS
        }
    hits = await latencies(lambda node: over_http(node, 256, seed=1), *list(nodes)[1:])
    assert await limited.metric('jaxserve:response_cache_total{result="hit"') >= CALLS - 2
    await asyncio.gather(*(channel.close() for channel in channels.values()))
    return figures | {"cache hit of 256 tokens": {name: percentiles(times) for name, times in hits.items()}}
