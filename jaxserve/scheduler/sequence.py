"""One sample of a request, as the scheduler sees it."""

import hashlib
from array import array
from dataclasses import dataclass, field
from typing import Any

from jaxserve.protocol import Request
from jaxserve.protocol.step import NO_ADAPTER, Admission, Supplied


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    """The request and `output` are the whole state. Everything below `owner` can be dropped and computed again."""

    request: Request
    index: int  # which of the request's samples
    seed: int
    budget: int  # the most output tokens
    namespace: bytes  # the root of its page names: sequences share pages only within one namespace
    output: list[int] = field(default_factory=list)
    unscored: int = 0  # prompt tokens, counted from the end, whose log-probabilities are still to be scheduled
    guided: bool = False  # the host sees each of its tokens before the next is drawn
    adapter: int = NO_ADAPTER  # its place on the device
    supplied: tuple[Supplied, ...] = ()
    owner: Any = None  # the caller's; the scheduler does not look at it

    rank: tuple[int, int] = (0, 0)  # priority, then arrival; the lowest is served first
    share: Any = None  # its tenant's `Share`, once it is queued
    charged: int = 0  # its tenant has paid up to this position, and does not pay again after a preemption
    shard: int = 0  # of the batch
    finished: bool = False
    cached_tokens: int | None = None  # prompt tokens found in the cache when it was first admitted
    names: list[bytes] = field(default_factory=list)  # of its full pages
    may_borrow: bool = True  # pages from the cache
    may_draft: bool = True
    draft: list[int] = field(default_factory=list)  # guesses of its next tokens, for its next step to check

    slot: int | None = None
    pages: list[int] = field(default_factory=list)
    borrowed: bool = False
    void: bool = False  # it is starting over, and its steps in flight count for nothing
    pages_sent: int = 0  # the first so many are in the device's page table
    pages_named: int = 0
    pages_freed: int = 0  # the first so many fell out of the attention window
    computed: int = 0  # tokens whose keys and values exist once the steps in flight have ended
    decoding: bool = False  # its next input token is on the device
    due: int = 0  # the turn from which its newest token has left the pipeline
    tokens_in_flight: int = 0
    steps_in_flight: int = 0
    unwanted: int = 0  # its first so many draws in flight are given up, and are not among `tokens_in_flight`
    outdated: bool = False  # its slot is new to it, or has not counted all of its output

    @property
    def length(self) -> int:
        return len(self.request.prompt_token_ids) + len(self.output)

    @property
    def remaining(self) -> int:
        """Output tokens that can still be scheduled."""
        return self.budget - len(self.output) - self.tokens_in_flight

    @property
    def held(self) -> bool:
        """It has nothing to compute until it is extended."""
        return not self.decoding and self.computed == self.length

    def hold(self) -> None:
        """Gives up its draws in flight. None may have reached the sampler, and the runner must be told to skip them."""
        self.unwanted, self.tokens_in_flight = self.unwanted + self.tokens_in_flight, 0
        self.decoding, self.computed = False, min(self.computed, self.length)

    def extend(self, token_ids: list[int]) -> None:
        """Goes on after tokens that the host has decided. With none, its last one is computed again for its logits."""
        self.hold()
        self.output += token_ids
        self.computed, self.outdated = min(self.computed, self.length - 1), self.outdated or bool(token_ids)

    def propose(self, draft: list[int]) -> None:
        """It must have no step in flight."""
        self.extend([])
        self.draft = draft

    def admission(self) -> Admission:
        assert self.slot is not None
        sampling, prompt = self.request.sampling, self.request.prompt_token_ids
        return Admission(
            self.slot, sampling, self.seed, self.index, prompt, tuple(self.output), self.budget, self.adapter
        )

    def tokens(self, start: int, stop: int) -> list[int]:
        prompt = self.request.prompt_token_ids
        return [*prompt[start:stop], *self.output[max(start - len(prompt), 0) : max(stop - len(prompt), 0)]]

    def supplied_within(self, start: int, stop: int) -> list[Supplied]:
        return [part for each in self.supplied if len((part := each.within(start, stop)).positions)]

    def page_name(self, index: int, page_size: int) -> bytes:
        """A cryptographic hash, so that no caller can craft a prompt that reads another's pages."""
        while len(self.names) <= index:
            start = len(self.names) * page_size
            parent = self.names[-1] if self.names else self.namespace
            content = parent + array("i", self.tokens(start, start + page_size))
            for each in self.supplied:  # the pages before an image are shared with any other
                content += each.name * (start <= int(each.positions[0]) < start + page_size)
            self.names.append(hashlib.sha256(content).digest())
        return self.names[index]
