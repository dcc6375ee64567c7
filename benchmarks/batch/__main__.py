"""python -m benchmarks.batch throughput|scaling|interference|survival [--model MODEL] [--output FILE]"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.batch import interference, scaling, survival, throughput
from pallas_kernels.native.library import instruction_sets, thread_count

PARTS = {"throughput": throughput, "scaling": scaling, "interference": interference, "survival": survival}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.batch")
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output", type=Path, help="a JSON file, in which this part's figures are replaced")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        figures = PARTS[given.part].measure(given.model, Path(folder))
    print(json.dumps(figures, indent=1))
    if given.output:
        others = json.loads(given.output.read_text()) if given.output.exists() else {}
        setting = {"model": given.model, "cpu": f"{thread_count()} cores, {instruction_sets()[-1]}"}
        given.output.write_text(json.dumps(others | setting | {given.part: figures}, indent=1) + "\n")


if __name__ == "__main__":
    main()
