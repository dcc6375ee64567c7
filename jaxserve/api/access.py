"""Who may call what. Both ports ask before they read a request's body."""

import hashlib
import hmac
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

from jaxserve.api import network
from jaxserve.protocol import PermissionDenied, Unauthenticated

Area = Literal["api", "admin", "replica", "lane"]  # the last two are what gateways call

_AREAS: dict[str, Area] = {"admin": "admin", "jaxserve.v1.Admin": "admin"}
_AREAS |= {"relay": "lane", "jaxserve.v1.Replica": "replica"}
LOAD_LORA, UNLOAD_LORA = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"  # vLLM's admin calls


@dataclass(frozen=True, slots=True)
class Caller:
    tenant: str = ""  # empty for the server's operator, and where there are no tenants
    tier: str = ""  # if the credentials name one
    batch: bool = False  # the server itself runs a stored batch for the tenant
    check: Callable[[], None] = lambda: None  # raises once the credentials are revoked, or have expired


class Access(Protocol):
    async def authenticate(self, authorization: str | None, area: Area) -> Caller: ...


class OneKey:
    """One key for everything but admin calls, or none."""

    def __init__(self, api_key: str | None) -> None:
        self._digest = None if api_key is None else digest(network.check_api_key(api_key))

    @property
    def absent(self) -> bool:
        return self._digest is None

    def matches(self, key: str) -> bool:
        """Comparing digests keeps even the key's length out of the timing."""
        return self._digest is not None and hmac.compare_digest(digest(key), self._digest)

    async def authenticate(self, authorization: str | None, area: Area) -> Caller:
        if self._digest is not None and not self.matches(bearer(authorization)):
            raise Unauthenticated("the API key is wrong")
        if area == "admin":
            raise PermissionDenied("admin calls are off; list `admin_keys` in the server's --policy file")
        return Caller()


def area_of(path: str) -> Area:
    """Of an HTTP path or a gRPC method."""
    if path.startswith((LOAD_LORA, UNLOAD_LORA)):  # a route also matches with a line break after it
        return "admin"
    return _AREAS.get(path[1:].partition("/")[0], "api")


def bearer(authorization: str | None) -> str:
    scheme, _, given = (authorization or "").partition(" ")
    if scheme.lower() != "bearer":
        raise Unauthenticated("this server needs an API key; send the header `authorization: Bearer KEY`")
    return given.strip()


def digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()
