"""Generation's requests and events as protobuf messages, and back, losing nothing in either direction."""

from collections.abc import Iterable
from dataclasses import asdict, fields
from typing import Any

from jaxserve.api.grpc import chats
from jaxserve.api.grpc import inference_pb2 as pb
from jaxserve.api.grpc.wire import check_count, optional
from jaxserve.protocol import (
    Event,
    FinishReason,
    InvalidRequest,
    Logprob,
    Origin,
    Request,
    SamplingParams,
    StructuredOutputsParams,
    Timing,
    TokenLogprobs,
    checks,
    limits,
)
from jaxserve.protocol.images import Image

_MODES = {"raw": pb.LOGPROBS_MODE_RAW, "processed": pb.LOGPROBS_MODE_PROCESSED}
_MODE_NAMES = {pb.LOGPROBS_MODE_UNSPECIFIED: "raw"} | {number: name for name, number in _MODES.items()}
_FINISHES: dict[FinishReason | None, pb.FinishReason] = {
    None: pb.FINISH_REASON_UNSPECIFIED,
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
    "content_filter": pb.FINISH_REASON_CONTENT_FILTER,
}
_FINISH_NAMES = {number: name for name, number in _FINISHES.items()}


def sampling_to_proto(sampling: SamplingParams) -> pb.SamplingParams:
    values = {spec.name: getattr(sampling, spec.name) for spec in fields(sampling)}
    values["logprobs_mode"] = _MODES[sampling.logprobs_mode]
    values["structured_outputs"] = sampling.structured_outputs and _structure_to_proto(sampling.structured_outputs)
    return pb.SamplingParams(**values)


def sampling_from_proto(message: pb.SamplingParams) -> SamplingParams:
    check_count("logit_bias", message.logit_bias, limits.MAX_LOGIT_BIAS_ENTRIES)
    check_count("stop", message.stop, limits.MAX_STOP_STRINGS)
    check_count("stop_token_ids", message.stop_token_ids, limits.MAX_STOP_TOKEN_IDS)
    values: dict[str, Any] = {"max_tokens": None} | {spec.name: value for spec, value in message.ListFields()}
    values["logprobs_mode"] = _MODE_NAMES.get(message.logprobs_mode, message.logprobs_mode)
    if message.logit_bias:
        values["logit_bias"] = dict(message.logit_bias)
    if message.HasField("structured_outputs"):
        values["structured_outputs"] = _structure_from_proto(message.structured_outputs)
    return SamplingParams(**values)


def _structure_to_proto(structure: StructuredOutputsParams) -> pb.StructuredOutputs:
    values = {spec.name: value for spec in fields(structure) if (value := getattr(structure, spec.name))}
    if structure.choice:
        values["choice"] = pb.Choices(texts=structure.choice)
    return pb.StructuredOutputs(**values)


def _structure_from_proto(message: pb.StructuredOutputs) -> StructuredOutputsParams:
    values = {spec.name: value for spec, value in message.ListFields()}
    if "choice" in values:
        check_count("structured_outputs.choice", message.choice.texts, limits.MAX_CHOICES)
        values["choice"] = message.choice.texts
    return StructuredOutputsParams(**values)


def request_to_proto(request: Request) -> pb.GenerateRequest:
    return pb.GenerateRequest(
        token_ids=pb.TokenIds(ids=request.prompt_token_ids),
        sampling=sampling_to_proto(request.sampling),
        output_token_ids=[pb.TokenIds(ids=ids) for ids in request.output_token_ids],
        request_id=request.request_id,
        priority=request.priority,
        cache_salt=request.cache_salt,
        idempotency_key=request.idempotency_key,
        timeout_seconds=request.timeout,
        turn=chats.turn_to_proto(request.turn) if request.turn else None,
        images=[pb.Image(data=image.data, low_detail=image.low_detail) for image in request.images],
    )


def request_fields(message: pb.GenerateRequest) -> dict[str, Any]:
    """The keywords of `Request`, but for the prompt and `stream`."""
    check_count("output_token_ids", message.output_token_ids, limits.MAX_SAMPLES)
    if (count := sum(len(entry.ids) for entry in message.output_token_ids)) > limits.MAX_REPLY_ENTRIES:
        raise InvalidRequest(f"output_token_ids has {count} tokens; the limit is {limits.MAX_REPLY_ENTRIES}")
    check_count("images", message.images, limits.MAX_IMAGES)
    return {
        "sampling": sampling_from_proto(message.sampling),
        "output_token_ids": [entry.ids for entry in message.output_token_ids],
        "priority": message.priority,
        "cache_salt": message.cache_salt,
        "idempotency_key": checks.text("idempotency_key", message.idempotency_key, limits.MAX_NAME_CHARS),
        "images": [Image(each.data, each.low_detail) for each in message.images] if message.images else (),
        "timeout": optional(message, "timeout_seconds"),
        "turn": chats.turn_from_proto(message.turn, message.chat) if message.HasField("turn") else None,
    } | ({"request_id": message.request_id} if message.request_id else {})


