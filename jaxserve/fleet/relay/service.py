"""The replica's end: runs a gateway's orders through the same gate as any caller's, and reports on itself."""

import asyncio
import contextlib
import functools
import hashlib
import time
from collections import Counter
from collections.abc import AsyncGenerator
from typing import Any

import grpc
from starlette.datastructures import Headers
from starlette.routing import BaseRoute, WebSocketRoute
from starlette.types import Receive, Scope, Send

from jaxserve.api import calls
from jaxserve.api.gate import Gate
from jaxserve.api.grpc import inference_pb2 as pb
from jaxserve.api.grpc import messages, models, rpcs, status
from jaxserve.api.grpc.service import INLINE_POSITIONS, InferenceService
from jaxserve.api.grpc.wire import decode, parse, refuse_unknown
from jaxserve.fleet import fleet_pb2 as wire
from jaxserve.fleet.broadcast import Flights
from jaxserve.fleet.relay import lane
from jaxserve.fleet.relay.dialing import Dialer
from jaxserve.fleet.relay.handover import Handovers
from jaxserve.fleet.relay.outbox import Outbox
from jaxserve.fleet.relay.prefixes import Prefixes
from jaxserve.protocol import EncodeRequest, Event, InvalidRequest, JaxserveError, ModelInfo, Request, Unavailable
from jaxserve.protocol.limits import MAX_REPLY_ENTRIES

LOOK_SECONDS = 0.1
SILENCE_SECONDS = 30.0  # after which a gateway is taken for dead, and its requests are stopped
HEARING_SECONDS = 2.0  # for which an admin call waits for gateways to hear of its change
PROBE = "A naïve test:\n\t 12345 東京 🙂"
_TEXT_CALLS = {
    "Tokenize": pb.TokenizeRequest,
    "Detokenize": pb.DetokenizeRequest,
    "TokenizerInfo": pb.TokenizerInfoRequest,
}


class ReplicaService:
    def __init__(self, gate: Gate, dialer: Dialer, invitations: lane.Invitations) -> None:
        self._invitations = invitations
        self.gate, self.text, self.handovers = gate, InferenceService(gate), Handovers(gate, dialer)
        self.flights, self.streams = Flights(), set[_Stream]()
        self.digests: dict[str, tuple[str, str]] = {}  # of each model's vocabulary and template
        self.prefixes: dict[tuple[str, str], Prefixes] = {}  # by name and fingerprint
        self.updating: set[str] = set()  # models whose new requests wait for weights
        self.changes = 0
        self._describing = asyncio.Lock()

    def routes(self) -> list[BaseRoute]:
        return [WebSocketRoute(lane.PATH, self)]

    def open(self) -> None:
        """Gateways have been told all along how far the server is."""

    async def close(self) -> None:
        await self.handovers.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await receive()  # the handshake
        ticket = Headers(scope=scope).get("authorization", "").removeprefix("Bearer ")
        with contextlib.suppress(OSError, RuntimeError, JaxserveError):  # the gateway left, or may no longer call
            if invitation := self._invitations.open.pop(ticket, None):
                await send({"type": "websocket.accept"})
                await send({"type": "websocket.send", "text": invitation.proof})
                if (await asyncio.wait_for(receive(), lane.TICKET_SECONDS)).get("text") == invitation.answer:
                    await self.Relay(lane.ReplicaEnd(receive, send))
            await send({"type": "websocket.close"})

    async def Invite(self, message: wire.InviteRequest, context: Any) -> wire.Invitation:
        return self._invitations.make()

    async def Relay(self, context: Any) -> None:
        stream = _Stream(self, context)
        try:
            await stream.serve()
        finally:
            self.streams.discard(stream)

    async def Prefill(self, message: wire.PrefillRequest, context: Any) -> None:
        await self.handovers.serve(message, context)

    async def announce(self) -> None:
        """Tells of a change, and waits until no gateway can answer from its cache for what was before."""
        self.changes = change = self.changes + 1
        versions = {_version(info) for info in self.gate.catalog.infos().values()}
        self.prefixes = {version: each for version, each in self.prefixes.items() if version in versions}
        for stream in self.streams:
            stream.untold = {version: marks for version, marks in stream.untold.items() if version in versions}
            stream.tell_status()
        end = time.monotonic() + HEARING_SECONDS
        while any(stream.heard_of < change for stream in self.streams) and time.monotonic() < end:
            await asyncio.sleep(0.002)

    async def describe(self) -> None:
        async with self._describing:
            for name, info in self.gate.catalog.infos().items():
                if name not in self.digests and not info.parent:
                    backend = self.gate.catalog.backend(name, None)
                    pieces = await backend.detokenize(range(min(info.vocab_size, MAX_REPLY_ENTRIES)))
                    vocabulary = _digest(pieces, await backend.tokenize(PROBE, add_special_tokens=False))
                    template = _digest(await backend.tokenizer_info(), await backend.tokenize(PROBE))
                    self.digests[name] = vocabulary, template


