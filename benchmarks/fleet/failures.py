"""200 streams of a real model on three replicas, undisturbed and then through each kind of failure."""

import asyncio
import random
import signal
import time
from collections.abc import Awaitable, Callable
from typing import Any

import aiohttp

from benchmarks.batch.prompts import prompt
from benchmarks.fleet.processes import Json, Node, Processes, Refused

STREAMS = 200
TOOL = {
    "name": "note",
    "parameters": {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]},
}
KINDS: list[Json] = [
    {"temperature": 0, "ignore_eos": True},
    {"top_p": 0.9, "logprobs": True, "top_logprobs": 2, "ignore_eos": True},
    {"n": 2, "presence_penalty": 0.8, "repetition_penalty": 1.2, "min_tokens": 24, "stop": ["the end"]},
    {"guided_regex": r"([a-z]{2,8} ){20}end\."},
    {"tools": [{"type": "function", "function": TOOL}], "tool_choice": "required"},
]


def body_of(number: int) -> Json:
    messages = [{"role": "user", "content": prompt(random.Random(number), 8)}]
    return {"messages": messages, "seed": number, "max_tokens": 64, "return_token_ids": True} | KINDS[number % 5]


def joined(chunks: list[Json]) -> dict[Any, list[Any]]:
    """All that the caller saw of each sample, without the boundaries between chunks."""
    seen: dict[Any, list[Any]] = {}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        delta, calls = choice["delta"], choice["delta"].get("tool_calls", ())
        parts = {
            "ids": choice["token_ids"],
            "text": delta.get("content", ""),
            "calls": "".join(
                c.get("id", "") + c["function"].get("name", "") + c["function"]["arguments"] for c in calls
            ),
            "scores": (choice["logprobs"] or {}).get("content", ()),
            "end": choice["finish_reason"] or "",
        }
        for name, part in parts.items():
            seen.setdefault((choice["index"], name), []).extend(part)
    return seen


async def measure(fleet: Processes) -> Json:
    replicas = [await fleet.replica("--grace-period=1", "--tool-call-parser=hermes") for _ in range(3)]
    flags = (fleet.redis, "--cache-ttl=0", "--max-queue-seconds=3600")
    gateway, doomed = [await fleet.gateway(replicas, *flags) for _ in range(2)]
    got: list[list[Json]] = []

    async def follow(number: int, way: list[Node]) -> None:
        body = body_of(number) | ({"idempotency_key": f"key {number}"} if len(way) > 1 else {})
        for node in way:
            rest = {"last_event_id": got[number][-1]["event_id"]} if got[number] else {}
            try:
                async for chunk in node.stream(body | rest, path="chat/completions"):
                    got[number].append(chunk)
                return
            except aiohttp.ClientError:
                if node is gateway:
                    raise

    async def run(disturb: Callable[[], Awaitable[None]], *first: Node) -> tuple[Json, list[Any]]:
        got[:] = [[] for _ in range(STREAMS)]
        began, before = time.monotonic(), await gateway.metric('jaxserve:routing_total{event="failover"')
        tasks = [asyncio.create_task(follow(number, [*first, gateway])) for number in range(STREAMS)]
        await after(1500)
        await disturb()
        running = sum(not task.done() for task in tasks)
        errors = [error for error in await asyncio.gather(*tasks, return_exceptions=True) if error]
        failovers = await gateway.metric('jaxserve:routing_total{event="failover"') - before
        figures: Json = {"seconds": round(time.monotonic() - began), "errors": len(errors), "failovers": int(failovers)}
        figures["streams still running after the last fault"] = running
        if errors:
            figures["first error"] = str(errors[0]) if isinstance(errors[0], Refused) else repr(errors[0])
        return figures, [joined(each) for each in got]

    async def after(chunks: int) -> None:
        while sum(map(len, got)) < chunks:
            await asyncio.sleep(0.05)

    async def kill_and_freeze() -> None:
        replicas[0].process.kill()
        await replicas[0].ended()
        await replicas[0].start()
        replicas[1].process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(7)
        replicas[1].process.send_signal(signal.SIGCONT)
        await asyncio.sleep(2)
        replicas[2].process.kill()
        await replicas[2].ended()
        await replicas[2].start()

    async def roll() -> None:
        for each in replicas:
            each.process.terminate()
            await each.ended()
            await each.start()

    async def lose_gateway() -> None:
        doomed.process.kill()

    figures, expected = await run(lambda: asyncio.sleep(0))
    results = {"undisturbed": figures}
    for name, *how in (
        ("kills and a freeze", kill_and_freeze),
        ("rolling restart", roll),
        ("lost gateway", lose_gateway, doomed),
    ):
        figures, seen = await run(*how)  # type: ignore[arg-type]
        results[name] = figures | {"equal streams": sum(a == b for a, b in zip(seen, expected, strict=True))}  # type: ignore[index]
    return results
