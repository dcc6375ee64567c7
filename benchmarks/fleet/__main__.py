"""python -m benchmarks.fleet failures|fairness|prefixes|handover|overhead|overload [--model MODEL] [--output FILE]"""

import asyncio

from benchmarks import parts
from benchmarks.fleet import caches, failures, load, overhead
from benchmarks.fleet.processes import Processes

PARTS = {
    "failures": failures.measure,
    "fairness": load.fairness,
    "overload": load.overload,
    "prefixes": caches.prefixes,
    "handover": caches.handover,
    "overhead": overhead.measure,
}


async def run(part: str, model: str) -> object:
    async with Processes(model) as fleet:
        return await PARTS[part](fleet)


if __name__ == "__main__":
    parts.main("benchmarks.fleet", PARTS, lambda part, model: asyncio.run(run(part, model)))
