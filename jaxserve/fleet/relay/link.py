"""The gateway's end: one stream to one replica, from its opening until it breaks or falls silent."""

import asyncio
import contextlib
import itertools
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

import grpc

from jaxserve.api import calls
from jaxserve.api.grpc import status
from jaxserve.api.http.payload import MAX_BODY_BYTES
from jaxserve.fleet import fleet_pb2 as wire
from jaxserve.fleet.relay import lane
from jaxserve.fleet.relay.dialing import SERVICE, Dialer
from jaxserve.fleet.relay.outbox import Outbox
from jaxserve.protocol import DeadlineExceeded, InvalidRequest, JaxserveError, Unavailable

PINGS_PER_TIMEOUT, LONGEST_PING_SECONDS = 10, 0.5
MAX_ORDER_BYTES = MAX_BODY_BYTES - 2**16
REPLY_BYTES = 64  # what each unread reply takes beside its content


class Lost(Unavailable):
    """The replica died, hung or was cut off while it had the request."""


class Inbox:
    """The replies to one order. Closing it cancels the order."""

    __slots__ = ("_id", "_link", "_replies", "_timer", "_waiter", "on_end", "tenant")

    def __init__(self, link: "Link", order: int, deadline: float | None, tenant: str) -> None:
        self._link, self._id, self.tenant = link, order, tenant
        self._replies: deque[bytes | JaxserveError] = deque()
        self._waiter: asyncio.Future[None] | None = None
        self._timer = None if deadline is None else asyncio.get_running_loop().call_at(deadline, self._expire)
        self.on_end: Callable[[bool], None] = lambda _: None  # once the replica is done with it; True if it finished

    def __enter__(self) -> "Inbox":
        return self

    def __exit__(self, *_: object) -> None:
        self._link.cancel(self._id)
        unread = self._link.unread
        unread[self.tenant] -= sum(REPLY_BYTES + len(reply) for reply in self._replies if isinstance(reply, bytes))
        if not unread[self.tenant]:
            del unread[self.tenant]
        self._replies.clear()
        if self._timer:
            self._timer.cancel()

    async def get(self) -> bytes:
        while not self._replies:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        if isinstance(reply := self._replies.popleft(), JaxserveError):
            raise reply
        self._link.unread[self.tenant] -= REPLY_BYTES + len(reply)
        return reply

    def put(self, reply: bytes | JaxserveError) -> None:
        self._replies.append(reply)
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _expire(self) -> None:
        if self._link.cancel(self._id):
            self.put(DeadlineExceeded("the request did not finish within its timeout"))


