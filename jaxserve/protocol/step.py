"""What the scheduler and the runner tell each other. It is plain data, so that it can be sent to other hosts."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxserve.protocol.sampling import SamplingParams

FROM_SLOT = -1  # in place of a position or a token: take it from the sequence's slot on the device
FROM_HIDDEN = -2  # in place of a token: its embedding has been put into the state
NO_ADAPTER = -1
NOT_FINITE = -1  # in place of a sampled token: the logits held NaN or infinity


class Admission(NamedTuple):
    """A sequence takes a slot, or its output has jumped. All that sampling needs is rebuilt from this."""

    slot: int
    sampling: SamplingParams
    seed: int
    sample_index: int
    prompt: Sequence[int]
    output: Sequence[int]
    budget: int  # the most output tokens
    adapter: int = NO_ADAPTER  # its place on the device


class Supplied(NamedTuple):
    """Embeddings that stand in for some tokens' own: an image's."""

    positions: Any  # an ascending array
    rows: Any  # float32 [positions, hidden]
    name: bytes  # a hash of what they were made from

    def within(self, start: int, stop: int) -> "Supplied":
        own = slice(*self.positions.searchsorted([start, stop]))
        return Supplied(self.positions[own], self.rows[own], self.name)


class Chunk(NamedTuple):
    """One sequence's part in a step."""

    slot: int
    start: int  # the position of the first token
    token_ids: Sequence[int]
    first_page: int  # where in the slot's page table `pages` go
    pages: Sequence[int]  # those that the device has not been told of
    samples: bool  # whether a token is drawn after the last one
    targets: Sequence[int] = ()  # prompt tokens to score
    first_scoring_row: int = 0  # the row of the chunk whose logits score the first target
    drafts: int = 0  # its last so many tokens are guesses: a token is drawn before each of them too
    supplied: Sequence[Supplied] = ()

    @property
    def draws(self) -> int:
        return self.samples + self.drafts


class StepPlan(NamedTuple):
    admissions: Sequence[Admission]
    chunks: Sequence[Chunk]
    repeats: int = 1  # above 1, every chunk is a decode and the step runs this many times on the device


class Score(NamedTuple):
    """One token's log-probability, and the likeliest tokens at its position."""

    logprob: float
    rank: int
    top_ids: Sequence[int]
    top_logprobs: Sequence[float]


class ChunkResult(NamedTuple):
    token_ids: Sequence[int]  # from none up to `repeats`; after drafts, those that were right and one more
    scores: Sequence[Score] = ()  # one per token, if the sequence asked
    prompt_scores: Sequence[Score] = ()  # one per target
    drafts: int = 0  # that were checked

    @property
    def finite(self) -> bool:
        return NOT_FINITE not in self.token_ids and not any(math.isnan(s.logprob) for s in self.prompt_scores)
