"""One request inside the engine: its samples, their text, and the events that report them."""

import hashlib
import secrets
import time
from collections import abc
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from jaxserve.protocol import (
    Event,
    FinishReason,
    InvalidRequest,
    Logprob,
    MessageDelta,
    ModelInfo,
    Request,
    Timing,
    TokenLogprobs,
)
from jaxserve.protocol.events import MIN_LOGPROB
from jaxserve.protocol.step import NO_ADAPTER, ChunkResult, Score, Supplied
from jaxserve.scheduler import Sequence
from jaxserve.text import TextStream, Tokenizer
from jaxserve.text.guide import Ahead, Guide
from jaxserve.text.turns import TurnParser

if TYPE_CHECKING:
    from llguidance import LLMatcher


@dataclass(slots=True)
class Sample:
    """A sample's progress, and what of it has not been reported yet."""

    sequence: Sequence
    stream: TextStream
    parser: TurnParser | None  # if it is an assistant's turn
    reported: int = 0
    token_ids: list[int] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    deltas: list[MessageDelta] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    guide: Any = None  # a `Guide`, under a grammar
    mask: Any = None  # for its next token, unless a newer one is coming
    coming: Future[Ahead] | None = None
    preview: Future[list[Any]] | None = None  # the masks after each token of its draft

    @property
    def room(self) -> int:
        return self.sequence.budget - self.reported - len(self.token_ids)

    def mark_reported(self) -> None:
        self.reported += len(self.token_ids)
        self.token_ids, self.text, self.deltas, self.logprobs = [], [], [], []


def namespace_of(request: Request, info: ModelInfo) -> bytes:
    """The root of its pages' names. Without the prefix cache, a private one still lets its samples share a prompt."""
    salt = request.cache_salt.encode() if info.prefix_caching else secrets.token_bytes(16)
    root = hashlib.sha256(info.fingerprint.encode() + salt).digest()
    return hashlib.sha256(b"\xfftenant" + root + request.tenant.encode()).digest() if request.tenant else root


