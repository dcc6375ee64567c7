"""One request and its reply: the body comes in within limits, a handler runs while its caller stays, JSON goes out."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route
from starlette.types import Receive, Scope, Send

from jaxserve.api.http import payload
from jaxserve.api.http.errors import Refusal, error_body, error_response, public
from jaxserve.api.http.fields import Fields
from jaxserve.protocol import JaxserveError, Overloaded

BODY_SECONDS = 30.0  # a body has this long, and another second for each `BODY_RATE` bytes that have come
BODY_RATE = 2**16
MAX_HELD_BYTES = 16 * payload.MAX_BODY_BYTES  # the bodies of all unfinished requests
WRITE_BYTES = 2**16
CHUNKS_PER_TURN = 16  # a stream that has fallen behind writes so many, then lets the others run

Json = dict[str, Any]

_JSON_HEADERS = ((b"content-type", b"application/json"),)
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
)


@dataclass(frozen=True)
class Call:
    request: Request  # for the path's parameters, the query and the headers
    body: Json  # empty if there is none
    size: int  # of the body, in bytes
    request_id: str

    def fields(self) -> Fields:
        return Fields(self.body)

    def with_headers(self, *names: str) -> Json:
        """The body, with these headers as fields. A WebSocket's messages have only the fields."""
        given = self.request.headers if self.request is not None else {}
        return self.body | {name.replace("-", "_"): given[name] for name in names if name in given}


@dataclass(frozen=True)
class EventStream:
    """Server-sent events. An error before the first chunk is the reply's status; a later one is the last event."""

    chunks: AsyncGenerator[Json, None]
    named: bool = False  # each event is named by its chunk's `type`, and no [DONE] follows
    on_error: Callable[[JaxserveError], Json] = error_body
    is_plain: Callable[[Json], bool] = lambda _: False  # true of a chunk that is small, has no id and holds no float


Handler = Callable[[Call], Awaitable[Json | EventStream | Response]]


class Body(NamedTuple):
    """How a route's body is read."""

    parse: Callable[[Request, bytes], Awaitable[Json]] = lambda _, data: payload.parse(data)
    most: int = 0  # bytes. Default: JSON's limit.


def route(path: str, handler: Handler, methods: Sequence[str] = ("POST",), body: Body = Body()) -> Route:  # noqa: B008
    """The handler, and then its stream, is cancelled when the caller leaves. Its errors go out in OpenAI's form."""
    return Route(path, _Endpoint(handler, body), methods=list(methods), name=path)


def handler_of(routes: Iterable[BaseRoute], method: str, path: str) -> Handler:
    """For another transport."""
    own = (each for each in routes if isinstance(each, Route) and each.path == path and method in (each.methods or ()))
    return next(each.endpoint.handler for each in own if isinstance(each.endpoint, _Endpoint))


class _Endpoint:
    held = 0  # bytes, in this process

    def __init__(self, handler: Handler, body: Body) -> None:
        self.handler, self._body = handler, body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        with contextlib.ExitStack() as cleanup, contextlib.suppress(ClientDisconnect):
            try:
                data = await _read(request, cleanup, self._body.most or payload.MAX_BODY_BYTES)
            except JaxserveError as error:
                return await error_response(error)(scope, receive, send)
            await _while_connected(self._answer(request, data, send), receive)

    async def _answer(self, request: Request, data: bytes, send: Send) -> None:
        async with contextlib.AsyncExitStack() as cleanup:
            try:
                body = await self._body.parse(request, data) if data else {}
                reply = await self.handler(Call(request, body, len(data), request.scope["state"]["request_id"]))
                if isinstance(reply, EventStream):
                    cleanup.push_async_callback(reply.chunks.aclose)
                    sending = _send_events(reply, await anext(reply.chunks, None), send)
                elif isinstance(reply, Response):
                    sending = reply(request.scope, request.receive, send)
                else:
                    sending = _send_json(await payload.encode_in_pieces(reply), send)
                    del reply  # several times the size of its text, and a caller that stalls would keep both
            except Exception as error:
                sending = error_response(public(error))(request.scope, request.receive, send)
            await sending


