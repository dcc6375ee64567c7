"""Both ports over one gate. They answer health checks from the start, and requests once a backend is given."""

import asyncio
import os
from collections.abc import Callable, Sequence
from typing import Protocol

from starlette.routing import BaseRoute

from jaxserve.api import calls, network, origins
from jaxserve.api.gate import Gate
from jaxserve.api.grpc.server import GrpcServer
from jaxserve.api.http.app import create_app
from jaxserve.api.http.responses.routes import Responses
from jaxserve.api.http.responses.store import MemoryStore
from jaxserve.api.http.server import HttpServer
from jaxserve.api.metrics import Metrics, Targets
from jaxserve.api.observer import Observer
from jaxserve.api.otlp import Exporter
from jaxserve.protocol import ConfigError, LocalBackend, ModelInfo


class Service(Protocol):
    """What a layer above adds to the HTTP port. Its routes are behind the API key, like all others."""

    def routes(self) -> list[BaseRoute]: ...

    def open(self) -> None:
        """The models are being served now."""

    async def close(self) -> None: ...


class Server:
    """Made inside the event loop that will run it. The constructor binds both ports; a port of 0 picks a free one."""

    def __init__(
        self,
        *,
        host: str,
        port: int,
        grpc_port: int,
        api_key: str | None = None,
        ssl_certfile: str | None = None,
        ssl_keyfile: str | None = None,
        max_connection_age: float = 0,
        allowed_origins: str | None = None,
        otlp_traces_endpoint: str | None = None,
        goodput_ttft: float = 2.0,
        goodput_tpot: float = 0.1,
        services: Sequence[Callable[[Gate], Service]] = (),
    ) -> None:
        if api_key is not None:
            network.check_api_key(api_key)
        if (ssl_certfile is None) != (ssl_keyfile is None):
            raise ConfigError("TLS needs both ssl_certfile and ssl_keyfile; only one is set")
        if port == grpc_port != 0:
            raise ConfigError(f"port and grpc_port are both {port}; give each its own")
        identity = None
        if ssl_certfile is not None and ssl_keyfile is not None:
            ssl_certfile, ssl_keyfile = os.path.expanduser(ssl_certfile), os.path.expanduser(ssl_keyfile)
            identity = network.read_identity(ssl_certfile, ssl_keyfile)
        self.host, self.tls, self.gate = network.resolve(host), identity is not None, Gate()
        self.origins, self.responses = origins.parse(allowed_origins), Responses(self.gate, MemoryStore())
        metrics = Metrics(Targets(goodput_ttft, goodput_tpot), lambda: self.gate.state)
        self._observer = Observer(metrics)
        routes = create_app(self.gate, metrics.registry, api_key=api_key, allowed_origins=self.origins)
        self._services: list[Service] = [self.responses, *(make(self.gate) for make in services)]
        routes.router.routes += [each for service in self._services for each in service.routes()]
        app = calls.HttpCalls(routes, self._observer.refused)
        self._http = HttpServer(app, self.host, port, certfile=ssl_certfile, keyfile=ssl_keyfile)
        try:
            if otlp_traces_endpoint is not None:
                self._observer.exporter = Exporter(otlp_traces_endpoint)
            self._grpc = GrpcServer(
                self.gate,
                self.host,
                grpc_port,
                api_key=api_key,
                identity=identity,
                max_connection_age=max_connection_age,
                interceptors=[calls.GrpcCalls(self._observer.refused)],
            )
        except ConfigError:
            self._http.release()
            raise
        reachable = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        self.grpc_address = network.join(reachable, self._grpc.port)  # as seen from this machine
        self.http_url = f"{'https' if self.tls else 'http'}://{network.join(reachable, self._http.port)}"

    async def start(self) -> None:
        await asyncio.gather(self._grpc.start(), self._http.start())

    async def open(self, first: LocalBackend, *others: LocalBackend) -> ModelInfo:
        """Serves the models, and describes the first. A request that names none gets the first that can serve it."""
        models = [(backend, await backend.info()) for backend in (first, *others)]
        names = [info.model for _, info in models]
        for name in names:
            if names.count(name) > 1:
                raise ConfigError(f"two models are named {name!r}; give each its own served_model_name")
        self.gate.open([(self._observer.watch(backend, info), info) for backend, info in models])
        for service in self._services:
            service.open()
        return models[0][1]

    async def stop(self, grace: float) -> None:
        """Ends the services' own work, and closes the ports. Replies on their way have `grace` seconds to arrive."""
        await asyncio.gather(*(service.close() for service in self._services))
        ports = asyncio.gather(self._grpc.stop(grace), self._http.stop(grace))
        if exporter := self._observer.exporter:
            await asyncio.wait([ports], timeout=grace / 2)  # a slow reader must not cost the last spans
            await exporter.close(grace / 2)
        await ports
