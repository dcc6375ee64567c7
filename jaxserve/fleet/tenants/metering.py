"""The layer that holds a request to its tenant's tier, and counts what it uses."""

import asyncio
import contextlib
import math
from collections import Counter, deque
from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import TypeVar

from jaxserve.api import calls
from jaxserve.api.http.completions import MAX_PROMPTS
from jaxserve.api.http.errors import Refusal
from jaxserve.fleet.journal import Journal
from jaxserve.fleet.policy import Tier
from jaxserve.fleet.reloading import Policies
from jaxserve.fleet.state.limits import Limits, Ticket, Verdict
from jaxserve.fleet.tenants.usage import Outcome, Usage, UsageLog
from jaxserve.protocol import (
    Backend,
    Chat,
    Encoded,
    EncodeRequest,
    Event,
    ModelInfo,
    PermissionDenied,
    Request,
    TextPair,
)
from jaxserve.protocol.backend import Wrapper
from jaxserve.protocol.encoding import size_of
from jaxserve.protocol.errors import RateLimited
from jaxserve.protocol.events import whole_samples
from jaxserve.protocol.limits import BACKGROUND

GUESSED_OUTPUT = 512  # tokens that are reserved for a sample without `max_tokens`
CHARS_PER_TOKEN = 4  # for the reservation of an encoder's texts
LIMITS = ("", "requests_per_minute", "tokens_per_minute", "concurrency")

AnyRequest = TypeVar("AnyRequest", Request, EncodeRequest)


class Meter:
    def __init__(self, policies: Policies, limits: Limits, journal: Journal, usage: UsageLog) -> None:
        self.policies, self.limits, self.journal, self.usage = policies, limits, journal, usage
        self.refusals: Counter[str] = Counter()  # by limit

    def layer(self, backend: Backend, info: ModelInfo) -> Backend:
        return _Metered(backend, self, info)

    async def admit(self, tenant: str, tier: Tier, tokens: int, admitted: bool = False) -> Ticket | None:
        """A stored batch is held to the limit on tokens alone, so that it leaves its tenant's slots free."""
        if not _is_limited(tier):
            return None
        if tokens > tier.tokens_per_minute > 0:
            raise Refusal(
                f"the request could use {tokens} tokens, and your limit is {tier.tokens_per_minute} a minute; "
                "shorten it, or lower max_tokens",
                code="request_too_large",
            )
        batch = calls.current().caller.batch
        ticket = Ticket(tenant, (int(not batch), 0 if admitted else tokens))
        waived = ("tokens_per_minute", "concurrency") * admitted + ("requests_per_minute", "concurrency") * batch
        held = tier.model_copy(update=dict.fromkeys(waived, 0)) if waived else tier
        verdict = await self.limits.admit(ticket, held)
        calls.tell(_headers(verdict, tier))
        if limit := LIMITS[verdict.refused]:
            self.refusals[limit] += 1
            wait = max(verdict.wait_ms, 1) / 1000
            raise RateLimited(f"you have reached your {limit} of {getattr(tier, limit)}; retry in {wait:.1f} s", wait)
        return ticket


