"""Time to the first token of interactive requests: on an idle server, and while a job saturates it."""

import contextlib
import json
import random
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import quantiles
from typing import Any

import httpx

from benchmarks import servers
from benchmarks.batch.prompts import prompt, write_rows
from jaxserve import Client, SamplingParams

REQUESTS, WORDS, PAUSE = 100, 56, 0.3
SETTLE_SECONDS, STEP_SECONDS = 10, 10


def first_tokens(client: Client, draw: random.Random, count: int = REQUESTS) -> dict[str, float]:
    times = []
    for _ in range(count):
        time.sleep(draw.uniform(0.5, 1.5) * PAUSE)
        text, began = prompt(draw, WORDS), time.perf_counter()
        with contextlib.closing(client.stream(text, SamplingParams(max_tokens=4))) as stream:
            next(stream)
            times.append(1000 * (time.perf_counter() - began))
            list(stream)
    cuts = quantiles(times, n=20, method="inclusive")
    return {"p50 ms": round(cuts[9]), "p95 ms": round(cuts[18])}


def pace(http: httpx.Client) -> dict[str, float]:
    """Of the job alone."""

    def counters() -> list[float]:
        text = http.get("/metrics").text
        names = ("jaxserve:steps", "vllm:prompt_tokens", "vllm:generation_tokens")
        return [time.perf_counter(), *(float(re.findall(rf"^{name}_total\S* (\S+)", text, re.M)[0]) for name in names)]

    time.sleep(SETTLE_SECONDS)
    before = counters()
    time.sleep(STEP_SECONDS)
    seconds, steps, *tokens = (now - then for now, then in zip(counters(), before, strict=True))
    return {"step ms": round(1000 * seconds / steps), "job's tokens/s": round(sum(tokens) / seconds)}


@contextlib.contextmanager
def uploaded(http: httpx.Client, rows: list[dict[str, Any]]) -> Iterator[None]:
    lines = ({"custom_id": row.pop("id"), "method": "POST", "url": "/v1/completions", "body": row} for row in rows)
    data = "\n".join(map(json.dumps, lines))
    file = http.post("/v1/files", files={"file": data}, data={"purpose": "batch"}).json()
    batch = http.post("/v1/batches", json={"input_file_id": file["id"], "endpoint": "/v1/completions"}).json()
    yield
    assert http.post(f"/v1/batches/{batch['id']}/cancel").json()["status"] == "cancelling"  # so it ran throughout


def measure(model: str, folder: Path) -> dict[str, Any]:
    rows, draw = write_rows(folder / "in.jsonl", 5000), random.Random(0)
    with (
        servers.jaxserve(model, ["--data-dir", str(folder / "data")]) as server,
        httpx.Client(base_url=server.url, trust_env=False) as http,
        Client(server.address) as client,
    ):
        idle = first_tokens(client, draw)
        with uploaded(http, rows):
            behind = pace(http) | first_tokens(client, draw)
        write_rows(folder / "other.jsonl", 4999)
        command = ["batch", folder / "other.jsonl", folder / "out.jsonl", "--server", server.address, "--priority", 0]
        with subprocess.Popen([sys.executable, "-m", "jaxserve", *map(str, command)], stderr=subprocess.DEVNULL) as job:
            try:
                beside = pace(http) | first_tokens(client, draw, 5)
            finally:
                job.terminate()
    rise = round((behind["p95 ms"] - idle["p95 ms"]) / behind["step ms"], 2)
    return {"idle": idle, "in the background": behind, "rise of p95, in steps": rise, "at equal priority": beside}
