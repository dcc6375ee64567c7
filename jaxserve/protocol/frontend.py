"""The calls that users make, written once over any `Backend`. `LLM`, `Client` and their async forms inherit them."""

import asyncio
import contextlib
import math
from collections.abc import AsyncGenerator, Coroutine, Generator, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

from tqdm import tqdm

from jaxserve.protocol import blocking, checks, limits
from jaxserve.protocol.backend import Backend, Chat, ModelInfo, TokenizerInfo
from jaxserve.protocol.errors import InvalidRequest, Unavailable
from jaxserve.protocol.events import Event
from jaxserve.protocol.images import inlined
from jaxserve.protocol.live import LoRARequest
from jaxserve.protocol.outputs import RequestOutput, add_event, empty_output, snapshot
from jaxserve.protocol.pooling import AsyncPooling, Pooling
from jaxserve.protocol.prompts import Draft, Messages, Prompt, chats, conversation, drafts, resumed, single
from jaxserve.protocol.request import Request
from jaxserve.protocol.sampling import SamplingParams
from jaxserve.protocol.window import complete_all, within

Sampling = SamplingParams | Sequence[SamplingParams] | None
LoRA = str | LoRARequest | None


class Generation(Coroutine[Any, Any, list[RequestOutput]]):
    """An async `generate` or `chat` that has not started.

    Awaiting it gives what the blocking call returns. `async for` over a single prompt gives its `RequestOutput` so far
    after each event, as vLLM's `AsyncLLM.generate` does. It is a coroutine, so `asyncio.create_task` takes it.
    """

    def __init__(self, frontend: "AsyncFrontend", drafts: list[Draft], timeout: float | None, use_tqdm: bool) -> None:
        self._frontend, self._drafts, self._timeout, self._use_tqdm = frontend, drafts, _seconds(timeout), use_tqdm

    async def __aiter__(self) -> AsyncGenerator[RequestOutput, None]:
        if len(self._drafts) != 1:
            raise InvalidRequest(f"`async for` takes one prompt, got {len(self._drafts)}; await the call instead")
        request, text = await _prepare(self._frontend.backend, self._drafts[0], self._timeout)
        output = empty_output(request, text)
        async with contextlib.aclosing(self._frontend.backend.generate(request)) as events:
            async for event in events:
                add_event(output, event)
                yield snapshot(output)

    async def _all(self) -> list[RequestOutput]:
        backend, count = self._frontend.backend, len(self._drafts)
        if not self._use_tqdm or count < 2:
            return await complete_all(backend, self._drafts, self._timeout, lambda: None)
        with tqdm(total=count, unit="prompt", delay=1, disable=None) as bar:  # disable=None: only on a terminal
            return await complete_all(backend, self._drafts, self._timeout, bar.update)

    @cached_property
    def _coroutine(self) -> Coroutine[Any, Any, list[RequestOutput]]:
        return self._all()

    def __await__(self) -> Generator[Any, Any, list[RequestOutput]]:
        return self._coroutine.__await__()

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:  # type: ignore[override]
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()


