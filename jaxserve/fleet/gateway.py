"""A gateway: the same ports as any server, over a fleet of replicas."""

import os
import ssl
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from jaxserve.api import network
from jaxserve.api.http.exchange import Json
from jaxserve.api.server import Server
from jaxserve.fleet.live import Live, described
from jaxserve.fleet.parts import Parts
from jaxserve.fleet.relay.dialing import Dialer
from jaxserve.fleet.routing.fleet import Fleet
from jaxserve.fleet.routing.replica import Replica
from jaxserve.fleet.routing.replies import Replies
from jaxserve.fleet.routing.session import Session
from jaxserve.fleet.settings import FleetConfig, GatewayConfig
from jaxserve.fleet.state.cache import MemoryCache, RedisCache
from jaxserve.protocol import ConfigError, InvalidRequest

STATES = ("connecting", "loading", "serving", "asleep", "ejected", "draining", "failed", "down")
EVENTS = ("failover", "inexact_failover", "retry", "shed", "fallback", "convicted")


class Gateway(Parts):
    def __init__(self, shared: FleetConfig, config: GatewayConfig) -> None:
        for address in config.replica or ():
            network.host_of(address)
        if not config.replica and shared.policy is None:
            raise ConfigError("a gateway needs replicas; give --replica HOST:PORT, or list them in a --policy file")
        authority, key = config.replica_ca_file, config.replica_api_key
        roots = None if authority is None else network.read_certificates("replica_ca_file", authority)
        identity = network.read_identity(config.replica_certfile, config.replica_keyfile, "replica")
        tls = network.trusting(authority) if authority else ssl.create_default_context() if identity else None
        if tls and config.replica_certfile and config.replica_keyfile:
            tls.load_cert_chain(os.path.expanduser(config.replica_certfile), os.path.expanduser(config.replica_keyfile))
        dialer = Dialer(None if key is None else network.check_api_key(key), roots, identity, tls)
        super().__init__(shared)
        if config.cache_ttl and config.cache_mb:
            room = int(config.cache_mb * 1e6), config.cache_ttl
            self.admin.cache = RedisCache(self.redis, *room) if self.redis else MemoryCache(*room)
        self.replies = Replies(self.admin.cache)
        self.fleet: Fleet = Fleet(
            config, self.policies, dialer, lambda *asked: Session(self.fleet, self.replies, *asked)
        )

    async def join(self, server: Server) -> None:
        """Makes the server serve, once a replica has a model."""
        self.start(self.fleet.discover)
        if self.replies.cache:
            self.every_beat(self.replies.cache.trim)
        await self.fleet.ready()
        server.serve(self.fleet)

    async def close(self) -> None:
        await self.fleet.close()
        await super().close()

    def status(self) -> Json:
        return super().status() | {"replicas": [_described(each) for each in self.fleet.replicas.values()]}

    def adapters(self) -> list[Json]:
        hosted = [each for replica in self.fleet.replicas.values() for each in replica.models.values()]
        return [described(each.info) | {"replica": each.replica.address} for each in hosted if each.info.parent]

    def live(self) -> Live:
        raise InvalidRequest("a gateway holds no weights; make this call on each replica, and the gateway follows")

    def collect(self) -> Iterator[Metric]:
        yield from super().collect()
        states = Counter(map(_state, self.fleet.replicas.values()))
        replicas = GaugeMetricFamily("jaxserve:replicas", "That the gateway knows.", labels=["state"])
        for state in STATES:
            replicas.add_metric([state], states[state])
        routing = CounterMetricFamily("jaxserve:routing", "What became of requests.", labels=["model_name", "event"])
        for _, info in self.fleet.engines():
            for event in EVENTS:
                routing.add_metric([info.model, event], self.fleet.counts[event, info.model])
        cache = CounterMetricFamily("jaxserve:response_cache", "Lookups. Some misses are shared.", labels=["result"])
        for result, count in (
            *((name, self.replies.counts[name]) for name in ("hit", "miss")),
            ("shared", self.replies.flights.shared),
        ):
            cache.add_metric([result], count)
        yield from (replicas, routing, cache)


def _state(replica: Replica) -> str:
    return "ejected" if replica.serving and replica.ejected_until > time.monotonic() else replica.state


def _described(replica: Replica) -> dict[str, Any]:
    models = [
        {"model": name, "fingerprint": each.info.fingerprint, "loaded": each.loaded, "role": each.role or None}
        | {"slots": each.info.max_num_seqs, "load": each.load}
        for name, each in replica.models.items()
        if not each.info.parent
    ]
    where = {"address": replica.address, "region": replica.place.region or None}
    return where | {
        "state": _state(replica),
        "cause": replica.cause or None,
        "relay": replica.link.way,
        "models": models,
    }
