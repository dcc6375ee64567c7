"""OpenTelemetry spans, written when a request ends. Nothing here imports OpenTelemetry unless someone else has."""

import sys
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import TYPE_CHECKING, Any

from jaxserve.protocol.backend import ModelInfo
from jaxserve.protocol.encoding import Encoded, EncodeRequest
from jaxserve.protocol.events import Event, Timing
from jaxserve.protocol.records import CANCELLED, Record, record_encoding, record_generation
from jaxserve.protocol.request import Request

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.trace import SpanContext, Tracer

SCOPE = "jaxserve"
_SETTINGS = ("max_tokens", "temperature", "top_p", "top_k", "presence_penalty", "frequency_penalty")


def generation(events: AsyncGenerator[Event, None], request: Request, model: ModelInfo) -> AsyncGenerator[Event, None]:
    """The events, with spans under the caller's current one. If none is recording, the very same generator."""
    on_end = _under_current_span()
    return record_generation(events, request, model, on_end) if on_end else events


def encoding(work: Awaitable[Encoded], request: EncodeRequest, model: ModelInfo) -> Awaitable[Encoded]:
    on_end = _under_current_span()
    return record_encoding(work, request, model, on_end) if on_end else work


def headers() -> tuple[tuple[str, str], ...]:
    """What a client sends, for the server to continue its current trace."""
    if "opentelemetry.trace" not in sys.modules:
        return ()
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    carrier: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(carrier)
    return tuple(carrier.items())


def write_spans(record: Record, tracer: "Tracer", parent: "Context", api: str = "") -> "SpanContext":
    """The request's span and its phases. `api` is how it reached a server, if it did."""
    from opentelemetry import trace

    def at(seconds: float) -> int:
        return record.start_ns + round(min(seconds, record.seconds) * 1e9)

    kind = trace.SpanKind.SERVER if api else trace.SpanKind.INTERNAL
    span = tracer.start_span(f"{_operation(record)} {record.model.model}", parent, kind, start_time=record.start_ns)
    if span.is_recording():
        span.set_attributes(_attributes(record) | ({"jaxserve.api": api} if api else {}))
        if record.error not in (None, CANCELLED):  # a caller that leaves is no fault
            span.set_status(trace.StatusCode.ERROR, record.error)
        inside = trace.set_span_in_context(span, parent)
        for name, start, end in _phases(record):
            tracer.start_span(name, inside, start_time=at(start)).end(at(end))
    span.end(at(record.seconds))
    return span.get_span_context()


def _under_current_span() -> Callable[[Record], Any] | None:
    if "opentelemetry.trace" not in sys.modules:
        return None
    from opentelemetry import context, trace

    if not trace.get_current_span().is_recording():
        return None
    parent = context.get_current()
    return lambda record: write_spans(record, trace.get_tracer(SCOPE), parent)


def _phases(record: Record) -> list[tuple[str, float, float]]:
    """Only a finished sample has the engine's timing. Without it, what is known is when the first token came."""
    if timing := record.timing:
        first = timing.queue + timing.prefill
        end = record.seconds if record.error else first + timing.decode
        return list(zip(Timing._fields, (0.0, timing.queue, first), (timing.queue, first, end), strict=True))
    return [] if (streamed := record.time_to_first_token) is None else [("decode", streamed, record.seconds)]


def _operation(record: Record) -> str:
    if isinstance(record.request, Request):
        return "chat" if record.request.turn else "text_completion"
    return "embeddings" if record.task == "embed" else record.task


def _attributes(record: Record) -> dict[str, Any]:
    """OpenTelemetry's conventions for generative AI, and vLLM's `gen_ai.latency.*` and `gen_ai.request.id`."""
    request, cancelled = record.request, record.error == CANCELLED
    values: dict[str, Any] = {
        "gen_ai.operation.name": _operation(record),
        "gen_ai.provider.name": "jaxserve",
        "gen_ai.request.id": request.request_id,
        "gen_ai.request.model": record.model.model,
        "gen_ai.response.model": record.model.model,
        "gen_ai.usage.input_tokens": sum(record.prompt_tokens) or None,
        "gen_ai.latency.e2e": record.seconds,
        "jaxserve.fingerprint": record.fingerprint or record.model.fingerprint,
        "jaxserve.cancelled": cancelled or None,
        "error.type": None if cancelled else record.error,
    }
    if isinstance(request, Request):
        values |= {f"gen_ai.request.{name}": getattr(request.sampling, name) for name in _SETTINGS}
        values |= {
            "gen_ai.request.choice.count": request.sampling.n,
            "gen_ai.request.seed": record.seed,
            "gen_ai.response.finish_reasons": record.finish_reasons or None,
            "gen_ai.usage.output_tokens": record.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": record.cached_tokens,
            "gen_ai.latency.time_to_first_token": record.time_to_first_token,
        }
        names = ("time_in_queue", "time_in_model_prefill", "time_in_model_decode")
        values |= {f"gen_ai.latency.{name}": value for name, value in zip(names, record.timing or (), strict=False)}
    return {name: value for name, value in values.items() if value is not None}
