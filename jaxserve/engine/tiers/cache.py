"""Joins the tiers to an engine.

Down: a page that a pool evicts is read before the step that reuses it. A thread brings it to host memory, and another
writes it on to the store. Up: before a request is queued, its pages come from the store to the host. When it is
admitted, they are written to the device ahead of its first step. So the scheduler never waits for a tier.
"""

import logging
import os
import time
from collections import abc
from concurrent.futures import wait
from functools import partial
from typing import Any

import numpy as np

from jaxserve.engine.config import EngineConfig
from jaxserve.engine.tiers import settings
from jaxserve.engine.tiers.costs import Costs
from jaxserve.engine.tiers.disk import DiskStore
from jaxserve.engine.tiers.entry import Form, Page, finite
from jaxserve.engine.tiers.host import HostTier
from jaxserve.engine.tiers.redis_store import RedisStore
from jaxserve.engine.tiers.store import Store, StoreTier
from jaxserve.engine.tiers.workers import Workers
from jaxserve.protocol import ConfigError, TierStats
from jaxserve.runner.programs import PAGE_BATCH
from jaxserve.runner.runner import Runner
from jaxserve.scheduler import DataShards, Sequence

logger = logging.getLogger("jaxserve")

TRANSIT_BYTES = 2**29  # on each device: copies of evicted pages that have yet to reach the host
SAVE_SECONDS = 10.0  # that `save` may take


def open_tiers(config: EngineConfig) -> "Tiers | None":
    return Tiers(config, open_store(config)) if settings.wanted(config) else None


def open_store(config: EngineConfig) -> Store | None:
    if config.kv_store is None:
        return None
    where, limit = os.fspath(config.kv_store), int((config.kv_store_size or settings.STORE_GIB) * settings.GIB)
    address = settings.redis_address(where)
    return RedisStore(where, address, limit) if address else DiskStore(where, limit)


