"""`python -m benchmarks.gpu [SECTION ...] [--output FILE]`: runs sections and saves their rows as they come.

A section is a module of this package with a function `run(record)`. It calls `record(name, **figures)` once per row.
"""

import argparse
import functools
import gc
import importlib
import importlib.metadata
import json
import sys
import time
import traceback
from pathlib import Path
from typing import Any

import jax

from pallas_kernels import Unavailable
from pallas_kernels.backends.triton import find_target
from pallas_kernels.triton_support.tile_sizes import path_for

FOLDER = Path(__file__).parent


def main() -> int:
    known = sorted(path.stem for path in FOLDER.glob("[a-z]*.py") if "\ndef run(" in path.read_text())
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(known)} (default: all)")
    parser.add_argument("--output", type=Path, help="a JSON file; sections that are not run keep their rows in it")
    arguments = parser.parse_args()
    if unknown := sorted(set(arguments.sections) - set(known)):
        parser.error(f"unknown section {', '.join(unknown)}; choose from {', '.join(known)}")
    try:
        find_target()
    except Unavailable as error:
        parser.exit(1, f"{error}\n")

    kind = jax.local_devices()[0].device_kind
    output = arguments.output or FOLDER.parent / "results" / path_for(kind).name
    output.parent.mkdir(parents=True, exist_ok=True)
    results = json.loads(output.read_text()) if output.exists() else {}
    versions = {name: importlib.metadata.version(name) for name in ("jax", "triton", "jax-triton")}

    def record(section: str, name: str, **figures: Any) -> None:
        figures = {key: float(f"{v:.4g}") if isinstance(v, float) else v for key, v in figures.items()}
        results[section]["rows"].append({"name": name, **figures})
        output.write_text(json.dumps(results, indent=1) + "\n")
        print(f"{section}: {name}: " + " ".join(f"{key}={value}" for key, value in figures.items()), flush=True)

    for section in arguments.sections or known:
        results[section], started = {"device": kind, "versions": versions, "rows": []}, time.monotonic()
        try:
            importlib.import_module(f"benchmarks.gpu.{section}").run(functools.partial(record, section))
        except Exception as error:
            traceback.print_exc()
            record(section, "stopped", error=repr(error)[:300])
        gc.collect()
        print(f"{section}: took {time.monotonic() - started:.0f} s", flush=True)
    return any("error" in row for section in arguments.sections or known for row in results[section]["rows"])


if __name__ == "__main__":
    sys.exit(main())
