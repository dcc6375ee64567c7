"""The gRPC port: our service, KServe's, health, reflection, the API key, TLS and connection policy."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import grpc
from google.protobuf import descriptor_pool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from jaxserve.api import calls, network
from jaxserve.api.access import Access, area_of
from jaxserve.api.gate import Gate
from jaxserve.api.grpc import rpcs, status, wire
from jaxserve.api.grpc.kserve.service import SERVICE as KSERVE
from jaxserve.api.grpc.kserve.service import KServeService
from jaxserve.api.grpc.service import SERVICE, InferenceService
from jaxserve.protocol import ConfigError, JaxserveError, NotFound

HEALTH = health_pb2.DESCRIPTOR.services_by_name["Health"].full_name
SERVICES = (SERVICE.full_name, KSERVE.full_name)
WATCH_POLL_SECONDS = 0.1

_OPTIONS = (
    ("grpc.so_reuseport", 0),  # by default a second server shares the port, and takes half of the first one's calls
    ("grpc.max_receive_message_length", wire.MAX_REQUEST_BYTES),
    # Callers may ping once a second, with or without a call. The default drops them during a long silent wait.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    # Our own pings find callers that vanished, so that their requests stop.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
    # By default gRPC cancels part of a burst of over 1,000 calls. The engine's queue decides, and says when to retry.
    ("grpc.server.max_pending_requests", 100_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
)


class GrpcServer:
    """Made inside the event loop that will run it. The constructor binds the port."""

    def __init__(
        self,
        gate: Gate,
        host: str,
        port: int,
        *,
        access: Access,
        identity: tuple[bytes, bytes] | None,
        client_roots: bytes | None,
        more: Sequence[tuple[Any, object]],
        max_connection_age: float,
        interceptors: Sequence[grpc.aio.ServerInterceptor] = (),
    ) -> None:
        # No grace is set with the age, so an old connection takes no new calls and its running ones are never cut.
        age = [("grpc.max_connection_age_ms", max(round(max_connection_age * 1000), 1))] if max_connection_age else []
        self._server = grpc.aio.server(
            handlers=[
                rpcs.handler(SERVICE, InferenceService(gate)),
                rpcs.handler(KSERVE, KServeService(gate)),
                *(rpcs.handler(*each) for each in more),
            ],
            interceptors=[*interceptors, _Authenticate(access)],
            options=[*_OPTIONS, *age],
        )
        self._health = _Health(gate)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        names = [*SERVICES, *(service.full_name for service, _ in more), HEALTH, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._server, _BothPools())

        network.listen(host, port, "--grpc-port").close()  # gRPC's own failure does not name the cause
        address = network.join(host, port)
        try:
            if identity:
                credentials = grpc.ssl_server_credentials([identity], client_roots, client_roots is not None)
                self.port = self._server.add_secure_port(address, credentials)
            else:
                self.port = self._server.add_insecure_port(address)
        except RuntimeError:
            causes = "the port is in use" + ", or gRPC does not support the TLS key's type" * bool(identity)
            raise ConfigError(f"gRPC cannot listen on {address}: {causes}") from None

    async def start(self) -> None:
        await self._server.start()

    async def stop(self, grace: float) -> None:
        """Gives replies `grace` seconds to reach their callers."""
        self._health.stopping.set()
        await self._server.stop(grace)


class _BothPools:
    """For reflection. KServe's descriptors have a pool of their own, where tritonclient's cannot clash."""

    def __getattr__(self, lookup: str) -> Callable[..., Any]:
        def find(*key: Any) -> Any:
            try:
                return getattr(KSERVE.file.pool, lookup)(*key)
            except KeyError:
                return getattr(descriptor_pool.Default(), lookup)(*key)

        return find


class _Health(health_pb2_grpc.HealthServicer):
    """Reads the gate's state, so that it cannot disagree with /health or with what a call would meet."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self.stopping = asyncio.Event()

    def _status(self, service: str) -> Any:
        states = health_pb2.HealthCheckResponse
        if service not in ("", *SERVICES):
            return states.SERVICE_UNKNOWN
        return states.SERVING if self._gate.serving else states.NOT_SERVING

    async def Check(self, request: Any, context: Any) -> Any:
        if (state := self._status(request.service)) == health_pb2.HealthCheckResponse.SERVICE_UNKNOWN:
            await status.abort(context, NotFound(f"unknown service; ask about '' or {SERVICE.full_name!r}"))
        return health_pb2.HealthCheckResponse(status=state)

    async def Watch(self, request: Any, context: Any) -> None:
        sent = None
        while True:
            if (state := self._status(request.service)) != sent:
                await context.write(health_pb2.HealthCheckResponse(status=state))
                sent = state
            if self.stopping.is_set():  # an open watch would hold up the shutdown
                return
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(WATCH_POLL_SECONDS):
                    await self.stopping.wait()


class _Authenticate(grpc.aio.ServerInterceptor):
    """Guards every service but health, whichever are added later. It refuses before the request's body is read."""

    def __init__(self, access: Access) -> None:
        self._access = access

    async def intercept_service(self, continuation: Callable[..., Any], details: Any) -> Any:
        try:
            if not details.method.startswith(f"/{HEALTH}/"):
                header = next((value for key, value in details.invocation_metadata if key == "authorization"), None)
                calls.act_for(await self._access.authenticate(header, area_of(details.method)))
        except JaxserveError as error:
            refusal = error

            async def refuse(requests: Any, context: Any) -> None:
                await status.abort(context, refusal)

            return grpc.stream_stream_rpc_method_handler(refuse)
        return await continuation(details)
