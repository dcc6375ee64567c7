"""Chats and turns as protobuf messages, and back."""

from collections.abc import Mapping
from typing import Any

from jaxserve.api.grpc import inference_pb2 as pb
from jaxserve.api.grpc.wire import MAX_JSON_CHARS, check_count, from_json, optional, to_json
from jaxserve.protocol import Chat, InvalidRequest, MessageDelta, ToolCallDelta, Turn, checks, limits


def chat_to_proto(chat: Chat) -> pb.Chat:
    entries = checks.items("messages", chat.messages, limits.MAX_MESSAGES)
    return pb.Chat(
        messages=[_message_to_proto(f"messages[{index}]", entry) for index, entry in enumerate(entries)],
        tools_json="" if chat.tools is None else to_json("tools", chat.tools),
        add_generation_prompt=checks.flag("add_generation_prompt", chat.add_generation_prompt),
        continue_final_message=checks.flag("continue_final_message", chat.continue_final_message),
        chat_template_kwargs_json=to_json("chat_template_kwargs", chat.chat_template_kwargs),
        literal=checks.flag("literal", chat.literal),
    )


def chat_from_proto(chat: pb.Chat) -> Chat:
    check_count("messages", chat.messages, limits.MAX_MESSAGES)
    size = len(chat.tools_json) + len(chat.chat_template_kwargs_json) + sum(len(entry.json) for entry in chat.messages)
    if size > MAX_JSON_CHARS:
        raise InvalidRequest(f"the chat has {size} characters of JSON; the limit is {MAX_JSON_CHARS}")
    prompted = optional(chat, "add_generation_prompt", not chat.continue_final_message)
    return Chat(
        [_message_from_proto(f"messages[{index}]", entry) for index, entry in enumerate(chat.messages)],
        from_json("tools", chat.tools_json, list),
        prompted,
        chat.continue_final_message,
        from_json("chat_template_kwargs", chat.chat_template_kwargs_json, dict) or {},
        chat.literal,
    )


def _message_to_proto(name: str, message: Any) -> pb.ChatMessage:
    if not isinstance(message, Mapping):
        checks.refuse(name, "an object with a role and content", message)
    if list(message) == ["role", "content"] and all(isinstance(value, str) for value in message.values()):
        plain = {key: checks.text(f"{name}.{key}", value, limits.MAX_PROMPT_CHARS) for key, value in message.items()}
        return pb.ChatMessage(**plain)
    return pb.ChatMessage(json=to_json(name, message))


def _message_from_proto(name: str, message: pb.ChatMessage) -> dict[str, Any]:
    plain = {spec.name: value for spec, value in message.ListFields() if spec.name != "json"}
    rest = from_json(f"{name}.json", message.json, dict) or {}
    if twice := plain.keys() & rest.keys():
        raise InvalidRequest(f"{name} has its {min(twice)} both as a field and in `json`; give it once")
    return plain | rest


def turn_to_proto(turn: Turn) -> pb.Turn:
    message = pb.Turn(tools_json=to_json("tools", turn.tools), parallel_tool_calls=turn.parallel_tool_calls)
    if isinstance(turn.tool_choice, str):
        message.tool_choice = checks.text("tool_choice", turn.tool_choice, limits.MAX_NAME_CHARS)
    else:
        message.tool_choice_json = to_json("tool_choice", turn.tool_choice)
    return message


def turn_from_proto(turn: pb.Turn, chat: pb.Chat) -> Turn:
    """The tools are the chat's, unless the turn has its own."""
    choice: Any = optional(turn, "tool_choice", "auto")
    if turn.HasField("tool_name"):
        choice = {"type": "function", "function": {"name": turn.tool_name}}
    elif turn.HasField("tool_choice_json"):
        choice = from_json("tool_choice_json", turn.tool_choice_json or "null", dict)
    tools = from_json("tools", turn.tools_json or chat.tools_json, list)
    return Turn(tools or (), choice, optional(turn, "parallel_tool_calls", True))


def delta_to_proto(delta: MessageDelta) -> pb.MessageDelta:
    message = pb.MessageDelta(reasoning=delta.reasoning, content=delta.content)
    for call in delta.tool_calls:
        message.tool_calls.add(index=call.index, id=call.id, name=call.name, arguments=call.arguments)
    return message


def delta_from_proto(delta: pb.MessageDelta) -> MessageDelta:
    calls = tuple(ToolCallDelta(call.index, call.id, call.name, call.arguments) for call in delta.tool_calls[:])
    return MessageDelta(delta.reasoning, delta.content, calls)