async def _read(request: Request, cleanup: contextlib.ExitStack, most: int) -> bytes:
    """The body counts as held until `cleanup` runs."""
    headers, parts, size = request.headers, [], 0

    def release() -> None:
        _Endpoint.held -= size

    if int(headers.get("content-length", 0)) > most:
        raise payload.too_large(most)
    cleanup.callback(release)

    async def take(part: bytes) -> None:
        nonlocal size
        parts.append(part)
        size += len(part)
        _Endpoint.held += len(part)
        if size > most:
            raise payload.too_large(most)
        if size > payload.INLINE_BYTES and _Endpoint.held > MAX_HELD_BYTES:
            raise Overloaded(f"the server holds its limit of {MAX_HELD_BYTES} bytes of requests; retry shortly")

    await receive_body(request, take)
    return b"".join(parts)


async def receive_body(request: Request, take: Callable[[bytes], Awaitable[None]]) -> None:
    """Hands over each part as it comes, and refuses a body that comes too slowly."""
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise Refusal("a compressed body is not supported; send it without content-encoding", status=415)
    start, size = asyncio.get_running_loop().time(), 0
    try:
        async with asyncio.timeout(BODY_SECONDS) as limit:
            async for part in request.stream():
                await take(part)
                size += len(part)
                if size >= BODY_RATE and not limit.expired():
                    limit.reschedule(start + BODY_SECONDS + size / BODY_RATE)
    except TimeoutError:
        rule = f"it has {BODY_SECONDS:g} s, and 1 s more for each {BODY_RATE} bytes"
        raise Refusal(f"the body came too slowly: {rule}", status=408, code="body_too_slow") from None


async def _while_connected(work: Awaitable[None], receive: Receive) -> None:
    """Once the body is read, all that can come is a disconnect. The server also reports one after the last write."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        limit.reschedule(0)

    try:
        async with asyncio.timeout(None) as limit:
            watcher = asyncio.create_task(watch())
            try:
                await work
            finally:
                watcher.cancel()
    except TimeoutError:
        if not limit.expired():
            raise


async def _send_json(pieces: list[str], send: Send) -> None:
    length = (b"content-length", b"%d" % sum(map(len, pieces)))
    await send({"type": "http.response.start", "status": 200, "headers": [*_JSON_HEADERS, length]})
    for piece in pieces[:-1]:
        await _write(piece, send)
        await asyncio.sleep(0)
    await _write(pieces[-1], send, last=True)


async def _send_events(stream: EventStream, chunk: Json | None, send: Send) -> None:
    async def event(chunk: Json) -> str:
        if stream.named:
            label = f"event: {chunk.get('type', 'error')}\n"
        else:
            label = f"id: {chunk['event_id']}\n" if "event_id" in chunk else ""
        return f"{label}data: {await payload.encode(chunk)}\n\n"

    await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
    end, count = "" if stream.named else "data: [DONE]\n\n", 0
    try:
        while chunk is not None:
            if stream.is_plain(chunk) and (data := payload.encode_quickly(chunk)):
                await send({"type": "http.response.body", "body": b"data: %b\n\n" % data, "more_body": True})
            else:
                await _write(await event(chunk), send)
            if (count := count + 1) % CHUNKS_PER_TURN == 0:
                await asyncio.sleep(0)
            chunk = await anext(stream.chunks, None)
    except Exception as error:
        end = await event(stream.on_error(public(error)))  # without [DONE], which would say that all has come
    await _write(end, send, last=True)


async def _write(text: str, send: Send, *, last: bool = False) -> None:
    """Waits for this caller's flow control, and holds up no other."""
    for start in range(0, len(text) or 1, WRITE_BYTES):
        more = not last or start + WRITE_BYTES < len(text)
        await send(
            {"type": "http.response.body", "body": text[start : start + WRITE_BYTES].encode(), "more_body": more}
        )
