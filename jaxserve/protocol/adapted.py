"""One of an engine's adapters as a model of its own, for whatever runs a single model."""

import reprlib
from collections.abc import AsyncGenerator, Mapping
from dataclasses import replace
from typing import Any

from jaxserve.protocol import checks, limits
from jaxserve.protocol.backend import Backend, ModelInfo, Stats, Wrapper
from jaxserve.protocol.errors import ConfigError
from jaxserve.protocol.events import Event
from jaxserve.protocol.live import AdapterInfo
from jaxserve.protocol.request import Request


def adapters_of(engine: Any) -> tuple[AdapterInfo, ...]:
    """An encoder has none."""
    return engine.adapters() if hasattr(engine, "adapters") else ()


def adapter_info(parent: ModelInfo, adapter: AdapterInfo) -> ModelInfo:
    own: dict[str, Any] = {"fingerprint": adapter.fingerprint, "lora_rank": adapter.rank, "tenant": adapter.tenant}
    return replace(parent, model=adapter.name, parent=parent.model, versioned=True, **own)


def adapted(backend: Any, name: Any) -> Backend:
    """An engine or a client as its adapter of this name, or as it is if there is no name."""
    if name is None:
        return backend
    if not checks.text("adapter", name, limits.MAX_NAME_CHARS):
        checks.refuse("adapter", "a name", name)
    return backend.of_model(name) if hasattr(backend, "of_model") else Adapted(backend, name)


def loading(settings: Mapping[str, Any], adapter: str | None) -> dict[str, Any]:
    """An engine's settings. Where they name no adapters, `adapter` is a folder or a hub id, and is its own name."""
    named = adapter is None or settings.get("lora_modules")
    return dict(settings) if named else {**settings, "lora_modules": {adapter: adapter}}


class Adapted(Wrapper):
    """A `LocalBackend`, if the inner one is."""

    inner: Any

    def __init__(self, inner: Backend, name: str) -> None:
        super().__init__(inner)
        self._name = name

    async def info(self) -> ModelInfo:
        parent, adapters = await self.inner.info(), {each.name: each for each in adapters_of(self.inner)}
        if self._name not in adapters:
            advice = f"it has {', '.join(map(repr, adapters))}" if adapters else "load it first"
            raise ConfigError(f"{parent.model} has no adapter {reprlib.repr(self._name)}; {advice}")
        return adapter_info(parent, adapters[self._name])

    def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        return self.inner.generate(request.amended(adapter=self._name))

    def stats(self) -> Stats:
        return self.inner.stats()

    def failure(self) -> str | None:
        return self.inner.failure()

    def close(self) -> None:
        self.inner.close()
