"""jaxserve and llama.cpp's server in turn, on the same weights and workloads, both through their servers.

    python -m benchmarks.llama_cpp MODEL --llama-server PATH --gguf F16_FILE [--rounds 3] [--output FILE]

Each round starts one server, runs every workload on it, stops it, and does the same with the other, so that only one
is ever in memory. Rounds alternate which goes first, and each has its own prompts. Figures are medians over rounds.
"""

import argparse
import contextlib
import json
import shlex
import statistics
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks import roofline
from benchmarks.llama_cpp import servers
from jaxserve.cli import load
from jaxserve.models import families, hub
from jaxserve.models.config import ModelConfig, read_json
from jaxserve.protocol import JaxserveError
from pallas_kernels.native.library import instruction_sets, thread_count

WORKLOADS = {
    "single stream": load.Workload(requests=3, input_len=(64, 64), output_len=(128, 128)),
    "prefill": load.Workload(requests=3, input_len=(1024, 1024), output_len=(1, 1)),
    "16 clients": load.Workload(requests=32, input_len=(32, 224), output_len=(32, 160), concurrency=16),
    "shared prefix": load.Workload(
        requests=32, shared_prefix=512, input_len=(16, 48), output_len=(32, 32), concurrency=16
    ),
}


def one_round(start: Callable[[], contextlib.AbstractContextManager[servers.Server]], seed: int) -> dict[str, float]:
    with start() as server:
        figures = {"ready, s": server.ready_seconds}
        for index, (name, workload) in enumerate(WORKLOADS.items()):
            report = load.run(server.address, replace(workload, seed=100 * seed + index))
            if report.errors:
                raise JaxserveError(f"{name} on {server.address}: {report.errors}")
            figures[name] = report.prompt_tokens_per_second if name == "prefill" else report.output_tokens_per_second
            if name == "single stream":
                figures["its decode alone"] = 1e3 / report.tpot_ms["p50"]
        return figures | {"peak resident, MB": server.memory()["peak"] / 1e6}


def sizes(model: ModelConfig) -> dict[str, float]:
    """Weights by where they are used, and cache entries per token."""
    attention = 2 * (model.heads + model.kv_heads) * model.head_dim
    return {
        "layers": model.layers * model.hidden_size * (attention + 3 * model.mlp_size),
        "head": model.vocab_size * model.hidden_size,
        "cache": model.layers * 2 * model.kv_heads * model.head_dim,
    }


def shares(model: ModelConfig, ours: dict[str, float], ceilings: dict[str, float], seed: int) -> dict[str, float]:
    """Our medians over what the machine allows, for 16-bit weights."""
    size, length = sizes(model), WORKLOADS["prefill"].input_len[0]
    operations = 2 * size["layers"] + 2 * model.layers * model.heads * model.head_dim * length  # per prompt token
    weights = 2 * (size["layers"] + size["head"] * (1 if model.tied_head else 2))
    tokens = sum(  # all that a round leaves in the cache
        w.shared_prefix
        + sum(len(job.prompt) - w.shared_prefix + job.max_tokens for job in replace(w, seed=seed).jobs())
        for w in WORKLOADS.values()
    )
    return {
        "decode, of read bandwidth": ours["its decode alone"] * 2 * (size["layers"] + size["head"]) / ceilings["read"],
        "prefill, of float32 peak": ours["prefill"] * operations / ceilings["multiply_add"],
        "memory, of 1.3 x (weights + pages) + 700 MB": ours["peak resident, MB"]
        / (1.3 * (weights + 2 * size["cache"] * tokens) / 1e6 + 700),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.llama_cpp", description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("--llama-server", type=Path, required=True, help="built for this CPU")
    parser.add_argument("--gguf", type=Path, required=True, help="the same weights in 16 bits")
    parser.add_argument("--llama-flags", default=f"-t {thread_count()} -np 16 -c 32768")
    parser.add_argument("--flags", default="", help="for jaxserve serve")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--output", type=Path, help="a JSON file for every round's figures")
    arguments = parser.parse_args()
    model = families.configure(read_json(hub.fetch(arguments.model, None, ["config.json"]) / "config.json"))
    starts = {
        "jaxserve": lambda: servers.jaxserve(arguments.model, shlex.split(arguments.flags)),
        "llama.cpp": lambda: servers.llama_server(
            arguments.llama_server, arguments.gguf, shlex.split(arguments.llama_flags)
        ),
    }
    rounds: dict[str, list[dict[str, float]]] = {name: [] for name in starts}
    ceilings = {"read": 0.0, "multiply_add": 0.0}
    for seed in range(arguments.rounds):
        measured = {"read": roofline.read_bandwidth(), "multiply_add": roofline.multiply_add_peak()}
        ceilings = {name: max(best, measured[name]) for name, best in ceilings.items()}
        for name in list(starts)[:: -1 if seed % 2 else 1]:
            rounds[name].append(figures := {k: round(v, 1) for k, v in one_round(starts[name], seed).items()})
            print(f"round {seed + 1}, {name}: {figures}", file=sys.stderr)

    ours, theirs = ({key: statistics.median(r[key] for r in runs) for key in runs[0]} for runs in rounds.values())
    result: dict[str, Any] = {
        "model": arguments.model,
        "cpu": f"{thread_count()} cores, {instruction_sets()[-1]}",
        "llama_flags": arguments.llama_flags,
        "ceilings": {name: round(value / 1e9, 1) for name, value in ceilings.items()},  # GB/s and GFLOP/s
        "shares": {name: round(share, 3) for name, share in shares(model, ours, ceilings, 0).items()},
        "rounds": rounds,
    }
    print("| | jaxserve | llama.cpp | ratio |\n|---|---|---|---|")
    for key in ours:
        cells = [
            f"{m[key]:.1f} ({min(r[key] for r in runs)} to {max(r[key] for r in runs)})"
            for m, runs in zip((ours, theirs), rounds.values(), strict=True)
        ]
        print(f"| {key} | {' | '.join(cells)} | {ours[key] / theirs[key]:.2f} |")
    print(json.dumps({key: value for key, value in result.items() if key != "rounds"}, indent=1))
    if arguments.output:
        arguments.output.write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    try:
        main()
    except JaxserveError as error:
        sys.exit(f"error: {error}")
