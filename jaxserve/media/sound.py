"""Sound files in and out, through a worker that holds FFmpeg."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator

import numpy as np

from jaxserve.media import confined
from jaxserve.protocol import InvalidRequest, JaxserveError

WORKER = "jaxserve.media.sound_worker"
MAX_BYTES = 100 * 2**20
READ_SECONDS = 120.0
SPOKEN_RATE = 24_000  # what OpenAI's clients expect of `pcm`
TYPES = {
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
    "aac": "audio/aac",
    "flac": "audio/flac",
    "wav": "audio/wav",
    "pcm": "audio/pcm",
}


async def read(data: bytes, rate: int) -> np.ndarray:
    """As int16 samples of one channel."""
    if not data:
        raise InvalidRequest("the audio file is empty")
    return np.frombuffer(
        await confined.run(confined.python(WORKER, "read", rate), data, "the audio file", READ_SECONDS), "<i2"
    )


async def written(parts: AsyncGenerator[np.ndarray, None], rate: int, kind: str) -> AsyncGenerator[bytes, None]:
    """A file's bytes, as each part of int16 samples comes."""
    command = confined.python(WORKER, "write", rate, kind, SPOKEN_RATE)
    async with contextlib.aclosing(parts), confined.started(command) as process:

        def exchange(data: bytes) -> bytes:
            try:
                return confined.exchange(process, data)
            except (OSError, EOFError):
                raise JaxserveError(f"the server failed to write {kind}; check its installation of av") from None

        async for part in parts:
            if len(part):
                yield await asyncio.to_thread(exchange, part.tobytes())
        yield await asyncio.to_thread(exchange, b"")


def resampled(samples: np.ndarray, rate: int, wanted: int) -> np.ndarray:
    """Of a short int16 clip."""
    if rate == wanted or not (count := len(samples) * wanted // rate):
        return samples if rate == wanted else samples[:0]
    changed = np.fft.irfft(np.fft.rfft(samples), count) * count / len(samples)
    return np.clip(changed.round(), -32768, 32767).astype(np.int16)
