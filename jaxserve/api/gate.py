"""Stands between the APIs and the models, which may still be loading, or be on their way out."""

import contextlib
import reprlib
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from jaxserve.protocol import (
    Backend,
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


class Loaded:
    """Models that stay for as long as the server."""

    def __init__(self, models: Sequence[tuple[LocalBackend, ModelInfo]]) -> None:
        self._models = models
        self._infos = {info.model: info for _, info in models}
        self._backends = {info.model: backend for backend, info in models}

    def infos(self) -> Mapping[str, ModelInfo]:
        return self._infos

    def backend(self, name: str, task: Task | None) -> Backend:
        return self._backends[name]

    def engines(self) -> Sequence[tuple[LocalBackend, ModelInfo]]:
        return self._models


class Gate:
    """Finds a model's `Backend`, and refuses new calls unless it is serving. Any thread can set `state`."""

    def __init__(self, layers: Sequence[Layer] = ()) -> None:
        """The first layer is the innermost."""
        self.state = "loading"  # then "serving"; then "draining" or "failed"
        self.active = 0  # generations and encodings that have not ended
        self.catalog: Catalog = Loaded(())
        self._layers = layers

    @property
    def serving(self) -> bool:
        return self.state == "serving"

    def open(self, models: Sequence[tuple[Any, ModelInfo]]) -> None:
        self.serve(Loaded(models))

    def serve(self, catalog: Catalog) -> None:
        self.catalog, self.state = catalog, "serving"

    async def models(self) -> list[ModelInfo]:
        self.admit()
        return list(self.catalog.infos().values())

    async def find(self, name: str = "", task: Task | None = None) -> tuple[Backend, ModelInfo]:
        """Without a name, the first model whose main task it is, or else the first that can do it."""
        self.admit()
        if not (infos := self.catalog.infos()):
            raise Unavailable("no replica with a model is known now; retry shortly")
        if name and name not in infos:
            served = f"{', '.join(map(repr, infos))} {'is' if len(infos) == 1 else 'are'}"
            raise NotFound(f"model {reprlib.repr(name)} is not served here; {served}")
        able = [model for model, info in infos.items() if task is None or task in info.tasks]
        able.sort(key=lambda model: infos[model].tasks[0] != (task or "generate"))
        if not able or name not in ("", *able):
            asked = f"model {name!r} cannot {task}" if name else f"no model here can {task}"
            raise InvalidRequest(asked + (f"; use {able[0]!r}" if able else "; the server needs one that can"))
        backend, info = self.catalog.backend(name or able[0], task), infos[name or able[0]]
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
