"""Reads the body of a new response, all but its input."""

import reprlib
from dataclasses import dataclass
from typing import Any

from jaxserve.api.http import options
from jaxserve.api.http.errors import Refusal
from jaxserve.api.http.fields import Fields, json_object
from jaxserve.api.http.responses.items import Json, unsupported_type
from jaxserve.protocol import Backend, Chat, ModelInfo, Request, SamplingParams, Turn, checks, limits
from jaxserve.protocol.images import images_of
from jaxserve.protocol.sampling import INT32_MAX

LOGPROBS = "message.output_text.logprobs"
INCLUDABLE = (LOGPROBS, "reasoning.encrypted_content")  # the second asks for nothing: reasoning always goes out as text
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
MAX_METADATA = 16
_HINTS = ("service_tier", "prompt_cache_options", "prompt_cache_retention", "client_metadata")
_UNSUPPORTED = {
    "conversation": "use previous_response_id, or start the server with --assistant",
    "prompt": "send the text as instructions or input",
    "moderation": "leave it out",
    "background_options": "leave it out",
    "prompt_logprobs": "use /v1/completions",
}


@dataclass(frozen=True)
class Settings:
    stream: bool
    background: bool
    store: bool
    instructions: str | None
    previous_response_id: str
    tools: list[Json]  # in a chat's form
    turn: Turn
    template_variables: Json
    sampling: SamplingParams
    request_options: Json
    echo: Json  # what the response repeats

    async def request(self, backend: Backend, info: ModelInfo, chat: Chat) -> Request:
        ids, stream = (
            options.fitted(await backend.tokenize(chat), None, self.sampling, info),
            self.stream or self.background,
        )
        return Request(
            ids, self.sampling, stream=stream, turn=self.turn, images=images_of(chat), **self.request_options
        )


def read(fields: Fields, request_id: str) -> Settings:
    stream, background, store = fields.flag("stream"), fields.flag("background"), fields.flag("store", True)
    if background and not store:
        raise fields.refusal("background", "needs store to be true, or nobody could fetch the result")
    instructions = fields.take("instructions", checks.text, limits.MAX_PROMPT_CHARS)
    previous = fields.name("previous_response_id")
    listed = fields.take("tools", checks.items, limits.MAX_MESSAGES, default=())
    tools = [_tool(tool, f"tools[{index}]") for index, tool in enumerate(listed)]
    functions = [{"type": "function", "function": _function(tool)} for tool in tools]
    choice, turn = _turn(fields, functions)
    text_format, shape = _text(fields.inner("text"))
    effort = _reasoning(fields.inner("reasoning"))
    variables = fields.take("chat_template_kwargs", json_object, default={})
    if effort:
        variables = ({"enable_thinking": False} if effort == "none" else {}) | variables | {"reasoning_effort": effort}

    for name, instead in _UNSUPPORTED.items():
        fields.unsupported(name, instead=instead)
    fields.unsupported("n", 1, instead="a response has one sample; use /v1/chat/completions")
    fields.unsupported("truncation", "disabled", instead="shorten the input")
    fields.unsupported("context_management", [], instead="shorten the input")
    fields.ignore(*_HINTS)
    stream_options = fields.inner("stream_options")
    stream_options.ignore("include_obfuscation", "include_usage")
    stream_options.finish()

    most = fields.take("max_output_tokens", checks.integer, 1, INT32_MAX)
    top = fields.take("top_logprobs", checks.integer, 0, limits.MAX_LOGPROBS, default=0)
    logprobs = top if LOGPROBS in fields.take("include", _include, default=()) or top else None
    sampling = options.sampling_params(fields, max_tokens=most, logprobs=logprobs, structured_outputs=shape)
    echo = {
        "background": background,
        "instructions": instructions,
        "max_output_tokens": most,
        "max_tool_calls": fields.take("max_tool_calls", checks.integer, 0, INT32_MAX),  # of built-in tools only
        "metadata": fields.take("metadata", metadata, default={}),
        "parallel_tool_calls": turn.parallel_tool_calls,
        "previous_response_id": previous or None,
        "reasoning": {"effort": effort, "summary": None},
        "temperature": sampling.temperature,
        "text": {"format": text_format},
        "tool_choice": choice,
        "tools": tools,
        "top_logprobs": top,
        "top_p": sampling.top_p,
        "truncation": "disabled",
    }
    echo |= {name: fields.name(name) or None for name in ("user", "safety_identifier", "prompt_cache_key")}
    common = options.generation_options(fields, request_id)
    return Settings(
        stream, background, store, instructions, previous, functions, turn, variables, sampling, common, echo
    )


