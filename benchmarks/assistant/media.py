"""SmolVLM and Whisper beside transformers, both in process and in float32, from pixels or samples to ids."""

import asyncio
import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.encoders import SETTLE_SECONDS, Peer
from benchmarks.parts import spread
from jaxserve import LLM, SamplingParams
from jaxserve.media import sound
from jaxserve.media.transcript import RATE, Listening
from jaxserve.media.whisper.transcriber import WhisperTranscriber
from pallas_kernels.native.library import thread_count
from tests.media import cases

ROUNDS = 5
# A picture's size, whether it is seen in low detail, and the tokens of the answer.
PICTURES = {"1 tile, 1 token": ((320, 240), True, 1), "1 tile, 64 tokens": ((320, 240), True, 64)}
PICTURES["5 tiles, 64 tokens"] = (640, 160), False, 64

Cases = dict[str, Callable[[int], list[Any]]]  # each gives a round's arguments


def images(python: str) -> object:
    """Every round has a new picture, so that no cache knows it."""
    with LLM(cases.SMOLVLM, dtype="float32", max_model_len=2048, enable_prefix_caching=False) as llm:

        def see(size: tuple[int, int], low: bool, seed: int, tokens: int) -> list[int]:
            params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
            return list(llm.chat(cases.chat([size], low, seed), params, use_tqdm=False)[0].outputs[0].token_ids)

        def case(size: tuple[int, int], low: bool, tokens: int) -> Callable[[int], list[Any]]:
            return lambda turn: [size, low, 100 * tokens + turn, tokens]

        return _beside(python, cases.SMOLVLM, see, {name: case(*each) for name, each in PICTURES.items()})


def speech(python: str) -> object:
    whisper, spoken = WhisperTranscriber(cases.WHISPER), (cases.HERE / "speech.flac").read_bytes()
    sounds, listed = cases.sounds(asyncio.run(sound.read(spoken, RATE))), Cases()

    def hear(path: str, timed: bool) -> list[int]:
        windows = whisper.windows(np.load(path), Listening("en", timestamps=timed))
        return [token for window in windows for each in window for token in each.tokens]

    with tempfile.TemporaryDirectory() as folder:
        for name in ("plain", "long"):
            np.save(path := f"{folder}/{name}.npy", samples := sounds[name][0])
            listed[f"{len(samples) / RATE:.0f} s"] = lambda _, own=(path, name == "long"): list(own)  # type: ignore[misc]
        return _beside(python, cases.WHISPER, hear, listed)


def _beside(python: str, model: str, ours: Callable[..., list[int]], listed: Cases) -> dict[str, Any]:
    def run(who: str, arguments: list[Any]) -> tuple[float, list[int]]:
        time.sleep(SETTLE_SECONDS)
        if who == "transformers":
            print(json.dumps(arguments), file=peer.stdin, flush=True)
            return peer.reply()
        start, ids = time.perf_counter(), ours(*arguments)
        return time.perf_counter() - start, ids

    command = [python, "-m", "benchmarks.assistant.in_torch", model, str(thread_count())]
    with Peer(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:
        report, both = {"model": model} | peer.reply(), ["jaxserve", "transformers"]
        for name, arguments in listed.items():
            rounds = [{who: run(who, arguments(n)) for who in both[:: (-1) ** n]} for n in range(ROUNDS + 1)][1:]
            report[name] = {f"{who}, seconds": spread([each[who][0] for each in rounds]) for who in both}
            report[name]["ratio"] = spread([each["transformers"][0] / each["jaxserve"][0] for each in rounds])
            report[name]["equal ids"] = all(each["transformers"][1] == each["jaxserve"][1] for each in rounds)
    return report
