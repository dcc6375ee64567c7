"""Runs the requests of one completion or chat, and gives their events as a reply or as chunks, for any transport."""

import asyncio
import contextlib
import hashlib
import time
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from jaxserve.api.http.fields import Fields, integer_text
from jaxserve.protocol import Backend, Event, InvalidRequest, ModelInfo, Origin, Request, Unavailable, limits

INLINE_POSITIONS = 64  # log-probabilities at more positions than this are converted off the event loop
BRIEF_CHARS = 1024

Json = dict[str, Any]


@dataclass(frozen=True)
class Delivery:
    """How the caller wants the reply."""

    stream: bool
    usage_at_end: bool
    usage_always: bool
    token_ids: bool
    tokens_as_ids: bool
    last_event_id: int  # of the chunks that it has from an earlier call, or -1

    @classmethod
    def read(cls, fields: Fields) -> "Delivery":
        options = fields.inner("stream_options")
        at_end, always = options.flag("include_usage"), options.flag("continuous_usage_stats")
        options.ignore("include_obfuscation")
        options.finish()
        ids, as_ids = fields.flag("return_token_ids"), fields.flag("return_tokens_as_token_ids")
        stream, last = fields.flag("stream"), fields.take("last_event_id", integer_text, -1, 2**31, default=-1)
        if last >= 0 and not (stream and fields.name("idempotency_key")):
            raise fields.refusal("last_event_id", "resumes a stream; send the same request with its idempotency key")
        return cls(stream, at_end or always, always, ids, as_ids, last)


def marks(origin: Origin) -> Json:
    """What a reply says of how a fleet came by it."""
    flags = {"inexact_failover": origin.inexact_failover, "cached_response": origin.cached_response}
    return {"model": origin.model} | {name: True for name, value in flags.items() if value}


class Form(Protocol):
    """What differs between a completion and a chat."""

    id_prefix: str
    reply_object: str
    chunk_object: str
    counts_output: bool  # False if the caller asked for no token, so that the one which ran is left out

    def choice(self, prompt: int, event: Event) -> Json:
        """A choice of a chunk; or of the reply, whose requests get one event per sample."""
        ...

    def extras(self, event: Event) -> Json:
        """What a request's first event adds beside the choices."""
        ...


