"""Computes rows on a `Backend`. Its errors pass through, for the pump to tell a bad row from an outage."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

from jaxserve.api.http import options
from jaxserve.batch.reading.files import shared_start
from jaxserve.batch.rows import CHAT, OUTPUTS, SAMPLING, Result, Row
from jaxserve.batch.settings import RowSettings, sampling_params
from jaxserve.protocol import (
    Backend,
    ConfigError,
    EncodeRequest,
    InvalidRequest,
    JaxserveError,
    ModelInfo,
    Request,
    SamplingParams,
    TextPair,
    Turn,
    checks,
    limits,
)
from jaxserve.protocol.images import images_of
from jaxserve.protocol.outputs import RequestOutput
from jaxserve.protocol.prompts import Conversation, conversation
from jaxserve.protocol.window import complete

ENCODED_AT_ONCE = 64
_SHAPES = ("structured_outputs", "response_format", "guided_json", "guided_regex", "guided_choice", "guided_grammar")
_SCORING = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0)


class Task(Protocol):
    rows_at_once: int

    async def check(self) -> None:
        """Refuses settings with which every row would fail."""

    async def run(self, rows: Sequence[Row]) -> list[Result]: ...

    def failed(self, row: Row, error: JaxserveError) -> Result: ...


class RowTask:
    """Rows with a prompt, whose results have the task's columns."""

    def __init__(self, backend: Backend, info: ModelInfo, settings: RowSettings, priority: int) -> None:
        self._backend, self._info, self._settings, self._priority = backend, info, settings, priority
        self._encodes = "generate" not in info.tasks
        self.rows_at_once = ENCODED_AT_ONCE if self._encodes else 1

    async def check(self) -> None:
        settings, info = self._settings, self._info
        able = info.tasks if self._encodes else ("generate", "score")
        if settings.task not in able:
            raise ConfigError(f"model {info.model!r} cannot {settings.task}; give --task {' or '.join(able)}")
        trial = {"query": "Hi", "document": "Hi"} if self._encodes and settings.task == "score" else {"prompt": "Hi"}
        if settings.task == "generate":
            trial |= {"max_completion_tokens": 1, "min_tokens": 0, "n": 1}  # type: ignore[dict-item]
        if settings.chat or settings.system or settings.sampling or settings.dimensions:
            try:
                await self.run([Row(0, "trial", "", trial | ({"completion": "!"} if settings.task == "score" else {}))])
            except InvalidRequest as error:
                raise ConfigError(f"no row can run with these settings: {error}") from None

    async def run(self, rows: Sequence[Row]) -> list[Result]:
        if self._encodes:
            return await self._encode(rows)
        return [await (self._score if self._settings.task == "score" else self._generate)(rows[0])]

    def failed(self, row: Row, error: JaxserveError) -> Result:
        message = f"{row.where}: {str(error)[:2000]}".encode(errors="backslashreplace").decode()
        counts = {"prompt_tokens": 0, "completion_tokens": 0}
        reason = {"finish_reason": "error"} if self._settings.task == "generate" else {}
        return Result(
            row.index, OUTPUTS[self._settings.task] | {"id": row.id, "error": message} | counts | reason, True
        )

    def _result(self, row: Row, prompt_tokens: int, completion_tokens: int, fingerprint: str, **own: Any) -> Result:
        columns = {"id": row.id, "prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, **own}
        columns = OUTPUTS[self._settings.task] | columns
        return Result(row.index, columns, False, prompt_tokens, completion_tokens, fingerprint)

    async def _generate(self, row: Row) -> Result:
        sampling = self._sampling(row)
        ids, chat = await self._prompt(row.values)
        ids = options.fitted(ids, self._settings.truncate_prompt_tokens, sampling, self._info)
        output = await self._complete(row, ids, sampling, chat.turn if chat else None, chat)
        first, own = output.outputs[0], dict[str, Any]()
        if "n" in row.values or "n" in (self._settings.sampling or ()):
            own["samples"] = [{"text": each.text, "finish_reason": each.finish_reason} for each in output.outputs]
        if first.logprobs is not None:
            own["logprobs"] = [
                [
                    {"token_id": token, "token": each.decoded_token, "logprob": each.logprob}
                    for token, each in at.items()
                ]
                for at in first.logprobs
            ]
        if first.message and first.message.tool_calls:
            calls = first.message.tool_calls
            own["tool_calls"] = [{"id": call.id, "name": call.name, "arguments": call.arguments} for call in calls]
        tokens = sum(len(each.token_ids) for each in output.outputs)
        own |= {"text": first.text, "finish_reason": first.finish_reason}
        return self._result(row, len(ids), tokens, output.fingerprint, **own)

    async def _score(self, row: Row) -> Result:
        """The log-probability of the completion, or without one of the prompt after its first token."""
        if "query" in row.values:
            raise InvalidRequest(
                f"model {self._info.model!r} scores a prompt and a completion; a query needs a reranker"
            )
        ids, chat = await self._prompt(row.values)
        start = 1
        if "completion" in row.values:
            completion = checks.text("completion", row.values["completion"], limits.MAX_PROMPT_CHARS)
            if chat or "prompt" not in row.values:
                whole = [*ids, *await self._backend.tokenize(completion, add_special_tokens=False)]
            else:  # a token can span the two
                whole = await self._backend.tokenize(row.values["prompt"] + completion)
            ids, start = whole, shared_start([ids, whole])
        kept = options.fitted(ids, self._settings.truncate_prompt_tokens, _SCORING, self._info)
        if (start := max(start - (len(ids) - len(kept)), 1)) >= len(kept):
            raise InvalidRequest("there is no token to score, since the first has none before it")
        output = await self._complete(row, kept, _SCORING, None, chat)
        scored = zip(kept[start:], (output.prompt_logprobs or ())[start:], strict=True)
        score = 0.0
        for token, entries in scored:  # `sum` rounds differently from Python 3.12 on
            score += (entries or {})[token].logprob
        return self._result(row, start, len(kept) - start, output.fingerprint, score=score)

    async def _encode(self, rows: Sequence[Row]) -> list[Result]:
        settings = self._settings
        if settings.chat or settings.system:
            raise InvalidRequest(f"model {self._info.model!r} is an encoder, and has no chat template")
        request = EncodeRequest(
            settings.task,  # type: ignore[arg-type]
            [_encoder_input(settings.task, row.values) for row in rows],
            settings.truncate_prompt_tokens,
            settings.dimensions,
            priority=self._priority,
        )
        encoded, results = await self._backend.encode(request), []
        for row, values, tokens in zip(rows, encoded.values.tolist(), encoded.prompt_tokens, strict=True):
            own = {"score": values[0]} if settings.task == "score" else {"embedding": values}
            if settings.task == "classify":
                label = self._info.labels[values.index(max(values))] if self._info.labels else None
                own = {"text": label, "probs": values}
            results.append(self._result(row, tokens, 0, encoded.fingerprint, **own))
        return results

    def _sampling(self, row: Row) -> SamplingParams:
        own = {name: value for name, value in row.values.items() if name in SAMPLING}
        if not own:
            return replace(self._settings.shared_sampling, seed=row.seed(self._settings.seed))
        shared = dict(self._settings.sampling or {})
        for same in (_SHAPES, ("max_tokens", "max_completion_tokens")):
            if not own.keys().isdisjoint(same):
                shared = {name: value for name, value in shared.items() if name not in same}
        return sampling_params(shared | {"seed": row.seed(self._settings.seed)} | own)

    async def _prompt(self, values: dict[str, Any]) -> tuple[Sequence[int], Conversation | None]:
        settings, prompt = self._settings, values.get("prompt")
        messages = prompt if isinstance(prompt, list) else values.get("messages")
        if messages is None and prompt is not None:
            checks.text("prompt", prompt, limits.MAX_PROMPT_CHARS)
            if settings.chat or settings.system is not None:
                messages = [{"role": "user", "content": prompt}]
        if messages is None:
            if unused := [name for name in CHAT if name in values]:
                raise InvalidRequest(f"{unused[0]} needs messages, or --chat")
            if prompt is None:
                return checks.token_ids("prompt_token_ids", values["prompt_token_ids"]), None
            return await self._backend.tokenize(prompt), None
        if not isinstance(messages, list) or not messages or not all(isinstance(each, dict) for each in messages):
            checks.refuse("messages", "a list of objects with a role and a content", messages)
        # In Parquet, every message has the keys of all, some of them null.
        messages = [{key: value for key, value in each.items() if value is not None} for each in messages]
        if settings.system is not None and messages[0].get("role") not in ("system", "developer"):
            messages.insert(0, {"role": "system", "content": settings.system})
        given = conversation(messages, **{name: values[name] for name in CHAT if name in values})
        return await self._backend.tokenize(given.chat), given

    async def _complete(
        self, row: Row, ids: Sequence[int], params: SamplingParams, turn: Turn | None, chat: Conversation | None
    ) -> RequestOutput:
        images = images_of(chat.chat) if chat else ()
        label = row.id[: limits.MAX_NAME_CHARS]
        request = Request(
            ids, params, request_id=label, priority=self._priority, stream=False, turn=turn, images=images
        )
        request.check_fits(self._info.vocab_size, self._info.max_model_len)
        return await complete(self._backend, request, None)


def _encoder_input(task: str, values: dict[str, Any]) -> Any:
    if task != "score":
        return (
            checks.text("prompt", values["prompt"], limits.MAX_PROMPT_CHARS)
            if "prompt" in values
            else values["prompt_token_ids"]
        )
    if "document" not in values or values.keys().isdisjoint(("query", "prompt")):
        raise InvalidRequest("a reranker scores a query and a document, and the row lacks one")
    return TextPair(values["query" if "query" in values else "prompt"], values["document"])
