"""Stands between the APIs and the models, which may still be loading, or be on their way out."""

import contextlib
import reprlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from jaxserve.api import calls
from jaxserve.protocol import (
    Backend,
    Chat,
    ConfigError,
    Encoded,
    EncodeRequest,
    Event,
    InvalidRequest,
    LocalBackend,
    ModelInfo,
    NotFound,
    Request,
    Task,
    Unavailable,
)
from jaxserve.protocol.adapted import Adapted, adapter_info, adapters_of
from jaxserve.protocol.backend import Wrapper

Layer = Callable[[Backend, ModelInfo], Backend]  # called for each request


class Catalog(Protocol):
    """A server's models, which can change while it runs."""

    def infos(self) -> Mapping[str, ModelInfo]:
        """By the name that callers use."""
        ...

    def backend(self, name: str, task: Task | None) -> Backend:
        """For one request."""
        ...

    def engines(self) -> Sequence[tuple[LocalBackend, ModelInfo]]:
        """What there is to measure, watch and close. Any thread may ask."""
        ...


def with_adapters(models: Sequence[tuple[Any, ModelInfo]]) -> dict[str, ModelInfo]:
    """The models, and then their adapters, by name."""
    infos = {info.model: info for _, info in models}
    for engine, parent in models:
        for adapter in adapters_of(engine):
            if other := infos.get(adapter.name):
                whose = f"an adapter of {other.parent!r}" if other.parent else "a model"
                raise ConfigError(f"the adapter {adapter.name!r} has the name of {whose}; give it another")
            infos[adapter.name] = adapter_info(parent, adapter)
    return infos


class Loaded:
    """Models that stay for as long as the server. Their weights and adapters can change."""

    def __init__(self, models: Sequence[tuple[LocalBackend, ModelInfo]]) -> None:
        self._first = self._models = models
        self._infos = with_adapters(models)
        self._backends = {info.model: backend for backend, info in models}

    async def refresh(self) -> bool:
        """Asks the engines again, and says whether anything has changed."""
        models = []
        for engine, first in self._first:
            info = await engine.info()
            models.append((engine, replace(info, versioned=info.fingerprint != first.fingerprint)))
        earlier, self._models, self._infos = self._infos, models, with_adapters(models)
        return self._infos != earlier

    def infos(self) -> Mapping[str, ModelInfo]:
        return self._infos

    def backend(self, name: str, task: Task | None) -> Backend:
        return self._backends.get(name) or Adapted(self._backends[self._infos[name].parent], name)

    def engines(self) -> Sequence[tuple[LocalBackend, ModelInfo]]:
        return self._models


class Gate:
    """Finds a model's `Backend`, and refuses new calls unless it is serving. Any thread can set `state`."""

    def __init__(self, layers: Sequence[Layer] = ()) -> None:
        """The first layer is the innermost."""
        self.state = "loading"  # then "serving" or "asleep"; then "draining" or "failed"
        self.active = 0  # generations and encodings that have not ended
        self.catalog: Catalog = Loaded(())
        self._layers = layers
        self.fetch_images: Callable[[Chat], Awaitable[Chat]] = _as_it_is  # a route asks before it reads a chat

    @property
    def serving(self) -> bool:
        return self.state == "serving"

    @property
    def up(self) -> bool:
        """It has its models, and is not on its way out."""
        return self.state in ("serving", "asleep")

    def open(self, models: Sequence[tuple[Any, ModelInfo]]) -> None:
        self.serve(Loaded(models))

    def serve(self, catalog: Catalog) -> None:
        self.catalog, self.state = catalog, "serving"

    async def models(self) -> list[ModelInfo]:
        self.admit()
        tenant = calls.tenant()
        return [info for info in self.catalog.infos().values() if info.open_to(tenant)]

    async def find(self, name: str = "", task: Task | None = None, tenant: str = "") -> tuple[Backend, ModelInfo]:
        """Without a name, the first model whose main task it is, or else the first that can do it.

        `tenant` is the one for whom a gateway calls. Another's adapter is like one that does not exist.
        """
        self.admit()
        if not (infos := self.catalog.infos()):
            raise Unavailable("no replica with a model is known now; retry shortly")
        info, tenant = infos.get(name) if name else _default(infos, task), calls.tenant() or tenant
        if name and not (info and info.open_to(tenant)):
            names = [model for model, each in infos.items() if each.open_to(tenant)]
            served = f"{', '.join(map(repr, names)) or 'none'} {'are' if len(names) > 1 else 'is'}"
            raise NotFound(f"model {reprlib.repr(name)} is not served here; {served}")
        if not info or task not in (None, *info.tasks):
            asked, able = (
                f"model {name!r} cannot {task}" if name else f"no model here can {task}",
                _default(infos, task),
            )
            raise InvalidRequest(asked + (f"; use {able.model!r}" if able else "; the server needs one that can"))
        backend = self.catalog.backend(info.model, task)
        for layer in self._layers:
            backend = layer(backend, info)
        return _Admitted(self, backend), info

    def admit(self) -> None:
        if not self.serving:
            raise Unavailable(f"the server takes no requests now ({self.state}); retry, or use another replica")

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Admits a generation or an encoding, and counts it until it ends."""
        self.admit()
        self.active += 1
        try:
            yield
        except Unavailable as error:
            if self.state == "draining":  # the engine's own words are for the program that closed it
                message = "the server closed before this request finished; retry, or use another replica"
                raise Unavailable(message) from error
            raise
        finally:
            self.active -= 1


async def _as_it_is(chat: Chat) -> Chat:
    return chat


def _default(infos: Mapping[str, ModelInfo], task: Task | None) -> ModelInfo | None:
    able = (info for info in infos.values() if not (info.parent or info.tenant) and task in (None, *info.tasks))
    return min(able, key=lambda info: info.tasks[0] != (task or "generate"), default=None)


class _Admitted(Wrapper):
    """A `Backend` behind the gate, which may have closed since it was found."""

    def __init__(self, gate: Gate, backend: Backend) -> None:
        super().__init__(backend)
        self._gate = gate

    async def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        with self._gate.running():
            async with contextlib.aclosing(self.inner.generate(request)) as events:
                async for event in events:
                    yield event

    async def encode(self, request: EncodeRequest) -> Encoded:
        with self._gate.running():
            return await self.inner.encode(request)
