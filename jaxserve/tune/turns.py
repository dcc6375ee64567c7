"""Tokenizes a row's texts and chats as the engine would, and finds the tokens that the model should write."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxserve.protocol import Chat, InvalidRequest, checks, limits
from jaxserve.text import Tokenizer
from jaxserve.text.messages import template_variables
from jaxserve.tune.batches import shared_length

ASSISTANT = "assistant"
ROLES = ("system", "developer", "user", ASSISTANT, "tool", "ipython", "function")
SPOKEN = ("content", "tool_calls", "reasoning", "reasoning_content")

Messages = list[Mapping[str, Any]]


class Reply(NamedTuple):
    tokens: list[int]  # with all that precedes it, and what the template puts after it
    start: int
    stop: int


class Turns:
    def __init__(self, tokenizer: Tokenizer, eos_token_ids: Sequence[int], vocab_size: int) -> None:
        self.tokenizer, self.eos_token_ids, self.vocab_size = tokenizer, eos_token_ids, vocab_size

    def text(self, name: str, value: Any, *, end: bool = False) -> list[int]:
        """With `end`, an EOS follows."""
        tokens = self.tokenizer.encode(checks.text(name, value, limits.MAX_PROMPT_CHARS))
        ends = sorted(self.tokenizer.eos_token_ids) or self.eos_token_ids
        if end and ends and not (tokens and tokens[-1] in self.eos_token_ids):
            tokens.append(ends[0])
        checks.within_vocabulary(name, tokens, self.vocab_size)
        return tokens

    def chat(self, row: Mapping[str, Any], messages: Messages, *, open_reply: bool) -> list[int]:
        """The row gives the tools and the template's variables."""
        chat = Chat(messages, row.get("tools"), open_reply, False, row.get("chat_template_kwargs", {}))
        checks.within_vocabulary("the chat", tokens := self.tokenizer.encode_chat(chat), self.vocab_size)
        return tokens

    def completion(self, name: str, prompt: Any, text: Any, *, end: bool = True) -> Reply:
        """The two are tokenized together, so a token that spans both counts as the completion's."""
        before = self.text("prompt", prompt)
        tokens = self.text(name, prompt + checks.text(name, text, limits.MAX_PROMPT_CHARS), end=end)
        if not text or len(tokens) < 2:
            raise InvalidRequest(f"{name} is empty, or nothing precedes it")
        return Reply(tokens, min(max(shared_length(before, tokens), 1), len(tokens) - 1), len(tokens))

    def last_turn(self, row: Mapping[str, Any], messages: Messages) -> Reply:
        """From where the engine would begin to write, up to the token with which it would stop."""
        if all(messages[-1].get(key) is None for key in SPOKEN):
            raise InvalidRequest(f"messages[{len(messages) - 1}] has neither content nor tool_calls to learn")
        before, tokens = self.chat(row, messages[:-1], open_reply=True), self.chat(row, messages, open_reply=False)
        start = shared_length(before, tokens)
        # A template may end a closed chat with a token of its own, or open a reply in another way than it writes one.
        if start < len(before) and start < len(self.chat(row, messages[:-1], open_reply=False)) - 1:
            raise InvalidRequest(
                f"the chat template writes the turns before messages[{len(messages) - 1}] differently once that reply "
                "follows, so the reply cannot be told from its prompt; give another with chat_template"
            )
        if not 0 < start < len(tokens):
            raise InvalidRequest(f"the chat template leaves out messages[{len(messages) - 1}], or all that precedes it")
        ends = [i + 1 for i in range(start, len(tokens)) if tokens[i] in self.eos_token_ids]
        return Reply(tokens, start, ends[-1] if ends else len(tokens))


def messages_of(name: str, value: Any) -> Messages:
    """A role that is misspelt would silently take its turn out of the loss."""
    messages = list(checks.items(name, value, limits.MAX_MESSAGES))
    try:
        template_variables(Chat(messages))
    except InvalidRequest as error:
        raise InvalidRequest(str(error).replace("messages", name, 1)) from None
    for index, message in enumerate(messages):
        if message["role"] not in ROLES:
            checks.refuse(f"{name}[{index}].role", f"one of {', '.join(ROLES)}", message["role"])
    return messages


def reply_chat(name: str, prompt: Any, reply: Any) -> tuple[Messages, int]:
    """The chat, and where the reply starts in it.

    A reply is text, or the messages that follow the prompt, or a whole chat that includes it.
    """
    if not isinstance(reply, str | list | tuple):
        checks.refuse(name, "text or a list of messages", reply)
    own: Messages = [{"role": ASSISTANT, "content": reply}] if isinstance(reply, str) else messages_of(name, reply)
    if own[-1]["role"] != ASSISTANT:
        raise InvalidRequest(f"{name} must end with the assistant's message, but ends with the {own[-1]['role']}'s")
    if prompt is None and own[0]["role"] == ASSISTANT:
        raise InvalidRequest(f"nothing precedes {name}; give a prompt")
    if prompt is None or any(each["role"] == "user" and each.get("content") == prompt for each in own):
        return own, 1
    asked = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else messages_of("prompt", prompt)
    return own if own[: len(asked)] == asked else [*asked, *own], len(asked)


def missing(row: Mapping[str, Any], expected: str) -> InvalidRequest:
    keys = ", ".join(repr(str(key)[:40]) for key in list(row)[:10])
    return InvalidRequest(f"expected {expected}, but the example has {keys or 'no keys'}")
