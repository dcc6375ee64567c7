"""Checks a chat, and rewrites OpenAI's forms of a message as the plain one that templates expect."""

import itertools
import json
import uuid
from collections.abc import Mapping
from typing import Any

from jaxserve.protocol import Chat, InvalidRequest, checks, limits
from jaxserve.protocol.images import is_image, is_remote, source_of

_RESERVED = ("messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template")
_IMAGE = f"image{uuid.uuid4().hex}"  # holds its place while a message is one string


def template_variables(chat: Chat, sees_images: bool = False) -> dict[str, Any]:
    """A fresh copy made of JSON's types alone, so that a template can call no method of the caller's objects."""
    if not isinstance(chat, Chat):
        checks.refuse("chat", "a Chat", chat)
    checks.flag("add_generation_prompt", chat.add_generation_prompt)
    if checks.flag("continue_final_message", chat.continue_final_message) and chat.add_generation_prompt:
        raise InvalidRequest("continue_final_message leaves the last turn open; set add_generation_prompt to false")
    copy = _Copier()
    given = checks.items("messages", chat.messages, limits.MAX_MESSAGES)
    if not given:
        raise InvalidRequest("messages is empty; give at least one message")
    messages = [_message(f"messages[{index}]", message, copy, sees_images) for index, message in enumerate(given)]
    tools = () if chat.tools is None else checks.items("tools", chat.tools, limits.MAX_MESSAGES)
    extra = copy.object("chat_template_kwargs", chat.chat_template_kwargs)
    for name in _RESERVED:
        if name in extra:
            raise InvalidRequest(f"chat_template_kwargs cannot set {name}; leave it out")
    return {
        "documents": None,
        **extra,
        "messages": messages,
        "tools": [copy.object(f"tools[{index}]", tool) for index, tool in enumerate(tools)] or None,
        "add_generation_prompt": chat.add_generation_prompt,
    }


def in_parts(variables: dict[str, Any]) -> dict[str, Any]:
    """With each message as a list of texts and images, which is what a vision model's template reads."""

    def parts(content: str) -> list[dict[str, str]]:
        listed: list[dict[str, str]] = []
        for index, text in enumerate(content.split(_IMAGE)):
            listed += [{"type": "image"}] * bool(index) + [{"type": "text", "text": text}] * bool(text or not content)
        return listed

    return variables | {"messages": [each | {"content": parts(each["content"])} for each in variables["messages"]]}


class _Copier:
    """Copies JSON values against one budget. Every value costs a character, so that empty ones are bounded too."""

    def __init__(self) -> None:
        self._left = limits.MAX_PROMPT_CHARS

    def object(self, name: str, value: Any) -> dict[str, Any]:
        if not isinstance(value, Mapping):
            checks.refuse(name, "an object", value)
        return self._copy(name, value, 1)

    def _copy(self, name: str, value: Any, depth: int) -> Any:
        self._left -= 1 + (len(value) if isinstance(value, str) else 0)
        if self._left < 0:
            raise InvalidRequest(f"the chat passes the limit of {limits.MAX_PROMPT_CHARS} characters at {name}")
        if isinstance(value, str):
            return str.__str__(checks.text(name, value, limits.MAX_PROMPT_CHARS))
        if value is None or type(value) in (bool, int, float):
            return value
        if not isinstance(value, Mapping | list | tuple):
            checks.refuse(f"each value in {name}", "a string, number, boolean, null, list or object", value)
        if depth > limits.MAX_NESTING:
            raise InvalidRequest(f"{name} is nested deeper than the limit of {limits.MAX_NESTING} levels")
        if not isinstance(value, Mapping):
            return [self._copy(name, item, depth + 1) for item in value]
        for key in value:
            if not isinstance(key, str):
                checks.refuse(f"each key in {name}", "a string", key)
        return {self._copy(name, key, depth): self._copy(name, item, depth + 1) for key, item in value.items()}


def _message(name: str, given: Any, copy: _Copier, sees_images: bool) -> dict[str, Any]:
    if sees_images and isinstance(given, Mapping) and isinstance(parts := given.get("content"), list | tuple):
        given = {**given, "content": [_place(f"{name}.content[{i}]", part) for i, part in enumerate(parts)]}
    # Templates test whether a key is there, so a null must look like an absent one.
    message = {key: value for key, value in copy.object(name, given).items() if value is not None}
    role = message.get("role")
    if not isinstance(role, str) or not role:
        checks.refuse(f"{name}.role", "a string such as 'user'", role)
    if "content" not in message and role != "assistant":
        raise InvalidRequest(f"{name} has no content; only an assistant's message can go without")
    message["content"] = _content(f"{name}.content", message.get("content", ""))
    if calls := checks.items(f"{name}.tool_calls", message.pop("tool_calls", ())):
        message["tool_calls"] = [_tool_call(f"{name}.tool_calls[{i}]", call, copy) for i, call in enumerate(calls)]
    return message


def _place(name: str, part: Any) -> Any:
    if is_image(part) and is_remote(source_of(name, part)[0]):
        raise InvalidRequest(f"{name} names an image, and none is fetched from there; send it as a data: URL")
    return _IMAGE if is_image(part) else part


def _content(name: str, content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        checks.refuse(name, "a string or a list of text parts", content)
    texts = []
    for index, part in enumerate(content):
        match part:
            case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
                texts.append(text)
            case {"type": str(kind)} if not kind.endswith("text"):
                raise InvalidRequest(f"{name}[{index}] has type {kind[:40]!r}, but this model takes only text parts")
            case _:
                checks.refuse(f"{name}[{index}]", "like {'type': 'text', 'text': '...'}", part)
    runs = itertools.groupby(texts, _IMAGE.__eq__)
    return "".join(("" if images else "\n").join(run) for images, run in runs)


def _tool_call(name: str, call: Any, copy: _Copier) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        checks.refuse(name, "like {'function': {'name': ..., 'arguments': ...}}", call)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            checks.refuse(f"the arguments of {name}", "a JSON object", arguments)
    if arguments is not function.get("arguments") or not isinstance(arguments, dict):
        function["arguments"] = copy.object(f"the arguments of {name}", arguments)
    return call
