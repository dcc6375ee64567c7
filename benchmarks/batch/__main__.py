"""python -m benchmarks.batch throughput|scaling|interference|survival [--model MODEL] [--output FILE]"""

import tempfile
from pathlib import Path

from benchmarks import parts
from benchmarks.batch import interference, scaling, survival, throughput

PARTS = {"throughput": throughput, "scaling": scaling, "interference": interference, "survival": survival}


def run(part: str, model: str) -> object:
    with tempfile.TemporaryDirectory() as folder:
        return PARTS[part].measure(model, Path(folder))


if __name__ == "__main__":
    parts.main("benchmarks.batch", PARTS, run)
