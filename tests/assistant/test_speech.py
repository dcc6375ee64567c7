import base64
import io
import json

import grpc
import numpy as np
import pytest
from websockets.sync.client import connect

from jaxserve.assistant import assistant_pb2 as pb
from jaxserve.assistant.assistant_pb2_grpc import AssistantStub
from jaxserve.media import sound
from jaxserve.media.voice import Voice
from tests.api.serving import OLD_COMPLETIONS
from tests.assistant.conftest import refused
from tests.media import cases
from tests.media.conftest import needs_espeak, real_whisper, speech, voice_file  # noqa: F401

pytestmark = [pytest.mark.hub, pytest.mark.xdist_group("speech"), OLD_COMPLETIONS]
WORDS, HEARD = cases.words(cases.SPOKEN), "conversation.item.input_audio_transcription"


@pytest.fixture
def node(serve):
    node = serve(
        {
            "safety": {"checks": {"s": {"rules": "secrets"}}, "policies": {"p": {"output": {"s": "block"}}}},
            "defaults": {"safety": "p"},
        }
    )
    node.assistant.audio.transcriber = real_whisper()
    return node


def transcribe(node, data, **options):
    return node.client().audio.transcriptions.create(model="whisper-1", file=("a.wav", data), **options)


@needs_espeak
def test_what_it_speaks_it_hears_back_and_it_sounds_the_same_each_time(node):
    node.assistant.audio.voices = {"own": Voice(voice_file())}
    speak, text = node.client().audio.speech, "Good morning, my friend. Please close the window."
    spoken = speak.create(model="tts-1", voice="alloy", input=text)
    assert spoken.response.headers["content-type"] == "audio/mpeg"
    assert cases.words(transcribe(node, spoken.content).text) == cases.words(text)
    assert speak.create(model="tts-1", voice="alloy", input=text).content == spoken.content
    events = node.post("/v1/audio/speech", {"input": text, "response_format": "pcm", "stream_format": "sse"}).text
    parts = [json.loads(line[6:]) for line in events.splitlines() if line.startswith("data: {")]
    assert (len(parts) > 2, parts[-1]["type"]) == (True, "speech.audio.done")
    assert 2 < sum(len(base64.b64decode(each["audio"])) for each in parts[:-1]) / 2 / 24_000 < 6
    for options, told in (
        ({"voice": "nobody"}, "one of own"),
        ({"input": " "}, "empty"),
        ({"input": "sk-" + "a1" * 12}, "policy"),
    ):
        with refused(400, told):
            speak.create(**{"model": "tts-1", "voice": "own", "input": "Hi"} | options)


def test_a_transcript_comes_in_openais_forms(node, speech):  # noqa: F811
    data = cases.wav(speech)
    timed = transcribe(node, data, response_format="verbose_json", timestamp_granularities=["segment"], language="en")
    assert (cases.words(timed.text), timed.duration, timed.segments[0].start) == (WORDS, len(speech) / 16_000, 0)
    assert transcribe(node, data, response_format="srt", language="en").startswith("1\n00:00:00,000 --> 00:00:0")
    *deltas, done = transcribe(node, data, stream=True, language="en")
    assert "".join(each.delta for each in deltas) == done.text != ""
    english = node.client().audio.translations.create(model="whisper-1", file=("a.wav", data), response_format="text")
    assert "ticket" in english
    assert transcribe(node, cases.wav(np.zeros(8000, np.int16), 8000, 2)).text == ""


def test_a_bad_upload_gets_a_4xx(node):
    for data, options, told in (
        (b"RIFF" * 99, {}, "damaged"),
        (b"", {}, "empty"),
        (b"x", {"language": "zz"}, "language"),
    ):
        with refused(400, told):
            transcribe(node, data, **options)
    assert (
        node.http.post("/v1/audio/transcriptions", files={"file": io.BytesIO(bytes(sound.MAX_BYTES + 1))}).status_code
        == 413
    )
    assert node.post("/v1/audio/transcriptions", {"file": "a.wav"}).status_code == 400


def test_openais_realtime_client_gets_each_utterance_at_its_pause(node, speech):  # noqa: F811
    samples = np.concatenate([np.zeros(16_000, np.int16), speech, np.zeros(24_000, np.int16)]).tobytes()
    given = {"format": {"type": "audio/pcm", "rate": 16_000}, "transcription": {"language": "en"}}
    given["turn_detection"] = {"type": "server_vad", "silence_duration_ms": 900}
    client = node.client().with_options(websocket_base_url=f"{node.url.replace('http', 'ws')}/v1")
    with client.realtime.connect(
        extra_query={"intent": "transcription"}, websocket_connection_options={"proxy": None}
    ) as live:
        live.session.update(session={"type": "transcription", "audio": {"input": given}})
        live.input_audio_buffer.commit()
        for start in range(0, len(samples), 7001):
            live.input_audio_buffer.append(audio=base64.b64encode(samples[start : start + 7001]).decode())
        events = {}
        while f"{HEARD}.completed" not in events:
            event = live.recv()
            events[event.type] = event
    assert events["error"].error.code == "input_audio_buffer_commit_empty"
    assert 600 <= events["input_audio_buffer.speech_started"].audio_start_ms <= 1000
    assert cases.words(events[f"{HEARD}.completed"].transcript) == WORDS


def test_a_draining_server_ends_a_session_that_sends_nothing(node):
    with connect(f"{node.url.replace('http', 'ws')}/v1/realtime", proxy=None) as live:
        live.recv()
        node.server.gate.state = "draining"
        assert json.loads(live.recv(5))["type"] == "error"


def test_grpc_hears_a_file_and_a_stream(node, speech):  # noqa: F811
    stub, data = AssistantStub(node.channel), speech.tobytes()
    whole = stub.Transcribe(pb.AssistantCall(json='{"language": "en"}', data=cases.wav(speech)))
    given = {"format": {"rate": 16_000}, "transcription": {"language": "en"}, "turn_detection": None}
    calls = [
        pb.AssistantCall(json=json.dumps({"audio": {"input": given}}), data=data[:999]),
        pb.AssistantCall(data=data[999:]),
    ]
    *_, last = stub.Listen(iter(calls))
    assert cases.words(json.loads(whole.json)["text"]) == cases.words(json.loads(last.json)["transcript"]) == WORDS
    with pytest.raises(grpc.RpcError, match=r"no speech\.voices"):
        list(stub.Speak(pb.AssistantCall(json='{"input": "Hi"}')))
