import asyncio
import functools
import shutil
from pathlib import Path

import pytest

from tests.media import cases

needs_espeak = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")


@functools.cache
def real_whisper():
    from jaxserve.media.whisper.transcriber import WhisperTranscriber

    return WhisperTranscriber(cases.WHISPER)


def voice_file():
    from huggingface_hub import hf_hub_download

    hf_hub_download(cases.VOICE[0], f"{cases.VOICE[1]}.json")
    return Path(hf_hub_download(*cases.VOICE))


@pytest.fixture(scope="session")
def speech():
    from jaxserve.media import sound

    return asyncio.run(sound.read((cases.HERE / "speech.flac").read_bytes(), 16_000))
