"""The engine as a `Backend`: admission and deadlines."""

import asyncio
import atexit
import contextlib
import math
import weakref
from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from jaxserve.engine.adapters import open_modules, version_for
from jaxserve.engine.admission import MIN_QUEUED_TOKENS, QueueRoom
from jaxserve.engine.changes import Changing
from jaxserve.engine.config import EngineConfig
from jaxserve.engine.generation import Generation
from jaxserve.engine.listeners import Events, Listeners
from jaxserve.engine.loop import Loop
from jaxserve.engine.source import ModelSource
from jaxserve.engine.speculation.drafter import Drafter
from jaxserve.engine.speculation.opening import open_drafter
from jaxserve.engine.startup import Parts, start
from jaxserve.engine.tiers.cache import open_tiers
from jaxserve.engine.tiers.handover import Handover
from jaxserve.engine.tokenizing import Tokenizing
from jaxserve.protocol import (
    ConfigError,
    DeadlineExceeded,
    Event,
    InvalidRequest,
    JaxserveError,
    Request,
    Stats,
    tracing,
)
from jaxserve.protocol.step import Supplied
from jaxserve.protocol.window import within
from jaxserve.runner import devices
from jaxserve.text.grammar import Grammars
from jaxserve.text.guide import COMPILES
from sharding import Layout

if TYPE_CHECKING:
    from jaxserve.engine.hosts.group import Group


