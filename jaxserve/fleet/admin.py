"""Admin calls, on both ports. The edge lets only an admin key reach them."""

import json
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from starlette.responses import PlainTextResponse, Response
from starlette.routing import BaseRoute

from jaxserve.api.access import LOAD_LORA, UNLOAD_LORA
from jaxserve.api.http.exchange import Call, Json, route
from jaxserve.api.http.fields import Fields
from jaxserve.fleet import fleet_pb2 as wire
from jaxserve.fleet.folders import MAX_PATH_CHARS
from jaxserve.fleet.live import Live
from jaxserve.fleet.reloading import Policies
from jaxserve.fleet.state.cache import Cache
from jaxserve.protocol import ConfigError, InvalidRequest, checks, limits

SERVICE = wire.DESCRIPTOR.services_by_name["Admin"]


class Administered(Protocol):
    def status(self) -> Json: ...

    def adapters(self) -> list[Json]: ...

    def live(self) -> Live:
        """Raises if this kind of server takes no changes."""
        ...


class Admin:
    def __init__(self, policies: Policies, server: Administered) -> None:
        self._policies, self._server = policies, server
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
            route("/admin/adapters", handler(self._adapters), ["GET"]),
            route("/admin/adapters", lambda call: self._load(call.fields(), "name", "path", "replace")),
            route("/admin/adapters/{name:path}", self._unload, ["DELETE"]),
            route("/admin/weights", self._update_weights),
            route("/admin/sleep", handler(lambda: self._server.live().sleep())),
            route("/admin/wake", handler(lambda: self._server.live().wake())),
            route(LOAD_LORA, self._load_as_vllm),
            route(UNLOAD_LORA, self._unload_as_vllm),
        ]

    async def Status(self, message: wire.AdminRequest, context: Any) -> wire.AdminResponse:
        return _reply(await self._status())

    async def Reload(self, message: wire.AdminRequest, context: Any) -> wire.AdminResponse:
        return _reply(await self._reload())

    async def ClearCache(self, message: wire.AdminRequest, context: Any) -> wire.AdminResponse:
        return _reply(await self._clear_cache())

    async def ListAdapters(self, message: wire.AdminRequest, context: Any) -> wire.AdminResponse:
        return _reply(await self._adapters())

    async def LoadAdapter(self, message: wire.LoadAdapterRequest, context: Any) -> wire.AdminResponse:
        given = message.name, message.path, message.model, message.tenant, message.replace
        return _reply(await self._server.live().load_adapter(*given))

    async def UnloadAdapter(self, message: wire.UnloadAdapterRequest, context: Any) -> wire.AdminResponse:
        return _reply(await self._server.live().unload_adapter(message.name))

    async def UpdateWeights(self, message: wire.UpdateWeightsRequest, context: Any) -> wire.AdminResponse:
        return _reply(await self._server.live().update_weights(message.path, message.model))

    async def Sleep(self, message: wire.AdminRequest, context: Any) -> wire.AdminResponse:
        return _reply(await self._server.live().sleep())

    async def Wake(self, message: wire.AdminRequest, context: Any) -> wire.AdminResponse:
        return _reply(await self._server.live().wake())

    async def _status(self) -> Json:
        policies = self._policies
        policy = {"loaded_at": int(policies.loaded_at), "error": policies.error or None}
        policy |= {"tenants": len(policies.current.tenants or ()), "features": policies.current.features.model_dump()}  # type: ignore[dict-item]
        return {"policy": policy} | self._server.status()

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

    async def _adapters(self) -> Json:
        return {"adapters": self._server.adapters()}

    async def _load(self, fields: Fields, name: str, path: str, replace: str) -> Json:
        """The last three are the names of its fields."""
        adapter = fields.require(name, checks.text, limits.MAX_NAME_CHARS)
        folder = fields.require(path, checks.text, MAX_PATH_CHARS)
        how = fields.name("model"), fields.name("tenant"), fields.flag(replace)
        fields.finish()
        return await self._server.live().load_adapter(adapter, folder, *how)

    async def _unload(self, call: Call) -> Json:
        call.fields().finish()
        return await self._server.live().unload_adapter(call.request.path_params["name"])

    async def _update_weights(self, call: Call) -> Json:
        fields = call.fields()
        path, model = fields.require("path", checks.text, MAX_PATH_CHARS), fields.name("model")
        fields.finish()
        return await self._server.live().update_weights(path, model)

    async def _load_as_vllm(self, call: Call) -> Response:
        loaded = await self._load(call.fields(), "lora_name", "lora_path", "load_inplace")
        return PlainTextResponse(f"Success: the adapter {loaded['name']!r} is loaded.")

    async def _unload_as_vllm(self, call: Call) -> Response:
        fields = call.fields()
        name = fields.require("lora_name", checks.text, limits.MAX_NAME_CHARS)
        fields.ignore("lora_int_id", "lora_path")
        fields.finish()
        await self._server.live().unload_adapter(name)
        return PlainTextResponse(f"Success: the adapter {name!r} is unloaded.")


def _reply(value: Json) -> wire.AdminResponse:
    return wire.AdminResponse(json=json.dumps(value))
