"""Admin calls, on both ports. The edge lets only an admin key reach them."""

import json
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.routing import BaseRoute

from jaxserve.api.http.exchange import Call, Json, route
from jaxserve.fleet import fleet_pb2 as wire
from jaxserve.fleet.reloading import Policies
from jaxserve.fleet.state.cache import Cache
from jaxserve.protocol import ConfigError, InvalidRequest

SERVICE = wire.DESCRIPTOR.services_by_name["Admin"]


class Admin:
    def __init__(self, policies: Policies, describe: Callable[[], Json]) -> None:
        self._policies, self._describe = policies, describe
        self.cache: Cache | None = None

    def routes(self) -> list[BaseRoute]:
        def handler(action: Callable[[], Awaitable[Json]]) -> Callable[[Call], Awaitable[Json]]:
            async def handle(call: Call) -> Json:
                call.fields().finish()
                return await action()

            return handle

        return [
            route("/admin/status", handler(self._status), ["GET"]),
            route("/admin/reload", handler(self._reload)),
            route("/admin/cache", handler(self._clear_cache), ["DELETE"]),
        ]

    async def Status(self, message: wire.AdminRequest, context: Any) -> wire.AdminResponse:
        return wire.AdminResponse(json=json.dumps(await self._status()))

    async def Reload(self, message: wire.AdminRequest, context: Any) -> wire.AdminResponse:
        return wire.AdminResponse(json=json.dumps(await self._reload()))

    async def ClearCache(self, message: wire.AdminRequest, context: Any) -> wire.AdminResponse:
        return wire.AdminResponse(json=json.dumps(await self._clear_cache()))

    async def _status(self) -> Json:
        policies = self._policies
        policy = {"loaded_at": int(policies.loaded_at), "error": policies.error or None}
        policy |= {"tenants": len(policies.current.tenants or ()), "features": policies.current.features.model_dump()}  # type: ignore[dict-item]
        return {"policy": policy} | self._describe()

    async def _reload(self) -> Json:
        try:
            await self._policies.reload()
        except ConfigError as error:
            raise InvalidRequest(str(error)) from None
        return await self._status()

    async def _clear_cache(self) -> Json:
        if self.cache:
            await self.cache.clear()
        return {"cleared": self.cache is not None}
