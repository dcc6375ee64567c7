"""Whisper against transformers, and sound files as people save them."""

import asyncio
import io

import numpy as np
import pytest

from jaxserve.media import sound
from jaxserve.media.transcript import Listening
from jaxserve.protocol import InvalidRequest
from tests.media import cases
from tests.media.conftest import real_whisper

av = pytest.importorskip("av")
pytestmark = pytest.mark.xdist_group("speech")


def heard(samples, **asked):
    return [segment for window in real_whisper().windows(samples, Listening(**asked)) for segment in window]


def read(data):
    return asyncio.run(sound.read(data, 16_000))


def encoded(samples, container, codec, rate, layout="mono"):
    with av.open(file := io.BytesIO(), "w", container) as out:
        stream, frame = (
            out.add_stream(codec, rate=rate, layout=layout),
            av.AudioFrame.from_ndarray(samples[None].copy(), "s16", "mono"),
        )
        frame.sample_rate, frame.pts = 16_000, 0
        out.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


@pytest.mark.hub
@pytest.mark.parametrize("name", ["plain", "timed", "prompted", "long"])
def test_whisper_gives_the_ids_and_times_of_transformers(speech, name):
    (samples, asked), expected = cases.sounds(speech)[name], cases.recorded("whisper")[name]
    ours = heard(samples, **asked)
    # Where a window ends early, transformers also keeps the timestamp that opens the unfinished segment.
    theirs = [each["tokens"][:-1] if each["tokens"][-1] == each["tokens"][-2] else each["tokens"] for each in expected]
    assert [each.tokens for each in ours] == theirs
    assert [(each.text, each.language) for each in ours] == [(each["text"], "en") for each in expected]
    if asked.get("timestamps"):
        assert [(each.start, each.end) for each in ours] == [(each["start"], each["end"]) for each in expected]


@pytest.mark.hub
def test_silence_has_no_words_and_delays_those_after_it(speech):
    silence = np.zeros(16_000 * 30, np.int16)
    assert heard(silence[:16_000]) == heard(silence[:1]) == heard(silence + 900) == []
    assert [round(each.start) for each in heard(np.concatenate([silence, speech]))] == [30, 32]


@pytest.mark.hub
def test_a_telephones_8_khz_in_stereo_is_understood(speech):
    samples = read(encoded(speech, "wav", "pcm_mulaw", 8000, "stereo"))
    assert cases.words("".join(each.text for each in heard(samples))) == cases.words(cases.SPOKEN)


@pytest.mark.parametrize(
    "form",
    [
        ("wav", "pcm_f32le", 44_100, "stereo"),
        ("wav", "pcm_s24le", 96_000, "5.1"),
        ("mp3", "libmp3lame", 44_100, "stereo"),
        ("mp4", "aac", 48_000),
        ("webm", "libopus", 48_000),
        ("aiff", "pcm_s16be", 22_050),
    ],
    ids=str,
)
def test_a_common_format_gives_the_same_sound(speech, form):
    samples = read(encoded(speech, *form))
    assert abs(len(samples) - len(speech)) < 1000
    assert np.corrcoef(samples[:64_000], speech[:64_000])[0, 1] > 0.95


def test_a_recording_that_was_cut_off_gives_what_is_there(speech):
    assert np.array_equal(read(cases.wav(speech)[: 44 + 20_001]), speech[:10_000])


@pytest.mark.parametrize(
    ("data", "told"),
    [
        (b"", "is empty"),
        (np.random.RandomState(0).bytes(5000), "is damaged"),
        (cases.wav(np.zeros(0, np.int16)), "holds no sound"),
        (cases.saved(cases.picture((9, 9))), "is damaged, or is none of WAV"),
        (b"ffconcat version 1.0\nfile tests/media/speech.flac\n", "is damaged, or is none of WAV"),
        (cases.wav(np.zeros(200_000, np.int16), rate=25), "longer than the limit of 7200 s"),
    ],
    ids=["empty", "noise", "no samples", "a picture", "a playlist", "hours in a small file"],
)
def test_a_bad_file_is_refused_with_its_cause(data, told):
    with pytest.raises(InvalidRequest, match=told):
        read(data)
