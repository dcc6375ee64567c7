"""The forms in which a caller gives prompts, and how each becomes a checked `Request`."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jaxserve.protocol import checks, limits
from jaxserve.protocol.backend import Backend, Chat, ModelInfo
from jaxserve.protocol.errors import InvalidRequest
from jaxserve.protocol.images import images_of, inlined
from jaxserve.protocol.live import LoRARequest
from jaxserve.protocol.request import Request
from jaxserve.protocol.sampling import SamplingParams
from jaxserve.protocol.turn import AUTO_OR_NONE, Turn


@dataclass(frozen=True)
class Conversation:
    """A chat, and the turn that is to follow it."""

    chat: Chat
    turn: Turn


Prompt = str | Mapping[str, Any] | Chat | Conversation
Messages = Sequence[Mapping[str, Any]]

_KEYS = {"prompt", "prompt_token_ids", "cache_salt"}
_FORMS = 'a string, {"prompt": text} or {"prompt_token_ids": ids}'


@dataclass(frozen=True)
class Draft:
    """A request as its caller gave it: not yet tokenized or checked."""

    prompt: Any
    sampling: Any = None
    priority: Any = 0
    cache_salt: Any = None
    request_id: Any = None
    output_token_ids: Any = ()
    lora_request: Any = None

    async def prepare(self, backend: Backend, info: ModelInfo, *, stream: bool) -> tuple[Request, str | None]:
        """The request, known to fit the model, and its prompt's text if it was given as text."""
        given = {"prompt": self.prompt} if isinstance(self.prompt, str) else self.prompt
        text, salt, turn, chat = None, self.cache_salt, None, None
        ids: Any
        if isinstance(given, Chat):
            given = Conversation(given, _turn(given.tools))
        if isinstance(given, Conversation):
            ids, turn = await backend.tokenize(chat := inlined(given.chat)), given.turn
        elif isinstance(given, Mapping) and "role" in given:
            raise InvalidRequest("the prompt is a chat message; pass a list of messages to chat()")
        elif isinstance(given, Mapping) and given.keys() <= _KEYS and given.keys() - {"cache_salt"}:
            salt = given.get("cache_salt", salt)
            if "prompt" in given:
                text = checks.text("the prompt", given["prompt"], limits.MAX_PROMPT_CHARS)
            ids = given["prompt_token_ids"] if "prompt_token_ids" in given else await backend.tokenize(given["prompt"])
        else:
            checks.refuse("a prompt", _FORMS, given)
        request = Request(
            ids,
            SamplingParams() if self.sampling is None else self.sampling,
            self.output_token_ids,
            priority=self.priority,
            cache_salt="" if salt is None else salt,
            stream=stream,
            turn=turn,
            images=images_of(chat) if chat else (),
            adapter="" if self.lora_request is None else await _adapter(backend, self.lora_request),
        )
        if self.request_id is not None:
            request = replace(request, request_id=self.request_id)
        request.check_fits(info.vocab_size, info.max_model_len)
        return request, text


def drafts(
    prompts: Any, sampling_params: Any, priority: Any, cache_salt: Any, request_id: Any = None, lora_request: Any = None
) -> list[Draft]:
    """One prompt or many, each with its settings. A setting is one value for all, or a list with one each."""
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        prompts = [prompts]
    prompts = checks.items("prompts", prompts)
    settings = {"sampling_params": sampling_params, "priority": priority, "cache_salt": cache_salt}
    columns = [_one_each(name, value, len(prompts)) for name, value in settings.items()]
    rows = zip(_one_each("lora_request", lora_request, len(prompts)), prompts, *columns, strict=True)
    return [Draft(*row, request_id=request_id, lora_request=lora) for lora, *row in rows]  # type: ignore[misc]


def chats(
    messages: Any,
    *,
    tools: Any = None,
    tool_choice: Any = None,
    parallel_tool_calls: Any = True,
    add_generation_prompt: Any = None,
    continue_final_message: Any = False,
    chat_template_kwargs: Any = None,
) -> list[Conversation]:
    """One conversation or a list of them."""
    entries = checks.items("messages", messages)
    conversations = entries if entries and isinstance(entries[0], list | tuple) else [entries]
    tools = None if tools is None else checks.items("tools", tools)
    turn = _turn(tools, tool_choice, parallel_tool_calls)
    opens = not continue_final_message if add_generation_prompt is None else add_generation_prompt
    variables = {} if chat_template_kwargs is None else chat_template_kwargs
    return [Conversation(Chat(each, tools, opens, continue_final_message, variables), turn) for each in conversations]


def conversation(messages: Any, **options: Any) -> Conversation:
    """Exactly one. `options` are the keywords of `chats`."""
    listed = isinstance(messages, list | tuple)
    (found,) = chats(single(messages).messages if listed else (), **options)
    if not listed:
        raise InvalidRequest(f"{next(iter(options))} needs a prompt that is a list of messages")
    return found


def single(prompt: Any) -> Any:
    """Where only one prompt is taken, a list can only be a conversation."""
    if isinstance(prompt, list | tuple):
        if not all(isinstance(message, Mapping) for message in prompt):
            checks.refuse("the prompt", f"a list of messages, {_FORMS}", prompt)
        return Chat(prompt)
    return prompt


def resumed(output_token_ids: Any) -> Sequence[Any]:
    """One list per sample. The only sample's ids can also be given bare."""
    entries = () if output_token_ids is None else checks.items("output_token_ids", output_token_ids)
    return [entries] if entries and not isinstance(entries[0], Iterable) else entries


async def _adapter(backend: Any, given: Any) -> str:
    if not isinstance(given, LoRARequest):
        return checks.text("lora_request", given, limits.MAX_NAME_CHARS)
    loads = given.lora_path and hasattr(backend, "load_adapter")
    if loads and all(each.name != given.lora_name for each in backend.adapters()):
        await asyncio.to_thread(backend.load_adapter, given.lora_name, given.lora_path)
    return given.lora_name


def _turn(tools: Any, choice: Any = None, parallel: Any = True) -> Turn:
    default = AUTO_OR_NONE if tools else "auto"
    return Turn(tools or (), default if choice is None else choice, parallel)


def _one_each(name: str, value: Any, count: int) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise InvalidRequest(f"{name} has {len(value)} entries for {count} prompts; give one, or one per prompt")
    return value
