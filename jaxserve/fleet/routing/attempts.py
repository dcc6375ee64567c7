"""Finds a request a replica, and after each failure decides whether it gets another.

A request may be what kills its replica. After two deaths it goes to a replica that has started since, or else to
any but the last one standing; after three, only to the former. If two came with no token between them, it runs on
probation: one such request of a model at a time, until its next token. A death on probation ends it, as does a sixth.
"""

import asyncio
import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from jaxserve.fleet.relay.link import Lost
from jaxserve.fleet.routing.bans import Convicted, Deaths
from jaxserve.fleet.routing.fleet import Fleet
from jaxserve.fleet.routing.pool import Pool, Wish
from jaxserve.fleet.routing.replica import Hosted
from jaxserve.protocol import (
    DeadlineExceeded,
    GenerationFailed,
    InvalidRequest,
    JaxserveError,
    NotFound,
    Overloaded,
    Unavailable,
)

MAX_RETRIES, MAX_FAILOVERS = 2, 16  # after a refusal or an error; after a replica's death or drain
DEATHS_TO_SUSPECT, DEATHS_TO_CONVICT = 2, 6
OUTAGE_WAIT, MAX_WAITING = 5.0, 1024  # a new request waits only so far into an outage, and only among so many
FULL_SECONDS = 0.05  # for which a replica that refused a request is not asked


