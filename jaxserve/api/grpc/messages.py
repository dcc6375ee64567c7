"""Converts between the protocol's dataclasses and protobuf messages, losing nothing in either direction."""

import json
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import asdict, fields
from typing import Any

from jaxserve.api.grpc import inference_pb2 as pb
from jaxserve.protocol import (
    Chat,
    Event,
    FinishReason,
    InvalidRequest,
    Logprob,
    ModelInfo,
    Request,
    SamplingParams,
    TokenLogprobs,
    checks,
    limits,
)

MAX_REQUEST_BYTES = 64 * 2**20  # holds the longest legal prompt in any script
MAX_JSON_CHARS = 2 * limits.MAX_PROMPT_CHARS  # of one chat

_MODES = {"raw": pb.LOGPROBS_MODE_RAW, "processed": pb.LOGPROBS_MODE_PROCESSED}
_MODE_NAMES = {pb.LOGPROBS_MODE_UNSPECIFIED: "raw"} | {number: name for name, number in _MODES.items()}
_FINISHES: dict[FinishReason | None, pb.FinishReason] = {
    None: pb.FINISH_REASON_UNSPECIFIED,
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
}
_FINISH_NAMES = {number: name for name, number in _FINISHES.items()}


def check_count(name: str, values: Sized, limit: int) -> None:
    """Counting a repeated field is free, while turning millions of entries into Python objects stalls every stream."""
    if len(values) > limit:
        raise InvalidRequest(f"{name} has {len(values)} entries; the limit is {limit}")


def sampling_to_proto(sampling: SamplingParams) -> pb.SamplingParams:
    values = {spec.name: getattr(sampling, spec.name) for spec in fields(sampling)}
    values["logprobs_mode"] = _MODES[sampling.logprobs_mode]
    return pb.SamplingParams(**values)


def sampling_from_proto(message: pb.SamplingParams) -> SamplingParams:
    check_count("logit_bias", message.logit_bias, limits.MAX_LOGIT_BIAS_ENTRIES)
    check_count("stop", message.stop, limits.MAX_STOP_STRINGS)
    check_count("stop_token_ids", message.stop_token_ids, limits.MAX_STOP_TOKEN_IDS)
    values: dict[str, Any] = {"max_tokens": None} | {spec.name: value for spec, value in message.ListFields()}
    values["logprobs_mode"] = _MODE_NAMES.get(message.logprobs_mode, message.logprobs_mode)
    if message.logit_bias:
        values["logit_bias"] = dict(message.logit_bias)
    return SamplingParams(**values)


def request_to_proto(request: Request) -> pb.GenerateRequest:
    return pb.GenerateRequest(
        token_ids=pb.TokenIds(ids=request.prompt_token_ids),
        sampling=sampling_to_proto(request.sampling),
        output_token_ids=[pb.TokenIds(ids=ids) for ids in request.output_token_ids],
        request_id=request.request_id,
        priority=request.priority,
        cache_salt=request.cache_salt,
        timeout_seconds=request.timeout,
    )


def request_fields(message: pb.GenerateRequest) -> dict[str, Any]:
    """The keywords of `Request`, but for the prompt and `stream`."""
    check_count("output_token_ids", message.output_token_ids, limits.MAX_SAMPLES)
    if (count := sum(len(entry.ids) for entry in message.output_token_ids)) > limits.MAX_REPLY_ENTRIES:
        raise InvalidRequest(f"output_token_ids has {count} tokens; the limit is {limits.MAX_REPLY_ENTRIES}")
    return {
        "sampling": sampling_from_proto(message.sampling),
        "output_token_ids": [entry.ids for entry in message.output_token_ids],
        "priority": message.priority,
        "cache_salt": message.cache_salt,
        "timeout": message.timeout_seconds if message.HasField("timeout_seconds") else None,
    } | ({"request_id": message.request_id} if message.request_id else {})


def chat_to_proto(chat: Chat) -> pb.Chat:
    entries = checks.items("messages", chat.messages, limits.MAX_MESSAGES)
    return pb.Chat(
        messages=[_message_to_proto(f"messages[{index}]", entry) for index, entry in enumerate(entries)],
        tools_json="" if chat.tools is None else _to_json("tools", chat.tools),
        add_generation_prompt=checks.flag("add_generation_prompt", chat.add_generation_prompt),
        continue_final_message=checks.flag("continue_final_message", chat.continue_final_message),
        chat_template_kwargs_json=_to_json("chat_template_kwargs", chat.chat_template_kwargs),
    )


