"""Transcribes sound as it comes, with the events of OpenAI's Realtime API. An utterance ends at a pause."""

import asyncio
import base64
import contextlib
import itertools
import json
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable
from typing import TypeVar

import numpy as np
from starlette.types import Receive, Scope, Send

from jaxserve.api import calls
from jaxserve.api.http import payload
from jaxserve.api.http.errors import Refusal, error_body, error_response
from jaxserve.api.http.exchange import Json
from jaxserve.api.http.fields import Fields
from jaxserve.api.http.websocket import SUBPROTOCOL
from jaxserve.assistant.audio.routes import Audio, Line, language_of, prompt_of
from jaxserve.media import sound
from jaxserve.media.transcript import RATE, Listening, Transcriber, loudness
from jaxserve.protocol import DeadlineExceeded, InvalidRequest, JaxserveError, checks

PATH = "/v1/realtime"
FRAME_MS, ONSET_MS, LONGEST_MS = 20, 60, 28_000
LOUD = 0.02  # of full scale, at a threshold of 1
PARTIAL_SECONDS = 1.0  # between two looks at an unfinished utterance
QUIET_SECONDS, IDLE_SECONDS, MAX_SESSIONS = 0.5, 120.0, 64
MAX_APPEND_BYTES = 15 * 2**20
HEARD = "conversation.item.input_audio_transcription"

T = TypeVar("T")


