"""`jaxserve batch` beside a script that calls `LLM.generate` on the same rows. They take turns, each a new process."""

import json
import re
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.batch.prompts import write_rows

ROWS, ROUNDS = 384, 3
SCRIPT = """
import json, sys, time
from jaxserve import LLM, SamplingParams
rows = [json.loads(line) for line in open(sys.argv[2])]
params = [SamplingParams(max_tokens=row["max_tokens"], seed=row["seed"], temperature=0.7) for row in rows]
with LLM(sys.argv[1]) as llm:
    began = time.perf_counter()
    outputs = llm.generate([row["prompt"] for row in rows], params)
    print(json.dumps([time.perf_counter() - began, [output.outputs[0].text for output in outputs]]))
"""


def timed(*arguments: Any) -> tuple[float, subprocess.CompletedProcess[str]]:
    began = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, check=True)
    return time.perf_counter() - began, done


def measure(model: str, folder: Path) -> dict[str, Any]:
    write_rows(folder / "warm.jsonl", 2)
    timed("-c", SCRIPT, model, folder / "warm.jsonl")  # fills the restart cache
    write_rows(source := folder / "in.jsonl", ROWS)
    rounds = []
    for number in range(ROUNDS):
        whole, done = timed("-c", SCRIPT, model, source)
        generating, texts = json.loads(done.stdout)
        job_whole, done = timed("-m", "jaxserve", "batch", model, source, output := folder / f"{number}.jsonl")
        assert [json.loads(line)["text"] for line in output.read_text().splitlines()] == texts
        (running,) = re.findall(r"Ran .* in ([\d.]+) s", done.stderr)
        rounds.append({"generate": [generating, whole], "batch": [float(running), job_whole]})
    ratios = [median(each["generate"][i] / each["batch"][i] for each in rounds) for i in (0, 1)]
    seconds = [{name: [round(value, 1) for value in pair] for name, pair in each.items()} for each in rounds]
    return {
        "rows": ROWS,
        "ratio once loaded": round(ratios[0], 3),
        "ratio of the whole process": round(ratios[1], 3),
    } | {"seconds once loaded, and in all": seconds}
