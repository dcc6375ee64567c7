"""Runs an ASGI app on uvicorn, inside an event loop whose signals and life cycle belong to someone else."""

import asyncio
import contextlib
import os
import socket
import ssl
from collections.abc import Iterator

import uvicorn
from starlette.types import ASGIApp

from jaxserve.api import network
from jaxserve.api.http import connection, payload, websocket_connection


class HttpServer:
    """The constructor binds the port."""

    def __init__(
        self, app: ASGIApp, host: str, port: int, *, certfile: str | None, keyfile: str | None, ca: str | None = None
    ) -> None:
        certfile, keyfile, ca = (path and os.path.expanduser(path) for path in (certfile, keyfile, ca))
        self._socket = network.listen(host, port, "--port")
        # Connections inherit this. asyncio sets it only on sockets of its own, and without it a token can wait 40 ms.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        network.allow_many_connections()
        self.port: int = self._socket.getsockname()[1]
        config = uvicorn.Config(
            app,
            ssl_certfile=certfile,
            ssl_keyfile=keyfile,
            ssl_ca_certs=ca,
            ssl_cert_reqs=ssl.CERT_OPTIONAL if ca else ssl.CERT_NONE,  # probes have none; `edge` asks all others
            backlog=network.BACKLOG,
            http=connection.Connection,
            timeout_keep_alive=int(connection.IDLE_SECONDS),
            proxy_headers=False,
            lifespan="off",
            ws=websocket_connection.WebSocketConnection,
            ws_max_size=payload.MAX_BODY_BYTES,
            ws_ping_interval=websocket_connection.PING_SECONDS,
            ws_ping_timeout=websocket_connection.STALL_SECONDS,
            ws_per_message_deflate=False,  # it costs time per token, and memory per connection
            log_config=None,
            access_log=False,
            server_header=False,
        )
        self._server = _WithoutSignals(config)

    async def start(self) -> None:
        self._task = asyncio.create_task(self._server.serve([self._socket]))
        while not self._server.started:
            if (await asyncio.wait([self._task], timeout=0.005))[0]:
                return self._task.result()

    async def stop(self, grace: float) -> None:
        """Gives replies `grace` seconds to reach their callers."""
        self._server.should_exit = True
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._task, grace)

    def release(self) -> None:
        """Frees the port of a server that never started."""
        self._socket.close()


class _WithoutSignals(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield
