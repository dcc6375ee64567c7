"""What can be changed under a serving engine: its adapters, its weights, its layout, and whether it is on the devices.

Changes take turns. Slow preparation runs in the caller's thread while the engine serves on. Whatever touches the
devices runs in the engine's thread, where no interrupt can leave it half done.
"""

import dataclasses
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any

import jax

from jaxserve.engine import layouts, updates
from jaxserve.engine.adapters import Loaded, Source, layers_for, open_adapter
from jaxserve.engine.config import SHORT_FOR, EngineConfig
from jaxserve.engine.loop import Loop
from jaxserve.engine.startup import Parts, new_scheduler, start, with_identity
from jaxserve.engine.tiers import settings as tier_settings
from jaxserve.engine.tiers.cache import Tiers
from jaxserve.engine.tiers.pinned import pin
from jaxserve.engine.updates import Stowed
from jaxserve.models.in_memory import Rename
from jaxserve.protocol import AdapterInfo, ConfigError, NotFound, Overloaded, Unavailable
from jaxserve.runner import kernels
from jaxserve.runner.versions import default_settings


class Changing:
    """A request is submitted under `_lock`, and only if what it was prepared for is still there."""

    parts: Parts
    tiers: Tiers | None
    _config: EngineConfig
    _loop: Loop

    def __init__(self, loaded: Iterable[Loaded]) -> None:
        self._lock, self._turn = threading.Lock(), threading.Lock()
        self._adapters = {each.name: each for each in loaded}  # replaced, never changed, so any thread can read it
        self._resharding: object | None = None  # stands for the call that is under way
        self._updating: Future[None] | None = None  # new requests wait for it
        self._stowed: Stowed | None = None
        self._proven: Stowed | None = None  # what last served, while weights that came in sleep have had no trial
        self.asleep = False  # from when it is asked to sleep

    def adapters(self) -> tuple[AdapterInfo, ...]:
        return tuple(each.describe(self.parts.info) for each in self._adapters.values())

    def load_adapter(self, name: str, source: Source, *, tenant: str = "", replace: bool = False) -> AdapterInfo:
        new = open_adapter(name, source, tenant, self._config)
        with self._turn:
            if (old := self._adapters.get(name)) and not tenant:  # so that an omission opens no tenant's adapter to all
                new = dataclasses.replace(new, tenant=old.tenant)
            if not old or (old.identity, old.tenant) != (new.identity, new.tenant):
                if old and not replace:
                    raise ConfigError(f"another adapter is loaded as {name!r}; unload it, or ask to replace it")
                if not old and len(self._adapters) >= (most := self._config.max_loras):
                    raise ConfigError(f"max_loras={most} adapters are loaded; unload one, or raise that")
                self._install(new)
            return new.describe(self.parts.info)

    def unload_adapter(self, name: str) -> None:
        with self._lock:
            if not isinstance(name, str) or not (gone := self._adapters.get(name)):
                raise NotFound(f"{self.parts.info.model} has no adapter {name!r:.200}")
            self._adapters = {key: each for key, each in self._adapters.items() if key != name}
        self._loop.finish_with(gone.place)

    def update_weights(self, weights: Any, *, rename: Rename = None) -> str:
        _on_one_host("update_weights", "new weights")
        with self._turn:
            self._loop.call(lambda: None)  # a closed engine reads nothing
            with default_settings():
                new = updates.stage(weights, rename, self._config, self.parts)
            updating: Future[None] = Future()
            updating.set_running_or_notify_cancel()  # or one request that gives up would cancel it for all
            try:
                with self._lock:
                    self._updating = updating
                self._loop.drain()
                self._attempt(partial(self._swap, new))
            finally:
                try:
                    self._loop.call(lambda: None)  # after an interrupt, the swap may still be under way
                finally:
                    self._updating = None
                    updating.set_result(None)
            return self.parts.info.fingerprint

    def sleep(self) -> None:
        _on_one_host("sleep", "more memory")
        with self._turn:
            try:
                with self._lock:
                    self.asleep = True
                self._loop.drain()
                self._attempt(lambda: self._stowed or self._stow(keep_pages=True))
            finally:
                self._loop.call(self._note_sleep)

    def wake(self) -> None:
        with self._turn:
            self._attempt(self._wake)

    def reshard(self, cancelled: Callable[[], bool] = lambda: False, **settings: Any) -> None:
        """Blocks. The old weights stay on the devices until the new layout is ready, but the old pool makes room."""
        _on_one_host("reshard", "the new mesh")
        settings = dict.fromkeys(SHORT_FOR) | {"enable_expert_parallel": False} | settings
        config, call = dataclasses.replace(self._config, **settings), object()
        if source := self.parts.resident:  # what is refused here costs no cached page
            layouts.place(layouts.wanted_layout(config), config, source.config, source.dtype, weigh=False)
        try:
            with self._lock:
                if self._resharding:
                    raise ConfigError("another reshard of this engine is under way; wait for it")
                self._resharding = call
            with self._turn:
                if self.asleep:
                    raise ConfigError("the engine is asleep; wake it before resharding")
                self._lay_out(config, cancelled)
        finally:
            self._loop.call(lambda: setattr(self, "_resharding", None) if self._resharding is call else None)

    def _refuse_if_away(self) -> None:
        if self.asleep:
            raise Unavailable("the engine is asleep; wake it first")
        if self._resharding:
            raise Overloaded("the engine is changing its layout; retry shortly")

    def _install(self, loaded: Loaded) -> None:
        """A replacement gets a place of its own, so that running requests end on the adapter that they began with."""
        layers = layers_for(self.parts.runner, loaded)
        unnamed = set(range(self.parts.runner.shapes.adapters)) - {each.place for each in self._adapters.values()}
        loaded = dataclasses.replace(loaded, place=self._loop.unused(unnamed))
        for layer in () if self._stowed else layers:  # steps go on between them
            self._loop.call(partial(loaded.write, self.parts.runner, layer))
        with self._lock:
            self._adapters = self._adapters | {loaded.name: loaded}

    def _lay_out(self, config: EngineConfig, cancelled: Callable[[], bool]) -> None:
        emptied = threading.Event()
        new: Parts | None = None

        def make_room() -> None:
            self._free_pool(keep_pages=True)
            emptied.set()

        def resume() -> None:
            if new:
                self.parts.runner.close()
                self._adopt(config, new)
                self._loop.switch(new.scheduler, new.runner)
            elif emptied.is_set():
                self._resume(self.parts)

        try:
            self._loop.drain()
            self._loop.call(make_room)
            started = start(config, self.parts.resident, taps=self.parts.runner.shapes.taps)
            try:
                self._fill(config, started)
                new = None if cancelled() else started
            finally:
                if not new:
                    started.runner.close()
        finally:
            self._loop.call(resume)

    def _attempt(self, function: Callable[[], Any]) -> None:
        """In the engine's thread, but an error is the caller's, and the engine lives on."""

        def guarded() -> Exception | None:
            try:
                with default_settings():
                    function()
            except Exception as error:
                return error
            finally:
                self._note_sleep()
            return None

        if error := self._loop.call(guarded):
            raise error

    # The rest runs in the engine's thread, once that has drained, or before it has begun.

    def _note_sleep(self) -> None:
        self.asleep = self._stowed is not None

    def _swap(self, new: Stowed) -> None:
        if self._stowed:
            self._stowed, self._proven = new, self._proven or self._stowed
            self._adopt(self._config, with_identity(self.parts, self._config, new.identity))
        else:
            self._try(new, self._stow(keep_pages=False))

    def _wake(self) -> None:
        if self._stowed and self._proven:
            self._try(self._stowed, self._proven)
        elif self._stowed:
            self._unstow(self._stowed)

    def _try(self, new: Stowed, old: Stowed) -> None:
        try:
            self._unstow(new, on_trial=True)
        except Exception as error:
            self._unstow(old)
            raise ConfigError(f"the new weights cannot be served, so the old ones stay: {error}") from None

    def _stow(self, *, keep_pages: bool) -> Stowed:
        stowed = Stowed(self.parts.runner.executor.copy_weights(), self.parts.identity)
        self._free_pool(keep_pages=keep_pages)
        self.parts.runner.executor.free_weights()
        self._stowed = stowed
        return stowed

    def _unstow(self, stowed: Stowed, *, on_trial: bool = False) -> None:
        """If it fails, the devices are left free."""
        runner = self.parts.runner
        try:
            runner.executor.place_weights(stowed.weights)
            if on_trial:
                runner.renew()
                kernels.try_a_request(runner)
            self._resume(with_identity(self.parts, self._config, stowed.identity))
        except Exception as error:
            self._free_pool(keep_pages=False)
            runner.executor.free_weights()
            if "RESOURCE_EXHAUSTED" in str(error) or isinstance(error, MemoryError):
                raise ConfigError(f"the engine's memory is taken, so it sleeps on; free it and wake: {error}") from None
            raise
        self._stowed = self._proven = None

    def _free_pool(self, *, keep_pages: bool) -> None:
        if self.tiers:
            self.tiers.detach(save=keep_pages)
        self.parts.runner.expert_load.read()
        self.parts.runner.executor.free_state()
        self.parts = dataclasses.replace(self.parts, scheduler=new_scheduler(self.parts.runner, self._config))
        self._loop.switch(self.parts.scheduler)

    def _resume(self, parts: Parts) -> None:
        parts = dataclasses.replace(parts, scheduler=new_scheduler(parts.runner, self._config))
        parts.runner.renew()
        self._fill(self._config, parts)
        self._adopt(self._config, parts)
        self._loop.switch(parts.scheduler, parts.runner)

    def _fill(self, config: EngineConfig, parts: Parts) -> None:
        """Puts the adapters into a new state, the tiers under its pool, and the pinned prefixes into that."""
        for loaded in self._adapters.values():
            for layer in layers_for(parts.runner, loaded):
                loaded.write(parts.runner, layer)
        if self.tiers:
            self.tiers.attach(parts.scheduler, parts.runner)
        self._pinned = pin(tier_settings.prefixes(config.pinned_prefixes), parts, self.tiers)

    def _adopt(self, config: EngineConfig, parts: Parts) -> None:
        self._config, self.parts, self._info = config, parts, parts.info


def _on_one_host(call: str, remedy: str) -> None:
    if jax.process_count() > 1:
        raise ConfigError(
            f"{call} works within one host, and this engine spans {jax.process_count()}, each with only its own "
            f"shards; restart the group with {remedy}"
        )
