"""Back ends whose scores can be worked out by hand."""

import re
from dataclasses import replace

from tokenizers import Tokenizer

from jaxserve.protocol import Chat, Event, Logprob, MessageDelta
from tests.scripted import INFO, ScriptedBackend


class Words(ScriptedBackend):
    """A token is a word with the space before it, or another character. There is no BOS.

    A token costs `costs[its text]` nats, or else `cost`. A prompt is answered with `answers[its text]`.
    """

    def __init__(self, costs=(), answers=(), cost=1.0, **info):
        super().__init__(info=replace(INFO, **info))
        self.costs, self.answers, self.cost, self.pieces = dict(costs), dict(answers), cost, []

    async def tokenize(self, prompt, *, add_special_tokens=True):
        if isinstance(prompt, Chat):
            text = "".join(f"<{message['role']}>{message['content']}|" for message in prompt.messages)
            prompt = text[:-1] if prompt.continue_final_message else text + "<assistant>" * prompt.add_generation_prompt
        pieces = re.findall(r" ?\w+|.", prompt, re.DOTALL)
        self.pieces += [piece for piece in dict.fromkeys(pieces) if piece not in self.pieces]
        return [self.pieces.index(piece) for piece in pieces]

    async def detokenize(self, token_ids, *, skip_special_tokens=False):
        return "".join(self.pieces[token] for token in token_ids)

    async def generate(self, request):
        request.check_fits(INFO.vocab_size, self.model_info.max_model_len)
        self.requests.append(request)
        ids, scores = request.prompt_token_ids, None
        text = self.answers.get(await self.detokenize(ids), "")
        if request.sampling.prompt_logprobs is not None:
            scores = (None, *(self._scored(token) for token in ids[1:]))
        yield Event(
            index=0,
            offset=0,
            token_ids=(0,),
            text=text,
            logprobs=None if request.sampling.logprobs is None else (self._scored(0),),
            finish_reason="stop",
            prompt_logprobs=scores,
            fingerprint=self.model_info.fingerprint,
            message=request.turn and MessageDelta(content=text.rpartition("</think>")[2]),
        )

    def _scored(self, token):
        return {token: Logprob(-self.costs.get(self.pieces[token], self.cost), 1, self.pieces[token])}


class Recorded(Words):
    """A tiny family's real tokenizer, with what transformers gave its prompts. Any other token costs 99 nats."""

    def __init__(self, folder, cases):
        super().__init__()
        self.tokenizer, self.known = Tokenizer.from_file(f"{folder}/tokenizer.json"), {}
        for case in cases:
            ids = tuple(case["prompt_token_ids"])
            self.known |= {ids[: end + 1]: logprob for end, logprob in enumerate(case["prompt_logprobs"])}

    async def tokenize(self, prompt, *, add_special_tokens=True):
        return self.tokenizer.encode(prompt).ids

    async def detokenize(self, token_ids, *, skip_special_tokens=False):
        return self.tokenizer.decode(list(token_ids))

    async def generate(self, request):
        ids = request.prompt_token_ids
        scores = [{ids[end]: Logprob(self.known.get(ids[: end + 1], -99), 1, "")} for end in range(1, len(ids))]
        yield Event(index=0, offset=0, token_ids=(), text="", finish_reason="length", prompt_logprobs=(None, *scores))


def trusted():
    """It gets all of `sample.jsonl` right, but for the longer choice by its raw likelihood."""
    answers = {"France:": " Paris.", "<user>2 + 2?|<assistant>": "<think>5?</think>It is 4"}
    return Words({" honey": 0.5, " steel": 3.0}, answers)


def worse():
    answers = {"France:": " Lyon", "<user>2 + 2?|<assistant>": "4.0"}
    return Words({" honey": 0.5, " steel": 3.0, " sat": 2.0}, answers, fingerprint="bad0")
