"""Data that a tiny model learns from in a few steps."""

import json

WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight"]
ADAPTER = {"lora_rank": 2, "max_length": 64, "learning_rate": 0.02, "dtype": "float32", "held_out_share": 0.2}


def chat(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


CHATS = [{"messages": chat(f"{a} {b}", "yes yes")} for a in WORDS for b in WORDS[:4]]
PAIRS = [{"prompt": f"{a} {b}", "chosen": " yes", "rejected": " no"} for a in WORDS for b in WORDS[:4]]
PROMPTS = [{"prompt": row["prompt"], "below": 200} for row in PAIRS]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def flags(**settings):
    return [part for name, value in settings.items() for part in (f"--{name.replace('_', '-')}", value)]
