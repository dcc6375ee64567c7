"""Text to speech, with a voice in Piper's ONNX format. Its phonemes come from the `espeak-ng` program."""

import asyncio
import json
import os
import re
import shutil
import unicodedata
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from jaxserve.media import confined
from jaxserve.media.extras import require
from jaxserve.protocol import ConfigError
from jaxserve.text.sentences import sentences

ESPEAK = "espeak-ng"
SENTENCE_BYTES = 300  # the model's memory grows with the square of a sentence
MAX_PHONEMES = 600  # digits and symbols have many each
PAUSE_SECONDS, LEVEL = 0.2, 0.9
_CLAUSE = re.compile(r"(.+?)(?:([,;:])\s+|([.!?])[.!?\"'”’)]*$|$)", re.DOTALL)
_SWITCH = re.compile(r"\([a-z-]+\)")  # eSpeak's note that it changes its language


class Voice:
    """Blocks while it loads. `path` is an `.onnx` file, with its `.onnx.json` beside it."""

    def __init__(self, path: Path) -> None:
        runtime = require("onnxruntime", "assistant", "a voice")
        if not shutil.which(ESPEAK):
            raise ConfigError(f"a voice needs the program {ESPEAK}; install it, as with `apt-get install {ESPEAK}`")
        options = runtime.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # an engine shares the cores
        options.enable_cpu_mem_arena, options.log_severity_level = False, 3
        try:
            config = json.loads(Path(f"{path}.json").read_bytes())
            self.rate, self._language = int(config["audio"]["sample_rate"]), str(config["espeak"]["voice"])
            self._ids, self._slowness = config["phoneme_id_map"], float(config["inference"]["length_scale"])
            self._marks = [self._ids[mark] for mark in "^_$"]
            self._speaker = {"sid": np.zeros(1, np.int64)} if config.get("num_speakers", 1) > 1 else {}
            self._session = runtime.InferenceSession(os.fspath(path), options, ["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors have no common class
            raise ConfigError(f"{path} and its .json are not a Piper voice: {type(error).__name__}: {error}") from None
        self._thread = ThreadPoolExecutor(1, "jaxserve-voice")

    async def speak(self, text: str, speed: float = 1.0) -> AsyncGenerator[np.ndarray, None]:
        """int16 samples, a sentence at a time."""
        loop, pause = asyncio.get_running_loop(), np.zeros(int(PAUSE_SECONDS * self.rate / speed), np.int16)
        for start, end in sentences(text, SENTENCE_BYTES):
            phonemes = await self._phonemes(text[start:end])
            for first, last in sentences(phonemes, MAX_PHONEMES):
                samples = await loop.run_in_executor(self._thread, self._sound, phonemes[first:last], speed)
                yield np.concatenate([samples, pause])
        yield pause

    async def _phonemes(self, sentence: str) -> str:
        """eSpeak leaves out the punctuation, which the voice was trained with."""
        plain = "".join(char if char.isprintable() and char not in "[]*_#`" else " " for char in sentence).strip()
        command, clauses = [ESPEAK, "-q", "--ipa", "-b", "1", "-v", self._language, "--stdin"], []
        for words, pause, stop in _CLAUSE.findall(plain):
            spelt = (await confined.run(command, f"{words}\n".encode(), "the text", 20)).decode(errors="ignore")
            if spelt := " ".join(_SWITCH.sub("", spelt).split()):
                clauses.append(spelt + pause + stop)
        return unicodedata.normalize("NFD", " ".join(clauses))

    def _sound(self, phonemes: str, speed: float) -> np.ndarray:
        start, gap, end = self._marks
        ids = [*start, *gap, *(i for each in phonemes if each in self._ids for i in (*self._ids[each], *gap)), *end]
        inputs = {"input": np.array([ids], np.int64), "input_lengths": np.array([len(ids)], np.int64)}
        # The two zeros scale the noise in timbre and rhythm, which the graph draws from a stream that all calls share.
        scales = np.array([0, self._slowness / speed, 0], np.float32)
        wave = self._session.run(None, inputs | {"scales": scales} | self._speaker)[0].ravel()
        return (wave * (32767 * LEVEL / max(np.abs(wave).max(), 0.01))).astype(np.int16)