def add_event(reply: pb.GenerateResponse, event: Event) -> None:
    """Adds all but the log-probabilities. This runs once per streamed message."""
    output = reply.outputs.add(
        index=event.index,
        offset=event.offset,
        token_ids=event.token_ids,
        text=event.text,
        finish_reason=_FINISHES[event.finish_reason],
    )
    if isinstance(event.stop_reason, str):
        output.stop_string = event.stop_reason
    elif event.stop_reason is not None:
        output.stop_token_id = event.stop_reason
    if event.message is not None:
        output.message.CopyFrom(chats.delta_to_proto(event.message))
    if event.timing is not None:
        queue, prefill, decode = event.timing
        output.timing.CopyFrom(pb.Timing(queue_seconds=queue, prefill_seconds=prefill, decode_seconds=decode))
    reply.seed, reply.fingerprint = event.seed, event.fingerprint
    reply.usage.completion_tokens += len(event.token_ids)
    reply.usage.cached_tokens = event.num_cached_tokens


def add_origin(reply: pb.GenerateResponse, origin: Origin) -> None:
    reply.origin.CopyFrom(pb.Origin(**asdict(origin)))


def origin_from_proto(reply: pb.GenerateResponse, earlier: Origin | None = None) -> Origin | None:
    if not reply.HasField("origin"):
        return earlier
    origin = reply.origin
    return Origin(origin.model, tuple(origin.prompt_token_ids), origin.inexact_failover, origin.cached_response)


def event_to_proto(event: Event) -> pb.GenerateResponse:
    """All of it but its origin."""
    add_event(reply := pb.GenerateResponse(), event)
    if event.logprobs or event.prompt_logprobs:
        add_logprobs(reply.outputs[0].logprobs, event.logprobs or ())
        add_logprobs(reply.prompt_logprobs, event.prompt_logprobs or ())
    return reply


def add_logprobs(field: Any, positions: Iterable[TokenLogprobs | None]) -> None:
    for position in positions:
        add = field.add().entries.add
        for token, entry in (position or {}).items():
            add(
                token_id=token,
                logprob=entry.logprob,
                rank=entry.rank,
                decoded_token=entry.decoded_token,
                token_bytes=None if entry.token_bytes is None else bytes(entry.token_bytes),
            )


def events_from_proto(reply: pb.GenerateResponse, with_logprobs: bool, origin: Origin | None = None) -> list[Event]:
    scores = reply.prompt_logprobs  # to iterate over an empty field costs as much as all the rest
    prompt_logprobs, events = tuple(_logprobs(position) or None for position in scores) if scores else None, []
    for index in range(len(outputs := reply.outputs)):
        output = outputs[index]
        ended = output.finish_reason
        stop = ended and output.WhichOneof("stop_reason")
        event = Event(
            index=output.index,
            offset=output.offset,
            token_ids=tuple(output.token_ids[:]),
            text=output.text,
            logprobs=tuple(map(_logprobs, output.logprobs)) if with_logprobs else None,
            finish_reason=_FINISH_NAMES.get(ended, "stop"),  # a newer server's reason still ends it
            stop_reason=getattr(output, stop) if stop else None,
            prompt_logprobs=None if index else prompt_logprobs,
            num_cached_tokens=reply.usage.cached_tokens,
            seed=reply.seed,
            fingerprint=reply.fingerprint,
            message=chats.delta_from_proto(output.message) if output.HasField("message") else None,
            timing=_timing(output.timing) if output.HasField("timing") else None,
            origin=origin,
        )
        events.append(event)
    return events


def _logprobs(position: pb.TokenLogprobs) -> TokenLogprobs:
    return {
        entry.token_id: Logprob(entry.logprob, entry.rank, entry.decoded_token, tuple(entry.token_bytes) or None)
        for entry in position.entries
    }


def _timing(timing: pb.Timing) -> Timing:
    return Timing(timing.queue_seconds, timing.prefill_seconds, timing.decode_seconds)