def chat_from_proto(chat: pb.Chat) -> Chat:
    check_count("messages", chat.messages, limits.MAX_MESSAGES)
    size = len(chat.tools_json) + len(chat.chat_template_kwargs_json) + sum(len(entry.json) for entry in chat.messages)
    if size > MAX_JSON_CHARS:
        raise InvalidRequest(f"the chat has {size} characters of JSON; the limit is {MAX_JSON_CHARS}")
    prompted = chat.add_generation_prompt if chat.HasField("add_generation_prompt") else not chat.continue_final_message
    return Chat(
        [_message_from_proto(f"messages[{index}]", entry) for index, entry in enumerate(chat.messages)],
        _from_json("tools", chat.tools_json, list),
        prompted,
        chat.continue_final_message,
        _from_json("chat_template_kwargs", chat.chat_template_kwargs_json, dict) or {},
    )


def _message_to_proto(name: str, message: Any) -> pb.ChatMessage:
    if not isinstance(message, Mapping):
        checks.refuse(name, "an object with a role and content", message)
    if list(message) == ["role", "content"] and all(isinstance(value, str) for value in message.values()):
        plain = {key: checks.text(f"{name}.{key}", value, limits.MAX_PROMPT_CHARS) for key, value in message.items()}
        return pb.ChatMessage(**plain)
    return pb.ChatMessage(json=_to_json(name, message))


def _message_from_proto(name: str, message: pb.ChatMessage) -> dict[str, Any]:
    plain = {spec.name: value for spec, value in message.ListFields() if spec.name != "json"}
    rest = _from_json(f"{name}.json", message.json, dict) or {}
    if twice := plain.keys() & rest.keys():
        raise InvalidRequest(f"{name} has its {min(twice)} both as a field and in `json`; give it once")
    return plain | rest


def _to_json(name: str, value: Any) -> str:
    def as_dict(other: Any) -> dict[Any, Any]:
        if not isinstance(other, Mapping):
            raise TypeError(f"{reprlib.repr(other)} is not a JSON value")
        return dict(other)

    try:
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=as_dict)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"{name} cannot be sent as JSON: {error}") from None
    return checks.text(name, text, MAX_JSON_CHARS)


def _from_json(name: str, text: str, kind: type) -> Any:
    if not text:
        return None
    try:
        value = json.loads(text)
    except RecursionError:
        raise InvalidRequest(f"{name} is nested too deeply; the limit is {limits.MAX_NESTING} levels") from None
    except ValueError as error:
        raise InvalidRequest(f"{name} is not valid JSON: {error}") from None
    if not isinstance(value, kind):
        checks.refuse(name, "a JSON list" if kind is list else "a JSON object", value)
    return value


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
    reply.seed, reply.fingerprint = event.seed, event.fingerprint
    reply.usage.completion_tokens += len(event.token_ids)
    reply.usage.cached_tokens = event.num_cached_tokens


def add_logprobs(field: Any, positions: Iterable[TokenLogprobs | None]) -> None:
    for position in positions:
        add = field.add().entries.add
        for token, entry in (position or {}).items():
            add(token_id=token, logprob=entry.logprob, rank=entry.rank, decoded_token=entry.decoded_token)


def events_from_proto(reply: pb.GenerateResponse, with_logprobs: bool) -> Iterator[Event]:
    prompt_logprobs = tuple(_logprobs(position) or None for position in reply.prompt_logprobs) or None
    for output in reply.outputs:
        stop = output.WhichOneof("stop_reason")
        yield Event(
            index=output.index,
            offset=output.offset,
            token_ids=tuple(output.token_ids),
            text=output.text,
            logprobs=tuple(map(_logprobs, output.logprobs)) if with_logprobs else None,
            finish_reason=_FINISH_NAMES.get(output.finish_reason, "stop"),  # a newer server's reason still ends it
            stop_reason=getattr(output, stop) if stop else None,
            prompt_logprobs=prompt_logprobs,
            num_cached_tokens=reply.usage.cached_tokens,
            seed=reply.seed,
            fingerprint=reply.fingerprint,
        )
        prompt_logprobs = None


def _logprobs(position: pb.TokenLogprobs) -> TokenLogprobs:
    return {entry.token_id: Logprob(entry.logprob, entry.rank, entry.decoded_token) for entry in position.entries}


def info_to_proto(info: ModelInfo) -> pb.InfoResponse:
    return pb.InfoResponse(**asdict(info))


def info_from_proto(message: pb.InfoResponse) -> ModelInfo:
    values = {spec.name: getattr(message, spec.name) for spec in fields(ModelInfo)}
    values["eos_token_ids"] = tuple(message.eos_token_ids)
    return ModelInfo(**values)
