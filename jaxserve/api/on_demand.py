"""Models that are loaded when they are asked for, in place of the one that was used longest ago."""

import asyncio
import contextlib
import logging
from collections import OrderedDict
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxserve.api.gate import with_adapters
from jaxserve.api.lifecycle import on_thread
from jaxserve.protocol import (
    Backend,
    ConfigError,
    Event,
    JaxserveError,
    LocalBackend,
    ModelInfo,
    Overloaded,
    Request,
    Task,
)
from jaxserve.protocol.adapted import Adapted
from jaxserve.protocol.backend import Wrapper
from jaxserve.protocol.window import within

MAX_WAITING = 1024  # requests, for models that are not loaded

logger = logging.getLogger("jaxserve")


@dataclass(eq=False)
class Shelved:
    """`light` tokenizes without the weights. If there is nothing to `load`, it is the whole engine, and stays."""

    light: Any
    info: ModelInfo
    load: Callable[[], LocalBackend] | None
    engine: LocalBackend | None = None
    users: int = 0
    unused: asyncio.Event = field(default_factory=asyncio.Event)
    loading: asyncio.Task[None] | None = None


class OnDemand:
    def __init__(self, models: Sequence[Shelved], most: int) -> None:
        self._models, self._most = {each.info.model: each for each in models}, most
        self._loaded: OrderedDict[Shelved, None] = OrderedDict()  # those that take requests, by their last use
        self._turn, self._waiting = asyncio.Lock(), 0
        for each in models:
            each.engine = None if each.load else each.light
        self._describe()

    def infos(self) -> Mapping[str, ModelInfo]:
        return self._infos

    def backend(self, name: str, task: Task | None) -> Backend:
        model = self._models[self._infos[name].base]
        backend = _Borrowed(self, model) if model.load else model.light
        return backend if name in self._models else Adapted(backend, name)

    def engines(self) -> Sequence[tuple[LocalBackend, ModelInfo]]:
        return [(engine, each.info) for each in self._models.values() if (engine := each.engine)]

    async def borrow(self, model: Shelved) -> LocalBackend:
        if model not in self._loaded:
            if self._waiting >= MAX_WAITING:
                raise Overloaded(f"{MAX_WAITING} requests are waiting for models to load; retry shortly", 5)
            self._waiting += 1
            try:
                while model not in self._loaded:
                    model.loading = model.loading or asyncio.create_task(self._load(model))
                    await asyncio.shield(model.loading)
            finally:
                self._waiting -= 1
        assert model.engine
        self._loaded.move_to_end(model)
        model.users += 1
        return model.engine

    def give_back(self, model: Shelved) -> None:
        model.users -= 1
        model.unused.set()

    def _describe(self) -> None:
        self._infos = with_adapters([(each.engine or each.light, each.info) for each in self._models.values()])

    async def _load(self, model: Shelved) -> None:
        assert model.load
        try:
            async with self._turn:
                await asyncio.sleep(0.01)  # those who waited for the last model take it first
                if len(self._loaded) >= self._most:
                    await self._unload(min(self._loaded, key=lambda each: each.users > 0))
                logger.info("Loading %s", model.info.model)
                engine = await on_thread(model.load, "jaxserve-load")
                model.info, model.engine, self._loaded[model] = await engine.info(), engine, None
                self._describe()
        except ConfigError as error:
            logger.error("cannot load %s: %s", model.info.model, error)
            raise JaxserveError(f"the server cannot load {model.info.model!r}; its log has the cause") from None
        finally:
            model.loading = None

    async def _unload(self, model: Shelved) -> None:
        """It takes no new request, and its running ones finish."""
        del self._loaded[model]
        while model.users:
            model.unused.clear()
            await model.unused.wait()
        engine, model.engine = model.engine, None
        assert engine
        logger.info("Unloading %s", model.info.model)
        await on_thread(engine.close, "jaxserve-close")


class _Borrowed(Wrapper):
    def __init__(self, shelf: OnDemand, model: Shelved) -> None:
        super().__init__(model.light)
        self._shelf, self._model = shelf, model

    async def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        request.check_fits(self._model.info.vocab_size, self._model.info.max_model_len)
        async with within(request.timeout):
            engine = await self._shelf.borrow(self._model)
        try:
            async with contextlib.aclosing(engine.generate(request)) as events:
                async for event in events:
                    yield event
        finally:
            self._shelf.give_back(self._model)