class AsyncFrontend(AsyncPooling):
    """`Frontend`'s calls for asyncio. Cancelling a task, or closing a stream, cancels its requests."""

    def __init__(self, backend: Backend) -> None:
        self._backend: Backend | None = backend

    @property
    def backend(self) -> Backend:
        if self._backend is None:
            raise Unavailable("this object has been closed; make a new one")
        return self._backend

    def generate(
        self,
        prompt: Prompt | Iterable[Prompt],
        sampling_params: Sampling = None,
        request_id: str | None = None,
        *,
        priority: int | Sequence[int] = 0,
        cache_salt: str | Sequence[str] | None = None,
        timeout: float | None = None,
        use_tqdm: bool = False,
        lora_request: LoRA | Sequence[LoRA] = None,
    ) -> Generation:
        """`await` it for a list of results, or `async for` over it for one prompt's growing result."""
        each = drafts(prompt, sampling_params, priority, cache_salt, request_id, lora_request)
        return Generation(self, each, timeout, use_tqdm)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Sampling = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Generation:
        """`generate` on one conversation or a list of them. `options` are its keywords."""
        if "chat_template" in options:
            raise InvalidRequest("chat_template is a setting of the engine; give it to LLM(...) or to the server")
        prompts = chats(
            messages,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            chat_template_kwargs=chat_template_kwargs,
        )
        return self.generate(prompts, sampling_params, **options)

    async def stream(
        self,
        prompt: Prompt | Messages,
        sampling_params: SamplingParams | None = None,
        *,
        output_token_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
        request_id: str | None = None,
        priority: int = 0,
        cache_salt: str | None = None,
        timeout: float | None = None,
        lora_request: LoRA = None,
        **chat_options: Any,
    ) -> AsyncGenerator[Event, None]:
        given = conversation(prompt, **chat_options) if chat_options else single(prompt)
        draft = Draft(given, sampling_params, priority, cache_salt, request_id, resumed(output_token_ids), lora_request)
        request, _ = await _prepare(self.backend, draft, _seconds(timeout))
        async with contextlib.aclosing(self.backend.generate(request)) as events:
            async for event in events:
                yield event

    async def tokenize(self, prompt: str | Messages | Chat, *, add_special_tokens: bool = True) -> list[int]:
        given = single(prompt)
        if not isinstance(given, Chat):
            checks.text("the prompt", given, limits.MAX_PROMPT_CHARS)
        add = checks.flag("add_special_tokens", add_special_tokens)
        return await self.backend.tokenize(inlined(given) if isinstance(given, Chat) else given, add_special_tokens=add)

    async def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        skip = checks.flag("skip_special_tokens", skip_special_tokens)
        return await self.backend.detokenize(checks.token_ids("token_ids", token_ids), skip_special_tokens=skip)

    async def info(self) -> ModelInfo:
        return await self.backend.info()

    async def tokenizer_info(self) -> TokenizerInfo:
        return await self.backend.tokenizer_info()

    async def close(self) -> None:
        backend, self._backend = self._backend, None
        if close := getattr(backend, "aclose", None):
            await close()
        elif close := getattr(backend, "close", None):
            await asyncio.to_thread(close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Frontend(Pooling):
    """Blocking calls. They work from any number of threads and inside a running event loop. Ctrl-C cancels one."""

    def __init__(self, backend: Backend) -> None:
        self._async = AsyncFrontend(backend)

    @property
    def backend(self) -> Backend:
        return self._async.backend

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Sampling = None,
        *,
        priority: int | Sequence[int] = 0,
        cache_salt: str | Sequence[str] | None = None,
        timeout: float | None = None,
        use_tqdm: bool = True,
        lora_request: LoRA | Sequence[LoRA] = None,
    ) -> list[RequestOutput]:
        """One result per prompt, in order. A prompt is a string, {"prompt": text} or {"prompt_token_ids": ids}.

        `sampling_params`, `priority`, `cache_salt` and `lora_request`, an adapter's name, are one value, or a list
        with one per prompt. Every prompt is checked before any runs. A full queue is waited out. `timeout` is in
        seconds, for the whole call.
        """
        each = drafts(prompts, sampling_params, priority, cache_salt, None, lora_request)
        return blocking.run(Generation(self._async, each, timeout, use_tqdm))

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Sampling = None,
        *,
        use_tqdm: bool = True,
        **options: Any,
    ) -> list[RequestOutput]:
        """`generate` on one conversation or a list of them, through the model's chat template.

        Takes `generate`'s keywords, and `tools`, `tool_choice`, `parallel_tool_calls`, `add_generation_prompt`,
        `continue_final_message` and `chat_template_kwargs`. Each sample's `message` holds its parsed turn.
        """
        return blocking.run(self._async.chat(messages, sampling_params, use_tqdm=use_tqdm, **options))

    def stream(
        self, prompt: Prompt | Messages, sampling_params: SamplingParams | None = None, **options: Any
    ) -> Generator[Event, None, None]:
        """Yields the new tokens and text of one prompt or conversation. Leaving the loop cancels the request.

        Takes `priority`, `cache_salt`, `lora_request`, `timeout` and `request_id`, and with a conversation the
        keywords of `chat`. With `output_token_ids` and the seed of an earlier stream, it yields what follows those
        ids. A full queue raises `Overloaded`.
        """
        return blocking.iterate(self._async.stream(prompt, sampling_params, **options))

    def tokenize(self, prompt: str | Messages | Chat, *, add_special_tokens: bool = True) -> list[int]:
        """The ids that `generate` or `chat` would run."""
        return blocking.run(self._async.tokenize(prompt, add_special_tokens=add_special_tokens))

    def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        return blocking.run(self._async.detokenize(token_ids, skip_special_tokens=skip_special_tokens))

    def info(self) -> ModelInfo:
        return blocking.run(self._async.info())

    def tokenizer_info(self) -> TokenizerInfo:
        return blocking.run(self._async.tokenizer_info())

    def close(self) -> None:
        """Frees the engine or the connection. Unfinished calls raise `Unavailable`. Safe to call twice."""
        backend = self._async._backend
        if hasattr(backend, "aclose"):
            blocking.run(self._async.close())
        else:  # on the caller's thread, because an `atexit` handler can start no other
            self._async._backend = None
            getattr(backend, "close", lambda: None)()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _seconds(timeout: float | None) -> float | None:
    return None if timeout is None or checks.number("timeout", timeout, 0, math.inf) == math.inf else float(timeout)


async def _prepare(backend: Backend, draft: Draft, timeout: float | None) -> tuple[Request, str | None]:
    """A streaming request, whose own timeout is what tokenizing has left of the call's."""
    async with within(timeout) as left:
        request, text = await draft.prepare(backend, await backend.info(), stream=True)
        return (request if timeout is None else replace(request, timeout=left())), text
