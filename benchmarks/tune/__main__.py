"""python -m benchmarks.tune step|sft|dpo|grpo|peft|eagle [--python PYTHON_WITH_PEFT] [--keep FOLDER] [--output FILE]"""

import sys
import tempfile
from pathlib import Path

from benchmarks import parts
from benchmarks.tune import eagle, learning, peer

ALONE = {"sft": learning.sft, "dpo": learning.dpo, "grpo": learning.grpo, "eagle": eagle.measure}
BESIDE_PEER = {"step": peer.step_times, "peft": peer.agreement}


def run(part: str, model: str, python: str | None, keep: str | None) -> object:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(keep or scratch) / part
        return (
            ALONE[part](model, folder) if part in ALONE else BESIDE_PEER[part](model, folder, python or sys.executable)
        )


if __name__ == "__main__":
    flags = {"python": "one that has torch, transformers and peft", "keep": "a folder for the runs, which then resume"}
    parts.main("benchmarks.tune", ALONE | BESIDE_PEER, run, **flags)