class _Metered(Wrapper):
    def __init__(self, backend: Backend, meter: Meter, info: ModelInfo) -> None:
        super().__init__(backend)
        self._meter, self._info = meter, info
        self._read: deque[tuple[list[int], object]] = deque(maxlen=MAX_PROMPTS)

    async def tokenize(self, prompt: str | Chat, *, add_special_tokens: bool = True) -> list[int]:
        """A repeated request is known by its text, since an outage can change which tokenizer reads that."""
        ids = await self.inner.tokenize(prompt, add_special_tokens=add_special_tokens)
        if not calls.current().caller.batch:
            self._read.append((ids, (prompt, add_special_tokens)))
        return ids

    def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        """A request that is counted runs as a stream, or the tokens of one that is abandoned would go unseen."""
        request, tier = self._stamp(request)
        if not (request.idempotency_key or self._meter.usage.on or _is_limited(tier)):
            return self.inner.generate(_within_context(request, tier))
        guessed, wanted = request.sampling.max_tokens is None, request.stream
        usage = Usage(request.tenant, request.request_id, self._info.model, "generate", _given(request))
        request = _within_context(request, tier).amended(stream=True)
        if not request.idempotency_key:
            events = self._limited(request, tier, guessed, usage)
        elif tier.features.resumable_streams:
            asked = list(request.prompt_token_ids)
            text = next((ascii(source) for ids, source in self._read if ids == asked), None)
            events = self._meter.journal.follow(
                request, self._info, text, usage, lambda own, again: self._limited(own, tier, guessed, None, again)
            )
        else:
            raise PermissionDenied("idempotency keys are turned off for you; send the request without one")
        return events if wanted else whole_samples(events)

    async def encode(self, request: EncodeRequest) -> Encoded:
        request, tier = self._stamp(request)
        if not (self._meter.usage.on or _is_limited(tier)):
            return await self.inner.encode(request)
        sizes = (
            size_of(each) / (CHARS_PER_TOKEN if isinstance(each, str | TextPair) else 1) for each in request.inputs
        )
        tokens = sum(min(math.ceil(size), self._info.max_model_len) for size in sizes)
        ticket = await self._meter.admit(request.tenant, tier, tokens)
        usage = Usage(request.tenant, request.request_id, self._info.model, request.task, tokens)
        try:
            encoded = await self.inner.encode(request)
        except BaseException as error:
            self._end(ticket, usage, "abandoned" if isinstance(error, asyncio.CancelledError) else None)
            raise
        usage.prompt_tokens, usage.model = sum(encoded.prompt_tokens), encoded.model or usage.model
        if self._end(ticket, usage, "finished"):
            await asyncio.sleep(0)
        return encoded

    def _stamp(self, request: AnyRequest) -> tuple[AnyRequest, Tier]:
        """The operator's requests stay as they are: a gateway's name their tenants."""
        (caller := calls.current().caller).check()
        tier = self._meter.policies.tier(caller)
        if not caller.tenant:
            return request, tier
        own_adapter = self._info.parent and self._info.tenant == caller.tenant
        if tier.models is not None and self._info.model not in tier.models and not own_adapter:
            raise PermissionDenied(f"your tier has the models {', '.join(tier.models)}, and not {self._info.model!r}")
        priority = (
            min(tier.priority + max(request.priority, 0), BACKGROUND) if request.priority < BACKGROUND else BACKGROUND
        )
        return request.amended(tenant=caller.tenant, weight=tier.weight, priority=priority), tier

    async def _limited(
        self, request: Request, tier: Tier, guessed: bool, record: Usage | None, admitted: bool = False
    ) -> AsyncGenerator[Event, None]:
        """Without a `record`, the journal keeps the request's usage."""
        request.check_fits(self._info.vocab_size, self._info.max_model_len)
        budget, prompt = request.token_budget(self._info.max_model_len), _given(request)
        rest = (budget - len(ids) for ids in request.output_token_ids or [()] * request.sampling.n)
        tokens = prompt + sum(min(each, GUESSED_OUTPUT) if guessed else each for each in rest)
        if guessed and prompt < tier.tokens_per_minute:
            tokens = min(tokens, tier.tokens_per_minute)
        ticket = await self._meter.admit(request.tenant, tier, tokens, admitted)
        usage, unfinished, begun = record or Usage("", "", "", "", prompt), request.sampling.n, False
        try:
            async with contextlib.aclosing(self.inner.generate(request)) as events:
                async for event in events:
                    usage.add(event)
                    begun, unfinished = True, unfinished - (event.finish_reason is not None)
                    if not unfinished and self._end(ticket, usage, "finished", record is not None):
                        await asyncio.sleep(0)  # Redis is told before the caller, whose next request needs the slot
                    try:
                        yield event
                    except GeneratorExit:
                        if unfinished:
                            await _count_unread(events, usage)
                        raise
        except BaseException as error:
            left = isinstance(error, asyncio.CancelledError | GeneratorExit | TimeoutError)
            if unfinished:
                self._end(ticket, usage, "abandoned" if left else "failed" if begun else None, record is not None)
            raise
        finally:
            self._end(ticket, usage, "failed", recorded=False)

    def _end(
        self, ticket: Ticket | None, usage: Usage, outcome: Outcome | None, recorded: bool = True
    ) -> asyncio.Task[None] | None:
        """A request with no outcome was refused, and costs no tokens."""
        if outcome and recorded:
            self._meter.usage.write(usage, outcome)
        tokens = usage.prompt_tokens + usage.completion_tokens if outcome else 0
        return self._meter.limits.settle(ticket, (ticket.amounts[0], tokens)) if ticket else None


def _given(request: Request) -> int:
    """Outputs that the caller supplies are computed like a prompt, and so count as one."""
    return len(request.prompt_token_ids) + sum(map(len, request.output_token_ids))


async def _count_unread(events: AsyncGenerator[Event, None], usage: Usage) -> None:
    """What was generated while its caller did not read. It ends at the first event that would have to be waited for."""
    with contextlib.suppress(Exception):
        while True:
            async with asyncio.timeout(0):
                for _ in range(256):
                    usage.add(await anext(events))
            await asyncio.sleep(0)


def _is_limited(tier: Tier) -> bool:
    return bool(tier.requests_per_minute or tier.tokens_per_minute or tier.concurrency)


def _within_context(request: Request, tier: Tier) -> Request:
    """The tier's context ends an output as the model's does."""
    if not tier.max_context:
        return request
    if (room := tier.max_context - len(request.prompt_token_ids)) < 1:
        raise Refusal(
            f"the prompt has {len(request.prompt_token_ids)} tokens, and your tier's maximum context length is "
            f"{tier.max_context} tokens, output included; shorten it to at most {tier.max_context - 1}",
            code="context_length_exceeded",
        )
    sampling = request.sampling
    if (most := min(sampling.max_tokens or room, room, 2**31 - 1)) == sampling.max_tokens:
        return request
    return request.amended(sampling=replace(sampling, max_tokens=most, min_tokens=min(sampling.min_tokens, most)))


def _headers(verdict: Verdict, tier: Tier) -> dict[str, str]:
    """OpenAI's."""
    headers: dict[str, str] = {}
    for name, limit in (("requests", tier.requests_per_minute), ("tokens", tier.tokens_per_minute)):
        if limit:
            left, clear = max(limit - getattr(verdict, name), 0), getattr(verdict, f"{name}_clear_ms") / 1000
            values = {"limit": limit, "remaining": left, "reset": f"{clear:g}s"}
            headers |= {f"x-ratelimit-{what}-{name}": str(value) for what, value in values.items()}
    return headers
