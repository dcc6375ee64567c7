"""The replicas that a gateway knows, as the catalog of its models."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jaxserve.fleet.policy import Route, Source
from jaxserve.fleet.relay.dialing import Dialer
from jaxserve.fleet.reloading import Policies
from jaxserve.fleet.routing.bans import Bans
from jaxserve.fleet.routing.discovery import Discovery
from jaxserve.fleet.routing.pool import Pool
from jaxserve.fleet.routing.replica import Hosted, Replica
from jaxserve.fleet.settings import GatewayConfig
from jaxserve.protocol import Backend, ModelInfo, Task

LOOK_SECONDS = 2.0
FORGET_SECONDS = 3600.0  # until then, a model without replicas is unavailable and not unknown
RETRIES_PER_REQUEST, RETRIES_SAVED = 0.2, 100.0
NO_ROUTE = Route()

logger = logging.getLogger("jaxserve")


class Fleet:
    def __init__(
        self, config: GatewayConfig, policies: Policies, dialer: Dialer, session: Callable[[str, Task | None], Backend]
    ) -> None:
        self.config, self.policies, self._dialer, self.backend = config, policies, dialer, session
        self._given = [Source(address=address) for address in config.replica or ()]
        self.replicas: dict[str, Replica] = {}
        self.pools: dict[str, Pool] = {}
        self.counts: Counter[tuple[str, str]] = Counter()  # by what happened, and to which model
        self.bans, self.closed, self._retries = Bans(), False, RETRIES_SAVED
        self._infos: dict[str, ModelInfo] = {}
        self._tasks: dict[Replica, asyncio.Task[None]] = {}
        self._changed, self._relisted = asyncio.Event(), asyncio.Event()
        self._loop = asyncio.get_running_loop()
        policies.listeners += [self._relisted.set, self._rebuild]

    def infos(self) -> Mapping[str, ModelInfo]:
        return self._infos

    def engines(self) -> Sequence[tuple[Any, ModelInfo]]:
        return [(pool, pool.main.info) for pool in list(self.pools.values()) if not pool.main.info.parent]

    def route(self, name: str) -> Route:
        return self.policies.current.routes.get(name, NO_ROUTE)

    def route_for(self, name: str, tenant: str) -> Route:
        """Without the adapters of other tenants."""

        def is_open(model: str) -> bool:
            return model not in self.pools or self.pools[model].main.info.open_to(tenant)

        route = self.route(name)
        split = {model: weight for model, weight in route.split.items() if is_open(model)}
        rules, fallback = [rule for rule in route.rules if is_open(rule.model)], list(filter(is_open, route.fallback))
        if (split, rules, fallback) == (route.split, route.rules, route.fallback):
            return route
        return route.model_copy(update={"split": split, "rules": rules, "fallback": fallback})

    def main_pool(self, name: str) -> Pool | None:
        """Whose tokenizer and limits a name has: its heaviest version's, or if none has been seen, a fallback's."""
        split = (route := self.route(name)).split or {name: 1.0}
        names = [*sorted(filter(split.get, split), key=lambda each: -split[each]), *route.fallback]
        return next((self.pools[each] for each in names if each in self.pools), None)

    def earn_retry(self) -> None:
        self._retries = min(self._retries + RETRIES_PER_REQUEST, RETRIES_SAVED)

    def spend_retry(self) -> bool:
        """So that replicas which refuse or fail everything do not get a multiple of the load."""
        if allowed := self._retries >= 1:
            self._retries -= 1
        return allowed

    async def changed(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._changed.wait()

    async def ready(self) -> None:
        """Waits for a model, and briefly for the replicas that have yet to answer."""
        while not self._infos:
            await self.changed(1)
        end = time.monotonic() + 1
        while time.monotonic() < end and any(
            each.state in ("connecting", "loading") for each in self.replicas.values()
        ):
            await self.changed(0.05)

    async def discover(self) -> None:
        """Until it is cancelled."""
        discovery = Discovery()
        while not self.closed:
            self._relisted.clear()
            places = await discovery.addresses([*self._given, *self.policies.current.replicas])
            for address in self.replicas.keys() - places.keys():
                logger.info("replica %s is no longer listed", address)
                self.replicas.pop(address).listed = False
            for address, place in places.items():
                if address not in self.replicas and not self.closed:
                    replica = self.replicas[address] = Replica(address, place, self.config, self._rebuild)
                    self._tasks[replica] = asyncio.create_task(replica.keep(self._dialer))
                self.replicas[address].place = place
            self._tasks = {replica: task for replica, task in self._tasks.items() if not task.done()}
            self._rebuild()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(LOOK_SECONDS):
                    await self._relisted.wait()

    async def close(self) -> None:
        self._shut()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def _shut(self) -> None:
        """Unfinished requests fail."""
        if not self.closed:
            self.closed = True
            for task in self._tasks.values():
                task.cancel()

    def _rebuild(self) -> None:
        found: dict[str, list[Hosted]] = {name: [] for name in self.pools}
        for replica in self.replicas.values():
            for name, hosted in replica.models.items() if replica.up else ():
                found.setdefault(name, []).append(hosted)
        for name, all_hosted in found.items():
            if name not in self.pools:
                self.pools[name] = Pool(all_hosted[0], self.config, lambda: self._loop.call_soon_threadsafe(self._shut))  # type: ignore[arg-type]
            (pool := self.pools[name]).update(all_hosted)
            if not all_hosted and (pool.unloaded or time.monotonic() > pool.down_since + FORGET_SECONDS):
                del self.pools[name]
        pools = {name: self.main_pool(name) for name in (*self.policies.current.routes, *self.pools)}
        infos = {name: _named(pool.main.info, name) for name, pool in pools.items() if pool}
        order = sorted(infos, key=lambda name: name not in self.policies.current.routes and not self.pools[name].hosted)
        self._infos = {name: old if (old := self._infos.get(name)) == infos[name] else infos[name] for name in order}  # type: ignore[misc]
        self._changed.set()
        self._changed.clear()


def _named(info: ModelInfo, name: str) -> ModelInfo:
    """A route to an adapter is no adapter, though only that one's tenant sees it."""
    return info if name == info.model else replace(info, model=name, parent="", lora_rank=0)
