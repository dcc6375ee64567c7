"""The engine as a `Backend`: admission and deadlines."""

import asyncio
import contextlib
import math
import threading
import weakref
from collections.abc import AsyncGenerator, Sequence

from jaxserve.engine.config import EngineConfig
from jaxserve.engine.generation import Generation
from jaxserve.engine.listeners import Events, Listeners
from jaxserve.engine.loop import Loop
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

MIN_QUEUED_TOKENS = 8_000_000


class LocalEngine:
    """Loads a model and serves it from a thread of its own until it is closed or dropped."""

    def __init__(self, config: EngineConfig, parts: Parts | None = None) -> None:
        parts = parts or start(config)
        self._info, self._tokenizer = parts.info, parts.tokenizer
        self._lock, self._listeners, self._queued_tokens = threading.Lock(), Listeners(), 0
        # A request without max_tokens counts a whole context, and those alone must be able to fill every slot.
        contexts = 2 * parts.info.max_num_seqs * parts.info.max_model_len
        self._max_queued_tokens = config.max_queued_tokens or max(contexts, MIN_QUEUED_TOKENS)
        self._loop = Loop(parts.scheduler, parts.runner, self._listeners, config.step_timeout)
        # This also runs at exit, where a thread still inside XLA would crash the interpreter.
        self._stop = weakref.finalize(self, self._loop.stop)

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
            events = cleanup.enter_context(self._listeners.listen(generation))
            if self._loop.ended.is_set() or self.failure():
                raise self._loop.why_ended()
            if deadline < math.inf:
                cleanup.callback(loop.call_at(deadline, self._expire, generation, events).cancel)
            self._loop.submit(generation)
            cleanup.callback(self._loop.cancel, generation)
            while unfinished:
                event = await events.get()
                if isinstance(event, JaxserveError):
                    raise event
                unfinished -= event.finish_reason is not None
                yield event

    def stats(self) -> Stats:
        return self._loop.stats()

    def failure(self) -> str | None:
        return self._loop.failure()

    def close(self) -> None:
        self._stop()

    def _reserve(self, request: Request) -> int:
        """Counts a request against the queue's limit, or refuses it."""
        info, limit = self._info, self._max_queued_tokens
        request.check_fits(info.vocab_size, info.max_model_len)
        if (size := len(request.prompt_token_ids) + request.reply_entries(info.max_model_len)) > limit:
            raise InvalidRequest(f"the request and its reply count as {size} tokens, over max_queued_tokens={limit}")
        with self._lock:
            if self._queued_tokens + size > limit:
                raise Overloaded(f"the queue is full: it holds {self._queued_tokens} of {limit} tokens; retry shortly")
            self._queued_tokens += size
        return size

    def _release(self, size: int) -> None:
        with self._lock:
            self._queued_tokens -= size

    def _expire(self, generation: Generation, events: Events) -> None:
        self._loop.cancel(generation)  # at once, even if the caller is not reading
        timeout = generation.request.timeout
        events.put_nowait(DeadlineExceeded(f"the request did not finish within its timeout of {timeout:g} s"))