class Attempts:
    def __init__(
        self, fleet: Fleet, names: Sequence[str], deadline: float | None, deaths: Deaths | None = None
    ) -> None:
        self._fleet, self._names, self._deadline = fleet, list(names), deadline or math.inf
        self._loop = asyncio.get_running_loop()
        self._tried: dict[Hosted, float] = {}  # with its replica's `since`, so that one that has woken is tried again
        self._retries = self._failovers = 0
        self.deaths, self._failed_at = deaths or Deaths(), time.monotonic()
        self._error: JaxserveError | None = None
        self._probation: asyncio.Lock | None = None
        self.admitted = False

    @property
    def on_probation(self) -> bool:
        return self._probation is not None

    async def place(
        self, wish: Wish, rank: Callable[[Hosted], int | None], before_waiting: Callable[[], None] = lambda: None
    ) -> Hosted:
        """`rank` is None for a replica that cannot serve it. The lowest wins, of the first model with room."""
        self.release()
        while True:
            if self._fleet.closed:
                raise Unavailable("the gateway closed before this request finished; retry")
            pools = [pool for name in self._names if (pool := self._fleet.pools.get(name))]
            if self.deaths.fruitless >= DEATHS_TO_SUSPECT and pools and not self._probation:
                await self._await_probation(pools[0])
            found, full = self._choose(pools, replace(wish, admitted=True) if self.admitted else wish, rank)
            if found:
                return found
            before_waiting()
            if self.admitted:
                until = self._failed_at + self._fleet.config.failover_wait
            elif full or self._error or not pools or pools[0].waiting >= MAX_WAITING:
                raise self._refusal(full)
            else:
                until = pools[0].down_since + OUTAGE_WAIT
            await self._wait(pools, until)

    def progressed(self) -> None:
        self.deaths.fruitless, self._failed_at, self.admitted = 0, math.inf, True
        self.release()

    def release(self) -> None:
        if self._probation:
            self._probation.release()
            self._probation = None

    def keep_to(self, name: str) -> None:
        """Puts one model first."""
        self._names = [name, *(each for each in self._names if each != name)]

    def rule_out(self, name: str) -> bool:
        """Whether any other model is left."""
        self._names = [each for each in self._names if each != name]
        return bool(self._names)

    def failed(self, hosted: Hosted, error: JaxserveError) -> None:
        """Raises unless the request is to be placed again."""
        if isinstance(error, InvalidRequest | GenerationFailed | DeadlineExceeded):
            raise error
        name, now, was_on_probation = hosted.info.model, time.monotonic(), self.on_probation
        self._failed_at = now if isinstance(error, Unavailable) else min(self._failed_at, now)
        self.release()
        if isinstance(error, Unavailable):
            self._tried[hosted] = hosted.replica.since
            self.admitted, self._failovers = True, self._failovers + 1
            self._fleet.counts["failover", hosted.info.base] += 1
            if isinstance(error, Lost):
                deaths = self.deaths
                deaths.count, deaths.fruitless = deaths.count + 1, deaths.fruitless + 1
                deaths.first_at = min(deaths.first_at, now)
                if was_on_probation or deaths.count >= DEATHS_TO_CONVICT:
                    self._fleet.counts["convicted", hosted.info.base] += 1
                    deaths.convicted = True
                    raise Convicted
                self._names = [name] if deaths.count >= DEATHS_TO_SUSPECT else self._names
            if self._failovers > MAX_FAILOVERS:
                raise Unavailable(f"this request has lost {self._failovers} replicas; retry later")
            return
        if isinstance(error, Overloaded):
            if self.admitted:  # it waits for room, and uses no budget
                hosted.engine.full_until = now + FULL_SECONDS
                return
        elif not isinstance(error, NotFound):
            hosted.replica.failed()
        self._tried[hosted] = hosted.replica.since
        self._error, self._retries = error, self._retries + 1
        spent = self._retries > MAX_RETRIES or not self._fleet.spend_retry()
        if spent and not (isinstance(error, Overloaded) and self.rule_out(name)):
            raise error
        self._fleet.counts["retry", hosted.info.base] += 1

    def _choose(
        self, pools: list[Pool], wish: Wish, rank: Callable[[Hosted], int | None]
    ) -> tuple[Hosted | None, list[Hosted]]:
        """Also gives those that would do, had they room."""
        full = []
        for pool in pools:
            usable = pool.usable()
            if self.deaths.count >= DEATHS_TO_SUSPECT:
                started_since = [each for each in usable if each.replica.since > self.deaths.first_at]
                usable = started_since or usable * (len(usable) > 1 and self.deaths.count == DEATHS_TO_SUSPECT)
            usable = [each for each in usable if self._tried.get(each) != each.replica.since]
            ranks = {
                each: value for each in usable if each.info.open_to(wish.tenant) and (value := rank(each)) is not None
            }
            lowest = min(ranks.values(), default=0)
            best = [each for each, value in ranks.items() if value == lowest]
            now = time.monotonic()
            if best and (found := pool.choose([each for each in best if each.engine.full_until <= now], wish)):
                return found, []
            full += best
        return None, full

    def _refusal(self, full: list[Hosted]) -> JaxserveError:
        if full:
            self._fleet.counts["shed", full[0].info.base] += 1
            seconds = min(max(min(each.engine.seconds for each in full), 1), 30) * random.uniform(1, 1.5)
            return Overloaded(f"every replica's queue is full; retry in {seconds:.1f} s", seconds)
        return self._error or Unavailable(
            f"no replica of {' or '.join(map(repr, self._names))} can take this request now; retry"
        )

    async def _await_probation(self, pool: Pool) -> None:
        try:
            async with asyncio.timeout_at(None if self._deadline == math.inf else self._deadline):
                await pool.probation.acquire()
        except TimeoutError:
            raise DeadlineExceeded("the request did not finish within its timeout") from None
        self._probation = pool.probation
        if pool.hosted and len(pool.usable()) > 1:  # the time in line was no outage
            self._failed_at = time.monotonic()

    async def _wait(self, pools: list[Pool], until: float) -> None:
        if self._loop.time() >= self._deadline:
            raise DeadlineExceeded("the request did not finish within its timeout")
        if time.monotonic() >= until or not pools or (self._error and not self._failovers):
            raise self._refusal([])
        pools[0].waiting += 1
        try:
            await self._fleet.changed(min(until - time.monotonic(), self._deadline - self._loop.time(), 0.25))
        finally:
            pools[0].waiting -= 1