class Answer:
    """Checked requests that have not started. Use `reply` or `chunks`, once, as `stream` says."""

    def __init__(
        self, backend: Backend, info: ModelInfo, requests: Sequence[Request], form: Form, delivery: Delivery
    ) -> None:
        if len(requests) > 1:
            entries = sum(request.reply_entries(info.max_model_len) for request in requests)
            if entries > limits.MAX_REPLY_ENTRIES:
                raise InvalidRequest(
                    f"the reply could hold {entries} tokens and log-probabilities; the limit is "
                    f"{limits.MAX_REPLY_ENTRIES}. Send fewer prompts, or lower n, max_tokens or logprobs"
                )
        if key := requests[0].idempotency_key:
            requests = _keyed(requests, delivery)
        self.stream, self.requests, self._numbered = delivery.stream, requests, bool(key) and len(requests) == 1
        self._backend, self._form, self._delivery = backend, form, delivery
        name = hashlib.sha256(key.encode()).hexdigest()[:32] if key else requests[0].request_id
        self._head = {
            "id": f"{form.id_prefix}-{name}",
            "object": form.chunk_object if self.stream else form.reply_object,
            "created": int(time.time()),
            "model": info.model,
            "system_fingerprint": info.fingerprint,
        }
        self._prompt_tokens = sum(len(request.prompt_token_ids) for request in requests)
        self._output_tokens = self._cached_tokens = 0
        self._started: set[int] = set()
        self._origin: Origin | None = None
        self._plain, self._brief = Origin(info.model), False

    async def reply(self) -> Json:
        reply, choices = dict(self._head), []
        async with contextlib.aclosing(self._chunks(running_usage=False, last_usage=False)) as chunks:
            async for chunk in chunks:
                choices += chunk["choices"]
                if len(choices) == 1 or chunk["choices"][0]["index"] == 0:
                    reply |= chunk
                if len(choices) > 1:  # many short samples add up to a long pause for every stream
                    await asyncio.sleep(0)
        flags = {name: True for name, value in self._head.items() if value is True}
        return reply | flags | {"choices": sorted(choices, key=lambda choice: choice["index"]), "usage": self._usage()}

    def chunks(self) -> AsyncGenerator[Json, None]:
        """A refusal comes before the first. Closing it cancels the requests."""
        return self._chunks(running_usage=self._delivery.usage_always, last_usage=self._delivery.usage_at_end)

    def is_plain(self, chunk: Json) -> bool:
        """Of the latest."""
        return self._brief and not self._numbered

    async def _chunks(self, *, running_usage: bool, last_usage: bool) -> AsyncGenerator[Json, None]:
        unfinished, number = sum(request.sampling.n for request in self.requests), -1
        numbered = self._numbered and self.stream
        async with contextlib.aclosing(_merged(self._backend, self.requests)) as events:
            async for prompt, event in events:
                unfinished -= event.finish_reason is not None
                self._brief = bool(event.offset) and event.logprobs is None and len(event.text) < BRIEF_CHARS
                if len(event.logprobs or ()) > INLINE_POSITIONS or self._has_long_scored_prompt(prompt, event):
                    chunk = await asyncio.to_thread(self._chunk, prompt, event)
                else:
                    chunk = self._chunk(prompt, event)
                if last_usage:
                    chunk["usage"] = self._usage() if running_usage else None
                if numbered:
                    chunk["event_id"] = number = number + 1
                if not numbered or number > self._delivery.last_event_id:
                    yield chunk
        if unfinished:
            raise Unavailable("the reply ended before every sample had finished")
        if last_usage and not (numbered and number < self._delivery.last_event_id):
            yield {**self._head, "choices": [], "usage": self._usage()} | ({"event_id": number + 1} if numbered else {})

    def _has_long_scored_prompt(self, prompt: int, event: Event) -> bool:
        request = self.requests[prompt]
        scored = event.offset == 0 and request.sampling.prompt_logprobs is not None
        return scored and len(request.prompt_token_ids) > INLINE_POSITIONS

    def _chunk(self, prompt: int, event: Event) -> Json:
        choice = {"index": prompt * self.requests[prompt].sampling.n + event.index} | self._form.choice(prompt, event)
        if event.origin is not self._origin and event.origin:
            self._origin = event.origin
            self._head |= marks(event.origin)
        self._head["system_fingerprint"] = event.fingerprint
        chunk = {**self._head, "seed": event.seed, "choices": [choice]}
        if self._form.counts_output:
            self._output_tokens += len(event.token_ids)
        if self._delivery.token_ids:
            choice["token_ids"] = event.token_ids if self._form.counts_output else ()
        if len(self.requests) > 1:  # unseeded prompts each get their own, and weights can change between two
            choice["seed"], choice["system_fingerprint"] = event.seed, event.fingerprint
            choice |= marks(event.origin) if event.origin not in (None, self._plain) and event.origin else {}
        if prompt not in self._started:
            self._started.add(prompt)
            self._cached_tokens += event.num_cached_tokens
            if event.origin and event.origin.prompt_token_ids:
                self._prompt_tokens += len(event.origin.prompt_token_ids) - len(self.requests[prompt].prompt_token_ids)
            chunk |= self._form.extras(event)
        return chunk

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._output_tokens,
            "total_tokens": self._prompt_tokens + self._output_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }


def _keyed(requests: Sequence[Request], delivery: Delivery) -> list[Request]:
    if len(requests) == 1:
        return [requests[0].amended(rejoins=delivery.last_event_id >= 0)]
    if delivery.last_event_id >= 0:
        raise InvalidRequest("the chunks of several prompts come in no fixed order; leave out last_event_id")
    return [each.amended(idempotency_key=f"{each.idempotency_key}\0{index}") for index, each in enumerate(requests)]


async def _merged(backend: Backend, requests: Sequence[Request]) -> AsyncGenerator[tuple[int, Event], None]:
    """The events of all requests as they come, each with its request's index. One failure cancels the rest."""
    if len(requests) == 1:
        async with contextlib.aclosing(backend.generate(requests[0])) as events:
            async for event in events:
                yield 0, event
        return
    queue: asyncio.Queue[tuple[int, Event] | Exception | None] = asyncio.Queue(len(requests))

    async def pump(index: int) -> None:
        try:
            async with contextlib.aclosing(backend.generate(requests[index])) as events:
                async for event in events:
                    await queue.put((index, event))
        except Exception as error:
            await queue.put(error)
        else:
            await queue.put(None)

    pumps = [asyncio.create_task(pump(index)) for index in range(len(requests))]
    try:
        for _ in pumps:
            while (item := await queue.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item
    finally:
        for task in pumps:
            task.cancel()
        await asyncio.wait(pumps)
