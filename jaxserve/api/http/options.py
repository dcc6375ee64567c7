"""The fields that all generating routes share: OpenAI's sampling fields and vLLM's extra ones."""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any

from jaxserve.api import calls
from jaxserve.api.http.errors import Refusal
from jaxserve.api.http.fields import Fields, json_object
from jaxserve.protocol import InvalidRequest, ModelInfo, SamplingParams, checks, limits
from jaxserve.protocol.sampling import INT32_MAX

# Each route has its own form of these.
_SET_BY_ROUTE = ("max_tokens", "logprobs", "logit_bias", "structured_outputs")
_SAMPLING = [spec.name for spec in dataclasses.fields(SamplingParams) if spec.name not in _SET_BY_ROUTE]
_GUIDED = ("json", "regex", "choice", "grammar")
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "logits_processors": ([],),
    "vllm_xargs": ({},),
}


def sampling_params(fields: Fields, **settings: Any) -> SamplingParams:
    """`settings` are what the route has read itself, such as `max_tokens`. They replace the body's."""
    given = fields.given(*_SAMPLING)
    given["logit_bias"] = fields.take("logit_bias", _logit_bias)
    given["structured_outputs"] = _structured_outputs(fields, settings.pop("structured_outputs", None))
    try:
        sampling = SamplingParams(**given | settings)
    except InvalidRequest as error:
        named = re.match(r"\w*", str(error))
        raise Refusal(str(error), param=named[0] if named and named[0] in given else None) from None
    for name, neutral in _NEUTRAL.items():
        fields.unsupported(name, *neutral)
    fields.unsupported("best_of", sampling.n, instead="ask for n samples with logprobs, and pick one")
    fields.unsupported("spaces_between_special_tokens", False, sampling.skip_special_tokens)
    return sampling


def request_options(fields: Fields, request_id: str) -> dict[str, Any]:
    """Keywords of `Request` and of `EncodeRequest`."""
    fields.ignore("user")
    return {
        "request_id": fields.name("request_id") or request_id,
        "priority": fields.take("priority", checks.integer, -INT32_MAX, INT32_MAX, default=0),
        "timeout": fields.take("timeout", checks.number, 0, math.inf),
    }


def generation_options(fields: Fields, request_id: str) -> dict[str, Any]:
    """Keywords of `Request`."""
    if user := end_user(fields):
        calls.name_user(user)
    return request_options(fields, request_id) | {name: fields.name(name) for name in ("cache_salt", "idempotency_key")}


def end_user(fields: Fields) -> str:
    named = fields.take("safety_identifier") or fields.take("user")
    return named[: limits.MAX_NAME_CHARS] if isinstance(named, str) else ""


def prompts(name: str, value: Any, most: int) -> Sequence[str | list[int]]:
    """A text, a list of ids, or a list of either. The ids themselves are checked later."""
    if isinstance(value, str) or (isinstance(value, list) and value and not isinstance(value[0], str | list)):
        return [value]
    if not isinstance(value, list) or not value:
        checks.refuse(name, "a string, a list of token ids, or a list of those", value)
    for index, prompt in enumerate(checks.items(name, value, most)):
        if not isinstance(prompt, str | list):
            checks.refuse(f"{name}[{index}]", "a string or a list of token ids", prompt)
    return value


def truncation(fields: Fields) -> int | None:
    if (keep := fields.take("truncate_prompt_tokens", checks.integer, -1, INT32_MAX)) == 0:
        raise fields.refusal("truncate_prompt_tokens", "must be at least 1, or -1 for as many as fit")
    return keep


def fitted(ids: Sequence[int], keep: int | None, sampling: SamplingParams, info: ModelInfo) -> Sequence[int]:
    """The last `keep` ids of a prompt, known to leave room for output."""
    if keep == -1 and (keep := info.max_model_len - (sampling.max_tokens or 1)) < 1:
        raise Refusal(
            f"truncate_prompt_tokens=-1 would keep none of the prompt: max_tokens={sampling.max_tokens} takes the "
            f"whole context of {info.max_model_len} tokens; lower it",
            param="truncate_prompt_tokens",
        )
    if keep is not None:
        ids = ids[-keep:]
    if len(ids) >= info.max_model_len:  # clients look for this code and these words, to shorten a conversation
        raise Refusal(
            f"the prompt has {len(ids)} tokens, and this model's maximum context length is {info.max_model_len} "
            f"tokens, output included; shorten it to at most {info.max_model_len - 1}",
            code="context_length_exceeded",
        )
    return ids


def _logit_bias(name: str, value: Any) -> dict[int, Any]:
    if not isinstance(value, dict):
        checks.refuse(name, "an object from token id to bias", value)
    for key in checks.items(name, value.keys(), limits.MAX_LOGIT_BIAS_ENTRIES):
        if not re.fullmatch(r"[0-9]{1,10}", key):
            checks.refuse(f"each key of {name}", "a token id", key)
    return {int(key): bias for key, bias in value.items()}


def _structured_outputs(fields: Fields, own: Any) -> Any:
    """One shape, from whichever of the three ways it was given. Options for whitespace can come by another."""
    fields.ignore("guided_decoding_backend")
    guided = fields.given(*(f"guided_{name}" for name in (*_GUIDED, "whitespace_pattern")))
    sources = {name: {name.removeprefix("guided_"): value} for name, value in guided.items()}
    sources["response_format"] = _response_format(fields.inner("response_format"))
    sources["structured_outputs"] = fields.take("structured_outputs", _set_entries, default={})
    sources["text.format"] = own or {}
    shapes = [name for name, source in sources.items() if source.keys() & {*_GUIDED, "json_object"}]
    if len(shapes) > 1:
        raise fields.refusal(shapes[0], f"and {shapes[1]} both give the output's shape; keep one")
    return {key: value for source in sources.values() for key, value in source.items()} or None


def _set_entries(name: str, value: Any) -> dict[str, Any]:
    return {key: item for key, item in json_object(name, value).items() if item is not None and item is not False}


def _response_format(fields: Fields) -> dict[str, Any]:
    kind, shape = fields.one_of("type", "text", "json_object", "json_schema"), {}
    if kind == "json_object":
        shape = {"json_object": True}
    elif kind == "json_schema":
        inner = fields.inner("json_schema")
        inner.ignore("name", "description", "strict")  # every schema is held strictly
        shape = {"json": inner.require("schema")}
        inner.finish()
    fields.finish()
    return shape
