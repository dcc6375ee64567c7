"""/v1/completions: prompts as text or as ids, one or many."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from jaxserve.api.gate import Gate
from jaxserve.api.http import options
from jaxserve.api.http.answer import Answer, Delivery, Json
from jaxserve.api.http.fields import Fields
from jaxserve.api.http.logprobs import CompletionLogprobs, vllm_logprobs
from jaxserve.api.long_prompts import in_turn
from jaxserve.protocol import Event, InvalidRequest, Request, TokenLogprobs, checks, limits
from jaxserve.protocol.sampling import INT32_MAX

MAX_PROMPTS = 2048


@dataclass
class _Prompt:
    ids: Sequence[int]
    echo: str | None = None  # its text, if the reply starts with it
    first_token: str = ""
    logprobs: Sequence[TokenLogprobs | None] = ()


async def prepare(gate: Gate, body: Json, request_id: str, size: int) -> Answer:
    """Checks and tokenizes every prompt before any runs. `size` is the body's, in bytes."""
    fields = Fields(body)
    backend, info = await gate.find(fields.name("model"), "generate")
    given = fields.require("prompt", options.prompts, MAX_PROMPTS)
    echo, delivery = fields.flag("echo"), Delivery.read(fields)
    top, prompt_top = (fields.take(n, checks.integer, 0, limits.MAX_LOGPROBS) for n in ("logprobs", "prompt_logprobs"))
    max_tokens = fields.take("max_tokens", checks.integer, 0 if echo or prompt_top is not None else 1, INT32_MAX)
    if max_tokens is None:  # null, unlike an absent field, asks for no limit
        max_tokens = None if "max_tokens" in body else 16
    scored = [count for count in (prompt_top, top if echo else None) if count is not None]
    sampling = options.sampling_params(
        fields, max_tokens=1 if max_tokens == 0 else max_tokens, logprobs=top, prompt_logprobs=max(scored, default=None)
    )
    common = options.generation_options(fields, request_id)
    keep, add_special_tokens = options.truncation(fields), fields.flag("add_special_tokens", True)
    fields.unsupported("suffix", "", instead="write the model's own fill-in tokens in the prompt")
    fields.finish()

    async def read(prompt: str | list[int]) -> tuple[Request, _Prompt]:
        if isinstance(prompt, str):
            whole = await backend.tokenize(prompt, add_special_tokens=add_special_tokens)
        else:
            whole = prompt
        request = Request(options.fitted(whole, keep, sampling, info), sampling, stream=delivery.stream, **common)
        request.check_fits(info.vocab_size, info.max_model_len)
        entry = _Prompt(ids := request.prompt_token_ids)
        if echo:
            as_given = isinstance(prompt, str) and len(ids) == len(whole)
            entry.echo = str(prompt) if as_given else await backend.detokenize(ids)
            entry.first_token = "" if top is None else await backend.detokenize(ids[:1])
        return request, entry

    requests, entries = [], []
    for index, prompt in enumerate(given):
        try:
            request, entry = await in_turn(size if isinstance(prompt, str) else 0, partial(read, prompt))
        except InvalidRequest as error:
            if len(given) > 1:
                error.args = (f"prompt {index}: {error}",)
            raise
        requests.append(request)
        entries.append(entry)
        if index % 8 == 7:
            await asyncio.sleep(0)
    form = _CompletionForm(entries, delivery, counts_output=max_tokens != 0, vllm_prompt=prompt_top is not None)
    return Answer(backend, info, requests, form, delivery)


class _CompletionForm:
    id_prefix = "cmpl"
    reply_object = chunk_object = "text_completion"

    def __init__(self, prompts: list[_Prompt], delivery: Delivery, *, counts_output: bool, vllm_prompt: bool) -> None:
        self.counts_output = counts_output
        self._prompts, self._delivery, self._vllm_prompt = prompts, delivery, vllm_prompt
        self._columns: dict[tuple[int, int], CompletionLogprobs] = {}  # of the choices that have begun

    def choice(self, prompt: int, event: Event) -> Json:
        choice: Json = {"text": "", "logprobs": None, "finish_reason": "length"}
        if self.counts_output:
            choice["text"], choice["finish_reason"] = event.text, event.finish_reason
            if event.finish_reason:
                choice["stop_reason"] = event.stop_reason
        if (columns := self._columns.get((prompt, event.index))) is None:
            columns = self._columns[prompt, event.index] = CompletionLogprobs(self._delivery.tokens_as_ids)
            self._begin(choice, self._prompts[prompt], event, columns)
        if event.logprobs is not None:
            columns.add_output(event.logprobs if self.counts_output else ())
            choice["logprobs"] = columns.take()
        return choice

    def extras(self, event: Event) -> Json:
        return {}

    def _begin(self, choice: Json, prompt: _Prompt, event: Event, columns: CompletionLogprobs) -> None:
        prompt.logprobs = event.prompt_logprobs or prompt.logprobs  # only the request's first event has them
        if prompt.echo is not None:
            choice["text"] = prompt.echo + choice["text"]
            if event.logprobs is not None:
                columns.add_prompt(prompt.echo, (prompt.ids[0], prompt.first_token), prompt.logprobs)
        if self._vllm_prompt:
            choice["prompt_logprobs"] = vllm_logprobs(prompt.logprobs)
        if self._delivery.token_ids:
            choice["prompt_token_ids"] = (event.origin and event.origin.prompt_token_ids) or prompt.ids
