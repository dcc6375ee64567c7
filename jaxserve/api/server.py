"""Both ports over one gate. They answer health checks from the start, and requests once a backend is given."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

from starlette.routing import BaseRoute

from jaxserve.api import calls, network, origins
from jaxserve.api.access import Access, OneKey
from jaxserve.api.gate import Catalog, Gate, Layer, Loaded
from jaxserve.api.grpc.server import GrpcServer
from jaxserve.api.http.app import create_app
from jaxserve.api.http.responses.routes import Responses
from jaxserve.api.http.responses.store import MemoryStore, Store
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
        ssl_ca_certs: str | None = None,
        max_connection_age: float = 0,
        allowed_origins: str | None = None,
        otlp_traces_endpoint: str | None = None,
        goodput_ttft: float = 2.0,
        goodput_tpot: float = 0.1,
        services: Sequence[Callable[[Gate], Service]] = (),
        rpcs: Sequence[Callable[[Gate], tuple[Any, object]]] = (),
        layers: Sequence[Layer] = (),
        access: Access | None = None,
        store: Store | None = None,
        responses: Callable[[Gate, Store], Responses] = Responses,
        open_paths: Collection[str] = (),
    ) -> None:
        """The last seven are for a layer above. Each of `rpcs` gives a gRPC service's descriptor and its servicer."""
        access, identity = access or OneKey(api_key), network.read_identity(ssl_certfile, ssl_keyfile)
        if port == grpc_port != 0:
            raise ConfigError(f"port and grpc_port are both {port}; give each its own")
        if ssl_ca_certs is not None and identity is None:
            raise ConfigError("ssl_ca_certs checks callers' certificates, and needs ssl_certfile and ssl_keyfile")
        roots = None if ssl_ca_certs is None else network.read_certificates("ssl_ca_certs", ssl_ca_certs)
        self.host, self.tls = network.resolve(host), identity is not None
        self.metrics = Metrics(Targets(goodput_ttft, goodput_tpot), lambda: self.gate)
        self._observer = Observer(self.metrics)
        self.gate: Gate = Gate([*layers, self._observer.watch])
        self.origins, self.responses = origins.parse(allowed_origins), responses(self.gate, store or MemoryStore())
        routes = create_app(
            self.gate, self.metrics.registry, access, self.origins, certified=roots is not None, open_paths=open_paths
        )
        self._services: list[Service] = [self.responses, *(make(self.gate) for make in services)]
        self.routes = routes.router.routes
        self.routes += [each for service in self._services for each in service.routes()]
        self.app = app = calls.HttpCalls(routes, self._observer.refused)
        self._http = HttpServer(app, self.host, port, certfile=ssl_certfile, keyfile=ssl_keyfile, ca=ssl_ca_certs)
        try:
            if otlp_traces_endpoint is not None:
                self._observer.exporter = Exporter(otlp_traces_endpoint)
            self._grpc = GrpcServer(
                self.gate,
                self.host,
                grpc_port,
                access=access,
                identity=identity,
                client_roots=roots,
                more=[make(self.gate) for make in rpcs],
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
        self.serve(Loaded(models))
        return models[0][1]

    def serve(self, catalog: Catalog) -> None:
        for info in catalog.infos().values():
            self.metrics.of(info)
        self.gate.serve(catalog)
        for service in self._services:
            service.open()

    async def stop(self, grace: float) -> None:
        """Ends the services' own work, and closes the ports. Replies on their way have `grace` seconds to arrive."""
        await self.responses.close()  # first, since another service may keep what they have written
        await asyncio.gather(*(service.close() for service in self._services[1:]))
        ports = asyncio.gather(self._grpc.stop(grace), self._http.stop(grace))
        if exporter := self._observer.exporter:
            await asyncio.wait([ports], timeout=grace / 2)  # a slow reader must not cost the last spans
            await exporter.close(grace / 2)
        await ports
