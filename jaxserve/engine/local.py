"""The engine as a `Backend`: admission, deadlines, and the way from its thread to callers' event loops."""

import asyncio
import atexit
import contextlib
import math
import threading
from collections.abc import AsyncGenerator, Sequence
from typing import NamedTuple

from jaxserve.engine.config import EngineConfig
from jaxserve.engine.generation import Generation
from jaxserve.engine.loop import Loop, Outbox
from jaxserve.engine.startup import Parts, start
from jaxserve.protocol import (
    Chat,
    DeadlineExceeded,
    Event,
    InvalidRequest,
    JaxserveError,
    ModelInfo,
    Overloaded,
    Request,
    Stats,
    checks,
    limits,
)


class Listener(NamedTuple):
    loop: asyncio.AbstractEventLoop
    events: asyncio.Queue[Event | JaxserveError]  # unbounded, but admission has counted all that can come


class LocalEngine:
    """Loads a model and serves it from a thread of its own until `close`."""

    def __init__(self, config: EngineConfig, parts: Parts | None = None) -> None:
        parts = parts or start(config)
        self._config, self._info, self._tokenizer = config, parts.info, parts.tokenizer
        self._lock = threading.Lock()
        self._listeners: dict[Generation, Listener] = {}
        self._queued_tokens = 0
        self._loop = Loop(
            parts.scheduler,
            parts.runner,
            deliver=self._deliver,
            on_end=self._fail_all,
            step_timeout=config.step_timeout,
        )
        atexit.register(self.close)  # a thread still inside XLA would crash the interpreter's exit

    async def info(self) -> ModelInfo:
        return self._info

    async def tokenize(self, prompt: str | Chat, *, add_special_tokens: bool = True) -> list[int]:
        if isinstance(prompt, Chat):
            return await asyncio.to_thread(self._tokenizer.encode_chat, prompt)
        return await asyncio.to_thread(self._tokenizer.encode, prompt, add_special_tokens=add_special_tokens)

    async def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        def decode() -> str:
            ids = checks.token_ids("token_ids", token_ids, limits.MAX_REPLY_ENTRIES)
            checks.within_vocabulary("token_ids", ids, self._info.vocab_size)
            return self._tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)

        return await asyncio.to_thread(decode)

    async def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        loop, unfinished = asyncio.get_running_loop(), request.sampling.n
        deadline = loop.time() + (math.inf if request.timeout is None else request.timeout)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._release, self._reserve(request))
            if any(request.output_token_ids):  # replaying takes as long as the output is
                generation = await asyncio.to_thread(Generation, request, self._info, self._tokenizer)
            else:
                generation = Generation(request, self._info, self._tokenizer)
            listener = self._listeners[generation] = Listener(loop, asyncio.Queue())
            cleanup.callback(self._listeners.pop, generation)
            if self._loop.ended.is_set() or self.failure():
                raise self._loop.why_ended()
            if deadline < math.inf:
                cleanup.callback(loop.call_at(deadline, self._expire, generation, listener).cancel)
            self._loop.submit(generation)
            cleanup.callback(self._loop.cancel, generation)
            while unfinished:
                event = await listener.events.get()
                if isinstance(event, JaxserveError):
                    raise event
                unfinished -= event.finish_reason is not None
                yield event

    def stats(self) -> Stats:
        return self._loop.stats()

    def failure(self) -> str | None:
        return self._loop.failure()

    def close(self) -> None:
        atexit.unregister(self.close)
        self._loop.stop()
        while not self._loop.ended.wait(0.05) and not self.failure():
            pass
        self._fail_all()

    def _reserve(self, request: Request) -> int:
        """Counts a request against the queue's limit, or refuses it."""
        info, limit = self._info, self._config.max_queued_tokens
        request.check_fits(info.vocab_size, info.max_model_len)
        prompt, budget = len(request.prompt_token_ids), request.token_budget(info.max_model_len)
        if prompt + budget - 1 > (capacity := info.num_pages * info.page_size):
            raise InvalidRequest(
                f"a prompt of {prompt} tokens with up to {budget} more can never fit the KV cache, which holds "
                f"{capacity}; lower max_tokens, or start the engine with more num_pages"
            )
        if (size := prompt + request.reply_entries(info.max_model_len)) > limit:
            raise InvalidRequest(f"the request and its reply count as {size} tokens, over max_queued_tokens={limit}")
        with self._lock:
            if self._queued_tokens + size > limit:
                raise Overloaded(f"the queue is full: it holds {self._queued_tokens} of {limit} tokens; retry shortly")
            self._queued_tokens += size
        return size

    def _release(self, size: int) -> None:
        with self._lock:
            self._queued_tokens -= size

    def _expire(self, generation: Generation, listener: Listener) -> None:
        self._loop.cancel(generation)  # at once, even if the caller is not reading
        timeout = generation.request.timeout
        listener.events.put_nowait(DeadlineExceeded(f"the request did not finish within its timeout of {timeout:g} s"))

    def _fail_all(self) -> None:
        self._deliver([(generation, self._loop.why_ended()) for generation in list(self._listeners)])

    def _deliver(self, outbox: Outbox) -> None:
        """Wakes each event loop once, however many of its requests the step served."""
        by_loop: dict[asyncio.AbstractEventLoop, list[tuple[Listener, Event | JaxserveError]]] = {}
        for generation, event in outbox:
            if listener := self._listeners.get(generation):
                by_loop.setdefault(listener.loop, []).append((listener, event))
        for loop, deliveries in by_loop.items():
            try:
                loop.call_soon_threadsafe(_put_all, deliveries)
            except RuntimeError:  # the caller's loop has closed
                for generation, listener in list(self._listeners.items()):
                    if listener.loop is loop:
                        self._loop.cancel(generation)


def _put_all(deliveries: list[tuple[Listener, Event | JaxserveError]]) -> None:
    for listener, event in deliveries:
        listener.events.put_nowait(event)