class Generation:
    """Built in the caller's thread, and from then on touched only by the engine's."""

    def __init__(self, request: Request, info: ModelInfo, tokenizer: Tokenizer, adapter: int = NO_ADAPTER) -> None:
        self.request, self.adapter, self._tokenizer, self._fingerprint = request, adapter, tokenizer, info.fingerprint
        sampling, prompt = request.sampling, request.prompt_token_ids
        self._seed = secrets.randbits(53) if sampling.seed is None else sampling.seed  # 53 bits survive any JSON reader
        self._eos = frozenset(() if sampling.ignore_eos else info.eos_token_ids)
        self._stop_ids = frozenset(sampling.stop_token_ids or ())
        self._cached_tokens: int | None = None
        self._times = [time.monotonic()]  # then when it was first scheduled, and when its first token came
        self.forced_tokens = 0  # that the engine has yet to count
        namespace, budget = namespace_of(request, info), request.token_budget(info.max_model_len)
        self.samples = [
            Sample(
                Sequence(request, i, self._seed, budget, namespace, adapter=adapter, owner=self),
                TextStream(tokenizer, prompt, sampling),
                tokenizer.turns.parser(request, self._seed, i) if request.turn else None,
            )
            for i in range(sampling.n)
        ]
        self._prompt_logprobs: list[TokenLogprobs | None] | None = None
        if sampling.prompt_logprobs is not None and not any(request.output_token_ids):
            self._prompt_logprobs, self.samples[0].sequence.unscored = [None], len(prompt) - 1

    @property
    def finished(self) -> bool:
        return all(sample.finish_reason for sample in self.samples)

    @property
    def begun(self) -> bool:
        """Whether the model has given it a token."""
        return len(self._times) == 3

    def supply(self, embeddings: tuple[Supplied, ...]) -> None:
        """Before it is submitted, or looked up in any cache."""
        for sample in self.samples:
            sample.sequence.supplied = embeddings

    def constrain(self, matcher: "LLMatcher", info: ModelInfo, *, jumps: bool) -> None:
        """Before it is submitted. Forced tokens are not scored, so a request for log-probabilities draws each."""
        sampling = self.request.sampling
        jumps = jumps and sampling.logprobs is None and sampling.prompt_logprobs is None
        self._eos = frozenset(info.eos_token_ids)  # nothing can follow a document's end, whatever `ignore_eos` says
        for sample in self.samples:
            sample.sequence.guided = True
            sample.guide = Guide(matcher.deep_copy(), info.vocab_size, self._eos, jumps=jumps)

    def start(self) -> None:
        """Replays resumed tokens, and finds the first masks. It is slow for a request that has either."""
        for sample, ids in zip(self.samples, self.request.output_token_ids, strict=False):
            self._replay(sample, ids)
        for sample in self.samples:
            if sample.guide and not sample.finish_reason:
                forced, sample.mask, error = sample.guide.look_ahead(sample.room)
                sample.sequence.extend(forced)
                self._force(sample, forced)
                if error and not sample.finish_reason:
                    raise InvalidRequest(f"the schema or grammar cannot be used: {error}")

    def already_finished(self) -> list[Event]:
        """The closing events of samples that were resumed at their very end, or whose grammar leaves no choice."""
        return [self._event(sample) for sample in self.samples if sample.finish_reason]

    def advance(self, index: int, result: ChunkResult, launched_at: float) -> Event | None:
        """Takes in one step's output for a sample, and returns what to tell the caller, if anything."""
        sample = self.samples[index]
        if self._cached_tokens is None:
            self._cached_tokens = sample.sequence.cached_tokens
            self._times.append(launched_at)
        if not result.token_ids and not result.prompt_scores:
            return None
        if result.token_ids and not self.begun:
            self._times.append(time.monotonic())
        if self._prompt_logprobs is not None:
            for score in result.prompt_scores:
                token = self.request.prompt_token_ids[len(self._prompt_logprobs)]
                self._prompt_logprobs.append(self._logprobs(token, score))
        for place, token in enumerate(result.token_ids):
            self._push(sample, token)
            if result.scores:
                sample.logprobs.append(self._logprobs(token, result.scores[place]))
            if sample.finish_reason:
                break
        if sample.guide and result.token_ids and not sample.finish_reason:
            sample.coming = sample.guide.follow(result.token_ids, sample.room)
        return self._due(sample)

    def force(self, sample: Sample, token_ids: abc.Sequence[int]) -> Event | None:
        self._force(sample, token_ids)
        return self._due(sample)

    def _force(self, sample: Sample, token_ids: abc.Sequence[int]) -> None:
        for token in token_ids:
            self._push(sample, token)
            self.forced_tokens += 1
            if sample.finish_reason:
                break

    def _due(self, sample: Sample) -> Event | None:
        return self._event(sample) if sample.finish_reason or (self.request.stream and sample.token_ids) else None

    def _push(self, sample: Sample, token: int) -> None:
        sample.token_ids.append(token)
        stops = token in self._eos or token in self._stop_ids
        if not stops or self.request.sampling.include_stop_str_in_output:
            sample.text.append(text := sample.stream.push(token))
            if sample.parser:
                sample.deltas.append(sample.parser.push(token, text))
        if stops:
            sample.finish_reason, sample.stop_reason = "stop", None if token in self._eos else token
        elif sample.stream.stop_reason is not None:
            sample.finish_reason, sample.stop_reason = "stop", sample.stream.stop_reason
        elif not sample.room:
            sample.finish_reason = "length"
        if sample.finish_reason:
            sample.text.append(text := sample.stream.finish())
            if sample.parser:
                sample.deltas.append(sample.parser.finish(text))

    def _replay(self, sample: Sample, ids: abc.Sequence[int]) -> None:
        for token in ids:
            if sample.finish_reason:
                raise InvalidRequest(
                    f"output_token_ids[{sample.sequence.index}] goes on past its stop, "
                    f"which came after {len(sample.token_ids)} tokens"
                )
            self._push(sample, token)
        if sample.guide and not sample.guide.replay(ids):
            raise InvalidRequest(f"output_token_ids[{sample.sequence.index}] does not follow the request's grammar")
        sample.sequence.output = list(ids)
        sample.mark_reported()

    def _logprobs(self, token: int, score: Score) -> TokenLogprobs:
        ranked = zip(score.top_ids, score.top_logprobs, range(1, len(score.top_ids) + 1), strict=True)
        return {
            token_id: self._logprob(token_id, logprob, rank)
            for token_id, logprob, rank in ((token, score.logprob, score.rank), *ranked)
        }

    def _logprob(self, token: int, logprob: float, rank: int) -> Logprob:
        text = self._tokenizer.token_text(token)
        partial = tuple(self._tokenizer.pieces[token]) if "\ufffd" in text else None
        return Logprob(max(logprob, MIN_LOGPROB), rank, text, partial)

    def _timing(self) -> Timing:
        submitted, scheduled, first, now = [*self._times, *[time.monotonic()] * (4 - len(self._times))]
        return Timing(scheduled - submitted, first - scheduled, now - first)

    def _event(self, sample: Sample) -> Event:
        prompt_logprobs = self._prompt_logprobs
        event = Event(
            index=sample.sequence.index,
            offset=sample.reported,
            token_ids=tuple(sample.token_ids),
            text="".join(sample.text),
            logprobs=None if self.request.sampling.logprobs is None else tuple(sample.logprobs),
            finish_reason=sample.finish_reason,
            stop_reason=sample.stop_reason,
            prompt_logprobs=None if prompt_logprobs is None else tuple(prompt_logprobs),
            num_cached_tokens=self._cached_tokens or 0,
            seed=self._seed,
            fingerprint=self._fingerprint,
            message=MessageDelta.join(sample.deltas) if sample.parser else None,
            timing=self._timing() if sample.finish_reason else None,
        )
        sample.mark_reported()
        self._prompt_logprobs = None
        return event
