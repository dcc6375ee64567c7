"""Reports each request once it ends: to the metrics, to the trace, and to the log."""

import functools
import logging
from collections.abc import AsyncGenerator
from typing import Any

from jaxserve.api import calls
from jaxserve.api.calls import Call
from jaxserve.api.metrics import Metrics, ModelMetrics
from jaxserve.api.otlp import Exporter
from jaxserve.protocol import Backend, Encoded, EncodeRequest, Event, ModelInfo, Request, limits
from jaxserve.protocol.backend import Wrapper
from jaxserve.protocol.records import CANCELLED, Record, record_encoding, record_generation

logger = logging.getLogger("jaxserve.requests")


class Observer:
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self.exporter: Exporter | None = None

    def watch(self, backend: Backend, info: ModelInfo) -> Backend:
        return _Observed(self, backend, info, self._metrics.of(info))

    def refused(self, call: Call, status: str) -> None:
        """The error's message is for the caller alone, since it can quote the request."""
        self._metrics.refusals.labels(call.api, status).inc()
        _log("request refused", call, {"status": status})

    def ended(self, call: Call, metrics: ModelMetrics, record: Record) -> None:
        metrics.ended(record)
        span = self.exporter.write(record, call) if self.exporter else {}
        if logger.isEnabledFor(logging.INFO):
            outcome = {None: "finished", CANCELLED: "cancelled"}.get(record.error, "failed")
            _log(f"request {outcome}", call, span | _fields(record))


class _Observed(Wrapper):
    def __init__(self, observer: Observer, backend: Backend, info: ModelInfo, metrics: ModelMetrics) -> None:
        super().__init__(backend)
        self._observer, self._info, self._metrics = observer, info, metrics

    def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        events, metrics = self.inner.generate(request), self._metrics
        if request.priority == limits.BACKGROUND:
            return record_generation(events, request, self._info, self._on_end(request))
        return record_generation(events, request, self._info, self._on_end(request), metrics.first_token, metrics.gap)

    async def encode(self, request: EncodeRequest) -> Encoded:
        return await record_encoding(self.inner.encode(request), request, self._info, self._on_end(request))

    def _on_end(self, request: Request | EncodeRequest) -> functools.partial[None]:
        return functools.partial(self._observer.ended, calls.identify(request.request_id), self._metrics)


def _fields(record: Record) -> dict[str, Any]:
    fields: dict[str, Any] = {"model": record.model.model, "task": record.task}
    fields["prompt_tokens"] = sum(record.prompt_tokens) or None
    if record.task == "generate":
        fields |= {"cached_tokens": record.cached_tokens, "output_tokens": record.output_tokens}
        fields["finish_reasons"] = record.finish_reasons or None
    times = {"seconds": record.seconds, "ttft_seconds": record.time_to_first_token}
    if timing := record.timing:
        times |= {f"{phase}_seconds": value for phase, value in timing._asdict().items()}
    fields |= {name: round(value, 6) for name, value in times.items() if value is not None}
    return fields | {"error": None if record.error == CANCELLED else record.error}


def _log(message: str, call: Call, fields: dict[str, Any]) -> None:
    named = {"request_id": call.request_id[: limits.MAX_NAME_CHARS], "trace_id": call.trace_id, "api": call.api}
    named["tenant"] = call.caller.tenant
    known = {name: value for name, value in (named | fields).items() if value not in (None, "")}
    logger.info(message, extra={"fields": known})
