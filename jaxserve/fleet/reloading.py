"""The policy in force, which follows its file."""

import asyncio
import logging
import time
from collections.abc import Callable

from jaxserve.api.access import Caller
from jaxserve.fleet import policy
from jaxserve.fleet.policy import Policy, Tier
from jaxserve.protocol import ConfigError, PermissionDenied

LOOK_SECONDS = 0.5

logger = logging.getLogger("jaxserve")


class Policies:
    """A file that cannot be used leaves the earlier policy in force."""

    def __init__(self, path: str | None) -> None:
        self._path, self._data = path, policy.read(path) if path is not None else b""
        self.current = policy.parse(self._data, path) if path is not None else Policy()
        self.loaded_at, self.error = time.time(), ""
        self.listeners: list[Callable[[], None]] = []
        self._reloading = asyncio.Lock()

    def tier(self, caller: Caller) -> Tier:
        """A tenant's entry in the file counts before what its token says."""
        listed = (self.current.tenants or {}).get(caller.tenant)
        name = (listed and listed.tier) or caller.tier
        if caller.batch and caller.tenant and not listed and not self._has_issuer_of(caller.tenant):
            raise PermissionDenied("the batch's tenant is no longer in the policy")
        if (tier := self.current.resolved_tiers.get(name)) is None:
            raise PermissionDenied(f"the tier {name[:80]!r} is not in this server's policy")
        return tier

    async def reload(self) -> None:
        if self._path is None:
            raise ConfigError("this server has no --policy file")
        async with self._reloading:
            try:
                self._data = await asyncio.to_thread(policy.read, self._path)
                new = await asyncio.to_thread(policy.parse, self._data, self._path)
                if self.current.has_tenants and not new.has_tenants:
                    raise ConfigError(
                        f"{self._path} has no tenants now, which would let anyone in; that needs a restart"
                    )
            except ConfigError as error:
                if str(error) != self.error:
                    logger.error("the earlier policy stays in force: %s", error)
                self.error = str(error)
                raise
            self.current, self.loaded_at, self.error = new, time.time(), ""
        logger.info("Reloaded the policy")
        for listener in self.listeners:
            listener()

    async def watch(self) -> None:
        """By content, however the file is replaced. It must be the same twice, and so not half written."""
        seen: bytes | None = None
        while self._path is not None:
            await asyncio.sleep(LOOK_SECONDS)
            try:
                earlier, seen = seen, await asyncio.to_thread(policy.read, self._path)
            except ConfigError:
                earlier, seen = seen, None
            if seen == earlier and (seen is None or seen != self._data):
                try:
                    await self.reload()
                except ConfigError:
                    self._data = seen or b""

    def _has_issuer_of(self, tenant: str) -> bool:
        return any(tenant.startswith(each.prefix) for each in self.current.oidc)
