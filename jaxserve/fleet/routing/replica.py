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


class Engine:
    """How busy one of a replica's engines is. A model and its adapters share it."""

    def __init__(self, replica: "Replica") -> None:
        self.replica, self.tenants = replica, Counter[str]()
        self.own = self.others = 0  # sequences from this gateway, and requests from elsewhere
        self.seconds = 0.0  # for which a request holds a slot
        self.full_until, self.progress, self.progressed = 0.0, 0, time.monotonic()
        self.updating = False  # new requests wait there for weights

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


class Hosted:
    """One model or adapter on one replica, for as long as one link lasts."""

    def __init__(self, replica: "Replica", engine: Engine) -> None:
        self.replica, self.link, self.engine = replica, replica.link, engine
        self.prefixes, self._described, self._fingerprint = Prefixes(0), (b"", False), ""

    def describe(self, info: bytes, base: wire.HostedModel) -> bool:
        """Whether anything is new. `base` is an adapter's parent, and else the model itself."""
        if self._described == (info, base.loaded):
            return False
        self.info: ModelInfo = models.info_from_proto(pb.InfoResponse.FromString(info))
        self.vocabulary, self.template, self.loaded, self.role = base.vocabulary, base.template, base.loaded, base.role
        if self._fingerprint not in ("", self.info.fingerprint):
            self.prefixes = Prefixes(0)
        self._described, self._fingerprint = (info, base.loaded), self.info.fingerprint
        self.prefixes.capacity = self.info.num_pages * self.info.page_size * self.info.prefix_caching * self.loaded
        return True

    @property
    def load(self) -> int:
        return self.engine.own + self.engine.others

    def has_room(self, tenant: str, config: GatewayConfig) -> bool:
        """In the queue, a tenant holds no more than it leaves free. One with nothing here gets in past the limit."""
        engine = self.engine
        if self.link.unread[tenant] > MAX_UNREAD_BYTES or engine.full_until > time.monotonic():
            return False
        if (queued := self.load - (slots := self.info.max_num_seqs)) < 0:
            return True
        limit = min(config.max_queue, slots * config.max_queue_seconds / engine.seconds if engine.seconds else math.inf)
        if tenant and not engine.tenants[tenant]:
            return queued < 2 * limit + 1
        return queued * (1 + bool(tenant) * engine.tenants[tenant] / self.load) < limit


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

    @property
    def up(self) -> bool:
        return self.state in ("serving", "asleep") and self.listed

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
        now, earlier, changed = time.monotonic(), self.models, status.state != self.state
        self.models, all_told = {}, dict[str, wire.HostedModel]()
        for told in (*status.models, *status.adapters):
            info = pb.InfoResponse.FromString(told.info)
            hosted, parent = earlier.get(info.model), self.models.get(info.parent)
            if not hosted or hosted.info.parent != info.parent:
                hosted = Hosted(self, parent.engine if parent else Engine(self))
            self.models[info.model], all_told[info.model] = hosted, told
            changed |= hosted.describe(told.info, all_told[info.parent or info.model])
            hosted.prefixes.add(told.marks[:])
            if not parent:
                self._watch(hosted.engine, told, now)
        changed |= self.models.keys() != earlier.keys()
        if status.state != self.state:
            logger.info("replica %s is %s", self.address, status.state)
            self.state, self.cause, self.since = status.state, "", now
        if not self.listed and self.link.idle:
            self.link.cut("it is no longer listed")
        if changed:
            self._on_change()

    def _watch(self, engine: Engine, told: wire.HostedModel, now: float) -> None:
        engine.others, engine.updating = told.others, told.updating
        if told.progress != engine.progress or not engine.own or not told.loaded or told.updating:
            engine.progress, engine.progressed = told.progress, now
        elif now - engine.progressed > self._config.stall_timeout:
            self.ejected_until = now + max(self._config.stall_timeout, FIRST_EJECTION)
            self.link.cut(f"it has had requests for {self._config.stall_timeout:g} s, and has made no step")
