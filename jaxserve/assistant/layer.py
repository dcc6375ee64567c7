"""The assistant's part in every route that generates: the tenant's system prompt and policy, and literal text."""

import contextlib
from collections import deque
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from jaxserve.assistant.config import Stage
from jaxserve.assistant.safety.guard import Safety
from jaxserve.assistant.safety.stream import ScreenedSample
from jaxserve.protocol import Backend, Chat, Event, ModelInfo, Request
from jaxserve.protocol.backend import Wrapper
from jaxserve.protocol.events import whole_samples
from jaxserve.protocol.images import is_image

STAGES: dict[str, Stage] = {"assistant": "output", "tool": "tool"}  # by role. Any other's is `input`.
REMEMBERED = 64


@dataclass(frozen=True)
class Prepared(Chat):
    """One that the assistant has built itself, from parts that it has screened."""


class Assisted(Wrapper):
    """A prompt that it has not seen as a chat is decoded and screened as text, so token ids are no way around."""

    def __init__(self, safety: Safety, backend: Backend, info: ModelInfo) -> None:
        super().__init__(backend)
        self._guard, self._system, self._info = safety.guard(), safety.context.profile.system_prompt, info
        self._screened: deque[tuple[int, ...]] = deque(maxlen=REMEMBERED)

    async def tokenize(self, prompt: str | Chat, *, add_special_tokens: bool = True) -> list[int]:
        if not isinstance(prompt, Chat):
            return await self.inner.tokenize(prompt, add_special_tokens=add_special_tokens)
        ids = await self.inner.tokenize(prompt if isinstance(prompt, Prepared) else self._complete(prompt))
        if self._guard.active and not isinstance(prompt, Prepared):
            if len(ids) >= self._info.max_model_len:  # it will be refused or cut, and no model need judge all of it
                return ids
            await self._guard.admit()
            await self._guard.check_values([*(prompt.tools or ()), *prompt.chat_template_kwargs.values()], "input")
            if (messages := [await self._message(each) for each in prompt.messages]) != list(prompt.messages):
                ids = await self.inner.tokenize(self._complete(replace(prompt, messages=messages)))
        self._screened.append(tuple(ids))
        return ids

    def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        if not self._guard.active:
            return self.inner.generate(request)
        return self._guarded(request) if request.stream else whole_samples(self._guarded(request))

    def _complete(self, chat: Chat) -> Chat:
        return replace(chat, messages=with_system(self._system, chat.messages), literal=True)

    async def _message(self, message: Mapping[str, Any]) -> Mapping[str, Any]:
        """The template has accepted it, so it is well formed."""
        guard, stage, changed = self._guard, STAGES.get(message["role"], "input"), dict(message)
        screen = guard.lenient if stage == "tool" else guard.strict

        async def part(given: Any) -> Any:
            if isinstance(given, str):
                return await screen(given, stage)
            return given if is_image(given) else {**given, "text": await screen(given["text"], stage)}

        if isinstance(content := message.get("content"), list | tuple):
            changed["content"] = [await part(each) for each in content]
            texts = [e if isinstance(e, str) else e["text"] for e in changed["content"] if not is_image(e)]
            if len(texts) > 1:
                await guard.check_values(texts, stage)  # what only the parts together spell
        elif content:
            changed["content"] = await part(content)
        others = [value for key, value in message.items() if key not in ("role", "content", "tool_call_id") and value]
        await guard.check_values(others + [message["role"]] * (not message["role"].isalpha()), stage)
        return changed

    async def _guarded(self, request: Request) -> AsyncGenerator[Event, None]:
        guard, resumed = self._guard, [""] * request.sampling.n
        request.check_fits(self._info.vocab_size, self._info.max_model_len)
        if tuple(request.prompt_token_ids) not in self._screened:
            await guard.admit()
            text = await self.inner.detokenize(request.prompt_token_ids)
            if (kept := await guard.strict(text, "input", changeable=request.sampling.prompt_logprobs is None)) != text:
                request = replace(request, prompt_token_ids=await self.inner.tokenize(kept, add_special_tokens=False))
        for index, ids in enumerate(request.output_token_ids):
            text = await self.inner.detokenize(ids, skip_special_tokens=True)
            resumed[index] = await guard.strict(text, "output", changeable=False)
        samples = [ScreenedSample(guard, text) for text in resumed] if guard.actions("output") else []
        if set(guard.actions("output").values()) - {"flag"}:  # the tokens that were not drawn are never checked
            names = ("logprobs", "prompt_logprobs")
            own: dict[str, Any] = {name: 0 for name in names if getattr(request.sampling, name)}
            request = request.amended(sampling=replace(request.sampling, **own))
        async with contextlib.aclosing(self.inner.generate(request.amended(stream=True))) as events:
            async for event in events:
                if not samples:
                    yield event
                elif not (sample := samples[event.index]).ended:
                    for released in await sample.push(event):
                        yield released
                    if not event.finish_reason and all(each.ended for each in samples):
                        return


def with_system(prompt: str, messages: Any) -> Any:
    """In the first message, since templates expect one system message. Malformed messages are left as they are."""
    if not prompt or not isinstance(messages, list | tuple) or not messages or not isinstance(messages[0], Mapping):
        return messages
    first, *rest = messages
    if first.get("role") in ("system", "developer") and isinstance(content := first.get("content"), str | list | tuple):
        return [
            {**first, "content": f"{prompt}\n\n{content}" if isinstance(content, str) else [f"{prompt}\n", *content]},
            *rest,
        ]
    return [{"role": "system", "content": prompt}, *messages]
