"""Sound of any length as timed segments. A window begins where the last whole segment of the one before it ended."""

import asyncio
import functools
import itertools
import zlib
from collections.abc import AsyncGenerator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.media.transcript import QUIET, RATE, Listening, Segment, loudness
from jaxserve.media.whisper.decoding import DETECT, Order, Vocabulary, transcribe
from jaxserve.media.whisper.spectrogram import HOP, WINDOW, spectrogram
from jaxserve.models import hub
from jaxserve.models.checkpoint import WEIGHT_FILES, Safetensors
from jaxserve.models.config import Fields, read_json
from jaxserve.models.towers import Flattened
from jaxserve.models.whisper import Whisper, WhisperConfig
from jaxserve.protocol import ConfigError, InvalidRequest, checks
from jaxserve.runner.standalone import Standalone
from jaxserve.text import TOKENIZER_FILES, load_tokenizer

GENERATION = "generation_config.json"
FRAMES_PER_SECOND, FRAMES_PER_TIMESTAMP = RATE // HOP, 2
REPETITIVE, FASTEST = 2.4, 8  # a loop is text that zlib shrinks by more, with more tokens a second than anyone says
RETRIES = (0.4, 0.8)  # the temperatures that are then tried
SILENT, UNSURE = 0.6, -1.0  # a window is dropped if silence is likelier than this, and its mean log-probability lower


class WhisperTranscriber:
    """Blocks while it loads. Callers take turns, a window at a time, so no result depends on another caller."""

    def __init__(self, model: str, dtype: str = "float32", kernels: str = "auto") -> None:
        folder = hub.fetch(model, None, ["config.json", GENERATION, *TOKENIZER_FILES])
        self._config = config = WhisperConfig.read(Fields(read_json(folder / "config.json")))
        self._words, self._tokenizer = _vocabulary(read_json(folder / GENERATION), config), load_tokenizer(folder)
        checkpoint = Flattened(Safetensors(hub.fetch(model, None, WEIGHT_FILES)))
        like = np.zeros((WINDOW, config.mels), np.float32), self._order(Listening(), [])._replace(limit=np.int32(0))
        program = functools.partial(transcribe, self._words), like
        self._model = Standalone(Whisper(config), checkpoint, jnp.dtype(dtype), kernels, window=program)
        self._thread = ThreadPoolExecutor(1, "jaxserve-whisper")

    def check(self, asked: Listening) -> None:
        if asked.language and asked.language not in (known := self._words.languages or ["en"]):
            checks.refuse("language", f"one of {', '.join(known)}", asked.language)
        if asked.translate and "translate" not in self._words.tasks:
            raise InvalidRequest("this model knows only English, and cannot translate")

    async def segments(self, samples: np.ndarray, asked: Listening) -> AsyncGenerator[Segment, None]:
        self.check(asked)
        windows, loop = self.windows(samples, asked), asyncio.get_running_loop()
        while (found := await loop.run_in_executor(self._thread, next, windows, None)) is not None:
            for segment in found:
                yield segment

    def windows(self, samples: np.ndarray, asked: Listening) -> Iterator[list[Segment]]:
        frames, total, seek = spectrogram(samples, self._config.mels), len(samples) // HOP, 0
        asked = replace(asked, timestamps=asked.timestamps or total > WINDOW)
        text = self._tokenizer.encode(f" {asked.prompt.strip()}", add_special_tokens=False) if asked.prompt else []
        prompt = [token for token in text if token < self._words.end][1 - self._config.written // 2 :]
        while seek < total:
            size, found = min(total - seek, WINDOW), list[Segment]()
            if loudness(samples[seek * HOP : (seek + size) * HOP], 2 * HOP).max(initial=0) > QUIET:
                window = np.pad(frames[seek : seek + WINDOW], ((0, max(seek + WINDOW - len(frames), 0)), (0, 0)))
                whole = self._hear(window, asked, prompt, seek, size)
                if whole.no_speech_prob <= SILENT or whole.avg_logprob >= UNSURE:
                    asked, (found, size) = replace(asked, language=whole.language), self._cut(whole, size)
            seek += size
            yield found

    def _order(self, asked: Listening, prompt: list[int]) -> Order:
        words, tokens = self._words, np.zeros(self._config.written, np.int32)
        given = [words.earlier, *prompt, words.start] if prompt else [words.start]
        start = len(given) - 1
        if words.languages:
            task = words.tasks["translate" if asked.translate else "transcribe"]
            given += [words.languages.get(asked.language, DETECT), task]
        given += [words.untimed] * (not asked.timestamps)
        tokens[: len(given)] = given
        sizes = (np.int32(each) for each in (start, len(given), len(tokens)))
        return Order(tokens, *sizes, np.bool_(asked.timestamps), np.float32(asked.temperature))  # type: ignore[call-arg]

    def _hear(self, window: np.ndarray, asked: Listening, prompt: list[int], seek: int, size: int) -> Segment:
        """All of a window, with no times yet."""
        for temperature in (asked.temperature, *(each for each in RETRIES if each > asked.temperature)):
            order = self._order(replace(asked, temperature=temperature), prompt)
            written = jax.device_get(self._model("window", window, order))
            new = written.tokens[order.given : written.length].tolist()
            text = self._text(tokens := [token for token in new if token != self._words.end])
            ratio = len(text.encode()) / len(zlib.compress(text.encode()))
            if ratio <= REPETITIVE or len(tokens) <= FASTEST * size / FRAMES_PER_SECOND:
                break
        spoken = written.tokens[order.start + 1]
        language = next((code for code, token in self._words.languages.items() if token == spoken), "en")
        figures = float(written.logprob) / len(new), ratio, float(written.silence)
        return Segment(seek, 0, 0, text, tokens, temperature, *figures, language)

    def _cut(self, whole: Segment, size: int) -> tuple[list[Segment], int]:
        """A window's finished segments, and the frames that they cover."""
        tokens, zero = whole.tokens, self._words.zero
        timed = [token >= zero for token in tokens]
        ends = [place for place in range(1, len(tokens)) if timed[place - 1] and timed[place]]

        def frame(token: int, default: int) -> int:
            return min((token - zero) * FRAMES_PER_TIMESTAMP, size) if token >= zero else default

        def segment(own: list[int]) -> Segment:
            start, end = ((whole.seek + at) / FRAMES_PER_SECOND for at in (frame(own[0], 0), frame(own[-1], size)))
            return replace(whole, start=start, end=end, text=self._text(own), tokens=own)

        finished = not ends or timed[-2:] == [False, True]
        ends += [len(tokens)] * (finished and bool(tokens))
        found = [segment(tokens[start:end]) for start, end in itertools.pairwise([0, *ends])]
        return [each for each in found if each.text.strip()], size if finished else frame(
            tokens[ends[-1] - 1], 0
        ) or size

    def _text(self, tokens: list[int]) -> str:
        return self._tokenizer.decode([token for token in tokens if token < self._words.end])


def _vocabulary(values: dict[str, Any], config: WhisperConfig) -> Vocabulary:
    fields, last = Fields(values, file=GENERATION), config.vocab_size - 1

    def token(name: str, own: Fields = fields) -> int:
        return own.size(name, low=0, high=last)

    def listed(name: str) -> tuple[int, ...]:
        return tuple(fields.get(name, [], lambda v: isinstance(v, list) and set(map(type, v)) <= {int}, "token ids"))

    def table(name: str) -> dict[str, int]:
        return {key.strip("<|>"): token(key, fields.section(name)) for key in fields.section(name).values}

    languages, tasks = table("lang_to_id"), table("task_to_id")
    if languages and "transcribe" not in tasks:
        raise ConfigError(f"{GENERATION} has lang_to_id, but no task_to_id for transcribing")
    start, end, previous, untimed = map(
        token, ("decoder_start_token_id", "eos_token_id", "prev_sot_token_id", "no_timestamps_token_id")
    )
    rest = listed("suppress_tokens"), listed("begin_suppress_tokens"), fields.size("max_initial_timestamp_index", 50, 0)
    return Vocabulary(start, end, previous, untimed, languages, tasks, *rest)
