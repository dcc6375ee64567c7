"""KV pages across real replicas: finding them by routing, and handing them over."""

import asyncio
import random
from statistics import median

from benchmarks.batch.prompts import prompt
from benchmarks.fleet.processes import Json, Node, Processes

TALKS, TURNS = 24, 5


async def prefixes(fleet: Processes) -> Json:
    replicas = [await fleet.replica() for _ in range(3)]

    async def talk(gateway: Node, salt: str, number: int) -> tuple[int, int]:
        draw, cached, read = random.Random(number), 0, 0
        messages = [{"role": "system", "content": "You are a patient guide to rivers, markets and gardens. Be brief."}]
        for _ in range(TURNS):
            await asyncio.sleep(draw.uniform(0, 2))
            messages.append({"role": "user", "content": prompt(draw, draw.randint(16, 64))})
            body = {"messages": messages, "max_tokens": 24, "seed": number, "cache_salt": salt}
            body["stream_options"] = {"include_usage": True}
            *chunks, last = [chunk async for chunk in gateway.stream(body, path="chat/completions")]
            messages.append(
                {"role": "assistant", "content": "".join(c["choices"][0]["delta"].get("content", "") for c in chunks)}
            )
            cached, read = (
                cached + last["usage"]["prompt_tokens_details"]["cached_tokens"],
                read + last["usage"]["prompt_tokens"],
            )
        return cached, read

    shares = {}
    for name, on in (("round-robin", False), ("by prefix", True)):
        gateways = [await fleet.gateway(replicas, "--cache-ttl=0", features={"prefix_routing": on}) for _ in range(2)]
        counts = await asyncio.gather(*(talk(gateways[number % 2], name, number) for number in range(TALKS)))
        shares[name] = round(sum(cached for cached, _ in counts) / sum(read for _, read in counts), 3)
    return {
        "share of prompt tokens that were cached": shares,
        "ratio": round(shares["by prefix"] / shares["round-robin"], 2),
    }


async def handover(fleet: Processes) -> Json:
    replicas, draw = [await fleet.replica(f"--kv-role={role}") for role in ("prefill", "decode")], random.Random(0)
    ways = {"handed over": True, "computed in place": False}
    gateways = {name: await fleet.gateway(replicas, features={"prefill_handover": on}) for name, on in ways.items()}
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(7):
        for name, gateway in gateways.items():
            times[name].append(
                await gateway.first_token({"prompt": draw.choices(range(256, 9999), k=1025), "max_tokens": 2})
            )
    medians = {name: round(median(each)) for name, each in times.items()}
    figures = {
        "first token of 1,025, ms": medians,
        "ratio": round(medians["handed over"] / medians["computed in place"], 3),
    }
    return figures | {"pages": await replicas[1].metric("jaxserve:handover_pages_total")}
