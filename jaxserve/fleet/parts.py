"""Puts the parts together: those that every server has, and a replica's or a gateway's own."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.routing import BaseRoute

from jaxserve.api import network
from jaxserve.api.gate import Gate
from jaxserve.api.http.exchange import Json
from jaxserve.api.http.responses.store import QUOTA_BYTES
from jaxserve.api.server import Server
from jaxserve.fleet import admin
from jaxserve.fleet.folders import Folders
from jaxserve.fleet.journal import Journal
from jaxserve.fleet.live import Live, described
from jaxserve.fleet.relay import dialing, lane
from jaxserve.fleet.relay.service import ReplicaService
from jaxserve.fleet.reloading import Policies
from jaxserve.fleet.responses import SharedStore
from jaxserve.fleet.settings import FleetConfig
from jaxserve.fleet.state.limits import Limits
from jaxserve.fleet.state.logs import Logs, MemoryLogs
from jaxserve.fleet.state.redis import BEAT_SECONDS, LEASE_SECONDS, Redis
from jaxserve.fleet.state.redis_logs import RedisLogs
from jaxserve.fleet.tenants.keys import Keys
from jaxserve.fleet.tenants.metering import LIMITS, Meter
from jaxserve.fleet.tenants.usage import UsageLog
from jaxserve.protocol import InvalidRequest

FLUSH_SECONDS = 1.5  # for the last usage records

logger = logging.getLogger("jaxserve")


class Parts:
    """Tenants, limits, usage, resumable streams and admin calls. Made inside the event loop that will run it."""

    def __init__(self, config: FleetConfig) -> None:
        self.policies, self.redis = Policies(config.policy), None if config.redis is None else Redis(config.redis)
        self.usage, self.limits = UsageLog(config.usage_log, config.usage_kafka_properties), Limits(self.redis)
        # A stream that was abandoned must be reaped before it can be dropped.
        room = int(config.tenant_storage_mb * 1e6), config.resume_grace + LEASE_SECONDS
        logs: Logs = RedisLogs(self.redis, "streams", *room) if self.redis else MemoryLogs(*room)
        self.journal = Journal(logs, config.resume_grace, self.usage)
        self.meter = Meter(self.policies, self.limits, self.journal, self.usage)
        self.admin = admin.Admin(self.policies, self)
        self.invitations = lane.Invitations()
        self._tasks: list[asyncio.Task[None]] = []

    def server(self, *, services: Any = (), rpcs: Any = (), layers: Any = (), **ports: Any) -> Server:
        """All are `Server`'s keywords."""
        store = SharedStore(RedisLogs(self.redis, "responses", QUOTA_BYTES, 0)) if self.redis else None
        if not store and self.policies.current.has_tenants:  # so that each has a quota of its own
            store = SharedStore(logs := MemoryLogs(QUOTA_BYTES, 0))
            self.every_beat(lambda: logs.reap(0))
        server = Server(
            **ports,
            services=[*services, lambda _: self],
            rpcs=[*rpcs, lambda _: (admin.SERVICE, self.admin)],
            layers=[self.meter.layer, *layers],
            access=Keys(self.policies, ports.get("api_key"), self.invitations.open),
            store=store,
        )
        self._gate = server.gate
        self.invitations.port = int(server.http_url.rpartition(":")[2])
        server.metrics.registry.register(self)  # type: ignore[arg-type]
        self.start(self.policies.watch)
        if self.redis:
            self.start(self.redis.warn_of_eviction)
            self.every_beat(self.redis.beat)
        self.every_beat(self.limits.beat)
        self.every_beat(self.journal.beat)
        return server

    def start(self, work: Callable[[], Any]) -> None:
        self._tasks.append(asyncio.create_task(work()))

    def every_beat(self, work: Callable[[], Awaitable[object]]) -> None:
        async def repeat() -> None:
            while True:
                try:
                    await work()
                except Exception:
                    logger.exception("a periodic task failed")
                await asyncio.sleep(BEAT_SECONDS)

        self.start(repeat)

    def routes(self) -> list[BaseRoute]:
        return self.admin.routes()

    def open(self) -> None:
        """It has been at work since the ports were bound."""

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(self.journal.close(), *self._tasks, return_exceptions=True)
        await asyncio.sleep(0.05 * self.usage.on)  # requests that have just been failed write their records
        await asyncio.to_thread(self.usage.close, FLUSH_SECONDS)
        if self.redis:
            await self.redis.close()

    def status(self) -> Json:
        return {"redis": self.redis and {"up": self.redis.up, "servers": self.redis.servers}}

    def adapters(self) -> list[Json]:
        return [described(info) for info in self._gate.catalog.infos().values() if info.parent]

    def live(self) -> Live:
        raise InvalidRequest("the next engine of this deployment would not have the change; deploy it anew instead")

    def collect(self) -> Iterator[Metric]:
        refusals = CounterMetricFamily("jaxserve:rate_limited", "Requests past a tenant's limit.", labels=["limit"])
        for limit in LIMITS[1:]:
            refusals.add_metric([limit], self.meter.refusals[limit])
        yield refusals
        yield GaugeMetricFamily("jaxserve:policy_ok", "0 while its file cannot be used.", not self.policies.error)
        yield GaugeMetricFamily("jaxserve:usage_records_waiting", "Not yet written.", self.usage.waiting)
        yield CounterMetricFamily("jaxserve:usage_records_dropped", "Logged as errors instead.", self.usage.dropped)
        if self.redis:
            yield GaugeMetricFamily("jaxserve:redis_up", "0 while limits are local.", self.redis.up)


class ReplicaParts(Parts):
    """Also answers gateways. It calls other replicas with the key and the certificate that it is called with."""

    def __init__(self, config: FleetConfig, folders: Folders | None = None) -> None:
        """`folders` are those from which admin calls may load."""
        super().__init__(config)
        self._folders = folders or Folders(())

    def server(self, **ports: Any) -> Server:  # type: ignore[override]
        identity = network.read_identity(ports.get("ssl_certfile"), ports.get("ssl_keyfile"))
        authority = ports.get("ssl_ca_certs")
        roots = network.read_certificates("ssl_ca_certs", authority) if authority else identity and identity[1]

        def service(gate: Gate) -> ReplicaService:
            self._service = ReplicaService(
                gate, dialing.Dialer(ports.get("api_key"), roots, identity), self.invitations
            )
            self._live = Live(gate, self._folders, self._service)
            return self._service

        ports["services"] = [*ports.get("services", ()), service]
        ports["rpcs"] = [*ports.get("rpcs", ()), lambda _: (dialing.SERVICE, self._service)]
        return super().server(**ports)

    def status(self) -> Json:
        infos = [info for info in self._gate.catalog.infos().values() if not info.parent]
        models = [{"model": info.model, "fingerprint": info.fingerprint} for info in infos]
        return super().status() | {"state": self._gate.state, "models": models}

    def live(self) -> Live:
        return self._live

    def collect(self) -> Iterator[Metric]:
        yield from super().collect()
        handovers = self._service.handovers
        yield CounterMetricFamily("jaxserve:handover_pages", "KV pages from prefill replicas.", handovers.pages)
        yield CounterMetricFamily("jaxserve:handover_failures", "Prompts computed here instead.", handovers.failures)
