"""A decode replica gets a prompt's KV pages from a prefill replica. Whatever it does not get, it computes."""

import asyncio
import contextlib
import logging
import time
from collections import OrderedDict
from collections.abc import AsyncGenerator, Sequence
from typing import Any, Protocol

import grpc

from jaxserve.api.gate import Gate
from jaxserve.api.grpc import rpcs
from jaxserve.fleet import fleet_pb2 as wire
from jaxserve.fleet.relay.dialing import SERVICE, Dialer
from jaxserve.protocol import InvalidRequest, ModelInfo, Request, SamplingParams

BEAT_SECONDS, SILENCE_SECONDS = 1.0, 4.0
PAUSE_SECONDS = 5.0  # for which a replica that failed is not asked
MAX_CHANNELS = 256

logger = logging.getLogger("jaxserve")


class Pages(Protocol):
    """Of one prompt, in one engine. `engine/tiers/handover.py` has them."""

    def lacking(self) -> range: ...

    def send(self, pages: range) -> AsyncGenerator[list[bytes], None]: ...

    async def receive(self, first: int, entries: Sequence[bytes]) -> int: ...


class Handovers:
    def __init__(self, gate: Gate, dialer: Dialer) -> None:
        self._gate, self._dialer = gate, dialer
        self._channels: OrderedDict[tuple[str, str], grpc.aio.Channel] = OrderedDict()
        self._failed_at: dict[str, float] = {}
        self.pages = self.failures = 0

    async def fetch(self, request: Request, info: ModelInfo, address: str, name: str) -> None:
        self._failed_at = {peer: at for peer, at in self._failed_at.items() if at > time.monotonic() - PAUSE_SECONDS}
        pages = self._pages(info, request, "decode")
        if not pages or address in self._failed_at or not (lacking := pages.lacking()):
            return
        message = wire.PrefillRequest(
            model=info.model, fingerprint=info.fingerprint, token_ids=request.prompt_token_ids
        )
        message.cache_salt, message.tenant, message.weight = request.cache_salt, request.tenant, request.weight
        message.priority, message.first_page, message.last_page = request.priority, lacking.start, lacking.stop
        ask = (await self._channel(address, name)).unary_stream(
            f"/{SERVICE.full_name}/Prefill", wire.PrefillRequest.SerializeToString, wire.Pages.FromString
        )
        call, first = ask(message, metadata=self._dialer.metadata, timeout=request.timeout), lacking.start
        try:
            while (reply := await _read(call)) is not grpc.aio.EOF:
                taken = await pages.receive(first, reply.entries) if reply.entries else 0
                first, self.pages = first + taken, self.pages + taken
                if taken < len(reply.entries):
                    break
        except (grpc.aio.AioRpcError, TimeoutError) as error:
            code = error.code() if isinstance(error, grpc.aio.AioRpcError) else None
            self.failures += 1
            if code not in (grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.DEADLINE_EXCEEDED):
                self._failed_at[address] = time.monotonic()
                logger.warning(
                    "no pages from %r (%s); prompts are computed here", address, code.name if code else "silence"
                )
        finally:
            call.cancel()

    async def serve(self, message: wire.PrefillRequest, context: Any) -> None:
        backend, info = await self._gate.find(message.model, "generate", message.tenant)
        rpcs.check_room(len(message.token_ids), info)
        owner = {name: getattr(message, name) for name in ("cache_salt", "tenant", "weight", "priority")}
        request = Request(message.token_ids[:], SamplingParams(max_tokens=1, temperature=0), stream=False, **owner)
        if info.fingerprint != message.fingerprint or not (pages := self._pages(info, request, "prefill")):
            raise InvalidRequest("pages come only from a replica with --kv-role prefill and the same fingerprint")

        async def compute() -> None:
            async for _ in backend.generate(request):
                pass

        computing = asyncio.create_task(compute())
        try:
            while not (await asyncio.wait([computing], timeout=BEAT_SECONDS))[0]:
                await rpcs.write(context, wire.Pages())
            computing.result()
        finally:
            computing.cancel()
        async with contextlib.aclosing(pages.send(range(message.first_page, message.last_page))) as batches:
            async for entries in batches:
                await rpcs.write(context, wire.Pages(entries=entries))

    async def close(self) -> None:
        await asyncio.gather(*(channel.close() for channel in self._channels.values()))

    def _pages(self, info: ModelInfo, request: Request, role: str) -> Pages | None:
        engine: Any = next((each for each, own in self._gate.catalog.engines() if own.model == info.base), None)
        request = request.amended(adapter=info.model) if info.parent else request
        return engine.handover(request) if getattr(engine, "role", "") == role else None

    async def _channel(self, *peer: str) -> grpc.aio.Channel:
        address, name = peer
        channel = self._channels.pop((address, name), None) or self._dialer.channel(address, name)
        self._channels[address, name] = channel
        if len(self._channels) > MAX_CHANNELS:
            await self._channels.popitem(last=False)[1].close()
        return channel


async def _read(call: Any) -> Any:
    async with asyncio.timeout(SILENCE_SECONDS):
        return await call.read()
