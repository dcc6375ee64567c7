"""Drafts with a smaller model, which samples with the request's own noise, and so tends to draw the same tokens."""

from collections.abc import Mapping
from itertools import takewhile

from jaxserve.engine.speculation.seats import SeatedDrafter
from jaxserve.protocol.step import FROM_SLOT, Admission, Chunk, StepPlan
from jaxserve.runner.launched import Launched
from jaxserve.runner.runner import Runner
from jaxserve.scheduler import Sequence


class ModelDrafter(SeatedDrafter):
    def __init__(self, runner: Runner, vocab_size: int, cost: float) -> None:
        """`vocab_size` is the target's. The two can be padded differently."""
        super().__init__(runner.shapes, cost)
        self._runner, self._vocab_size = runner, vocab_size

    def propose(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        lengths = {sequence: length for sequence, length in lengths.items() if self._seat(sequence, length)}
        steps = self._read(lengths)
        drafted = 1
        while going := [self._seats[sequence].slot for sequence, length in lengths.items() if length > drafted]:
            repeats = min(max(lengths.values()) - drafted, self._shapes.max_repeats)
            chunks = [Chunk(slot, FROM_SLOT, (FROM_SLOT,), 0, (), True) for slot in going]
            steps.append(self._runner.launch(StepPlan([], chunks, repeats)))
            drafted += repeats
        drawn: dict[int, list[int]] = {self._seats[sequence].slot: [] for sequence in lengths}
        for step in steps:
            for chunk, result in zip(step.plan.chunks, step.result(), strict=True):
                drawn[chunk.slot] += result.token_ids
        drafts = {}
        for sequence in lengths:
            seat = self._seats[sequence]
            drafts[sequence] = list(takewhile(lambda token: 0 <= token < self._vocab_size, drawn[seat.slot]))
            seat.ahead = len(drafts[sequence]) - 1
            if not drafts[sequence]:
                self._count(sequence, 0, 1)
        return drafts

    def close(self) -> None:
        self._runner.close()

    def _read(self, lengths: Mapping[Sequence, int]) -> list[Launched]:
        """Launches the steps that bring each sequence up to date, and draw its first draft token."""
        admissions: list[Admission] = []
        plans: list[list[Chunk]] = []
        room = 0
        for sequence, length in lengths.items():
            seat, end = self._seats[sequence], sequence.length
            budget = len(sequence.output) + length  # so the device ends each draft
            admissions.append(sequence.admission()._replace(slot=seat.slot, sampling=seat.sampling, budget=budget))
            seat.read = min(seat.read, end - 1)
            while seat.read < end:
                if not room:
                    plans.append([])
                    room = self._shapes.max_tokens
                tokens = sequence.tokens(seat.read, min(seat.read + room, end))
                tokens = [min(token, self._shapes.vocab_size - 1) for token in tokens]
                pages, last = seat.pages[seat.pages_sent :], seat.read + len(tokens) == end
                plans[-1].append(Chunk(seat.slot, seat.read, tokens, seat.pages_sent, pages, last))
                seat.read, seat.pages_sent, room = seat.read + len(tokens), len(seat.pages), room - len(tokens)
        return [self._runner.launch(StepPlan([] if i else admissions, chunks)) for i, chunks in enumerate(plans)]
