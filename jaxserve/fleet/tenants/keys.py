"""Tells who is calling, from the policy alone. No shared state is involved, so no outage can let anyone in."""

from collections.abc import Container
from functools import partial
from typing import TYPE_CHECKING

from jaxserve.api import access
from jaxserve.api.access import Area, Caller, OneKey
from jaxserve.fleet.reloading import Policies
from jaxserve.protocol import PermissionDenied, Unauthenticated

if TYPE_CHECKING:
    from jaxserve.fleet.tenants.oidc import Tokens


class Keys:
    """`api_key` is the operator's: it has no tenant and no limits, and it is what a gateway shows a replica."""

    def __init__(self, policies: Policies, api_key: str | None, tickets: Container[str] = ()) -> None:
        self._policies, self._operator, self._tickets = policies, OneKey(api_key), tickets
        self._tokens = _open_tokens(policies) if policies.current.oidc else None

    async def authenticate(self, authorization: str | None, area: Area) -> Caller:
        policy = self._policies.current
        if area == "lane" and (authorization or "").removeprefix("Bearer ") in self._tickets:
            return self._operator_itself()
        if not policy.has_tenants and not (area == "admin" and policy.admin_keys):
            await self._operator.authenticate(authorization, area)
            return self._operator_itself()
        digest = access.digest(key := access.bearer(authorization))
        if digest in policy.admin_keys:
            if area != "admin":
                raise PermissionDenied("an admin key is for admin calls alone")
            return Caller()
        if self._operator.matches(key):
            caller = Caller()
        elif tenant := policy.key_holders.get(digest):
            caller = Caller(tenant, check=partial(self._still_holds, tenant, digest))
        elif policy.oidc and key.count(".") == 2:
            self._tokens = self._tokens or _open_tokens(self._policies)  # a new policy can bring the first issuer
            caller = await self._tokens.verify(key)
        else:
            raise Unauthenticated("the API key is wrong")
        if area == "admin":
            raise PermissionDenied("this call needs one of the policy's `admin_keys`")
        if area != "api" and caller.tenant:
            raise PermissionDenied("this call is for gateways, and needs the server's own --api-key")
        return caller

    def _operator_itself(self) -> Caller:
        return Caller(check=self._still_open) if self._operator.absent else Caller()

    def _still_holds(self, tenant: str, digest: str) -> None:
        if self._policies.current.key_holders.get(digest) != tenant:
            raise Unauthenticated("the API key has been revoked")

    def _still_open(self) -> None:
        if self._policies.current.has_tenants:
            raise Unauthenticated("this server needs an API key now; connect again with one")


def _open_tokens(policies: Policies) -> "Tokens":
    from jaxserve.fleet.tenants.oidc import Tokens  # its libraries would add 0.15 s to every start

    return Tokens(policies)
