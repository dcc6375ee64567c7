"""The exact response cache. A reply is a function of the fingerprint and the request, so a hit is the reply."""

import contextlib
import struct
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import replace

from jaxserve.api import calls
from jaxserve.fleet import stored
from jaxserve.fleet.broadcast import Flights
from jaxserve.fleet.routing.replica import Hosted
from jaxserve.fleet.state.cache import Cache
from jaxserve.protocol import Event, ModelInfo, Origin, Request
from jaxserve.protocol.events import joined

Run = Callable[[Request, bytes], AsyncGenerator[Event, None]]  # also takes the key under which replicas may share it

_LENGTH = struct.Struct("<I")


class Replies:
    def __init__(self, cache: Cache | None) -> None:
        self.cache, self.flights = cache, Flights()
        self.counts: Counter[str] = Counter()

    def may_keep(self, request: Request, hosted: Hosted) -> bool:
        decided = request.sampling.greedy or request.sampling.seed is not None
        exact = hosted.loaded and hosted.info.determinism != "fast"
        refused = "no-store" in calls.current().cache_control.lower()
        return bool(self.cache) and decided and exact and not refused and not any(request.output_token_ids)

    async def get(
        self, request: Request, info: ModelInfo, more: Sequence[str], run: Run
    ) -> AsyncGenerator[Event, None]:
        """`more` is whatever else decides the reply."""
        assert self.cache
        key = stored.digest(request, info.fingerprint, info.model, str(request.sampling.seed), *more)
        if "no-cache" in calls.current().cache_control.lower():
            source = self._keeping(key, info, request, run(request, b""))
        elif value := await self.cache.get(key):
            self.counts["hit"] += 1
            for event in await stored.decode(_split(value), request):
                yield event
            return
        else:
            self.counts["miss"] += 1
            share, untimed = f"{key}{request.priority}".encode(), request.amended(timeout=None)
            source = self.flights.join(
                share, lambda: self._keeping(key, info, request, run(untimed, share)), request.timeout
            )
        async with contextlib.aclosing(source) as events:
            async for event in events:
                yield event

    async def _keeping(
        self, key: str, info: ModelInfo, request: Request, events: AsyncGenerator[Event, None]
    ) -> AsyncGenerator[Event, None]:
        """Only what the expected fingerprint made alone is kept: no fallback's reply, and no inexact one."""
        assert self.cache
        seen, unfinished = list[Event](), request.sampling.n
        async with contextlib.aclosing(events):
            async for event in events:
                seen.append(event)
                unfinished -= event.finish_reason is not None
                origin = event.origin or Origin(info.model)
                if not unfinished and event.fingerprint == info.fingerprint and not origin.inexact_failover:
                    self.cache.put(key, await _packed(seen, request, replace(origin, cached_response=True)))
                yield event


async def _packed(events: list[Event], request: Request, origin: Origin) -> bytes:
    samples: dict[int, list[Event]] = {}
    for event in events:  # the first has the prompt's log-probabilities, and its sample stays the first
        samples.setdefault(event.index, []).append(event)
    cached = len(origin.prompt_token_ids or request.prompt_token_ids)
    whole = [replace(joined(each), origin=origin, timing=None, num_cached_tokens=cached) for each in samples.values()]
    return b"".join(_LENGTH.pack(len(entry)) + entry for entry in await stored.encode(whole))


def _split(value: bytes) -> list[bytes]:
    entries, start = [], 0
    while start < len(value):
        end = start + _LENGTH.size + _LENGTH.unpack_from(value, start)[0]
        entries.append(value[start + _LENGTH.size : end])
        start = end
    return entries