class _Stream:
    def __init__(self, service: ReplicaService, context: Any) -> None:
        self._service, self._gate, self._context = service, service.gate, context
        self._outbox, self._heard = Outbox(wire.Reports), time.monotonic()
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._active: Counter[str] = Counter()  # by model
        self.untold: dict[tuple[str, str], list[int]] = {}  # marks, as the service's prefixes are kept
        self._told, self.heard_of = "", 0

    async def serve(self) -> None:
        """Until the gateway leaves, or the server is on its way out and has answered every order."""
        ends = [asyncio.create_task(self._read()), asyncio.create_task(self._outbox.send(self._context.write))]
        describing: asyncio.Task[None] | None = None
        try:
            while time.monotonic() < self._heard + SILENCE_SECONDS:
                calls.current().caller.check()
                if self._gate.up and not describing:
                    describing = asyncio.create_task(self._introduce())
                if self._state() != self._told:
                    self.tell_status()
                if self._told in ("draining", "failed") and not self._tasks and self._outbox.empty.is_set():
                    return
                if describing and describing.done():
                    describing.result()
                for ended in (await asyncio.wait(ends, timeout=LOOK_SECONDS, return_when=asyncio.FIRST_COMPLETED))[0]:
                    return ended.result()
        finally:
            tasks = [*ends, *filter(None, [describing]), *self._tasks.values()]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _introduce(self) -> None:
        await self._service.describe()
        self.untold = {version: list(each) for version, each in self._service.prefixes.items()}
        self._service.streams.add(self)
        self.tell_status()

    def _state(self) -> str:
        return "loading" if self._gate.up and self not in self._service.streams else self._gate.state

    def tell_status(self) -> None:
        told = self._outbox.next().status
        told.Clear()
        told.state = self._told = self._state()
        if self not in self._service.streams:
            return
        engines = {info.model: engine for engine, info in self._gate.catalog.engines()}
        told.changes = self._service.changes
        for name, info in self._gate.catalog.infos().items():
            among = told.adapters if info.parent else told.models
            model = among.add(info=_serialized(info), marks=self.untold.pop(_version(info), ()))
            if not info.parent:
                model.vocabulary, model.template = self._service.digests[name]
            if engine := engines.get(name):
                model.loaded, model.updating = True, name in self._service.updating
                stats, model.role = engine.stats(), getattr(engine, "role", "")
                model.others = max(stats.running + stats.waiting - self._active[name], 0)
                model.progress = stats.steps + stats.generation_tokens

    async def _read(self) -> None:
        while (data := await self._context.read()) is not grpc.aio.EOF:
            message, self._heard = decode(wire.Orders, data), time.monotonic()
            self.heard_of = max(self.heard_of, message.heard)
            for order in message.orders:
                if order.method and order.id not in self._tasks:
                    self._tasks[order.id] = asyncio.create_task(self._obey(order))
                elif not order.method and (task := self._tasks.pop(order.id, None)):
                    task.cancel()
            if message.ping:
                self.tell_status()

    async def _obey(self, order: wire.Order) -> None:
        admitted = self._gate.serving
        try:
            refuse_unknown(order)
            calls.continue_trace(order.traceparent, order.tracestate)
            if order.method == "Generate":
                return await self._generate(order)
            if order.method == "Encode":
                reply = await self._encode(order)
            elif kind := _TEXT_CALLS.get(order.method):
                reply = await getattr(self._service.text, order.method)(parse(kind, order.request), self._context)
            else:
                raise InvalidRequest("the replica does not know this order; upgrade it")
            self._report(order.id, reply.SerializeToString(), True)
        except Exception as failure:
            error = rpcs.for_caller(failure, "Relay")
            orderly = isinstance(error, Unavailable) and (self._gate.state in ("draining", "asleep") or not admitted)
            told = wire.Failure(reason="DRAINING" if orderly else status.of(error)[1])
            told.message, told.retry_after = (
                str(error).encode(errors="replace").decode(),
                getattr(error, "retry_after", 0),
            )
            self._outbox.next().reports.add(id=order.id, last=True, failure=told)
        finally:
            self._tasks.pop(order.id, None)

    async def _generate(self, order: wire.Order) -> None:
        message = parse(pb.GenerateRequest, order.request)
        backend, info = await self._gate.find(message.model, "generate", order.tenant)
        owner: dict[str, Any] = {"tenant": order.tenant, "weight": order.weight or 1.0}
        request = await rpcs.convert(
            len(order.request), lambda: Request(message.token_ids.ids[:], **messages.request_fields(message), **owner)
        )
        self._remember(info, order.marks[:])

        async def run(request: Request) -> AsyncGenerator[Event, None]:
            await self._service.handovers.fetch(request, info, order.prefill_address, order.prefill_name)
            async with contextlib.aclosing(backend.generate(request)) as events:
                async for event in events:
                    yield event

        start = run if order.prefill_address else backend.generate
        if order.share:
            key = (_version(info), request.tenant, order.share)
            source = self._service.flights.join(key, lambda: start(request.amended(timeout=None)), request.timeout)
        else:
            source = start(request)
        unfinished = request.sampling.n
        self._active[info.base] += 1
        try:
            async with contextlib.aclosing(source) as events:
                async for event in events:
                    if len(event.logprobs or ()) + len(event.prompt_logprobs or ()) > INLINE_POSITIONS:
                        reply = await asyncio.to_thread(messages.event_to_proto, event)
                    else:
                        reply = messages.event_to_proto(event)
                    unfinished -= event.finish_reason is not None
                    self._report(order.id, reply.SerializeToString(), not unfinished)
        finally:
            self._active[info.base] -= 1
        if unfinished:
            raise JaxserveError("the reply ended before every sample had finished")

    async def _encode(self, order: wire.Order) -> pb.EncodeResponse:
        message = parse(pb.EncodeRequest, order.request)
        owner: dict[str, Any] = {"tenant": order.tenant, "weight": order.weight or 1.0}
        request = await rpcs.convert(
            len(order.request), lambda: EncodeRequest(**models.encode_fields(message), **owner)
        )
        backend, info = await self._gate.find(message.model, request.task)
        self._active[info.model] += 1
        try:
            encoded = await backend.encode(request)
        finally:
            self._active[info.model] -= 1
        return await rpcs.convert(encoded.values.nbytes, lambda: models.encoded_to_proto(encoded))

    def _report(self, order: int, reply: bytes, last: bool) -> None:
        self._outbox.next(len(reply)).reports.add(id=order, reply=reply, last=last)

    def _remember(self, info: ModelInfo, marks: list[int]) -> None:
        """So that every gateway learns where a prefix is, a new one too."""
        if marks and info.prefix_caching:
            capacity = info.num_pages * info.page_size
            self._service.prefixes.setdefault(_version(info), Prefixes(capacity)).add(marks)
            for other in self._service.streams - {self}:
                other.untold.setdefault(_version(info), []).extend(marks)


def _version(info: ModelInfo) -> tuple[str, str]:
    return info.model, info.fingerprint


@functools.lru_cache(maxsize=4096)
def _serialized(info: ModelInfo) -> bytes:
    return models.info_to_proto(info).SerializeToString()


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]
