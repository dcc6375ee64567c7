"""What became of a request, in numbers and without its text. Metrics, spans and log lines are all made from this."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass, field

from jaxserve.protocol.backend import ModelInfo
from jaxserve.protocol.encoding import Encoded, EncodeRequest
from jaxserve.protocol.events import Event, Timing
from jaxserve.protocol.request import Request

CANCELLED = "Cancelled"


@dataclass(slots=True)
class SampleRecord:
    """Its times count from the start of the request."""

    first: float | None = None  # when its first streamed tokens came
    latest: float = 0.0  # when its latest event came
    tokens: int = 0
    length: int = 0  # resumed tokens included
    finish_reason: str | None = None
    timing: Timing | None = None

    @property
    def time_to_first_token(self) -> float | None:
        if self.first is None and self.timing and self.tokens:
            return self.timing.queue + self.timing.prefill
        return self.first

    @property
    def time_per_token(self) -> float | None:
        """The mean after the first. The engine's clock is preferred, since a slow reader does not stretch it."""
        if self.tokens > 1 and self.timing:
            return self.timing.decode / (self.tokens - 1)
        return (self.latest - self.first) / (self.tokens - 1) if self.tokens > 1 and self.first is not None else None


@dataclass(slots=True)
class Record:
    request: Request | EncodeRequest
    model: ModelInfo
    prompt_tokens: tuple[int, ...] = ()  # per input
    cached_tokens: int = 0
    streamed: bool = False  # tokens went out before the end
    seed: int | None = None
    fingerprint: str = ""  # of its events, if it has had any
    samples: dict[int, SampleRecord] = field(default_factory=dict)  # by index; those that have had an event
    error: str | None = None  # `CANCELLED`, or the name of an exception's class. Its message could quote the prompt.
    start_ns: int = field(default_factory=time.time_ns)
    seconds: float = 0.0

    @property
    def task(self) -> str:
        return self.request.task if isinstance(self.request, EncodeRequest) else "generate"

    @property
    def output_tokens(self) -> int:
        return sum(sample.tokens for sample in self.samples.values())

    @property
    def context_tokens(self) -> int:
        """The longest sequence."""
        return max(self.prompt_tokens, default=0) + max((s.length for s in self.samples.values()), default=0)

    @property
    def finish_reasons(self) -> list[str]:
        return [sample.finish_reason for _, sample in sorted(self.samples.items()) if sample.finish_reason]

    @property
    def time_to_first_token(self) -> float | None:
        return min((t for s in self.samples.values() if (t := s.time_to_first_token) is not None), default=None)

    @property
    def time_per_token(self) -> float | None:
        """Of the slowest sample."""
        return max((t for s in self.samples.values() if (t := s.time_per_token) is not None), default=None)

    @property
    def timing(self) -> Timing | None:
        """Of the whole request: each phase ends when the first sample leaves it, and decoding when the last does."""
        if not (timings := [sample.timing for sample in self.samples.values() if sample.timing]):
            return None
        queue, first = min(t.queue for t in timings), min(t.queue + t.prefill for t in timings)
        return Timing(queue, first - queue, max(map(sum, timings)) - first)


async def record_generation(
    events: AsyncGenerator[Event, None],
    request: Request,
    model: ModelInfo,
    on_end: Callable[[Record], None],
    on_first: Callable[[float], None] = lambda *_: None,
    on_gap: Callable[[float, int], None] = lambda *_: None,
) -> AsyncGenerator[Event, None]:
    """Passes the events on.

    For a stream, `on_first` gets the seconds to the request's first token as soon as it comes, and `on_gap` the seconds
    since a sample's previous tokens with the number that came now.
    """
    record = Record(request, model, (len(request.prompt_token_ids),), seed=request.sampling.seed)
    start, unfinished, samples = time.perf_counter(), request.sampling.n, record.samples
    try:
        async with contextlib.aclosing(events):
            async for event in events:
                now, count = time.perf_counter() - start, len(event.token_ids)
                if (sample := samples.get(event.index)) is None:
                    sample = samples[event.index] = SampleRecord()
                    record.cached_tokens, record.seed = event.num_cached_tokens, event.seed
                    record.fingerprint = event.fingerprint
                if count and request.stream:
                    if sample.first is not None:
                        on_gap(now - sample.latest, count)
                    else:
                        sample.first = now
                        if not record.streamed:
                            record.streamed = True
                            on_first(now)
                sample.latest, sample.length = now, event.offset + count
                sample.tokens += count
                if event.finish_reason:
                    sample.finish_reason, sample.timing = event.finish_reason, event.timing
                    unfinished -= 1
                    if not unfinished:  # before the caller has it, who may never ask for more
                        record.seconds = now
                        on_end(record)
                yield event
    except BaseException as error:
        if unfinished:
            record.error, record.seconds = _name(error), time.perf_counter() - start
            on_end(record)
        raise


async def record_encoding(
    work: Awaitable[Encoded], request: EncodeRequest, model: ModelInfo, on_end: Callable[[Record], None]
) -> Encoded:
    record, start = Record(request, model), time.perf_counter()
    try:
        encoded = await work
        record.prompt_tokens = encoded.prompt_tokens
        return encoded
    except BaseException as error:
        record.error = _name(error)
        raise
    finally:
        record.seconds = time.perf_counter() - start
        on_end(record)


def _name(error: BaseException) -> str:
    return CANCELLED if isinstance(error, GeneratorExit | asyncio.CancelledError) else type(error).__name__
