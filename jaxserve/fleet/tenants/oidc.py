"""JSON Web Tokens, checked against the public keys that their issuer publishes."""

import asyncio
import json
import logging
import math
import time
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import httpx
import jwt

from jaxserve.api import network
from jaxserve.api.access import Caller
from jaxserve.fleet.policy import Issuer
from jaxserve.fleet.reloading import Policies
from jaxserve.protocol import PermissionDenied, Unauthenticated, Unavailable, limits

ALGORITHMS = [*(f"{kind}{bits}" for kind in ("RS", "PS", "ES") for bits in (256, 384, 512)), "EdDSA"]
LEEWAY = 30  # seconds by which clocks may differ
REFRESH_SECONDS, LEAST_SECONDS_BETWEEN, FETCH_SECONDS = 300.0, 5.0, 5.0
MAX_TOKEN_CHARS, MAX_DOCUMENT_BYTES = 2**14, 2**20

logger = logging.getLogger("jaxserve")


class Tokens:
    def __init__(self, policies: Policies) -> None:
        self._policies = policies
        self._key_sets: dict[tuple[str, str], _KeySet] = {}

    async def verify(self, token: str) -> Caller:
        try:
            if len(token) > MAX_TOKEN_CHARS:
                raise jwt.DecodeError(f"it has over {MAX_TOKEN_CHARS} characters")
            header, named = jwt.get_unverified_header(token), jwt.decode(token, options={"verify_signature": False})
            issuer = next((each for each in self._policies.current.oidc if each.issuer == named.get("iss")), None)
            if issuer is None:
                raise jwt.InvalidIssuerError("its issuer is not one that this server trusts")
            if (algorithm := header.get("alg")) not in ALGORITHMS:
                raise jwt.InvalidAlgorithmError("it is not signed with a public-key algorithm")
            key_set = self._key_sets.setdefault((issuer.issuer, issuer.jwks_uri), _KeySet(issuer))
            key = await key_set.find(header.get("kid"))
            claims = jwt.decode(
                token,
                jwt.PyJWK(key, key.get("alg", algorithm)),
                ALGORITHMS,
                {"require": ["exp"]},
                audience=issuer.audience,
                issuer=issuer.issuer,
                leeway=LEEWAY,
            )
        except (jwt.PyJWTError, ValueError, TypeError, OverflowError, RecursionError) as error:
            raise Unauthenticated(f"the token is refused: {str(error)[:200]}") from None
        name, tier = claims.get(issuer.tenant_claim), claims.get(issuer.tier_claim) if issuer.tier_claim else None
        if type(name) not in (str, int) or not str(name).isprintable() or name == "":
            raise PermissionDenied(f"the token needs the claim {issuer.tenant_claim!r}, with a tenant's name")
        if len(tenant := f"{issuer.prefix}{name}") > limits.MAX_NAME_CHARS:
            raise PermissionDenied(f"the token's {issuer.tenant_claim!r} is too long")
        check = partial(self._still_valid, issuer.issuer, float(claims["exp"]))
        return Caller(tenant, str(tier or issuer.tier), check=check)

    def _still_valid(self, issuer: str, expiry: float) -> None:
        if time.time() > expiry + LEEWAY or all(each.issuer != issuer for each in self._policies.current.oidc):
            raise Unauthenticated("the token has expired, or its issuer is no longer trusted; connect again")


class _KeySet:
    """While the issuer cannot be reached, the keys last fetched stay in use."""

    def __init__(self, issuer: Issuer) -> None:
        self._issuer, self._tried = issuer, -math.inf
        self._keys: list[dict[str, Any]] | None = None
        self._fetching: asyncio.Task[None] | None = None

    async def find(self, key_id: str | None) -> dict[str, Any]:
        known = self._pick(key_id)
        if time.monotonic() - self._tried > (REFRESH_SECONDS if known else LEAST_SECONDS_BETWEEN):
            self._tried, self._fetching = time.monotonic(), asyncio.create_task(self._fetch())
        if not known and self._fetching:
            await asyncio.shield(self._fetching)
        if self._keys is None:
            raise Unavailable("the token cannot be checked, since its issuer's keys could not be fetched; retry")
        if not (known := self._pick(key_id)):
            raise jwt.InvalidKeyError("its issuer has no such key")
        return known

    def _pick(self, key_id: str | None) -> dict[str, Any] | None:
        found = [key for key in self._keys or () if key_id in (None, key.get("kid"))]
        return found[0] if found and (key_id or len(found) == 1) else None

    async def _fetch(self) -> None:
        try:
            async with asyncio.timeout(FETCH_SECONDS):
                if not (url := self._issuer.jwks_uri):
                    discovery = await _get(f"{self._issuer.issuer.rstrip('/')}/.well-known/openid-configuration")
                    url = Issuer(**self._issuer.model_dump(exclude_unset=True), jwks_uri=discovery["jwks_uri"]).jwks_uri
                keys = (await _get(url))["keys"]
            self._keys = [key for key in keys if key.get("use", "sig") == "sig" and key.get("kty") != "oct"]
        except Exception as error:
            logger.warning("cannot fetch the keys of %s: %r", self._issuer.issuer, error)


async def _get(url: str) -> Any:
    direct, data = network.is_loopback(urlsplit(url).hostname or ""), b""
    async with (
        await asyncio.to_thread(httpx.AsyncClient, trust_env=not direct) as client,
        client.stream("GET", url) as reply,
    ):
        async for part in reply.raise_for_status().aiter_bytes():
            if len(data := data + part) > MAX_DOCUMENT_BYTES:
                raise ValueError(f"the document has over {MAX_DOCUMENT_BYTES} bytes")
    return json.loads(data)
