"""`python -m benchmarks.assistant PART`. docs/assistant.md lists the parts."""

import sys

from benchmarks import parts
from benchmarks.assistant import media, served

BESIDE = {"images": media.images, "speech": media.speech}


def run(part: str, model: str, python: str | None, url: str | None) -> object:
    if part in BESIDE:
        return BESIDE[part](python or sys.executable)
    with served.client(url or "http://127.0.0.1:8000") as client:
        return served.turns(client, model) if part == "turns" else getattr(served, part)(client)


if __name__ == "__main__":
    flags = {"python": "one with transformers and pillow", "url": "of a server that runs configs/assistant.yaml"}
    parts.main("benchmarks.assistant", [*BESIDE, "retrieval", "cache", "turns"], run, "smollm2", **flags)
