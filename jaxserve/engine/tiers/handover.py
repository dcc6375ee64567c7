"""Moves the pages of one prompt between replicas, as the entries of `entry.py`.

The receiver names every page itself, from the request, and an entry is taken only under the key of that name. Pages
arrive in the host tier, from which admission loads them like any others.
"""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxserve import scheduler
from jaxserve.engine.generation import namespace_of
from jaxserve.engine.tiers.entry import finite
from jaxserve.engine.tiers.store import BATCH_BYTES
from jaxserve.protocol import ModelInfo, Request

if TYPE_CHECKING:
    from jaxserve.engine.loop import Loop
    from jaxserve.engine.startup import Parts
    from jaxserve.engine.tiers.cache import Tiers


class Handover:
    def __init__(self, request: Request, info: ModelInfo, parts: "Parts", tiers: "Tiers", loop: "Loop") -> None:
        self._parts, self._host, self._form, self._loop = parts, tiers.host, tiers.form, loop
        sequence = scheduler.Sequence(request, 0, 0, 1, namespace_of(request, info))
        pages = min(parts.scheduler.schedulers[0].pool.borrowable(sequence), self._host.limit // self._form.page_bytes)
        self._names = [sequence.page_name(index, parts.info.page_size) for index in range(pages)]

    def lacking(self) -> range:
        """The pages from the first that this replica does not have."""
        pools = [each.pool for each in self._parts.scheduler.schedulers]
        found = (any(p.find(name) is not None for p in pools) or self._host.touch(name) for name in self._names)
        return range(next((index for index, had in enumerate(found) if not had), len(self._names)), len(self._names))

    async def send(self, pages: range) -> AsyncGenerator[list[bytes], None]:
        """Their entries in batches, up to the first that is not here."""
        names, size = self._names[pages.start : pages.stop], max(BATCH_BYTES // self._form.entry_bytes, 1)
        for start in range(0, len(names), size):
            yield (entries := await asyncio.to_thread(self._encode, names[start : start + size]))
            if len(entries) < size:
                return

    async def receive(self, first: int, entries: Sequence[bytes]) -> int:
        """Takes the pages from `first` on, up to one that fails its check, and says how many."""
        return await asyncio.to_thread(self._decode, self._names[first:], entries)

    def _encode(self, names: list[bytes]) -> list[bytes]:
        copies, entries = self._loop.call(lambda: self._read(names)), []
        for name in names:
            page = self._host.peek(name) or tuple(map(np.asarray, copies.get(name, ())))
            if not page or not finite(page):
                break
            entries.append(self._form.encode(self._form.key(name), page))
        return entries

    def _read(self, names: list[bytes]) -> dict[bytes, Any]:
        """In the engine's thread. A page is named when it is scheduled, and a pipeline may not have written it yet."""
        copies: dict[bytes, Any] = {}
        current = self._loop.drives(self._parts.scheduler)  # or its pool has been given up since
        for shard, each in enumerate(self._parts.scheduler.schedulers if current else ()):
            writing = each.being_written() if each.stages > 1 else ()
            pages = {name: each.pool.find(name) for name in names if name not in copies}
            found = {name: page for name, page in pages.items() if page is not None and page not in writing}
            copies |= zip(found, self._parts.runner.read_pages(list(found.values()), shard), strict=True)
        return copies

    def _decode(self, names: list[bytes], entries: Sequence[bytes]) -> int:
        for count, (name, entry) in enumerate(zip(names, entries, strict=False)):
            if not (page := self._form.decode(self._form.key(name), entry)):
                self._host.count("damaged")
                return count
            self._host.put(name, page)
        return min(len(names), len(entries))