class Tiers:
    """`fetch` and `stats` are for any thread; the rest is for the one that drives the runner."""

    costs: Costs

    def __init__(self, config: EngineConfig, store: Store | None) -> None:
        self.host = HostTier(int((config.kv_offloading_size or settings.HOST_GIB) * settings.GIB))
        self._lowest = StoreTier(store, self.host) if store else None
        self._copier = Workers("kv-copy", 1)
        self._sent = self._landed = 0  # pages; each count has one thread that writes it

    def attach(self, scheduler: DataShards, runner: Runner) -> None:
        """To an idle engine with an empty pool. What the tiers hold of an earlier layout stays, under its names."""
        batch = runner.read_pages([0] * PAGE_BATCH)
        page = tuple(np.zeros(array.shape, array.dtype) for array in batch[0])
        form = Form(page)
        sizes = {"kv_offloading_size": self.host.limit, "kv_store_size": self._lowest and self._lowest.store.limit}
        for name, limit in sizes.items():
            if limit and limit < form.entry_bytes:
                raise ConfigError(f"{name} is {limit} bytes, and one page takes {form.entry_bytes}; it counts GiB")
        self._form, self._runner = form, runner
        self._pools = [each.pool for each in scheduler.schedulers]
        self._most_in_transit = max(TRANSIT_BYTES // sum(a.addressable_data(0).nbytes for a in batch[0]), PAGE_BATCH)
        self.costs = Costs(runner.shapes.page_size, min(self._time_upload(page) for _ in range(3)))
        for pool in self._pools:
            pool.below = self._take

    def detach(self, *, save: bool) -> None:
        """From an idle engine, before its pool is freed."""
        if save:
            self.save()
        self._pools = []

    async def fetch(self, sequence: Sequence) -> None:
        """Before it is queued. Where no store can have its next page, this returns without yielding."""
        pools, form = self._pools, self._form
        if not self._lowest or not pools:
            return
        name = partial(sequence.page_name, page_size=pools[0].page_size)
        start, end = 0, pools[0].borrowable(sequence)
        while start < end and (any(p.find(name(start)) is not None for p in pools) or self.host.touch(name(start))):
            start += 1
        if start < end and self._lowest.may_have(form.key(name(start))):
            end = min(end, start + self.host.limit // form.page_bytes)
            await self._lowest.fetch([name(index) for index in range(start, end)], form, self.costs)

    def transfer(self) -> None:
        """Between scheduling a step and launching it. A page may be both evicted and restored, so reads go first."""
        for shard, pool in enumerate(self._pools):
            if pool.evicted:
                evicted, pool.evicted = pool.evicted, []
                self._send(shard, evicted)
            if pool.restored:
                restored, pool.restored = pool.restored, {}
                self._runner.write_pages(list(restored), list(restored.values()), shard)

    def save(self) -> None:
        """Sends down what the device still holds, most valuable first, while time and room last. No step may run."""
        deadline, lowest = time.monotonic() + SAVE_SECONDS, self._lowest
        room = (lowest.store.limit if lowest else self.host.limit) // self._form.entry_bytes
        size = min(self.host.limit // self._form.page_bytes, self._most_in_transit, 64)
        for shard, pool in enumerate(self._pools):
            named, sent = pool.named()[: room // len(self._pools)], 0
            while sent < len(named) and self.settle(deadline) and (not lowest or lowest.writable):
                self._send(shard, named[sent : sent + size])
                sent += size
            if self.settle(deadline):  # a prefix's head must outlast its tail
                names = [name for _, name in reversed(named[:sent])]
                for name in names:
                    self.host.touch(name)
                if lowest:
                    lowest.touch(names, self._form)
        if not self.settle(deadline):
            logger.warning("Not every KV page was saved within %g s", SAVE_SECONDS)

    def settle(self, deadline: float) -> bool:
        """Waits until the pages on their way down have arrived, and says whether they did in time."""
        done = wait([self._copier.submit(lambda: None)], deadline - time.monotonic()).done
        if done and self._lowest:
            done = wait([self._lowest.written()], deadline - time.monotonic()).done
        return bool(done) and time.monotonic() < deadline

    @property
    def form(self) -> Form:
        return self._form

    def stats(self) -> tuple[TierStats, ...]:
        return tuple(tier.stats() for tier in (self.host, self._lowest) if tier)

    @property
    def lasting(self) -> bool:
        """Whether a page can outlive this process."""
        return self._lowest is not None

    def close(self) -> None:
        wait([self._copier.submit(lambda: None)], 1.0)  # a thread inside XLA at exit would crash the interpreter
        self._copier.close()
        if self._lowest:
            self._lowest.close()
        self.host.clear()

    def _time_upload(self, page: Page) -> float:
        self._runner.executor.wait()
        began = time.monotonic()
        self._runner.write_pages([0] * PAGE_BATCH, [page] * PAGE_BATCH)
        self._runner.executor.wait()
        return (time.monotonic() - began) / PAGE_BATCH

    def _take(self, name: bytes) -> Page | None:
        if (page := self.host.peek(name)) is None:
            return None
        if self.costs.saving() <= 0:
            self.host.count("declined")
            return None
        self.host.count("loaded")
        return page

    def _send(self, shard: int, pages: abc.Sequence[tuple[int, bytes]]) -> None:
        """If the copier is behind, the first are given up: a pool evicts a prefix's tail before its head."""
        new = [(page, name) for page, name in pages if not self.host.touch(name)]
        if excess := max(len(new) - (self._most_in_transit - self._sent + self._landed), 0):
            self.host.count("dropped", excess)
        read = self._runner.read_pages([page for page, _ in new[excess:]], shard)
        copies = {name: copy for (_, name), copy in zip(new[excess:], read, strict=True)}
        self._sent += len(copies)
        self._copier.submit(partial(self._land, [name for _, name in pages], copies, self._form))

    def _land(self, names: list[bytes], copies: dict[bytes, Any], form: Form) -> None:
        """A request that is cancelled before it has logits can leave NaN in named pages, so each is looked at."""
        count = len(copies)
        try:
            for name in names:
                if name not in copies:
                    self.host.touch(name)
                elif finite(page := tuple(map(np.asarray, copies.pop(name)))):
                    self.host.put(name, page)
                else:
                    self.host.count("dropped")
            if self._lowest:
                self._lowest.save([name for name in names if self.host.peek(name)], form)
        except Exception:
            self.host.count("errors")
            logger.exception("Cannot copy KV pages to the host")
        finally:
            self._landed += count
