"""A real model's job through twenty kills and a full disk, and in three shards, beside an undisturbed run.

It mounts a small tmpfs, and so needs root.
"""

import random
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.batch.prompts import write_rows
from jaxserve import batch_status, merge_batches

ROWS, KILLS, LONGEST_LIFE = 256, 20, 12.0


def measure(model: str, folder: Path) -> dict[str, Any]:
    def start(output: Path, *flags: str) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", "jaxserve", "batch", model, str(folder / "in.jsonl"), str(output), *flags]
        return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    write_rows(folder / "in.jsonl", ROWS)
    clean = folder / "clean.jsonl"
    assert start(clean).wait() == 0
    assert start(folder / "warm.jsonl", "--max-num-seqs", "8", "--limit", "1").wait() == 0  # fills the restart cache
    (disk := folder / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk], check=True)
    try:
        output, draw, done, full = disk / "out.jsonl", random.Random(0), [], None
        for number in range(KILLS):
            if number == KILLS // 2:
                job = start(output, "--max-num-seqs", "8")
                time.sleep(2)
                subprocess.run(["dd", "if=/dev/zero", f"of={disk}/filler"], stderr=subprocess.DEVNULL)
                full = job.wait()
                (disk / "filler").unlink()
            job = start(output, "--max-num-seqs", "8")  # so that rows finish within a short life
            time.sleep(draw.uniform(0, LONGEST_LIFE))
            job.kill()
            assert job.wait() == -9
            done.append(batch_status(output).done if Path(f"{output}.progress/job.json").exists() else 0)
        assert start(output).wait() == 0
        survived = output.read_bytes() == clean.read_bytes()
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
    for index in range(3):
        assert start(folder / f"shard-{index}.jsonl", "--shard", f"{index}/3").wait() == 0
    merge_batches(folder / "shard-*.jsonl", merged := folder / "merged.jsonl")
    equal = {"after kills and a full disk": survived, "three shards": merged.read_bytes() == clean.read_bytes()}
    return {
        "rows": ROWS,
        "rows done after each kill": done,
        "exit status on a full disk": full,
        "the same bytes": equal,
    }
