"""The call that the running task serves: who made it, which API it came by, and which trace it continues."""

import re
from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import grpc

from jaxserve.api.access import Caller

Message = MutableMapping[str, Any]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Callable[[], Awaitable[Message]], Send], Awaitable[None]]
OnRefusal = Callable[["Call", str], None]  # also gets the status

PROBES = ("/health", "/metrics", "/grpc.health.")  # their failing is an answer, not a refusal
_HEADERS = ("traceparent", "tracestate", "cache-control")
_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}(-.*)?")


@dataclass(frozen=True, slots=True)
class Call:
    api: str = ""  # http, websocket, grpc or kserve
    traceparent: str = ""  # the two headers of W3C Trace Context
    tracestate: str = ""
    on_refusal: OnRefusal = lambda *_: None
    request_id: str = ""  # once it is known
    cache_control: str = ""
    caller: Caller = Caller()
    user: str = ""  # the end user that the caller names
    headers: dict[str, str] = field(default_factory=dict)  # for the reply

    @property
    def trace_id(self) -> str | None:
        match = _TRACEPARENT.fullmatch(self.traceparent.strip())
        return match[1] if match else None


_current: ContextVar[Call] = ContextVar("call", default=Call())  # noqa: B039 (it is frozen)


def current() -> Call:
    return _current.get()


def act_for(caller: Caller) -> None:
    """For the rest of the task."""
    _current.set(replace(current(), caller=caller))


def name_user(user: str) -> None:
    """For the rest of the task."""
    _current.set(replace(current(), user=user))


def tenant() -> str:
    return _current.get().caller.tenant


def tell(headers: Mapping[str, str]) -> None:
    """Adds them to the reply, if it has not begun. gRPC sends them as trailers."""
    if (call := current()).api:
        call.headers.update(headers)


def continue_trace(traceparent: str, tracestate: str = "") -> None:
    """For a message with a trace of its own, on a connection that carries many. It holds for the rest of the task."""
    _current.set(replace(current(), traceparent=traceparent, tracestate=tracestate))


def identify(request_id: str) -> Call:
    """Names the request in whatever the task logs from now on."""
    _current.set(call := replace(current(), request_id=request_id))
    return call


def refused(status: str | int, request_id: str = "") -> None:
    """Reports an error that is not an HTTP status. `status` becomes a label, so it must not come from the caller."""
    call = current()
    call.on_refusal(replace(call, request_id=request_id or call.request_id), str(status))


class HttpCalls:
    """ASGI middleware."""

    def __init__(self, app: App, on_refusal: OnRefusal) -> None:
        self._app, self._on_refusal = app, on_refusal

    async def __call__(self, scope: Message, receive: Callable[[], Awaitable[Message]], send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"].startswith(PROBES):
            return await self._app(scope, receive, send)

        def watched(message: Message) -> Awaitable[None]:
            if status := message.get("status"):
                message["headers"] = [*message["headers"], *((k.encode(), v.encode()) for k, v in call.headers.items())]
                if status >= 400:
                    refused(status, _header(message, b"x-request-id"))
            return send(message)

        parent, state, cache = (_header(scope, name.encode()) for name in _HEADERS)
        call = Call(scope["type"], parent, state, self._on_refusal, cache_control=cache)
        token = _current.set(call)
        try:
            await self._app(scope, receive, watched)
        finally:
            _current.reset(token)


class GrpcCalls(grpc.aio.ServerInterceptor):
    """gRPC runs a call's interceptors and its handler in one task."""

    def __init__(self, on_refusal: OnRefusal) -> None:
        self._on_refusal = on_refusal

    async def intercept_service(self, continuation: Callable[..., Any], details: Any) -> Any:
        if not details.method.startswith(PROBES):
            api = "kserve" if details.method.startswith("/inference.") else "grpc"
            given = details.invocation_metadata
            parent, state, cache = (",".join(value for key, value in given if key == name) for name in _HEADERS)
            _current.set(Call(api, parent, state, self._on_refusal, cache_control=cache))
        return await continuation(details)


def _header(message: Message, name: bytes) -> str:
    return b",".join(value for key, value in message.get("headers", ()) if key == name).decode("latin-1")
