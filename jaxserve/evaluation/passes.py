"""Turns an example into passes through the model: which tokens go in, and which of them are scored."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from jaxserve.batch.reading.files import shared_start
from jaxserve.evaluation.examples import Context, Example
from jaxserve.protocol import Backend, Chat, InvalidRequest, ModelInfo


@dataclass(frozen=True, slots=True)
class Pass:
    ids: Sequence[int]
    start: int | None  # the first token that is scored. None asks for an answer.


@dataclass(frozen=True, slots=True)
class Plan:
    passes: list[Pass]  # one per window or choice
    bytes: int = 0  # of a text, those that its scored tokens stand for


def windows(length: int, start: int, window: int) -> Iterator[tuple[int, int, int]]:
    """(begin, first scored, end). They score each token from `start` on once, and move by half a window."""
    while start < length:
        end = min(length, max(window, start + window // 2))
        yield max(end - window, 0), start, end
        start = end


class Planner:
    def __init__(self, backend: Backend, info: ModelInfo, window: int) -> None:
        self._backend, self._info, self._window = backend, info, window

    async def plan(self, example: Example) -> Plan:
        """Raises `InvalidRequest` if the model cannot take it."""
        if example.kind == "exact_match":
            return self._answer(await self._tokens(example.context, None), example.max_tokens or 0)
        # A token can span the end of the context, so each continuation is tokenized with it. Scoring starts at the
        # first token on which any two differ: from one place for all, their likelihoods can be compared.
        read = example.context.text.rstrip(" ")  # a last space belongs to the next word, wherever it is written
        context = await self._tokens(replace(example.context, text=read), "")
        wholes = [await self._tokens(example.context, text) for text in example.continuations]
        start = shared_start([context, *wholes])
        if example.kind == "perplexity":
            return await self._text(wholes[0], start, example.context.text + example.continuations[0], read)
        if not start:
            raise InvalidRequest(
                "the prompt shares its first token with a choice, and nothing predicts that; extend it"
            )
        for index, ids in enumerate(wholes):
            if len(ids) == start:
                raise InvalidRequest(f"choices[{index}] adds no token to the prompt; reword it")
            self._check_room("the prompt with a choice has", len(ids))
        return Plan([Pass(ids, start) for ids in wholes])

    def _answer(self, ids: Sequence[int], max_tokens: int) -> Plan:
        if len(ids) + max_tokens > (most := self._info.max_model_len):
            raise InvalidRequest(
                f"the prompt's {len(ids)} tokens and max_tokens={max_tokens} pass max_model_len={most}; lower one"
            )
        return Plan([Pass(ids, None)])

    async def _text(self, ids: Sequence[int], start: int, whole: str, read: str) -> Plan:
        """`whole` is the text of `ids`, and `read` is its part before `start`."""
        if not start:  # the tokenizer writes no BOS, so nothing predicts the first token
            start, read = 1, (await self._backend.detokenize(ids[:1])).replace("\ufffd", "?")
        size = len(whole.encode()) - len(read.encode())
        if len(ids) <= start:
            raise InvalidRequest("the text has no token that follows another, so none can be scored; extend it")
        advice = f"give --window {self._info.max_model_len - 1} or less, to the baseline's run too"
        self._check_room("a window of the text has", min(len(ids), self._window), advice)
        spans = windows(len(ids), start, self._window)
        return Plan([Pass(ids[begin:end], scored - begin) for begin, scored, end in spans], max(size, 1))

    def _check_room(self, what: str, length: int, advice: str = "shorten it") -> None:
        if length >= (most := self._info.max_model_len):
            raise InvalidRequest(f"{what} {length} tokens, and max_model_len={most} takes {most - 1}; {advice}")

    async def _tokens(self, context: Context, continuation: str | None) -> Sequence[int]:
        """With None, the prompt for an answer."""
        text, variables = context.text + (continuation or ""), context.variables or {}
        prompt: str | Chat
        if context.messages is None:
            prompt = text
        elif continuation is None and not text:
            prompt = Chat(context.messages, chat_template_kwargs=variables)
        else:  # even when empty: a template can open a written reply otherwise than one that is to come
            messages = [*context.messages, {"role": "assistant", "content": text}]
            prompt = Chat(messages, None, False, continue_final_message=True, chat_template_kwargs=variables)
        return array("i", await self._backend.tokenize(prompt))