def _tool(given: Any, path: str) -> Json:
    fields = Fields(given, path)
    if (kind := fields.require("type", checks.text, limits.MAX_NAME_CHARS)) != "function":
        raise unsupported_type(path, kind, ["function"])
    fields.unsupported("function", instead="here name and parameters stand beside type")
    fields.unsupported("defer_loading", False)
    tool = {
        "type": "function",
        "name": fields.require("name", checks.text, limits.MAX_NAME_CHARS),
        "description": fields.take("description", checks.text, limits.MAX_PROMPT_CHARS),
        "parameters": fields.take("parameters", json_object),
        "strict": fields.take("strict", checks.flag),
    }
    fields.finish()
    return tool


def _function(tool: Json) -> Json:
    return {name: value for name, value in tool.items() if name != "type" and value is not None}


def _turn(fields: Fields, functions: list[Json]) -> tuple[str | Json, Turn]:
    """`tool_choice` as the response shows it, and as the engine takes it."""
    parallel, known = fields.flag("parallel_tool_calls", True), {each["function"]["name"] for each in functions}
    if not isinstance(fields.take("tool_choice"), dict):
        mode = fields.one_of("tool_choice", "auto", "none", "required")
        if mode == "required" and not functions:
            raise fields.refusal("tool_choice", "is 'required', but there are no tools")
        return mode, Turn(functions, mode, parallel)
    inner = fields.inner("tool_choice")
    if inner.take("type") != "allowed_tools":
        named = _named(inner, "tool_choice", known, "allowed_tools")
        return named, Turn(functions, {"type": "function", "function": {"name": named["name"]}}, parallel)
    mode, allowed = inner.one_of("mode", "auto", "required"), []
    for index, each in enumerate(inner.require("tools", checks.items, limits.MAX_MESSAGES)):
        allowed.append(_named(Fields(each, path := f"tool_choice.tools[{index}]"), path, known))
    inner.finish()
    if not (names := {each["name"] for each in allowed}):
        raise inner.refusal("tools", "is empty; name a function, or set tool_choice to 'none'")
    callable_ = [each for each in functions if each["function"]["name"] in names]  # the prompt still has them all
    return {"type": "allowed_tools", "mode": mode, "tools": allowed}, Turn(callable_, mode, parallel)


def _named(fields: Fields, path: str, known: set[str], *other_types: str) -> Json:
    if (kind := fields.require("type", checks.text, limits.MAX_NAME_CHARS)) != "function":
        raise unsupported_type(path, kind, ["function", *other_types])
    if (name := fields.require("name", checks.text, limits.MAX_NAME_CHARS)) not in known:
        raise fields.refusal("name", f"is {reprlib.repr(name)}, which is not among tools")
    fields.finish()
    return {"type": "function", "name": name}


def _text(fields: Fields) -> tuple[Json, Json]:
    """`text.format` as the response shows it, and as the fields of structured outputs."""
    inner = fields.inner("format")
    fields.unsupported("verbosity", "medium")
    fields.finish()
    shown: Json = {"type": inner.one_of("type", "text", "json_object", "json_schema")}
    shape: Json = {"json_object": True} if shown["type"] == "json_object" else {}
    if shown["type"] == "json_schema":
        shown["name"] = inner.name("name") or "output"
        shown["description"] = inner.take("description", checks.text, limits.MAX_PROMPT_CHARS)
        shown["strict"] = inner.take("strict", checks.flag)  # every schema is held strictly
        shown["schema"] = shape["json"] = inner.require("schema", json_object)
    inner.finish()
    return shown, shape


def _reasoning(fields: Fields) -> str | None:
    effort = None if fields.take("effort") is None else fields.one_of("effort", *EFFORTS)
    for name in ("summary", "generate_summary"):
        fields.unsupported(name, "auto", instead="a reasoning item has the whole text in its content")
    fields.unsupported("context", "auto", instead="the chat template decides which reasoning it keeps")
    fields.unsupported("mode", "standard")
    fields.finish()
    return effort


def _include(name: str, value: Any) -> tuple[str, ...]:
    for each in (listed := checks.items(name, value, limits.MAX_MESSAGES)):
        if each not in INCLUDABLE:
            message = f"{name} has {reprlib.repr(each)}, which is not supported; use {', '.join(INCLUDABLE)}"
            raise Refusal(message, param=name, code="unsupported_parameter")
    return listed


def metadata(name: str, value: Any) -> Json:
    checks.items(name, json_object(name, value).keys(), MAX_METADATA)
    return {checks.text(f"a key of {name}", k, 64): checks.text(f"a value of {name}", v, 512) for k, v in value.items()}
