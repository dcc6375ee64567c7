"""A conversation as the Responses API's items, and those as a chat's messages."""

import re
import reprlib
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jaxserve.api.http.errors import Refusal
from jaxserve.api.http.fields import Fields
from jaxserve.protocol import checks, limits
from jaxserve.protocol.images import DETAILS

Json = dict[str, Any]
Reader = Callable[[Fields, str], Json]  # of an item's or a part's own fields. It is told the path.

PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "function_call_output": "fco"}
PREFIXES |= {"file_search_call": "fs", "web_search_call": "ws", "code_interpreter_call": "ci", "mcp_call": "mcp"}
_OUTPUT_ID = re.compile(r"[a-z]+_([0-9a-f]{48})_[0-9]+")


def new_response_id() -> str:
    """Whoever has it can read the response, so it is random and stays out of logs."""
    return f"resp_{secrets.token_hex(24)}"


def output_id(kind: str, response_id: str, index: int) -> str:
    """It names its response, so that a reference to it needs no index of its own."""
    return f"{PREFIXES[kind]}_{response_id.removeprefix('resp_')}_{index}"


def response_of(item_id: str) -> str:
    return f"resp_{match[1]}" if (match := _OUTPUT_ID.fullmatch(item_id)) else ""


def read(given: Any, readers: Mapping[str, Reader]) -> list[Json]:
    """`input` as items in the form that the API returns them. References are left for the caller to look up."""
    if isinstance(given, str):
        given = [{"role": "user", "content": given}]
    if not isinstance(given, list):
        raise Refusal(f"input must be a string or a list of items, got {reprlib.repr(given)}", param="input")
    listed = checks.items("input", given, limits.MAX_MESSAGES)
    return [_item(item, f"input[{index}]", readers) for index, item in enumerate(listed)]


def _item(given: Any, path: str, readers: Mapping[str, Reader]) -> Json:
    fields = Fields(given, path)
    kind = fields.take("type", _text, default="message" if "role" in given or "id" not in given else "item_reference")
    if kind == "item_reference":
        item = {"id": fields.require("id", _name)}
    elif kind in readers:
        item = {"id": fields.name("id") or f"{PREFIXES[kind]}_{secrets.token_hex(16)}"}
        item["status"] = fields.one_of("status", "completed", "incomplete", "in_progress", "failed")
        item |= readers[kind](fields, path)
    else:
        raise unsupported_type(path, kind, [*readers, "item_reference"])
    fields.finish()
    return {"type": kind} | item


def image(fields: Fields, path: str) -> Json:
    url = fields.require("image_url", checks.text, 2 * limits.MAX_IMAGE_BYTES)
    return {"image_url": url, "detail": fields.one_of("detail", *DETAILS)}


def message(fields: Fields, path: str, others: Mapping[str, Reader] = {"input_image": image}) -> Json:
    """`others` read the parts that are not text."""
    fields.require("role")
    fields.ignore("phase")
    role = fields.one_of("role", "user", "assistant", "system", "developer")
    kinds = "input_text", "output_text", "text", "refusal"
    parts = _texts(fields.require("content"), f"{path}.content", *kinds, **{} if role == "assistant" else others)
    kind = {"type": "output_text", "annotations": []} if role == "assistant" else {"type": "input_text"}
    return {"role": role, "content": [kind | {"text": part} if isinstance(part, str) else part for part in parts]}


def _reasoning(fields: Fields, path: str) -> Json:
    content = _texts(fields.take("content", default=[]), f"{path}.content", "reasoning_text")
    summary = _texts(fields.take("summary", default=[]), f"{path}.summary", "summary_text")
    if fields.take("encrypted_content") and not content:
        raise fields.refusal("encrypted_content", "can be read only by the server that wrote it; leave the item out")
    return {
        "content": [{"type": "reasoning_text", "text": text} for text in content],
        "summary": [{"type": "summary_text", "text": text} for text in summary],
    }


def _call(fields: Fields, path: str) -> Json:
    fields.ignore("parsed_arguments")  # added by OpenAI's client
    names = {name: fields.require(name, _name) for name in ("call_id", "name")}
    return names | {"arguments": fields.require("arguments", _text)}


