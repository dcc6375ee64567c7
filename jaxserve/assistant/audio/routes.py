"""/v1/audio: transcriptions, translations and speech."""

import asyncio
import base64
import contextlib
import io
import re
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.routing import BaseRoute
from starlette.types import Send

from jaxserve.api.http.errors import Refusal
from jaxserve.api.http.exchange import Body, Call, EventStream, Json, route
from jaxserve.api.http.fields import Fields
from jaxserve.assistant.context import Context
from jaxserve.assistant.safety.guard import Safety
from jaxserve.batch.service.upload import Form
from jaxserve.media import sound
from jaxserve.media.transcript import RATE, Listening, Segment, Transcriber
from jaxserve.media.voice import Voice
from jaxserve.protocol import InvalidRequest, Overloaded, checks

MAX_SPOKEN_CHARS = 4096
AT_ONCE, MAX_WAITING = 4, 64  # calls for each of the two models
# OpenAI's, which its clients send unasked. Each stands for the first voice, unless the operator has one of that name.
STOCK_VOICES = (
    *("alloy", "ash", "ballad", "cedar", "coral", "echo", "fable"),
    *("marin", "nova", "onyx", "sage", "shimmer", "verse"),
)


class Line:
    """Bounds the calls that hold decoded sound, and those that wait."""

    def __init__(self, context: Context, at_once: int = AT_ONCE, most: int = MAX_WAITING) -> None:
        self._context, self._turns, self._room = context, asyncio.Semaphore(at_once), at_once + most

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        if not self._room:
            raise Overloaded("the server has its limit of audio requests; retry shortly", 5)
        self._room -= 1
        try:
            async with self._context.metered(), self._turns:
                yield
        finally:
            self._room += 1


class Audio:
    def __init__(self, safety: Safety) -> None:
        self.transcriber: Transcriber | None = None  # these two are set once they have loaded
        self.voices: Mapping[str, Voice] = {}
        self.context, self._safety = safety.context, safety
        self._hearing, self._speaking = Line(self.context), Line(self.context)

    def routes(self) -> list[BaseRoute]:
        upload = Body(_form, sound.MAX_BYTES)
        return [
            route("/v1/audio/transcriptions", partial(self._transcribe, False), body=upload),
            route("/v1/audio/translations", partial(self._transcribe, True), body=upload),
            route("/v1/audio/speech", self._speak),
        ]

    def listener(self) -> Transcriber:
        self.context.gate.admit()
        if not self.transcriber:
            raise InvalidRequest("this server has no speech.transcriber in its assistant's settings")
        return self.transcriber

    async def _transcribe(self, translate: bool, call: Call) -> Json | EventStream | Response:
        fields, transcriber = call.fields(), self.listener()
        data = fields.require("file")
        form = fields.one_of("response_format", "json", "text", "verbose_json", "srt", "vtt")
        stream = str(fields.take("stream", default="false")).lower() == "true"
        if {*str(fields.take("timestamp_granularities[]", default="segment")).split()} != {"segment"}:
            raise fields.refusal("timestamp_granularities", "can only be segment; words are not timed")
        fields.ignore("model")
        fields.unsupported("chunking_strategy", "auto")
        heat = fields.take("temperature", _number, 0, 1, default=0.0)
        asked = Listening(language_of(fields), prompt_of(fields), heat, form not in ("json", "text"), translate)
        fields.finish()
        transcriber.check(asked)
        duration = 0.0

        async def segments() -> AsyncGenerator[Segment, None]:
            nonlocal duration
            async with self._hearing.turn():
                duration = len(samples := await sound.read(data, RATE)) / RATE
                async with contextlib.aclosing(transcriber.segments(samples, asked)) as found:
                    async for segment in found:
                        yield segment

        if stream:
            return EventStream(_deltas(segments()))
        found = [each async for each in segments()]
        text = "".join(each.text for each in found).strip()
        if form in ("text", "srt", "vtt"):
            return PlainTextResponse(
                f"{text}\n" if form == "text" else _subtitles(found, form),
                headers={"x-content-type-options": "nosniff"},
            )
        reply: Json = {"text": text, "usage": {"type": "duration", "seconds": duration}}
        if form == "verbose_json":
            language = found[0].language if found else asked.language
            reply |= {"task": "translate" if translate else "transcribe", "language": language, "duration": duration}
            reply["segments"] = [{"id": number} | asdict(each) for number, each in enumerate(found)]
        return reply

    async def _speak(self, call: Call) -> EventStream | Response:
        self.context.gate.admit()
        fields = call.fields()
        text = fields.require("input", checks.text, MAX_SPOKEN_CHARS)
        kind, events = fields.one_of("response_format", *sound.TYPES), fields.one_of("stream_format", "audio", "sse")
        speed = fields.take("speed", checks.number, 0.25, 4, default=1.0)
        name = fields.inner("voice").name("id") if isinstance(call.body.get("voice"), dict) else fields.name("voice")
        fields.ignore("model")
        fields.unsupported("instructions", "", instead="a voice has one manner")
        fields.finish()
        if not self.voices:
            raise InvalidRequest("this server has no speech.voices in its assistant's settings")
        if name not in (*self.voices, *STOCK_VOICES, ""):
            raise fields.refusal("voice", f"must be one of {', '.join(self.voices)}, got {name!r}")
        if not text.strip():
            raise fields.refusal("input", "is empty; give the text to speak")
        voice = self.voices.get(name) or next(iter(self.voices.values()))
        await (guard := self._safety.guard()).admit()
        text = await guard.strict(text, "output")

        async def parts() -> AsyncGenerator[bytes, None]:
            async with (
                self._speaking.turn(),
                contextlib.aclosing(sound.written(voice.speak(text, speed), voice.rate, kind)) as made,
            ):
                async for part in made:
                    yield part

        if events == "sse":
            return EventStream(_audio_events(parts()))
        return Spoken(await anext(rest := parts()), rest, sound.TYPES[kind])