class LocalEngine(Tokenizing, Changing):
    """Loads a model and serves it from a thread of its own until it is closed or dropped."""

    jump_forward = True  # it changes no token; the tests and the benchmark compare with it off

    def __init__(
        self,
        config: EngineConfig,
        parts: Parts | None = None,
        *,
        source: ModelSource | None = None,
        group: "Group | None" = None,
        drafter: Drafter | None = None,
    ) -> None:
        """On several hosts this returns only on the leader. `group` is for a caller that handles its signals."""
        several_hosts = parts is None and ((config.nnodes or 1) > 1 or devices.hosts_joined() > 1)
        super().__init__([] if config.node_rank else open_modules(config))
        drafter = drafter or open_drafter(config, source, several_hosts)
        if several_hosts:
            from jaxserve.engine.hosts import launch

            group = group or launch.Group()
            parts = launch.start_on_hosts(config, source, group)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(drafter.close)
            self._sight = None
            if source and source.open_sight and not several_hosts:  # first, since the KV cache takes what is left
                devices.reserve(config.gpu_memory_utilization)
                self._sight = source.open_sight()
                on_failure.callback(self._sight.close)
            self.tiers = open_tiers(config)
            if self.tiers:
                on_failure.callback(self.tiers.close)
            parts = parts or start(config, source, taps=drafter.taps)
            on_failure.callback(parts.runner.close)
            if group:  # the followers are waiting for calls by now
                on_failure.push(lambda _, error, __: group.fail(f"host 0: {error}", isinstance(error, ConfigError)))
            self._fill(config, parts)
            on_failure.pop_all()
        self._listeners, self._room, self._tokenizer = Listeners(), QueueRoom(0), parts.tokenizer
        self._grammars = Grammars(parts.tokenizer, parts.info.vocab_size, parts.info.eos_token_ids)
        self._adopt(config, parts)
        timeout = config.step_timeout
        self._loop = Loop(parts.scheduler, parts.runner, self._listeners, timeout, group, drafter, self.tiers)
        # This also runs at exit, where a thread still inside XLA would crash the interpreter.
        self._stop = weakref.finalize(self, self._loop.stop)
        if group:  # before JAX's own handler, which waits for followers that have not been told to stop
            atexit.register(self._stop)

    def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        loaded = self._adapters.get(request.adapter)
        return tracing.generation(self._generate(request), request, loaded.info(self._info) if loaded else self._info)

    async def _generate(self, request: Request) -> AsyncGenerator[Event, None]:
        loop, unfinished = asyncio.get_running_loop(), request.sampling.n
        deadline = loop.time() + (math.inf if request.timeout is None else request.timeout)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._room.release, request, self._reserve(request))
            generation, events = await self._submit(request, cleanup)
            cleanup.callback(self._loop.cancel, generation)
            if deadline < math.inf:
                cleanup.callback(loop.call_at(deadline, self._expire, generation, events).cancel)
            while unfinished:
                event = await events.get()
                if isinstance(event, JaxserveError):
                    raise event
                unfinished -= event.finish_reason is not None
                yield event

    def handover(self, request: Request) -> Handover | None:
        """For moving the pages of this request's prompt to or from another replica, as `kv_role` allows."""
        if not self._config.kv_role or not self.tiers or request.images:
            return None
        request.check_fits(self._info.vocab_size, self._info.max_model_len)
        parts = self.parts
        return Handover(request, version_for(request, parts.info, self._adapters).info, parts, self.tiers, self._loop)

    @property
    def role(self) -> str:
        return self._config.kv_role or ""

    def stats(self) -> Stats:
        tiers = self.tiers.stats() if self.tiers else ()
        return replace(self._loop.stats(), tiers=tiers, pinned_tokens=tuple(self._pinned.items()))

    def failure(self) -> str | None:
        return self._loop.failure()

    def close(self) -> None:
        self._stop()
        if self._sight:
            self._sight.close()

    @property
    def layout(self) -> Layout:
        return self.parts.runner.executor.programs.layout

    def expert_load(self) -> np.ndarray:
        load = self._loop.call(lambda: self.parts.runner.expert_load.read())
        if not load.size:
            raise ConfigError(
                f"load is counted only where a model's experts are split, and mesh {self.layout} splits none; "
                "try a model with experts and mesh='expert=2'"
            )
        return load

    async def _submit(self, request: Request, cleanup: contextlib.ExitStack) -> tuple[Generation, Events]:
        """If the weights or its adapter change while it is prepared, it is prepared again. Most never yield here."""
        tools = request.turn and request.turn.tools
        async with within(request.timeout):
            supplied = await self._look_at(request) if request.images else ()
            while True:
                if updating := self._updating:
                    await asyncio.wrap_future(updating)
                self._refuse_if_away()
                info, loaded = self._info, self._adapters
                version = version_for(request, info, loaded)
                generation = Generation(request, version.info, self._tokenizer, version.place)
                generation.supply(supplied)
                if tools or request.sampling.structured_outputs or any(request.output_token_ids):
                    await asyncio.wrap_future(COMPILES.submit(self._prepare, generation))
                if self.tiers:
                    await self.tiers.fetch(generation.samples[-1].sequence)
                events = cleanup.enter_context(self._listeners.listen(generation))
                if self._loop.ended.is_set() or self.failure():
                    raise self._loop.why_ended()
                with self._lock:
                    self._refuse_if_away()
                    same = self._info is info and self._adapters.get(request.adapter) is loaded.get(request.adapter)
                    if same and not self._updating:
                        self._loop.submit(generation)
                        return generation, events
                request.check_fits(self._info.vocab_size, self._info.max_model_len)  # a new layout may hold less

    async def _look_at(self, request: Request) -> tuple[Supplied, ...]:
        if not self._sight:
            where = " on several hosts" * self._info.sees_images
            raise InvalidRequest(f"model {self._info.model!r} takes only text{where}; leave out the images")
        return await self._sight.supply(request)

    def _adopt(self, config: EngineConfig, parts: Parts) -> None:
        super()._adopt(config, parts)
        # A request without max_tokens counts a whole context, and those alone must be able to fill every slot.
        contexts = 2 * parts.info.max_num_seqs * parts.info.max_model_len
        self._room.limit = config.max_queued_tokens or max(contexts, MIN_QUEUED_TOKENS)

    def _prepare(self, generation: Generation) -> None:
        """Compiling a grammar and replaying an output can each take long, so this has a thread."""
        if lark := self._tokenizer.turns.grammar(generation.request):
            try:
                matcher = self._grammars.compile(lark)
            except InvalidRequest:
                self._tokenizer.turns.check_tools(generation.request)
                raise
            generation.constrain(matcher, self._info, jumps=self.jump_forward)
        generation.start()

    def _reserve(self, request: Request) -> int:
        """Counts a request against the queue's limit, or refuses it."""
        info, limit = self._info, self._room.limit
        request.check_fits(info.vocab_size, info.max_model_len)
        if (size := len(request.prompt_token_ids) + request.reply_entries(info.max_model_len)) > limit:
            raise InvalidRequest(f"the request and its reply count as {size} tokens, over max_queued_tokens={limit}")
        return self._room.reserve(request, size)

    def _expire(self, generation: Generation, events: Events) -> None:
        self._loop.cancel(generation)  # at once, even if the caller is not reading
        timeout = generation.request.timeout
        events.put_nowait(DeadlineExceeded(f"the request did not finish within its timeout of {timeout:g} s"))
