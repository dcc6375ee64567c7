"""Scripted models for the assistant: one that says what it is told to, and encoders that go by words."""

import json
import re
import zlib
from dataclasses import replace

import numpy as np

from jaxserve.protocol import Chat, Encoded, Event, MessageDelta, TextPair
from jaxserve.protocol.events import joined
from jaxserve.protocol.turn import ToolCallDelta
from tests.scripted import ENCODER_INFO, INFO, TIMING, ScriptedBackend, ScriptedEncoder


def words(text):
    return re.findall(r"\w+", text.lower())


def calling(*names, **arguments):
    """A reply that calls these tools, each with the same arguments."""
    text = json.dumps(arguments)
    return [ToolCallDelta(index, f"call_{index}", name, text) for index, name in enumerate(names)]


class Talker(ScriptedBackend):
    """Gives its `replies` in turn, and the last one ever after. A token is `piece` characters."""

    def __init__(self, *replies, piece=3, **info):
        super().__init__(info=replace(INFO, **{"model": "talker"} | info))
        self.replies, self.piece = list(replies or ["Fine."]), piece

    @property
    def prompts(self):
        return [bytes(t for t in each.prompt_token_ids if t < 256).decode() for each in self.requests]

    async def tokenize(self, prompt, *, add_special_tokens=True):
        if not isinstance(prompt, Chat):
            return await super().tokenize(prompt, add_special_tokens=add_special_tokens)
        self.chats.append(prompt)
        return list("".join(f"<{m['role']}>{_text(m.get('content'))}" for m in prompt.messages).encode())

    async def _events(self, request):
        reply = self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]
        reply = reply(self.prompts[-1]) if callable(reply) else reply
        if isinstance(reply, str):
            deltas = [MessageDelta(content=reply[at : at + self.piece]) for at in range(0, len(reply), self.piece)]
        elif request.turn.tool_choice == "none":
            deltas = [MessageDelta(content="No more tools.")]
        else:
            deltas = [MessageDelta(tool_calls=(replace(c, id=f"{c.id}_{len(self.requests)}"),)) for c in reply]
        kept = deltas[: request.token_budget(self.model_info.max_model_len)]
        for index in range(request.sampling.n):
            events = []
            for place, delta in enumerate(kept):
                await self._step(request, place, 0)
                ending = None if place < len(kept) - 1 else "stop" if len(kept) == len(deltas) else "length"
                own = {"finish_reason": ending, "message": delta if request.turn else None, "fingerprint": "f00d"}
                own["timing"] = ending and TIMING
                events.append(Event(index=index, offset=place, token_ids=(place % 200,), text=delta.content, **own))
                if request.stream or ending:
                    yield events[-1] if request.stream else joined(events)


def _text(content):
    if isinstance(content, list | tuple):
        return "\n".join(part if isinstance(part, str) else part.get("text", "(image)") for part in content)
    return content or ""


class Reader(ScriptedEncoder):
    """A token is a word. It embeds a bag of words, scores shared ones, and finds a text with `darn` rude."""

    def __init__(self):
        labels = ("fine", "rude", "entailment")
        super().__init__(info=replace(ENCODER_INFO, model="reader", labels=labels, embedding_size=512))

    async def tokenize(self, prompt, *, add_special_tokens=True):
        return [1] * (len(words(prompt)) + 2 * add_special_tokens)

    async def encode(self, request):
        self.encodings.append(request)
        if self.fail_at:
            raise self.fail_at[1]
        rows = [getattr(self, f"_{request.task}")(each) for each in request.inputs]
        return Encoded(np.array(rows, np.float32), (1,) * len(rows), "e4c0")

    def _embed(self, text):
        counts = np.bincount([zlib.crc32(word.encode()) % 512 for word in set(words(text))] or [0], minlength=512)
        return counts / np.linalg.norm(counts)

    def _score(self, pair):
        return [len(set(words(pair.query)) & set(words(pair.document))) - 1.0]

    def _classify(self, given):
        if isinstance(given, TextPair):
            return [0, 0, 0.9 * (words(given.document)[-1] in words(given.query))]
        return [0.1, 0.9, 0] if "darn" in given else [0.9, 0.1, 0]