class Spoken(StreamingResponse):
    """Its first part has been made, so that a refusal was a status."""

    def __init__(self, first: bytes, rest: AsyncGenerator[bytes, None], kind: str) -> None:
        async def parts() -> AsyncGenerator[bytes, None]:
            yield first
            async for part in rest:
                yield part

        super().__init__(parts(), media_type=kind, headers={"x-accel-buffering": "no"})
        self.rest = rest

    async def stream_response(self, send: Send) -> None:
        try:
            await super().stream_response(send)
        finally:
            await asyncio.shield(self.rest.aclose())


def language_of(fields: Fields) -> str:
    return re.split("[-_]", fields.name("language").lower())[0]


def prompt_of(fields: Fields) -> str:
    return fields.take("prompt", checks.text, 4096, default="")


async def _form(request: Request, data: bytes) -> Json:
    def read() -> Json:
        (form := Form(request.headers.get("content-type", ""), file := io.BytesIO())).write(data)
        return {name: value for name, value in form.finish().items() if value} | {"file": file.getvalue()}

    return await asyncio.to_thread(read)


def _number(name: str, given: Any, low: float, high: float) -> float:
    try:
        return checks.number(name, float(given) if isinstance(given, str) else given, low, high)
    except ValueError:
        raise Refusal(f"{name} must be a number from {low} to {high}", param=name) from None


async def _deltas(segments: AsyncGenerator[Segment, None]) -> AsyncGenerator[Json, None]:
    text = ""
    async with contextlib.aclosing(segments):
        async for segment in segments:
            text += (delta := segment.text if text else segment.text.lstrip())
            yield {"type": "transcript.text.delta", "delta": delta}
    yield {"type": "transcript.text.done", "text": text}


async def _audio_events(parts: AsyncGenerator[bytes, None]) -> AsyncGenerator[Json, None]:
    async with contextlib.aclosing(parts):
        async for part in parts:
            yield {"type": "speech.audio.delta", "audio": base64.b64encode(part).decode()}
    yield {"type": "speech.audio.done"}


def _subtitles(segments: list[Segment], form: str) -> str:
    def clock(seconds: float) -> str:
        whole, milliseconds = divmod(round(seconds * 1000), 1000)
        return (
            f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{',' if form == 'srt' else '.'}{milliseconds:03}"
        )

    cues = ["WEBVTT\n\n"] * (form == "vtt")
    for number, each in enumerate(segments, 1):
        text = " ".join(each.text.split()).replace("-->", "->")
        text = text.replace("&", "&amp;").replace("<", "&lt;") if form == "vtt" else text
        cues.append(f"{number}\n" * (form == "srt") + f"{clock(each.start)} --> {clock(each.end)}\n{text}\n\n")
    return "".join(cues)