class Live:
    """One caller's stream. Each call gives the events that it causes, so a caller that sends too fast is held back."""

    _guess: list[str]  # the words of the last look at an unfinished utterance
    _looked: tuple[float, int]  # when that was, by the clock and in the sound

    def __init__(self, transcriber: Transcriber) -> None:
        self._transcriber, self._asked, self._rate = transcriber, Listening(), sound.SPOKEN_RATE
        self._detection: Json | None = {"threshold": 0.5, "prefix_padding_ms": 300, "silence_duration_ms": 500}
        self._odd, self._frames = b"", list[np.ndarray]()
        self._clock = self._loud = self._quiet = 0  # ms of sound so far, and of the latest run
        self._id, self._previous = f"sess_{secrets.token_hex(12)}", None
        self._reset()

    def session(self) -> Json:
        transcription = {"language": self._asked.language or None, "prompt": self._asked.prompt}
        detection = self._detection and self._detection | {"type": "server_vad"}
        given = {
            "format": {"type": "audio/pcm", "rate": self._rate},
            "transcription": transcription,
            "turn_detection": detection,
        }
        return {
            "id": self._id,
            "object": "realtime.transcription_session",
            "type": "transcription",
            "audio": {"input": given},
        }

    def update(self, session: Fields) -> Json:
        session.one_of("type", "transcription")
        given = (audio := session.inner("audio")).inner("input")
        (form := given.inner("format")).one_of("type", "audio/pcm")
        rate = form.take("rate", checks.integer, 8000, 48_000, default=self._rate)
        asked, detection = self._asked, self._detection
        if rate % (1000 // FRAME_MS) or (rate != self._rate and self._frames):
            raise form.refusal("rate", "must be a multiple of 50, and can change only while the buffer is empty")
        (heard := given.inner("transcription")).ignore("model")
        if given.take("transcription"):
            self._transcriber.check(asked := Listening(language_of(heard), prompt_of(heard)))
        (turns := given.inner("turn_detection")).one_of("type", "server_vad")
        if given.take("turn_detection"):
            detection = {"threshold": turns.take("threshold", checks.number, 0, 1, default=0.5)}
            for name, usual in (("prefix_padding_ms", 300), ("silence_duration_ms", 500)):
                detection[name] = turns.take(name, checks.integer, 0, 10_000, default=usual)
        elif "turn_detection" in audio.take("input", default={}):
            detection = None
        given.ignore("noise_reduction")
        for each in (form, heard, turns, given, audio, session):
            each.finish()
        self._rate, self._asked, self._detection = rate, asked, detection
        return {"type": "session.updated", "session": self.session()}

    async def append(self, data: bytes) -> AsyncGenerator[Json, None]:
        """16-bit little-endian samples of one channel, cut anywhere."""
        if len(data) > MAX_APPEND_BYTES:
            raise InvalidRequest(f"a message has at most {MAX_APPEND_BYTES} bytes of sound")
        size, data = self._rate * FRAME_MS // 1000, self._odd + data
        samples = np.frombuffer(data, "<i2", len(data) // 2 // size * size)
        self._odd = data[samples.nbytes :]
        for frame, level in zip(samples.reshape(-1, size), loudness(samples, size).tolist(), strict=True):
            self._frames.append(frame)
            self._clock += FRAME_MS
            events = self._detect(level) if self._detection else []
            for event in events:
                yield event
            if (events and not self._speaking) or len(self._frames) * FRAME_MS >= LONGEST_MS:
                async for event in self.commit():
                    yield event
        waited = min(time.monotonic() - self._looked[0], (self._clock - self._looked[1]) / 1000)
        if self._speaking and waited >= PARTIAL_SECONDS:
            words, earlier = (await self._hear()).split(), self._guess
            self._guess, self._looked = words, (time.monotonic(), self._clock)
            agreed = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(words, earlier[:-1], strict=False))
            for event in self._delta(" ".join(word for word, _ in agreed)):
                yield event

    @property
    def has_speech(self) -> bool:
        return self._speaking or (not self._detection and bool(self._frames))

    async def commit(self) -> AsyncGenerator[Json, None]:
        if not self._frames:
            raise Refusal("the buffer is empty; append sound first", code="input_audio_buffer_commit_empty")
        yield {"type": "input_audio_buffer.committed", "item_id": self._item, "previous_item_id": self._previous}
        text, usage = await self._hear(), {"type": "duration", "seconds": len(self._frames) * FRAME_MS / 1000}
        for event in self._delta(text):
            yield event
        done = {
            "type": f"{HEARD}.completed",
            "item_id": self._item,
            "content_index": 0,
            "transcript": text,
            "usage": usage,
        }
        self._previous = self._item  # type: ignore[assignment]
        self._reset()
        yield done

    def clear(self) -> Json:
        self._reset()
        return {"type": "input_audio_buffer.cleared"}

    def _reset(self) -> None:
        self._frames, self._speaking, self._item, self._sent = [], False, f"item_{secrets.token_hex(12)}", ""
        self._guess, self._looked, self._loud = list[str](), (time.monotonic(), self._clock), 0

    def _detect(self, level: float) -> list[Json]:
        assert self._detection
        loud = level > LOUD * self._detection["threshold"]
        self._loud, self._quiet = (self._loud + FRAME_MS, 0) if loud else (0, self._quiet + FRAME_MS)
        if self._speaking:
            if self._quiet <= self._detection["silence_duration_ms"]:
                return []
            self._speaking = False
            return [{"type": "input_audio_buffer.speech_stopped", "item_id": self._item, "audio_end_ms": self._clock}]
        del self._frames[: -((self._detection["prefix_padding_ms"] + ONSET_MS) // FRAME_MS)]
        if self._loud < ONSET_MS:
            return []
        self._speaking, self._looked = True, (time.monotonic(), self._clock)
        start = self._clock - len(self._frames) * FRAME_MS
        return [{"type": "input_audio_buffer.speech_started", "item_id": self._item, "audio_start_ms": start}]

    async def _hear(self) -> str:
        samples = await asyncio.to_thread(sound.resampled, np.concatenate(self._frames), self._rate, RATE)
        return "".join([each.text async for each in self._transcriber.segments(samples, self._asked)]).strip()

    def _delta(self, text: str) -> list[Json]:
        """Only what goes on from the words so far. The completed transcript has the last word."""
        if len(text) <= len(self._sent) or not text.startswith(self._sent):
            return []
        delta, self._sent = text[len(self._sent) :], text
        return [{"type": f"{HEARD}.delta", "item_id": self._item, "content_index": 0, "delta": delta}]


class Realtime:
    """The WebSocket. gRPC's `Listen` shares its limits."""

    def __init__(self, audio: Audio) -> None:
        self._audio, self._line = audio, Line(audio.context, MAX_SESSIONS, 0)

    @contextlib.asynccontextmanager
    async def session(self) -> AsyncIterator[Live]:
        async with self._line.turn():
            yield Live(self._audio.listener())

    async def next(self, message: Awaitable[T]) -> T:
        """A server that drains waits only for a caller that is still sending."""
        coming, end = asyncio.ensure_future(message), time.monotonic() + IDLE_SECONDS
        try:
            while not (await asyncio.wait([coming], timeout=QUIET_SECONDS))[0]:
                self._audio.context.gate.admit()
                if time.monotonic() > end:
                    raise DeadlineExceeded(f"no sound came for {IDLE_SECONDS:g} s")
        finally:
            coming.cancel()
        calls.current().caller.check()
        return coming.result()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        numbers, accepted = itertools.count(), False

        async def tell(event: Json) -> None:
            await send({"type": "websocket.send", "text": json.dumps(event | {"event_id": f"event_{next(numbers)}"})})

        await receive()  # the handshake
        with contextlib.suppress(OSError, RuntimeError):  # the caller has left
            try:
                async with self.session() as live:
                    offered = [each for each in scope.get("subprotocols", ()) if each in (SUBPROTOCOL, "realtime")]
                    await send({"type": "websocket.accept", "subprotocol": next(iter(offered), None)})
                    accepted = True
                    await tell({"type": "session.created", "session": live.session()})
                    while (frame := await self.next(receive()))["type"] == "websocket.receive":
                        try:
                            async for event in _obey(live, frame.get("bytes") or (frame.get("text") or "").encode()):
                                await tell(event)
                        except InvalidRequest as error:
                            await tell({"type": "error"} | error_body(error))
            except JaxserveError as error:
                if not accepted:
                    return await error_response(error)(scope, receive, send)
                await tell({"type": "error"} | error_body(error))
                await send({"type": "websocket.close", "code": 1011})


async def _obey(live: Live, data: bytes) -> AsyncGenerator[Json, None]:
    (fields := Fields(await payload.parse(data))).require("type")
    buffer = [f"input_audio_buffer.{name}" for name in ("append", "commit", "clear")]
    kind = fields.one_of("type", "session.update", *buffer).rpartition(".")[2]
    if kind in ("update", "clear"):
        yield live.update(fields.inner("session")) if kind == "update" else live.clear()
        return
    try:
        events = (
            live.append(base64.b64decode(fields.require("audio"), validate=True)) if kind == "append" else live.commit()
        )
    except (TypeError, ValueError):
        raise fields.refusal("audio", "must be base64") from None
    async for event in events:
        yield event
