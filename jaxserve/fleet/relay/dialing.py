"""How a gateway reaches a replica, and one replica another."""

import ssl
from dataclasses import dataclass

import grpc

from jaxserve.api import network
from jaxserve.api.grpc.client import OPTIONS
from jaxserve.fleet import fleet_pb2 as wire

SERVICE = wire.DESCRIPTOR.services_by_name["Replica"]


@dataclass(frozen=True, repr=False)
class Dialer:
    api_key: str | None = None
    roots: bytes | None = None
    identity: tuple[bytes, bytes] | None = None
    tls: ssl.SSLContext | None = None  # the same two, for a WebSocket

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return () if self.api_key is None else (("authorization", f"Bearer {network.check_api_key(self.api_key)}"),)

    def channel(self, address: str, name: str = "") -> grpc.aio.Channel:
        """`name` is what its certificate must say, if that is not the address."""
        options = [*OPTIONS, ("grpc.enable_http_proxy", 0)]
        if not (self.roots or self.identity):
            return grpc.aio.insecure_channel(address, options)
        options += [("grpc.ssl_target_name_override", name)] * bool(name)  # type: ignore[list-item]
        credentials = grpc.ssl_channel_credentials(self.roots, *(self.identity or ()))
        return grpc.aio.secure_channel(address, credentials, options)
