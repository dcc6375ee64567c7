"""What a `Backend` sends back."""

import contextlib
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from jaxserve.protocol.turn import MessageDelta

FinishReason = Literal["stop", "length", "content_filter"]
MIN_LOGPROB = -9999.0  # stands for a masked token's -inf, which JSON cannot hold


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int  # 1 is the likeliest token
    decoded_token: str
    token_bytes: tuple[int, ...] | None = None  # set if they are not whole characters, which `decoded_token` needs


TokenLogprobs = dict[int, Logprob]  # by token id: the token at this position first, then the likeliest ones


class Timing(NamedTuple):
    """Seconds that a request has spent in the engine, one after the other."""

    queue: float  # until a step first took it
    prefill: float  # until its first token
    decode: float  # until this event


@dataclass(frozen=True, slots=True)
class Origin:
    """How a fleet came by an event."""

    model: str  # that answered, which a route may have put in place of the one asked for
    prompt_token_ids: tuple[int, ...] = ()  # set if that model reads the prompt as other tokens
    inexact_failover: bool = False  # the request went on where equal tokens are not promised
    cached_response: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Event:
    """New output of one sample. A sample's events arrive in order, and its last one has a `finish_reason`."""

    index: int  # which of the request's n samples
    offset: int  # how many output tokens the sample had before these, resumed ones included
    token_ids: tuple[int, ...]
    text: str
    logprobs: tuple[TokenLogprobs, ...] | None = None  # one per token, if asked for
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None  # the stop string or stop token id that ended it; None for EOS
    prompt_logprobs: tuple[TokenLogprobs | None, ...] | None = None  # on the request's first event; entry 0 is None
    num_cached_tokens: int = 0  # prompt tokens that came from the prefix cache
    seed: int = 0
    fingerprint: str = ""
    message: MessageDelta | None = None  # what these tokens add to the turn, if the request has one
    timing: Timing | None = field(default=None, compare=False)  # on a sample's last event
    origin: Origin | None = field(default=None, compare=False)


def joined(events: Sequence[Event]) -> Event:
    """One sample's events as one."""
    first, last = events[0], events[-1]
    return replace(
        last,
        offset=first.offset,
        token_ids=tuple(token for event in events for token in event.token_ids),
        text="".join(event.text for event in events),
        logprobs=None if last.logprobs is None else tuple(each for event in events for each in event.logprobs or ()),
        prompt_logprobs=first.prompt_logprobs,
        message=last.message and MessageDelta.join([event.message for event in events if event.message]),
    )


async def whole_samples(events: AsyncGenerator[Event, None]) -> AsyncGenerator[Event, None]:
    """What a request would have got had it not asked for a stream."""
    samples: dict[int, list[Event]] = {}
    scores = None
    async with contextlib.aclosing(events):
        async for event in events:
            samples.setdefault(event.index, []).append(event)
            scores = scores or event.prompt_logprobs
            if event.finish_reason:
                yield replace(joined(samples.pop(event.index)), prompt_logprobs=scores)
                scores = None
