"""One HTTP/1.1 connection, with limits that uvicorn lacks: on headers, on idlers, and on callers that do not read."""

import asyncio
import json
import re
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from jaxserve.api.http.errors import Refusal, error_body

MAX_HEAD_BYTES = 2**16
IDLE_SECONDS = 75.0  # to send a request's headers. It is above the 60 s for which load balancers keep a connection.
STALL_SECONDS = 300.0  # for a caller whose buffers are full to start reading again

# Java's client offers HTTP/2 on every request, and the parser drops the body of a request that offers an upgrade.
_OFFER_OF_HTTP2 = re.compile(rb"\r\nupgrade: *h2c(?=\r\n)", re.IGNORECASE)


class Connection(HttpToolsProtocol):
    _idle: asyncio.TimerHandle | None = None
    _stall: asyncio.TimerHandle | None = None
    _in_head = True
    _unparsed = 0  # bytes since the last that ended a head or belonged to a body

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.app_state = {"certified": bool(transport.get_extra_info("peercert"))}  # each request's `state`
        self._idle = self.loop.call_later(IDLE_SECONDS, transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel(self._idle)
        _cancel(self._stall)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._in_head and (offer := _OFFER_OF_HTTP2.search(data, 0, data.find(b"\r\n\r\n") + 2)):
            data = data[: offer.start()] + data[offer.end() :]
        while data and not self.transport.is_closing() and self.transport.get_protocol() is self:
            room = MAX_HEAD_BYTES - self._unparsed
            piece, data = data[:room], data[room:]
            self._unparsed += len(piece)
            super().data_received(piece)
            if self._unparsed == MAX_HEAD_BYTES:
                self._refuse(431, f"the URL and headers pass the limit of {MAX_HEAD_BYTES} bytes")

    def on_headers_complete(self) -> None:
        _cancel(self._idle)
        self._in_head, self._unparsed = False, 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._in_head, self._unparsed = True, 0
        super().on_message_complete()

    def on_response_complete(self) -> None:
        if not self.pipeline:
            self._idle = self.loop.call_later(IDLE_SECONDS, self.transport.abort)
        super().on_response_complete()

    def pause_writing(self) -> None:
        self._stall = self.loop.call_later(STALL_SECONDS, self.transport.abort)
        super().pause_writing()

    def resume_writing(self) -> None:
        _cancel(self._stall)
        super().resume_writing()

    def send_400_response(self, msg: str) -> None:
        self._refuse(400, "this is not a valid HTTP/1.1 request; is it meant for the gRPC port, or for TLS?")

    def _refuse(self, status: int, message: str) -> None:
        body = json.dumps(error_body(Refusal(message)))
        head = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close"
        self.transport.write(f"HTTP/1.1 {status} \r\n{head}\r\n\r\n{body}".encode())
        self.transport.close()


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
