"""Runs the benchmarks of docs/performance.md on this CPU, one after another, and plots them.

    python -m benchmarks.suite --llama-bin DIR --ggufs DIR --text FILE --python PYTHON_WITH_TORCH [--only NAME ...]

Each is a process of its own, and writes `NAME.json` in `--results`. One that fails does not stop the rest.
"""

import argparse
import shlex
import subprocess
import sys
from pathlib import Path

from benchmarks.suite import plot

SMALL, LARGER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"


def commands(given: argparse.Namespace) -> dict[str, list[object]]:
    def beside_llama_cpp(gguf: str, *flags: str) -> list[object]:
        peer = ["--llama-server", given.llama_bin / "llama-server", "--gguf", given.ggufs / f"{gguf}.gguf"]
        return ["llama_cpp", SMALL, *peer, *flags]

    scorer = ["--llama-perplexity", given.llama_bin / "llama-perplexity"]
    quantized = [given.ggufs / "Q8_0.gguf", given.ggufs / "Q4_0.gguf"]
    redis = ["--redis-server", given.redis_server] if given.redis_server else []
    return {
        "llama-cpp-16-bits": beside_llama_cpp("F16"),
        "llama-cpp-bf16": beside_llama_cpp("BF16"),
        "llama-cpp-int8": beside_llama_cpp("Q8_0", "--quantization", "int8"),
        "llama-cpp-int4": beside_llama_cpp("Q4_0", "--quantization", "int4"),
        "quality": ["llama_cpp.quality", SMALL, given.text, *scorer, "--gguf", *quantized],
        "transformers-mixed": ["transformers_cpu", SMALL, "--python", given.python, "--mixed", "--ours", "bfloat16"],
        "speculation": ["speculation", LARGER, "--drafter", "ngram", "--drafter", SMALL],
        "cache-tiers": ["cache_tiers", SMALL, *redis],
        "restart": ["restart", SMALL, LARGER],
        "host-time": ["host_time", SMALL],
        "scaling": ["scaling", SMALL],
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.suite", description=__doc__.splitlines()[0])
    parser.add_argument("--llama-bin", type=Path, required=True, help="has llama-server and llama-perplexity")
    parser.add_argument("--ggufs", type=Path, required=True, help=f"has {SMALL} as F16, BF16, Q8_0 and Q4_0.gguf")
    parser.add_argument("--text", type=Path, required=True, help="prose of 8,192 tokens or more, to score")
    parser.add_argument("--python", default=sys.executable, help="one that has torch and transformers")
    parser.add_argument("--redis-server", help="the program; without it, Redis is not measured")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="the plot keeps the others' earlier results")
    parser.add_argument("--results", type=Path, default=plot.RESULTS)
    parser.add_argument("--plot", type=Path, default=plot.PICTURE)
    given = parser.parse_args()
    known, failed = commands(given), []
    if unknown := [name for name in given.only or [] if name not in known]:
        parser.error(f"no benchmark is called {', '.join(unknown)}; choose from {', '.join(known)}")
    given.results.mkdir(parents=True, exist_ok=True)
    for name in given.only or known:
        module, *flags = map(str, [*known[name], "--output", given.results / f"{name}.json"])
        command = [sys.executable, "-m", f"benchmarks.{module}", *flags]
        print(f"\n=== {name}: {shlex.join(command)}", flush=True)
        if subprocess.run(command).returncode:
            failed.append(name)
    if failed:
        sys.exit(f"error: {', '.join(failed)} failed, so nothing was plotted; --only repeats a benchmark")
    plot.draw(given.results, given.plot)


if __name__ == "__main__":
    main()
