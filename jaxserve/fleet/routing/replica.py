"""One replica as a gateway sees it: whether it is well, what it serves, and how busy each of its models is."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Callable

from jaxserve.api.grpc import inference_pb2 as pb
from jaxserve.api.grpc import models
from jaxserve.fleet import fleet_pb2 as wire
from jaxserve.fleet.relay.dialing import Dialer
from jaxserve.fleet.relay.link import Link, Lost
from jaxserve.fleet.relay.prefixes import Prefixes
from jaxserve.fleet.routing.discovery import Place
from jaxserve.fleet.settings import GatewayConfig
from jaxserve.protocol import ModelInfo, Unavailable

FIRST_WAIT, LONGEST_WAIT = 0.05, 0.5  # between attempts to connect
ERRORS_TO_EJECT, FIRST_EJECTION, LONGEST_EJECTION = 5, 5.0, 300.0
MAX_UNREAD_BYTES = 2**26
KEPT = 0.9  # of the mean time that a request takes, at each new one

logger = logging.getLogger("jaxserve")


class Hosted:
    """One model on one replica, for as long as one link lasts."""

    def __init__(self, replica: "Replica", told: wire.HostedModel) -> None:
        self.replica, self.link, self.described = replica, replica.link, (told.info, told.loaded)
        self.prefixes, self.tenants = Prefixes(0), Counter[str]()
        self.own = self.others = 0  # sequences from this gateway, and requests from elsewhere
        self.seconds = 0.0  # for which a request holds a slot
        self.full_until, self.progress, self.progressed = 0.0, 0, time.monotonic()
        self.describe(told)

    def describe(self, told: wire.HostedModel) -> None:
        self.info: ModelInfo = models.info_from_proto(pb.InfoResponse.FromString(told.info))
        self.vocabulary, self.template, self.loaded, self.role = told.vocabulary, told.template, told.loaded, told.role
        self.described = told.info, told.loaded
        self.prefixes.capacity = self.info.num_pages * self.info.page_size * self.info.prefix_caching * self.loaded

    @property
    def load(self) -> int:
        return self.own + self.others

    def has_room(self, tenant: str, config: GatewayConfig) -> bool:
        """In the queue, a tenant holds no more than it leaves free. One with nothing here gets in past the limit."""
        if self.link.unread[tenant] > MAX_UNREAD_BYTES or self.full_until > time.monotonic():
            return False
        if (queued := self.load - (slots := self.info.max_num_seqs)) < 0:
            return True
        limit = min(config.max_queue, slots * config.max_queue_seconds / self.seconds if self.seconds else math.inf)
        if tenant and not self.tenants[tenant]:
            return queued < 2 * limit + 1
        return queued * (1 + bool(tenant) * self.tenants[tenant] / self.load) < limit

    def take(self, tenant: str, sequences: int) -> Callable[[bool], None]:
        """Returns what gives them back."""

        def give_back(finished: bool) -> None:
            self.own, self.tenants[tenant] = self.own - sequences, self.tenants[tenant] - sequences
            if not self.tenants[tenant]:
                del self.tenants[tenant]
            if finished:
                self.replica.succeeded()

        self.progressed = self.progressed if self.own else time.monotonic()
        self.own, self.tenants[tenant] = self.own + sequences, self.tenants[tenant] + sequences
        return give_back

    def took(self, seconds: float) -> None:
        self.seconds = KEPT * self.seconds + (1 - KEPT) * seconds


class Replica:
    """`on_change` is called when its state or its models have changed."""

    def __init__(self, address: str, place: Place, config: GatewayConfig, on_change: Callable[[], None]) -> None:
        self.address, self.place, self._config, self._on_change = address, place, config, on_change
        self.state, self.cause = "connecting", ""  # then as it says of itself, or "down"
        self.listed = True  # else it gets no new request, and is let go once it has none
        self.models: dict[str, Hosted] = {}
        self.since = self.ejected_until = 0.0
        self._errors, self._ejection = 0, FIRST_EJECTION
        self.link = Link(self._on_status)

    @property
    def serving(self) -> bool:
        return self.state == "serving" and self.listed

    def succeeded(self) -> None:
        self._errors, self._ejection = 0, FIRST_EJECTION

    def failed(self) -> None:
        """On a request, for a reason of its own. After an ejection, one more such failure doubles it."""
        self._errors += 1
        if self._errors >= ERRORS_TO_EJECT and self.ejected_until <= time.monotonic():
            logger.warning(
                "replica %s failed %d requests in a row, and is out for %g s",
                self.address,
                self._errors,
                self._ejection,
            )
            self.ejected_until, self._ejection = (
                time.monotonic() + self._ejection,
                min(2 * self._ejection, LONGEST_EJECTION),
            )

    async def keep(self, dialer: Dialer) -> None:
        """Connects, and connects again, for as long as it is listed."""
        wait = FIRST_WAIT
        try:
            while self.listed:
                cause = await self.link.run(dialer, self.address, self.place.name, self._config.replica_timeout)
                wait = FIRST_WAIT if self.state == "serving" else min(2 * wait, LONGEST_WAIT)
                self._lose(cause)
                await asyncio.sleep(wait)
        finally:
            self.state, self.models = "down", {}
            self.link.fail(lambda: Unavailable("the gateway closed before this request finished; retry"))

    def _lose(self, cause: str) -> None:
        orderly = self.state == "draining" or not self.listed
        if not orderly and (self.state != "down" or cause[:12] != self.cause[:12]):
            logger.warning("replica %s is down: %s", self.address, cause)
        self.state, self.cause, self.models = "down", cause, {}
        self._on_change()
        link, self.link = self.link, Link(self._on_status)
        link.fail(lambda: (Unavailable if orderly else Lost)("the replica was lost"))

    def _on_status(self, status: wire.ReplicaStatus) -> None:
        now, changed = time.monotonic(), status.state != self.state
        for told in status.models:
            name = pb.InfoResponse.FromString(told.info).model
            if (hosted := self.models.get(name)) is None:
                hosted, changed = self.models.setdefault(name, Hosted(self, told)), True
            elif hosted.described != (told.info, told.loaded):
                hosted.describe(told)
                changed = True
            hosted.others = told.others
            hosted.prefixes.add(told.marks[:])
            if told.progress != hosted.progress or not hosted.own or not told.loaded:
                hosted.progress, hosted.progressed = told.progress, now
            elif now - hosted.progressed > self._config.stall_timeout:
                self.ejected_until = now + max(self._config.stall_timeout, FIRST_EJECTION)
                self.link.cut(f"it has had requests for {self._config.stall_timeout:g} s, and has made no step")
        if status.state != self.state:
            logger.info("replica %s is %s", self.address, status.state)
            self.state, self.cause, self.since = status.state, "", now
        if not self.listed and self.link.idle:
            self.link.cut("it is no longer listed")
        if changed:
            self._on_change()