class Link:
    def __init__(self, on_status: Callable[[wire.ReplicaStatus], None]) -> None:
        self._on_status, self._outbox, self._ids = on_status, Outbox(wire.Orders), itertools.count(1)
        self._inboxes: dict[int, Inbox] = {}
        self._silent_pings, self._pinged_at, self._heard = 0, 0.0, 0
        self._broken: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self.round_trip = float("inf")  # the shortest so far
        self.way: str | None = None
        self.unread: Counter[str] = Counter()  # bytes that each tenant's callers have yet to take

    @property
    def idle(self) -> bool:
        return not self._inboxes

    def order(self, method: str, request: Any, deadline: float | None = None, **fields: Any) -> Inbox:
        if len(data := request.SerializeToString()) > MAX_ORDER_BYTES:
            raise InvalidRequest(f"the request has {len(data)} bytes; the limit is {MAX_ORDER_BYTES}")
        if self._broken.done():
            raise Unavailable("the replica has just been lost")
        if (call := calls.current()).traceparent:
            fields |= {"traceparent": call.traceparent[:1024], "tracestate": call.tracestate[:1024]}
        self._outbox.next(len(data)).orders.add(id=(order := next(self._ids)), method=method, request=data, **fields)
        inbox = self._inboxes[order] = Inbox(self, order, deadline, fields.get("tenant", ""))
        return inbox

    def cancel(self, order: int) -> bool:
        if inbox := self._inboxes.pop(order, None):
            self._outbox.next().orders.add(id=order)
            inbox.on_end(False)
        return inbox is not None

    def cut(self, cause: str) -> None:
        if not self._broken.done():
            self._broken.set_result(cause)

    async def run(self, dialer: Dialer, address: str, name: str, timeout: float) -> str:
        """Returns why it ended. The caller then calls `fail`."""
        tasks = [asyncio.create_task(self._carry(dialer, address, name)), asyncio.create_task(self._ping(timeout))]
        try:
            return await asyncio.shield(self._broken)
        finally:
            self.cut("the gateway let it go")
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def fail(self, error: Callable[[], JaxserveError]) -> None:
        inboxes, self._inboxes = self._inboxes, {}
        for inbox in inboxes.values():
            inbox.on_end(False)
            inbox.put(error())

    async def _carry(self, dialer: Dialer, address: str, name: str) -> None:
        cause, service = "it closed the stream", f"/{SERVICE.full_name}"
        async with contextlib.AsyncExitStack() as cleanup:
            cleanup.callback(lambda: self.cut(cause))
            channel = await cleanup.enter_async_context(dialer.channel(address, name))
            invite = channel.unary_unary(f"{service}/Invite", response_deserializer=wire.Invitation.FromString)
            relay = channel.stream_stream(f"{service}/Relay", wire.Orders.SerializeToString, wire.Reports.FromString)
            try:
                invitation = await invite(b"", metadata=dialer.metadata)
                self._silent_pings = -2 * PINGS_PER_TIMEOUT  # a port that is filtered takes a while to fail
                quick = await lane.take(invitation, address, name, dialer.tls)
                call, self.way = (quick, "websocket") if quick else (relay(metadata=dialer.metadata), "grpc")
                cleanup.callback(call.cancel)
                sending = asyncio.create_task(self._outbox.send(call.write))
                sending.add_done_callback(lambda ended: ended.cancelled() or ended.exception())  # reading fails too
                cleanup.callback(sending.cancel)
                self._pinged_at = 0.0
                await self._read(call)
            except grpc.aio.AioRpcError as error:
                cause = f"{error.code().name}: {(error.details() or '')[:300]}"

    async def _read(self, call: Any) -> None:
        while (message := await call.read()) is not grpc.aio.EOF:
            self._silent_pings = 0
            for report in message.reports[:]:
                if inbox := self._inboxes.get(report.id):
                    self._deliver(report, inbox)
            if message.HasField("status"):
                if self._pinged_at:
                    self.round_trip, self._pinged_at = min(self.round_trip, time.monotonic() - self._pinged_at), 0.0
                self._on_status(message.status)
                if message.status.changes > self._heard:
                    self._outbox.next().heard = self._heard = message.status.changes

    def _deliver(self, report: wire.Report, inbox: Inbox) -> None:
        if report.last:
            del self._inboxes[report.id]
            inbox.on_end(not (failed := report.HasField("failure")))
            if failed:
                return inbox.put(_error(report.failure))
        self.unread[inbox.tenant] += REPLY_BYTES + len(reply := report.reply)
        inbox.put(reply)

    async def _ping(self, timeout: float) -> None:
        """It counts pings and not time, so that a pause of this process does not make every replica look dead."""
        interval = min(timeout / PINGS_PER_TIMEOUT, LONGEST_PING_SECONDS)
        while self._silent_pings * interval < timeout:
            self._outbox.next().ping, self._pinged_at = True, self._pinged_at or time.monotonic()
            self._silent_pings += 1
            await asyncio.sleep(interval)
        self.cut(f"it was silent for {timeout:g} s")


def _error(failure: wire.Failure) -> JaxserveError:
    if failure.reason in ("DRAINING", "UNAVAILABLE"):
        return Unavailable(failure.message) if failure.reason == "DRAINING" else Lost("the replica's engine failed")
    return status.named(failure.reason, failure.message, failure.retry_after)
