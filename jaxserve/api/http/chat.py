"""/v1/chat/completions: messages in, an assistant's turn out."""

import asyncio
from dataclasses import replace
from functools import partial

from jaxserve.api.gate import Gate
from jaxserve.api.http import options
from jaxserve.api.http.answer import Answer, Delivery, Json
from jaxserve.api.http.fields import Fields, json_object
from jaxserve.api.http.logprobs import chat_logprobs, vllm_logprobs
from jaxserve.api.long_prompts import in_turn
from jaxserve.protocol import Chat, Event, Message, MessageDelta, Request, ToolCallDelta, Turn, checks, limits
from jaxserve.protocol.images import images_of
from jaxserve.protocol.sampling import INT32_MAX

_BOOKKEEPING = ("metadata", "store", "service_tier", "safety_identifier", "prediction")
_CACHE_HINTS = ("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention")


async def prepare(gate: Gate, body: Json, request_id: str, size: int) -> Answer:
    """`size` is the body's, in bytes."""
    fields = Fields(body)
    backend, info = await gate.find(fields.name("model"), "generate")
    chat, delivery, keep = read_chat(fields), Delivery.read(fields), options.truncation(fields)
    older, newer = (fields.take(name, checks.integer, 1, INT32_MAX) for name in ("max_tokens", "max_completion_tokens"))
    sampling = options.sampling_params(fields, max_tokens=newer or older, logprobs=_top_logprobs(fields))
    common = options.generation_options(fields, request_id)
    choice, parallel = fields.take("tool_choice", default="auto"), fields.flag("parallel_tool_calls", True)
    with_reasoning = fields.flag("include_reasoning", True)
    fields.ignore(*_BOOKKEEPING, *_CACHE_HINTS)
    fields.unsupported("functions", [], instead="use tools")
    fields.unsupported("function_call", "none", instead="use tool_choice")
    fields.unsupported("modalities", ["text"], instead="this server writes only text")
    fields.unsupported("verbosity", "medium")
    fields.unsupported("echo", False)
    for name in ("audio", "web_search_options", "moderation"):
        fields.unsupported(name)
    fields.finish()
    chat = await gate.fetch_images(chat)

    async def read() -> Request:
        check = partial(Turn, chat.tools or (), choice, parallel)
        turn = await asyncio.to_thread(check) if chat.tools else check()
        ids = options.fitted(await backend.tokenize(chat), keep, sampling, info)
        return Request(ids, sampling, stream=delivery.stream, turn=turn, images=images_of(chat), **common)

    request = await in_turn(size, read)
    return Answer(backend, info, [request], _ChatForm(request, delivery, with_reasoning), delivery)


def read_chat(fields: Fields) -> Chat:
    """The fields that decide a chat's prompt. The messages themselves are checked when they are rendered."""
    variables = fields.take("chat_template_kwargs", json_object, default={})
    variables = variables | fields.given("documents", "reasoning_effort")
    if fields.take("reasoning_effort", checks.text, limits.MAX_NAME_CHARS) == "none":
        variables.setdefault("enable_thinking", False)
    continuing = fields.flag("continue_final_message")
    fields.unsupported("chat_template", instead="start the server with --chat-template")
    fields.unsupported("add_special_tokens", False, instead="a chat gets the special tokens that its template writes")
    return Chat(
        fields.require("messages", checks.items, limits.MAX_MESSAGES),
        tools=fields.take("tools", checks.items, limits.MAX_MESSAGES) or None,
        add_generation_prompt=fields.flag("add_generation_prompt", not continuing),
        continue_final_message=continuing,
        chat_template_kwargs=variables,
    )


def _top_logprobs(fields: Fields) -> int | None:
    top = fields.take("top_logprobs", checks.integer, 0, limits.MAX_LOGPROBS, default=0)
    if fields.flag("logprobs"):
        return top
    if top:
        raise fields.refusal("top_logprobs", "needs logprobs to be true")
    return None


class _ChatForm:
    id_prefix = "chatcmpl"
    reply_object, chunk_object = "chat.completion", "chat.completion.chunk"
    counts_output = True

    def __init__(self, request: Request, delivery: Delivery, with_reasoning: bool) -> None:
        self._request, self._delivery, self._with_reasoning = request, delivery, with_reasoning
        self._begun: set[int] = set()  # samples
        self._calling: set[int] = set()

    def choice(self, prompt: int, event: Event) -> Json:
        part = event.message or MessageDelta(content=event.text)
        if part.tool_calls:
            self._calling.add(event.index)
        key, value = ("delta", self._delta(event.index, part)) if self._delivery.stream else ("message", _message(part))
        if part.reasoning and self._with_reasoning:
            value["reasoning"] = value["reasoning_content"] = part.reasoning  # vLLM's name, and its older one
        called = event.finish_reason == "stop" and event.stop_reason is None and event.index in self._calling
        choice: Json = {key: value, "logprobs": None, "finish_reason": "tool_calls" if called else event.finish_reason}
        if event.finish_reason:
            choice["stop_reason"] = event.stop_reason
        if event.logprobs is not None:
            top = self._request.sampling.logprobs or 0
            choice["logprobs"] = {"content": chat_logprobs(event.logprobs, top, self._delivery.tokens_as_ids)}
        return choice

    def extras(self, event: Event) -> Json:
        ids = (event.origin and event.origin.prompt_token_ids) or self._request.prompt_token_ids
        extras: Json = {"prompt_token_ids": ids} if self._delivery.token_ids else {}
        if event.prompt_logprobs is not None:
            extras["prompt_logprobs"] = vllm_logprobs(event.prompt_logprobs)
        return extras

    def _delta(self, sample: int, part: MessageDelta) -> Json:
        delta: Json = {} if sample in self._begun else {"role": "assistant", "content": ""}
        self._begun.add(sample)
        if part.content:
            delta["content"] = part.content
        if part.tool_calls:  # one entry per call: OpenAI's client would take two in its first chunk for two calls
            delta["tool_calls"] = [_call_delta(call) for call in MessageDelta.join([part]).tool_calls]
        return delta


def _call_delta(part: ToolCallDelta) -> Json:
    if not part.name:
        return {"index": part.index, "function": {"arguments": part.arguments}}
    function = {"name": part.name, "arguments": part.arguments}
    return {"index": part.index, "id": part.id, "type": "function", "function": function}


def _message(whole: MessageDelta) -> Json:
    turn = Message()
    turn.add(replace(whole, reasoning=""))
    return turn.to_dict() | ({"content": None} if turn.tool_calls and not turn.content else {})
