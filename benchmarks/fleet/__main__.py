"""python -m benchmarks.fleet failures|fairness|prefixes|handover|overhead|overload [--model MODEL] [--output FILE]"""

import argparse
import asyncio
import json
from pathlib import Path

from benchmarks.fleet import caches, failures, load, overhead
from benchmarks.fleet.processes import Processes
from pallas_kernels.native.library import instruction_sets, thread_count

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


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fleet")
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output", type=Path, help="a JSON file, in which this part's figures are replaced")
    given = parser.parse_args()
    print(json.dumps(figures := asyncio.run(run(given.part, given.model)), indent=1))
    if given.output:
        others = json.loads(given.output.read_text()) if given.output.exists() else {}
        setting = {"model": given.model, "cpu": f"{thread_count()} cores, {instruction_sets()[-1]}"}
        given.output.write_text(json.dumps(others | setting | {given.part: figures}, indent=1) + "\n")


if __name__ == "__main__":
    main()
