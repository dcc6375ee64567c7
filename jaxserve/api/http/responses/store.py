"""Where responses are kept, with their input and, for background ones, their events."""

import asyncio
import json
import time
from collections import OrderedDict
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from jaxserve.api import calls
from jaxserve.api.http import payload
from jaxserve.api.http.responses.items import Json
from jaxserve.protocol import Overloaded

TTL_SECONDS = 3600.0
QUOTA_BYTES = 256 * 2**20
ENTRY_BYTES, EVENT_BYTES = 2048, 64  # what Python spends on each, beside its text


class Store(Protocol):
    """Each call sees only its tenant's responses.

    Writing to a response that has been deleted does nothing. Reading one gives None, or no events.
    """

    async def begin(self, response: Json, items: Sequence[Json], on_cancel: Callable[[], None]) -> None:
        """This and `append` raise `Overloaded` if unfinished responses leave no room."""
        ...

    async def append(self, response_id: str, event: Json) -> None:
        """Events come in the order of their numbers. One with a `response` also replaces the stored one."""
        ...

    async def finish(self, response: Json, events: Sequence[Json]) -> None:
        """The last write, which is never refused. The time to live starts."""
        ...

    async def response(self, response_id: str) -> Json | None: ...

    async def items(self, response_id: str) -> list[Json] | None: ...

    def events(self, response_id: str, after: int) -> AsyncGenerator[Json, None]:
        """Those with a higher number, as they come, until the response has finished."""
        ...

    async def cancel(self, response_id: str) -> None:
        """Calls its `on_cancel`, on whichever server it runs, and waits for it to finish."""
        ...

    async def delete(self, response_id: str) -> bool: ...


@dataclass(slots=True)
class _Entry:
    """Kept as JSON in ASCII, which takes a known number of bytes."""

    response: str
    items: str
    on_cancel: Callable[[], None]
    events: list[str] = field(default_factory=list)
    size: int = 0
    expires: float | None = None  # set once it has finished
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    def wake(self) -> None:
        self.changed.set()
        self.changed.clear()


class MemoryStore:
    """To make room, it drops the responses that finished first."""

    def __init__(
        self, ttl: float = TTL_SECONDS, quota: int = QUOTA_BYTES, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.ttl, self.quota, self._clock = ttl, quota, clock
        self.size = self._finished_size = 0
        self._running: dict[str, _Entry] = {}
        self._finished: OrderedDict[str, _Entry] = OrderedDict()
        self._sweep: asyncio.TimerHandle | None = None

    async def begin(self, response: Json, items: Sequence[Json], on_cancel: Callable[[], None] = lambda: None) -> None:
        entry = _Entry(await payload.encode(response), await payload.encode(list(items)), on_cancel)
        self._grow(entry, ENTRY_BYTES + len(entry.response) + len(entry.items))
        self._running[_own(response["id"])] = entry

    async def append(self, response_id: str, event: Json) -> None:
        text = await payload.encode(event)
        latest = await payload.encode(event["response"]) if "response" in event else None
        if entry := self._running.get(_own(response_id)):
            self._write(entry, latest or entry.response, [text], force=False)

    async def finish(self, response: Json, events: Sequence[Json]) -> None:
        latest, texts = await payload.encode(response), [await payload.encode(event) for event in events]
        if entry := self._running.pop(key := _own(response["id"]), None):
            self._write(entry, latest, texts, force=True)
            entry.expires, entry.on_cancel, self._finished[key] = self._clock() + self.ttl, lambda: None, entry
            self._finished_size += entry.size
            self._expire()

    async def response(self, response_id: str) -> Json | None:
        return await decode(entry.response) if (entry := self._find(response_id)) else None

    async def items(self, response_id: str) -> list[Json] | None:
        return await decode(entry.items) if (entry := self._find(response_id)) else None

    async def events(self, response_id: str, after: int) -> AsyncGenerator[Json, None]:
        while entry := self._find(response_id):
            if after + 1 < len(entry.events):
                after += 1
                yield await decode(entry.events[after])
            elif entry.expires is None:
                await entry.changed.wait()
            else:
                return

    async def cancel(self, response_id: str) -> None:
        if entry := self._find(response_id):
            entry.on_cancel()
        while entry := self._running.get(_own(response_id)):
            await entry.changed.wait()

    async def delete(self, response_id: str) -> bool:
        found = self._find(response_id) is not None
        if found:
            self._drop(_own(response_id))
        return found

    def _find(self, response_id: str) -> _Entry | None:
        self._expire()
        return self._running.get(key := _own(response_id)) or self._finished.get(key)

    def _write(self, entry: _Entry, response: str, events: list[str], *, force: bool) -> None:
        self._grow(entry, len(response) - len(entry.response) + sum(EVENT_BYTES + len(e) for e in events), force=force)
        entry.response = response
        entry.events += events
        entry.wake()

    def _grow(self, entry: _Entry, more: int, *, force: bool = False) -> None:
        if not force and self.size - self._finished_size + more > self.quota:
            raise Overloaded(
                f"unfinished responses fill the store's {self.quota} bytes; retry shortly, or set store to false"
            )
        while self._finished and self.size + more > self.quota:
            self._drop(next(iter(self._finished)))
        entry.size += more
        self.size += more

    def _drop(self, response_id: str) -> None:
        if (entry := self._running.pop(response_id, None)) is None:
            entry = self._finished.pop(response_id)
            self._finished_size -= entry.size
        self.size -= entry.size
        entry.wake()

    def _expire(self, *, timer: bool = False) -> None:
        """A timer calls this too, so that an idle server does not keep users' text past its time."""
        if timer:
            self._sweep = None
        while self._finished:
            response_id, entry = next(iter(self._finished.items()))
            if (left := (entry.expires or 0) - self._clock()) > 0:
                loop = asyncio.get_running_loop()
                self._sweep = self._sweep or loop.call_later(left, lambda: self._expire(timer=True))
                return
            self._drop(response_id)


def _own(response_id: str) -> str:
    return f"{len(tenant := calls.tenant())}:{tenant}{response_id}"


async def decode(text: str) -> Any:
    if len(text) <= payload.INLINE_BYTES:
        return json.loads(text)
    return await asyncio.to_thread(json.loads, text, object_hook=lambda x: x)  # a hook lets others have the GIL
