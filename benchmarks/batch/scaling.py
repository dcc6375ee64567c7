"""Time and peak memory of a job on a scripted back end, at two sizes.

A shared host's speed drifts, so the small job runs ten times on one core while the large one runs on another.
"""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean
from typing import Any

SIZES = (100_000, 1_000_000)
SCRIPT = """
import dataclasses, json, sys, time
from tests.batch.jobs import INFO, Seeded, run
began = time.perf_counter()
status = run(*sys.argv[1:], Seeded(remember=False, info=dataclasses.replace(INFO, max_num_seqs=64)))
peak = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(json.dumps([status.done - status.errors, time.perf_counter() - began, peak / 1024]))
"""


def measure(model: str, folder: Path) -> dict[str, Any]:
    import pyarrow.json
    import pyarrow.parquet

    for size in SIZES:
        with (folder / f"{size}.jsonl").open("w") as file:
            for index in range(size):
                row = {
                    "id": f"r{index}",
                    "prompt": f"Say something about the number {index * 7919 % size}.",
                    "k": index,
                }
                file.write(json.dumps(row) + "\n")
        pyarrow.parquet.write_table(pyarrow.json.read_json(file.name), folder / f"{size}.parquet")

    def run(kind: str, size: int) -> dict[str, float]:
        runs = []
        for number in range(max(SIZES) // size):
            paths = f"{folder}/{size}.{kind}", f"{folder}/out-{size}-{number}.{kind}"
            rows, *figures = json.loads(subprocess.check_output([sys.executable, "-c", SCRIPT, *paths]))
            assert rows == size
            runs.append(figures)
        return {
            "seconds": round(mean(each[0] for each in runs), 1),
            "peak MiB": round(max(each[1] for each in runs), 1),
        }

    figures = {}
    for kind in ("jsonl", "parquet"):
        with ThreadPoolExecutor() as pool:
            small, large = pool.map(run, [kind] * 2, SIZES)
        ratio = {name: round(large[name] / small[name], 2) for name in small}
        figures[kind] = {SIZES[0]: small, SIZES[1]: large, "ratio": ratio}
    return figures
