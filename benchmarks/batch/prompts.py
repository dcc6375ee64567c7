"""Seeded prompts of random words, which share no prefix: sorting them gains a job nothing."""

import json
import random
from pathlib import Path
from typing import Any

WORDS = ["river", "stone", "market", "engine", "quiet", "yellow", "carry", "under", "seven", "letter", "garden", "cold"]


def prompt(draw: random.Random, words: int) -> str:
    return f"{draw.randrange(10**6)} " + " ".join(draw.choices(WORDS, k=words))


def write_rows(path: Path, count: int) -> list[dict[str, Any]]:
    draw = random.Random(count)
    rows = [
        {"id": index, "prompt": prompt(draw, draw.randint(16, 112)), "max_tokens": draw.randint(16, 80), "seed": index}
        for index in range(count)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows
