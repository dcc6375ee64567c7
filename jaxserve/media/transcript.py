"""What a transcriber is asked and what it gives, for callers that load no JAX."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

RATE = 16_000
QUIET = 0.001  # of full scale: sound that never rises above it for 20 ms is silence, in which Whisper invents words


@dataclass(frozen=True)
class Listening:
    language: str = ""  # an ISO 639-1 code. Default: detected.
    prompt: str = ""  # text that came before, or words to expect
    temperature: float = 0.0
    timestamps: bool = False
    translate: bool = False  # into English


@dataclass(frozen=True)
class Segment:
    """Named as in OpenAI's API. The four figures are those of its window."""

    seek: int
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float
    language: str


class Transcriber(Protocol):
    def check(self, asked: Listening) -> None: ...

    def segments(self, samples: np.ndarray, asked: Listening) -> AsyncGenerator[Segment, None]:
        """Of int16 samples at `RATE`."""
        ...


def loudness(samples: np.ndarray, size: int) -> np.ndarray:
    """The root mean square of each whole run of `size` int16 samples, as a share of full scale."""
    return samples[: len(samples) // size * size].reshape(-1, size).std(axis=1, dtype=np.float32) / 32768