def _call_output(fields: Fields, path: str) -> Json:
    fields.ignore("name")
    output = "\n".join(_texts(fields.require("output"), f"{path}.output", "input_text", "output_text", "text"))
    return {"call_id": fields.require("call_id", _name), "output": output}


READERS: dict[str, Reader] = {
    "message": message,
    "reasoning": _reasoning,
    "function_call": _call,
    "function_call_output": _call_output,
}


def _texts(given: Any, path: str, *kinds: str, **others: Reader) -> list[Any]:
    if isinstance(given, str):
        return [_text(path, given)]
    if not isinstance(given, list):
        raise Refusal(f"{path} must be a string or a list of parts, got {reprlib.repr(given)}", param=path)
    texts: list[Any] = []
    for index, part in enumerate(given):
        fields = Fields(part, f"{path}[{index}]")
        if (kind := fields.require("type", _text)) in others:
            texts.append({"type": kind} | others[kind](fields, f"{path}[{index}]"))
        elif kind in kinds:
            texts.append(fields.require("refusal" if kind == "refusal" else "text", _text))
        else:
            raise unsupported_type(f"{path}[{index}]", kind, [*kinds, *others])
        fields.ignore("annotations", "logprobs", "parsed", "prompt_cache_breakpoint")
        fields.finish()
    return texts


def unsupported_type(path: str, kind: str, kinds: Iterable[str]) -> Refusal:
    told = f"{path} has the type {reprlib.repr(kind)}, which is not supported; use {', '.join(kinds)}"
    return Refusal(told, param=f"{path}.type", code="unsupported_parameter")


def _text(name: str, value: Any) -> str:
    return checks.text(name, value, limits.MAX_PROMPT_CHARS)


def _name(name: str, value: Any) -> str:
    return checks.text(name, value, limits.MAX_NAME_CHARS)


def as_input(item: Json) -> Json:
    """An output item without log-probabilities, which every later turn would store again."""
    if item["type"] != "message":
        return item
    return item | {"content": [part | {"logprobs": []} for part in item["content"]]}


def messages(instructions: str | None, items: Sequence[Json]) -> list[Json]:
    """An assistant's reasoning, text and calls are items of their own, but one message of a chat."""
    chat: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    called: set[str] = set()

    def turn(*unless: str) -> Json:
        """The assistant's open message, or a new one if that has a part which would come later."""
        if not chat or chat[-1]["role"] != "assistant" or any(key in chat[-1] for key in unless):
            chat.append({"role": "assistant"})
        return chat[-1]

    for item in items:
        match item:
            case {"type": "reasoning"}:
                turn("reasoning", "content", "tool_calls")["reasoning"] = _joined(item["content"] or item["summary"])
            case {"type": "message", "role": "assistant"}:
                turn("content")["content"] = _joined(item["content"])
            case {"type": "message", "content": parts} if any("text" not in part for part in parts):
                chat.append({"role": item["role"], "content": parts})
            case {"role": "system" | "developer"} if instructions and len(chat) == 1:  # templates expect only one
                chat[0]["content"] += "\n\n" + _joined(item["content"])
            case {"type": "message"}:
                chat.append({"role": item["role"], "content": _joined(item["content"])})
            case {"type": "function_call"} if item["status"] != "incomplete":  # else its arguments are not JSON
                function = {"name": item["name"], "arguments": item["arguments"]}
                call = {"id": item["call_id"], "type": "function", "function": function}
                turn().setdefault("tool_calls", []).append(call)
                called.add(item["call_id"])
            case {"type": "function_call_output", "call_id": call_id}:
                if call_id not in called:
                    raise Refusal(
                        f"input has an output for call_id {reprlib.repr(call_id)}, but no finished function_call with "
                        "that id before it; add the call, or give previous_response_id",
                        param="input",
                    )
                chat.append({"role": "tool", "tool_call_id": call_id, "content": item["output"]})
    if not chat:
        raise Refusal("input is empty; give a string, or at least one message", param="input")
    return chat


def _joined(parts: Sequence[Json]) -> str:
    return "\n".join(part["text"] for part in parts)
