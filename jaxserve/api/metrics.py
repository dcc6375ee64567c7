"""Prometheus metrics, under the names that dashboards and routers made for vLLM read."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from jaxserve.api.gate import Gate
from jaxserve.protocol import EncodeRequest, ModelInfo, Request, Stats, limits
from jaxserve.protocol.records import CANCELLED, Record

SECONDS = tuple(float(f"{step}e{power}") for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6))
TOKENS = tuple(step * 10**power for power in range(6) for step in (1, 2, 5))
SHARES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 1)
STATES = ("loading", "serving", "asleep", "draining", "failed")

# Read from an engine's `Stats` at each scrape. name: (field, help)
GAUGES = {
    "vllm:num_requests_running": ("running", "Requests that hold KV cache pages."),
    "vllm:num_requests_waiting": ("waiting", "Requests in the queue."),
    "vllm:kv_cache_usage_perc": ("kv_cache_usage", "Share of the KV cache that running requests hold, 0 to 1."),
}
COUNTERS = {
    "vllm:prompt_tokens": ("prompt_tokens", "Prompt tokens."),
    "vllm:generation_tokens": ("generation_tokens", "Output tokens."),
    "vllm:prefix_cache_queries": ("prefix_cache_queries", "Tokens looked up in the prefix cache."),
    "vllm:prefix_cache_hits": ("prefix_cache_hits", "Tokens found in the prefix cache."),
    "vllm:num_preemptions": ("preemptions", "Times that a running sequence gave up its pages."),
    "jaxserve:steps": ("steps", "Steps of the engine."),
    "jaxserve:forced_tokens": ("forced_tokens", "Output tokens that a grammar appended without a step of their own."),
    "jaxserve:late_masks": ("late_masks", "Times that a sequence sat out a step, since its grammar was not ready."),
    "vllm:spec_decode_num_drafts": ("drafts", "Drafts that were checked."),
    "vllm:spec_decode_num_draft_tokens": ("draft_tokens", "Tokens in those drafts."),
    "vllm:spec_decode_num_accepted_tokens": ("accepted_tokens", "Draft tokens that were right."),
}
# name: (kind, field, label, help)
SERIES = {
    "jaxserve:expert_tokens": (CounterMetricFamily, "expert_tokens", "expert", "Tokens routed to it, in any layer."),
    "jaxserve:shard_sequences": (GaugeMetricFamily, "shard_sequences", "shard", "Sequences placed on a data shard."),
}
# With the label `tier`. name: (kind, field of a `TierStats`, help)
OF_TIERS = {
    "jaxserve:kv_tier_bytes": (GaugeMetricFamily, "bytes", "What a tier of the KV cache holds."),
    "jaxserve:kv_tier_limit_bytes": (GaugeMetricFamily, "limit", "The most that it may hold."),
    "jaxserve:kv_tier_up": (GaugeMetricFamily, "up", "0 while its reads or writes fail."),
    "jaxserve:kv_tier_stored_pages": (CounterMetricFamily, "stored", "Pages that it took from the tier above."),
    "jaxserve:kv_tier_loaded_pages": (CounterMetricFamily, "loaded", "Pages that it gave to the tier above."),
    "jaxserve:kv_tier_dropped_pages": (CounterMetricFamily, "dropped", "Pages that it did not take."),
    "jaxserve:kv_tier_damaged_pages": (CounterMetricFamily, "damaged", "Entries that failed their check."),
    "jaxserve:kv_tier_declined": (CounterMetricFamily, "declined", "Lookups given up, as computing measured faster."),
    "jaxserve:kv_tier_errors": (CounterMetricFamily, "errors", "Calls that failed or took too long."),
}

# Made from requests. name: (buckets, help)
HISTOGRAMS_OF_ALL = {
    "vllm:e2e_request_latency_seconds": (SECONDS, "Of requests that finished."),
    "vllm:request_prompt_tokens": (TOKENS, "Of requests that finished."),
    "jaxserve:request_context_usage": (SHARES, "A request's longest sequence over max_model_len."),
}
HISTOGRAMS_OF_DECODERS = {
    "vllm:time_to_first_token_seconds": (SECONDS, "From the end of tokenizing."),
    "vllm:inter_token_latency_seconds": (SECONDS, "Of streaming requests, per token."),
    "vllm:request_time_per_output_token_seconds": (SECONDS, "A request's mean, after its first token."),
    "vllm:request_queue_time_seconds": (SECONDS, "Until a step first took the request."),
    "vllm:request_prefill_time_seconds": (SECONDS, "From then to its first token."),
    "vllm:request_decode_time_seconds": (SECONDS, "From its first token to its last."),
    "vllm:request_inference_time_seconds": (SECONDS, "Prefill and decode."),
    "vllm:request_generation_tokens": (TOKENS, "Of requests that finished, over all their samples."),
    "vllm:request_max_num_generation_tokens": (TOKENS, "Of a request's longest sample."),
    "vllm:request_params_max_tokens": (TOKENS, "The most tokens that a sample could have produced."),
    "vllm:request_params_n": ((1, 2, 5, 10, 20, 50), "Samples that a request asked for."),
}
# name: (labels beside the model's name, help)
TALLIES = {
    "vllm:request_success": (["finished_reason"], "Samples that finished."),
    "jaxserve:request_failure": (["reason"], "Requests that did not finish."),
    "jaxserve:context_exhausted": ([], "Samples that the end of the context cut short."),
    "jaxserve:goodput_requests": ([], "Requests that finished within both latency targets."),
    "jaxserve:goodput_tokens": ([], "Output tokens of those requests."),
    "jaxserve:target_misses": (["target"], "Requests that finished, but missed this latency target."),
    "jaxserve:encoder_requests": (["task"], "Encoder requests that finished."),
    "jaxserve:encoder_inputs": (["task"], "Texts or pairs in them."),
}
# Series that start at zero, or a rate would miss their first step.
FAILURES = (CANCELLED, "Overloaded", "DeadlineExceeded", "GenerationFailed", "Unavailable")
REFUSALS = {
    "http": ("400", "401", "429", "500", "503"),
    "grpc": ("INVALID_ARGUMENT", "UNAUTHENTICATED", "RESOURCE_EXHAUSTED", "INTERNAL", "UNAVAILABLE"),
}


class Targets(NamedTuple):
    """The most seconds that a request may take, and still count as goodput."""

    ttft: float  # to its first token; for an encoder, to its reply
    tpot: float  # per later token, as a mean


class Metrics:
    """One registry for all of a server's models."""

    def __init__(self, targets: Targets, gate: Callable[[], Gate]) -> None:
        self.targets, self._gate = targets, gate
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.histograms = {
            name: Histogram(name, help, ["model_name"], buckets=buckets, registry=registry)
            for name, (buckets, help) in (HISTOGRAMS_OF_ALL | HISTOGRAMS_OF_DECODERS).items()
        }
        self.tallies = {
            name: Counter(name, help, ["model_name", *labels], registry=registry)
            for name, (labels, help) in TALLIES.items()
        }
        self.refusals = Counter(
            "jaxserve:refusals", "Calls answered with an error.", ["api", "status"], registry=registry
        )
        for api, statuses in REFUSALS.items():
            for status in statuses:
                self.refusals.labels(api, status)
        self._models: dict[str, ModelMetrics] = {}
        registry.register(self)  # type: ignore[arg-type]

    def of(self, info: ModelInfo) -> "ModelMetrics":
        """An adapter counts under its parent, since its name may be a tenant's own, and /metrics needs no key."""
        known = self._models.get(info.base)
        if known is None or (known.info.tasks, known.info.max_model_len) != (info.tasks, info.max_model_len):
            known = self._models[info.base] = ModelMetrics(self, info)
        return known

    def collect(self) -> Iterator[Metric]:
        models, state = self._gate().catalog.engines(), self._gate().state
        engines = [(info.model, backend.stats()) for backend, info in models]
        for family, table in ((GaugeMetricFamily, GAUGES), (CounterMetricFamily, COUNTERS)):
            for name, (field, help) in table.items():
                metric = family(name, help, labels=["model_name"])
                for model, stats in engines:
                    metric.add_metric([model], getattr(stats, field))
                yield metric
        for name, (kind, field, label, help) in SERIES.items():
            metric = kind(name, help, labels=["model_name", label])
            for model, stats in engines:
                for index, value in enumerate(getattr(stats, field)):
                    metric.add_metric([model, str(index)], value)
            yield metric
        yield from _cache_tiers(engines)
        infos = [info for _, info in models]
        cache = {"block_size": "page_size", "num_gpu_blocks": "num_pages", "enable_prefix_caching": "prefix_caching"}
        yield _facts("vllm:cache_config_info", "The KV cache.", cache, [i for i in infos if "generate" in i.tasks])
        engine = {name: name for name in ("fingerprint", "dtype", "kernels", "mesh", "device")}
        yield _facts("jaxserve:model_info", "What is being served.", engine, infos)
        yield _gauge("jaxserve:max_model_len", "The context.", "model_name", {i.model: i.max_model_len for i in infos})
        yield _gauge("jaxserve:target_seconds", "Goodput's latency targets.", "target", self.targets._asdict())
        yield _gauge("jaxserve:server_state", "1 for the present one.", "state", {s: s == state for s in STATES})


