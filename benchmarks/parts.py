"""The command line of a benchmark whose parts are run one at a time, and share a file of results."""

import argparse
import json
import statistics
from collections.abc import Callable, Collection
from pathlib import Path

from pallas_kernels.native.library import instruction_sets, thread_count

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def spread(values: Collection[float]) -> dict[str, object]:
    return {
        "median": round(float(statistics.median(values)), 3),
        "rounds": [round(float(value), 3) for value in values],
    }


def main(package: str, parts: Collection[str], run: Callable[..., object], model: str = MODEL, **flags: str) -> None:
    """`run` takes a part, a model and the `flags`, which are given here with their help. It returns the figures."""
    parser = argparse.ArgumentParser(prog=f"python -m {package}")
    parser.add_argument("part", choices=parts)
    parser.add_argument("--model", default=model)
    parser.add_argument("--output", type=Path, help="a JSON file, in which this part's figures are replaced")
    for name, text in flags.items():
        parser.add_argument(f"--{name}", help=text)
    given = parser.parse_args()
    figures = run(given.part, given.model, **{name: getattr(given, name) for name in flags})
    print(json.dumps(figures, indent=1))
    if given.output:
        others = json.loads(given.output.read_text()) if given.output.exists() else {}
        setting = {"model": given.model, "cpu": f"{thread_count()} cores, {instruction_sets()[-1]}"}
        given.output.write_text(json.dumps(others | setting | {given.part: figures}, indent=1) + "\n")
