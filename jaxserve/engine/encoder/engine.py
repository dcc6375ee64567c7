"""An encoder as a `Backend`: admission and deadlines."""

import asyncio
import weakref
from collections.abc import AsyncGenerator, Sequence
from typing import Any, NoReturn

from jaxserve.engine.admission import MIN_QUEUED_TOKENS, QueueRoom
from jaxserve.engine.config import EngineConfig
from jaxserve.engine.encoder import tasks
from jaxserve.engine.encoder.batcher import Batcher, Job
from jaxserve.engine.encoder.startup import start_encoder
from jaxserve.engine.source import Unloaded
from jaxserve.protocol import (
    Chat,
    ConfigError,
    DeadlineExceeded,
    Encoded,
    EncodeRequest,
    Event,
    InvalidRequest,
    ModelInfo,
    Request,
    Stats,
    TokenizerInfo,
    checks,
    limits,
    tracing,
)
from sharding import Layout

INLINE_VALUES = 2**16  # a larger reply is finished on another thread


class EncoderEngine:
    """Loads an encoder and serves it from a thread of its own until it is closed or dropped."""

    def __init__(self, config: EngineConfig, found: Unloaded) -> None:
        self.parts = start_encoder(config, found)
        self._info, self._tokenizer = self.parts.info, self.parts.tokenizer
        self._room = QueueRoom(config.max_queued_tokens or MIN_QUEUED_TOKENS)
        self.batcher = Batcher(self.parts.runner, config.step_timeout, config.max_background_tokens)
        # This also runs at exit, where a thread still inside XLA would crash the interpreter.
        self._stop = weakref.finalize(self, self.batcher.stop)

    async def info(self) -> ModelInfo:
        return self._info

    async def tokenizer_info(self) -> TokenizerInfo:
        return self._tokenizer.info()

    async def tokenize(self, prompt: str | Chat, *, add_special_tokens: bool = True) -> list[int]:
        if isinstance(prompt, Chat):
            raise InvalidRequest(f"model {self._info.model!r} is an encoder, and has no chat template; give it text")

        def encode() -> list[int]:
            text, tokenizer = checks.text("the prompt", prompt, limits.MAX_PROMPT_CHARS), self._tokenizer
            if checks.flag("add_special_tokens", add_special_tokens):
                return list(tokenizer.join(tokenizer.split([tokenizer.prompt + text])).ids)
            return tokenizer.split([text])[0]

        return await asyncio.to_thread(encode)

    async def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        def decode() -> str:
            ids = checks.token_ids("token_ids", token_ids, limits.MAX_REPLY_ENTRIES)
            checks.within_vocabulary("token_ids", ids, self._info.vocab_size)
            skip = checks.flag("skip_special_tokens", skip_special_tokens)
            return self._tokenizer.decode(ids, skip_special_tokens=skip)

        return await asyncio.to_thread(decode)

    async def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        info = self._info
        raise InvalidRequest(
            f"model {info.model!r} is an encoder: it can {' and '.join(info.tasks)}, and cannot generate"
        )
        yield  # makes this a generator

    async def encode(self, request: EncodeRequest) -> Encoded:
        return await tracing.encoding(self._encode_in_time(request), request, self._info)

    def stats(self) -> Stats:
        return self.batcher.stats()

    def failure(self) -> str | None:
        return self.batcher.failure()

    def close(self) -> None:
        self._stop()

    @property
    def layout(self) -> Layout:
        return self.parts.runner.layout

    def expert_load(self) -> NoReturn:
        raise ConfigError(f"{self._info.model} is an encoder, and has no experts")

    def reshard(self, *_: Any, **settings: Any) -> NoReturn:
        raise ConfigError(f"{self._info.model} is an encoder, which runs on one device, so it cannot be resharded")

    def adapters(self) -> tuple[()]:
        return ()

    def _cannot_change(self, *_: Any, **options: Any) -> NoReturn:
        raise ConfigError(f"{self._info.model} is an encoder, which has no adapters, live weights or sleep")

    load_adapter = unload_adapter = update_weights = sleep = wake = _cannot_change
    asleep = False

    async def _encode_in_time(self, request: EncodeRequest) -> Encoded:
        tasks.check_task(request, self.parts)
        try:
            async with asyncio.timeout(request.timeout):
                return await self._encode(request)
        except TimeoutError:
            raise DeadlineExceeded(f"the request did not finish within its timeout of {request.timeout:g} s") from None

    async def _encode(self, request: EncodeRequest) -> Encoded:
        """While it is being tokenized, a request counts against the queue as a token for each input."""
        self.batcher.check_open()
        reserved, job = self._reserve(request, len(request.inputs)), None
        try:
            prepared = await tasks.prepare(request, self.parts)
            job = Job(prepared.inputs, self.parts.head.width, request.priority, request.tenant, request.weight)
            reserved = self._reserve(request, max(sum(job.lengths), reserved), reserved)
            self.batcher.submit(job)
            results = await asyncio.wrap_future(job.result)
        finally:
            if job:
                self.batcher.drop(job)
            self._room.release(request, reserved)
        if results.size > INLINE_VALUES or len(prepared.rows) > 256:
            return await asyncio.to_thread(tasks.finish, request, self.parts, prepared, results)
        return tasks.finish(request, self.parts, prepared, results)

    def _reserve(self, request: EncodeRequest, size: int, held: int = 0) -> int:
        if size > (limit := self._room.limit):
            raise InvalidRequest(f"the request has at least {size} tokens, over max_queued_tokens={limit}; split it")
        return self._room.reserve(request, size, held)
