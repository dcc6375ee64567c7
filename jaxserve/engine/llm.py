"""A model served inside this process."""

import asyncio
import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Self

import numpy as np
from jax.sharding import Mesh

from jaxserve.engine.adapters import Source
from jaxserve.engine.config import EngineConfig
from jaxserve.engine.given import given_model
from jaxserve.engine.local import LocalEngine
from jaxserve.engine.opening import Engine, open_engine
from jaxserve.engine.source import open_source
from jaxserve.models.in_memory import Rename
from jaxserve.protocol import AdapterInfo, ConfigError
from jaxserve.protocol.frontend import AsyncFrontend, Frontend
from sharding import Layout, profiling


class _InProcess:
    """What only the owner of the devices can do."""

    backend: Any

    @classmethod
    def from_weights(
        cls, config: Any, weights: Any, tokenizer: Any = None, *, rename: Rename = None, **settings: Any
    ) -> Self:
        """Serves a copy of `weights`: an `nnx.Module`, an `nnx.State`, or a flat or nested mapping of arrays.

        `config` is a Hugging Face config as a dict or an object, or the hub id or folder of a model that has it.
        `tokenizer` is a hub id, a folder or a tokenizer object; the default is that model's, or else token ids only.
        `rename` maps parts of your names to Hugging Face's, or is a function of a whole name; None leaves one out.
        The other keywords are the engine's settings. docs/checkpoints.md has the rules.
        """
        named = isinstance(config, str | os.PathLike)
        engine_config = EngineConfig.from_keywords(config if named else "in-memory", **settings)
        if engine_config.load_format != "auto":
            raise ConfigError(
                f"from_weights serves the weights it is given; drop load_format={settings['load_format']}"
            )
        with given_model(config, weights, tokenizer, rename, engine_config.revision) as model:
            source = open_source(engine_config, model)
        self = cls.__new__(cls)
        self._serve(LocalEngine(engine_config, source=source))
        return self

    def _serve(self, engine: Engine) -> None:
        raise NotImplementedError

    @property
    def _engine(self) -> LocalEngine:
        return self.backend

    @property
    def layout(self) -> Layout:
        """The mesh and rules in use. It prints as a line, and shows as a table in Jupyter."""
        return self.backend.layout

    @property
    def asleep(self) -> bool:
        return self.backend.asleep

    def adapters(self) -> tuple[AdapterInfo, ...]:
        """Those that are loaded."""
        return self.backend.adapters()

    def expert_load(self) -> np.ndarray:
        """int64 `[layers with experts, experts]`: the tokens routed to each since this layout was loaded."""
        return self.backend.expert_load()

    def profile(self, folder: str | os.PathLike[str]) -> AbstractContextManager[profiling.Trace]:
        """Records a profiler trace of a `with` block into `folder`. What it yields then shows the time by op."""
        runner = self.backend.parts.runner
        return profiling.profile(folder, getattr(runner, "executor", runner).compiled.values())

    def _reshard(
        self, mesh: Any, rules: Any, expert_dispatch: str, overlap_collectives: bool, cancelled: Callable[[], bool]
    ) -> None:
        settings = {"mesh": mesh, "rules": rules}
        settings |= {"expert_dispatch": expert_dispatch, "overlap_collectives": overlap_collectives}
        if isinstance(mesh, Layout):
            if rules is not None or expert_dispatch != "auto" or overlap_collectives:
                raise ConfigError(f"the layout {mesh} has its own rules and options; give it alone, or give its mesh")
            if self.layout.exact and not mesh.exact:
                raise ConfigError(f"reshard keeps determinism=exact, so the layout {mesh} needs a new engine")
            settings |= mesh.settings() | ({"mesh": mesh.mesh} if isinstance(mesh.mesh, Mesh) else {})
        self.backend.reshard(cancelled, **settings)


class LLM(Frontend, _InProcess):  # type: ignore[misc]
    """Loads `model`: a hub id, a Hugging Face folder or a checkpoint. docs/reference.md lists the keywords."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._serve(open_engine(EngineConfig.from_keywords(model, **settings)))

    def _serve(self, engine: Engine) -> None:
        super().__init__(engine)

    def reshard(
        self, mesh: Any, *, rules: Any = None, expert_dispatch: str = "auto", overlap_collectives: bool = False
    ) -> None:
        """Lays the loaded weights out anew, reading no file. Running requests finish first, and the cache is emptied.

        `mesh` can also be a `Layout`, such as an earlier `llm.layout`. No rule or option carries over from the old one.
        If it is interrupted or does not fit, the old layout stays.
        """
        self._reshard(mesh, rules, expert_dispatch, overlap_collectives, lambda: False)

    def load_adapter(self, name: str, source: Source, *, tenant: str = "", replace: bool = False) -> AdapterInfo:
        """Serves a LoRA adapter in PEFT's format, from a folder or a hub id, to requests with `lora_request=name`.

        The engine needs `enable_lora`. Requests that are running on a replaced adapter end on it.
        """
        return self._engine.load_adapter(name, source, tenant=tenant, replace=replace)

    def unload_adapter(self, name: str) -> None:
        """New requests for it are refused at once. It returns when the running ones have ended."""
        self._engine.unload_adapter(name)

    def update_weights(self, weights: Any, *, rename: Rename = None) -> str:
        """Serves other weights of the same model, with no compile, and returns the new fingerprint.

        `weights` is a folder, a hub id, or arrays as `from_weights` takes them. Running requests end on the old
        weights, and new ones wait. If the new weights cannot be used, the old ones serve on.
        """
        return self._engine.update_weights(weights, rename=rename)

    def sleep(self) -> None:
        """Frees the devices' memory once running requests have ended. Until `wake`, requests raise `Unavailable`."""
        self._engine.sleep()

    def wake(self) -> None:
        """Takes the devices' memory back. It compiles nothing."""
        self._engine.wake()

    wake_up = wake  # vLLM's name


class AsyncLLM(AsyncFrontend, _InProcess):  # type: ignore[misc]
    """`LLM` for asyncio. Loading blocks; to keep a loop running meanwhile, build it with `asyncio.to_thread`."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._serve(open_engine(EngineConfig.from_keywords(model, **settings)))

    def _serve(self, engine: Engine) -> None:
        super().__init__(engine)

    async def reshard(
        self, mesh: Any, *, rules: Any = None, expert_dispatch: str = "auto", overlap_collectives: bool = False
    ) -> None:
        """See `LLM.reshard`. If this is cancelled, the old layout serves on once the work in its thread has ended."""
        cancelled = threading.Event()
        try:
            await asyncio.to_thread(self._reshard, mesh, rules, expert_dispatch, overlap_collectives, cancelled.is_set)
        finally:
            cancelled.set()

    async def load_adapter(self, name: str, source: Source, *, tenant: str = "", replace: bool = False) -> AdapterInfo:
        """See `LLM.load_adapter`. This and the changes below go on to their end if they are cancelled."""
        return await asyncio.to_thread(self._engine.load_adapter, name, source, tenant=tenant, replace=replace)

    async def unload_adapter(self, name: str) -> None:
        await asyncio.to_thread(self._engine.unload_adapter, name)

    async def update_weights(self, weights: Any, *, rename: Rename = None) -> str:
        return await asyncio.to_thread(self._engine.update_weights, weights, rename=rename)

    async def sleep(self) -> None:
        await asyncio.to_thread(self._engine.sleep)

    async def wake(self) -> None:
        await asyncio.to_thread(self._engine.wake)

    wake_up = wake
