"""Changes a replica's adapters and weights while it serves, and puts it to sleep."""

import asyncio
import contextlib
import logging
import reprlib
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from jaxserve.api.gate import Gate, Loaded
from jaxserve.api.http.exchange import Json
from jaxserve.api.lifecycle import on_thread
from jaxserve.fleet.folders import Folders
from jaxserve.fleet.relay.service import ReplicaService
from jaxserve.protocol import ConfigError, InvalidRequest, LiveBackend, ModelInfo, NotFound, checks, limits
from jaxserve.protocol.adapted import adapter_info

LOOK_SECONDS = 0.05  # an engine's call can take effect long before it returns

T = TypeVar("T")

logger = logging.getLogger("jaxserve")


def described(adapter: ModelInfo) -> Json:
    what = {"name": adapter.model, "parent": adapter.parent, "fingerprint": adapter.fingerprint}
    return what | {"rank": adapter.lora_rank, "tenant": adapter.tenant or None}


class Live:
    """Changes take turns, but for an unload, which may wait long for its requests."""

    def __init__(self, gate: Gate, folders: Folders, gateways: ReplicaService) -> None:
        self._gate, self._folders, self._gateways = gate, folders, gateways
        self._turn, self._tasks = asyncio.Lock(), set[asyncio.Task[Any]]()

    async def load_adapter(self, name: str, path: str, model: str, tenant: str, replace: bool) -> Json:
        if not checks.text("the adapter's name", name, limits.MAX_NAME_CHARS).strip() or not name.isprintable():
            checks.refuse("the adapter's name", "printable text", name)
        checks.text("tenant", tenant, limits.MAX_NAME_CHARS)

        async def load() -> Json:
            old = self._catalog().infos().get(name)
            if old and not old.parent:
                raise InvalidRequest(f"{name!r} is the name of a model; give the adapter another")
            if old and not replace:
                raise InvalidRequest(f"an adapter {name!r} is loaded already; unload it, or ask to replace it")
            if old and model not in ("", old.parent):
                raise InvalidRequest(f"the adapter {name!r} adapts {old.parent!r}; unload it to use its name again")
            engine, info = self._engine(old.parent if old else model)
            folder = await asyncio.to_thread(self._folders.resolve, path)
            new = await self._call(lambda: engine.load_adapter(name, folder, tenant=tenant, replace=replace))
            logger.info("Loaded the adapter %r from %r, with fingerprint %s", name, folder, new.fingerprint)
            return described(adapter_info(info, new))

        return await self._to_its_end(load, self._turn)

    async def unload_adapter(self, name: str) -> Json:
        async def unload() -> Json:
            if not (info := self._catalog().infos().get(name)) or not info.parent:
                raise NotFound(f"no adapter {reprlib.repr(name)} is loaded; GET /admin/adapters lists them")
            engine, _ = self._engine(info.parent)
            await self._call(lambda: engine.unload_adapter(name))
            logger.info("Unloaded the adapter %r", name)
            return described(info)

        return await self._to_its_end(unload, contextlib.nullcontext())

    async def update_weights(self, path: str, model: str) -> Json:
        async def update() -> Json:
            engine, info = self._engine(model)
            folder = await asyncio.to_thread(self._folders.resolve, path)
            self._gateways.updating.add(info.model)
            try:
                await self._gateways.announce()
                fingerprint = await self._call(lambda: engine.update_weights(folder))
            finally:
                self._gateways.updating.remove(info.model)
                await self._gateways.announce()
            logger.info("%s has the weights of %r, with fingerprint %s", info.model, folder, fingerprint)
            return {"model": info.model, "fingerprint": fingerprint}

        return await self._to_its_end(update, self._turn)

    async def sleep(self) -> Json:
        async def sleep() -> Json:
            engines = self._engines()
            await self._become("asleep")  # first, so that gateways send no more
            try:
                for engine, _ in engines:
                    if not engine.asleep:
                        await self._call(engine.sleep)
            except Exception:
                await self._wake()
                raise
            logger.info("Asleep")
            return {"state": self._gate.state}

        return await self._to_its_end(sleep, self._turn)

    async def wake(self) -> Json:
        return await self._to_its_end(self._wake, self._turn)

    async def _wake(self) -> Json:
        """If an engine cannot, as when its memory is still taken, the server sleeps on."""
        engines = self._engines()
        try:
            for engine, info in engines:
                if engine.asleep:
                    await self._call(engine.wake)
                    logger.info("%s is awake", info.model)
        finally:  # an engine whose new weights fail their trial raises, and is awake with the old ones
            if not any(engine.asleep for engine, _ in engines):
                await self._become("serving")
        return {"state": self._gate.state}

    async def _become(self, state: str) -> None:
        if self._gate.up:  # else it is on its way out
            self._gate.state = state
            await self._gateways.announce()

    def _catalog(self) -> Loaded:
        if not self._gate.up:
            self._gate.admit()
        if not isinstance(catalog := self._gate.catalog, Loaded):
            raise InvalidRequest(
                "this server loads its models on demand, and would lose the change; leave out --max-loaded-models"
            )
        return catalog

    def _engines(self) -> list[tuple[LiveBackend, ModelInfo]]:
        engines: list[Any] = [(engine, info) for engine, info in self._catalog().engines() if "generate" in info.tasks]
        if not engines:
            raise InvalidRequest("this call is for models that generate text, and the server has only encoders")
        return engines

    def _engine(self, model: str) -> tuple[LiveBackend, ModelInfo]:
        engines = self._engines()
        found = [(engine, info) for engine, info in engines if model in ("", info.model)]
        if len(found) == 1:
            return found[0]
        names = ", ".join(repr(info.model) for _, info in engines)
        if found:
            raise InvalidRequest(f"this server has several models; set model to one of {names}")
        raise NotFound(f"no model {reprlib.repr(model)} generates text here; set model to one of {names}")

    async def _call(self, function: Callable[[], T]) -> T:
        """Runs an engine's blocking call, and keeps the catalog up with it."""
        catalog, work = self._gate.catalog, on_thread(function, "jaxserve-admin")
        assert isinstance(catalog, Loaded)
        done = False
        while not done:
            done = bool((await asyncio.wait([work], timeout=LOOK_SECONDS))[0])
            if await catalog.refresh():
                await self._gateways.announce()
        try:
            return work.result()
        except ConfigError as error:
            raise InvalidRequest(str(error)) from None

    async def _to_its_end(self, change: Callable[[], Awaitable[Json]], turn: Any) -> Json:
        """An engine's call cannot be interrupted, so neither is the bookkeeping after it when the caller leaves."""

        async def run() -> Json:
            async with turn:
                try:
                    return await change()
                except Exception as error:
                    logger.warning("an admin call failed: %s", error)
                    raise

        self._tasks.add(task := asyncio.create_task(run()))
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda ended: ended.cancelled() or ended.exception())  # it has been logged
        return await asyncio.shield(task)
