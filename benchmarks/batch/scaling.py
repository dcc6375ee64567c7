"""Time and peak memory of a job on a scripted back end, at two sizes."""

import json
import subprocess
import sys
from pathlib import Path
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

    figures: dict[str, Any] = {}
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
        for kind in ("jsonl", "parquet"):
            command = [sys.executable, "-c", SCRIPT, f"{folder}/{size}.{kind}", f"{folder}/out-{size}.{kind}"]
            rows, seconds, peak = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
            assert rows == size
            figures.setdefault(kind, {})[size] = {"seconds": round(seconds, 1), "peak MiB": round(peak, 1)}
    for sizes in figures.values():
        small, large = sizes.values()
        sizes["ratio"] = {name: round(large[name] / small[name], 2) for name in small}
    return figures