class ModelMetrics:
    """Takes in one model's requests."""

    def __init__(self, metrics: Metrics, info: ModelInfo) -> None:
        self.info, self._targets, self._tallies = info, metrics.targets, metrics.tallies
        names = HISTOGRAMS_OF_ALL | (HISTOGRAMS_OF_DECODERS if "generate" in info.tasks else {})
        self._histograms = {name: metrics.histograms[name].labels(info.base) for name in names}
        encodes = [task for task in info.tasks if task != "generate"]
        known = {"finished_reason": ("stop", "length"), "reason": FAILURES, "target": Targets._fields, "task": encodes}
        for name, (labels, _) in TALLIES.items():
            for values in [(value,) for value in known[labels[0]]] if labels else [()]:
                self._count(name, *values, by=0)

    def first_token(self, seconds: float) -> None:
        self._histograms["vllm:time_to_first_token_seconds"].observe(seconds)

    def gap(self, seconds: float, tokens: int) -> None:
        """Tokens that came together share the gap before them."""
        histogram = self._histograms["vllm:inter_token_latency_seconds"]
        for _ in range(tokens):
            histogram.observe(seconds / tokens)

    def ended(self, record: Record) -> None:
        for reason in record.finish_reasons:
            self._count("vllm:request_success", reason)
        if record.error:
            return self._count("jaxserve:request_failure", record.error)
        if (
            record.request.priority == limits.BACKGROUND
        ):  # it waits by design, and would drown the latencies that matter
            return None
        self._observe("vllm:e2e_request_latency_seconds", record.seconds)
        self._observe("vllm:request_prompt_tokens", sum(record.prompt_tokens))
        self._observe("jaxserve:request_context_usage", record.context_tokens / self.info.max_model_len)
        if isinstance(record.request, EncodeRequest):
            self._count("jaxserve:encoder_requests", record.task)
            self._count("jaxserve:encoder_inputs", record.task, by=len(record.prompt_tokens))
        else:
            self._generated(record, record.request)
        self._judge(record)

    def _generated(self, record: Record, request: Request) -> None:
        samples, room = record.samples.values(), self.info.max_model_len - len(request.prompt_token_ids)
        self._count(
            "jaxserve:context_exhausted", by=sum(s.finish_reason == "length" and s.length == room for s in samples)
        )
        self._observe("vllm:request_generation_tokens", record.output_tokens)
        self._observe("vllm:request_max_num_generation_tokens", max(sample.tokens for sample in samples))
        self._observe("vllm:request_params_max_tokens", request.token_budget(self.info.max_model_len))
        self._observe("vllm:request_params_n", request.sampling.n)
        self._observe("vllm:request_time_per_output_token_seconds", record.time_per_token)
        if not record.streamed:
            self._observe("vllm:time_to_first_token_seconds", record.time_to_first_token)
        if timing := record.timing:
            for phase, seconds in (timing._asdict() | {"inference": timing.prefill + timing.decode}).items():
                self._observe(f"vllm:request_{phase}_time_seconds", seconds)

    def _judge(self, record: Record) -> None:
        first = record.time_to_first_token
        taken = Targets(record.seconds if first is None else first, record.time_per_token or 0.0)
        missed = [name for name, took, most in zip(Targets._fields, taken, self._targets, strict=True) if took > most]
        for name in missed:
            self._count("jaxserve:target_misses", name)
        if not missed:
            self._count("jaxserve:goodput_requests")
            self._count("jaxserve:goodput_tokens", by=record.output_tokens)

    def _observe(self, name: str, value: float | None) -> None:
        if value is not None:
            self._histograms[name].observe(value)

    def _count(self, name: str, *labels: str, by: int = 1) -> None:
        self._tallies[name].labels(self.info.base, *labels).inc(by)


def _cache_tiers(engines: Sequence[tuple[str, Stats]]) -> Iterator[Metric]:
    for name, (kind, field, help) in OF_TIERS.items():
        metric = kind(name, help, labels=["model_name", "tier"])
        for model, stats in engines:
            for tier in stats.tiers:
                metric.add_metric([model, tier.name], getattr(tier, field))
        yield metric
    pinned = GaugeMetricFamily("jaxserve:pinned_tokens", "Of a named prefix.", labels=["model_name", "prefix"])
    for model, stats in engines:
        for prefix, tokens in stats.pinned_tokens:
            pinned.add_metric([model, prefix], tokens)
    yield pinned


def _gauge(name: str, help: str, label: str, values: Mapping[str, float]) -> Metric:
    metric = GaugeMetricFamily(name, help, labels=[label])
    for key, value in values.items():
        metric.add_metric([key], value)
    return metric


def _facts(name: str, help: str, fields: Mapping[str, str], infos: Sequence[ModelInfo]) -> Metric:
    metric = GaugeMetricFamily(name, help, labels=["model_name", *fields])
    for info in infos:
        metric.add_metric([info.model, *(str(getattr(info, field)) for field in fields.values())], 1)
    return metric
