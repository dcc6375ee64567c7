"""The relay over a WebSocket on the replica's HTTP port, where a round trip costs less than gRPC's in Python.

The gateway asks for an invitation over gRPC. If the port is mapped elsewhere, whatever answers there cannot give the
proof, and sees only a ticket that is of no use without the answer. The relay then stays on gRPC.
"""

import asyncio
import contextlib
import secrets
import ssl
from typing import Any

import grpc
from starlette.types import Receive, Send
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, WebSocketException

from jaxserve.api import network
from jaxserve.fleet import fleet_pb2 as wire

PATH = "/relay"
TICKET_SECONDS, CONNECT_SECONDS = 10.0, 1.0


class Invitations:
    def __init__(self) -> None:
        self.port = 0
        self.open: dict[str, wire.Invitation] = {}  # by ticket

    def make(self) -> wire.Invitation:
        ticket, proof, answer = (secrets.token_hex(32) for _ in range(3))
        self.open[ticket] = wire.Invitation(port=self.port, ticket=ticket, proof=proof, answer=answer)
        asyncio.get_running_loop().call_later(TICKET_SECONDS, self.open.pop, ticket, None)
        return self.open[ticket]


class ReplicaEnd:
    """It reads and writes as a gRPC call's context does."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send

    async def read(self) -> Any:
        return grpc.aio.EOF if (data := (await self._receive()).get("bytes")) is None else data

    async def write(self, message: wire.Reports) -> None:
        await self._send({"type": "websocket.send", "bytes": message.SerializeToString()})


class GatewayEnd:
    """It reads and writes as a gRPC call does."""

    def __init__(self, socket: ClientConnection) -> None:
        self._socket = socket

    async def read(self) -> Any:
        try:
            return wire.Reports.FromString(await self._socket.recv(decode=False))
        except ConnectionClosed:
            return grpc.aio.EOF

    async def write(self, message: wire.Orders) -> None:
        await self._socket.send(message.SerializeToString())

    def cancel(self) -> None:
        self._socket.transport.abort()


async def take(invitation: wire.Invitation, address: str, name: str, tls: ssl.SSLContext | None) -> GatewayEnd | None:
    url = f"{'wss' if tls else 'ws'}://{network.join(network.host_of(address), invitation.port)}{PATH}"
    options: dict[str, Any] = {"max_size": None, "compression": None, "ping_interval": None, "proxy": None, "ssl": tls}
    options |= {"server_hostname": name} if tls and name else {}
    with contextlib.suppress(OSError, WebSocketException), contextlib.ExitStack() as on_failure:
        async with asyncio.timeout(CONNECT_SECONDS):
            socket = await connect(url, additional_headers={"authorization": f"Bearer {invitation.ticket}"}, **options)
            on_failure.callback(socket.transport.abort)
            if await socket.recv() == invitation.proof:
                await socket.send(invitation.answer)
                on_failure.pop_all()
                return GatewayEnd(socket)
    return None
