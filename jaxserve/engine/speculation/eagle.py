"""Drafts with an EAGLE-3 head, from the hidden states that the model keeps beside its KV cache."""

from collections import abc
from itertools import groupby, takewhile

import numpy as np
from jax import Array

from jaxserve.engine.speculation.drafter import Outlook
from jaxserve.engine.speculation.seats import SeatedDrafter
from jaxserve.runner import rows
from jaxserve.runner.eagle import HeadRunner, Reading
from jaxserve.runner.runner import Runner
from jaxserve.scheduler import Sequence

HALF_LIFE = 120.0  # seconds. A head's record varies little with the text, and every new try reads what it has missed.

Part = tuple[Sequence, Reading]


class EagleDrafter(SeatedDrafter):
    """A seat's `read` counts hidden states. What the head stored while it drafted came from its own, and is redone."""

    _model: Runner

    def __init__(self, head: HeadRunner, taps: tuple[int, ...], cost: float) -> None:
        super().__init__(head.shapes, cost, HALF_LIFE)
        self._head, self.taps = head, taps

    def attach(self, runner: Runner) -> None:
        self._model = runner
        self._head.prepare(runner.shapes.token_buckets)

    def outlook(self, sequence: Sequence, most: int) -> Outlook:
        """Tokens that a grammar forced have no hidden states until the next step."""
        return super().outlook(sequence, most if sequence.computed >= sequence.length - 1 else 0)

    def propose(self, lengths: abc.Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        seated = sorted((each for each in lengths if self._seat(each, lengths[each])), key=lambda each: each.shard)
        calls = [
            (parts, self._launch(parts, shard))
            for shard, sequences in groupby(seated, lambda each: each.shard)
            for parts in self._divide({sequence: lengths[sequence] for sequence in sequences})
        ]
        drafts = {
            sequence: list(takewhile(lambda token: token >= 0, tokens))
            for parts, drawn in calls
            for (sequence, reading), tokens in zip(parts, np.asarray(drawn).tolist(), strict=False)
            if reading.length
        }
        for sequence, draft in drafts.items():
            if not draft:
                self._count(sequence, 0, 1)
        return drafts

    def close(self) -> None:
        self._head.close()

    def _divide(self, lengths: abc.Mapping[Sequence, int]) -> list[list[Part]]:
        """Into calls. There is one, unless a prompt is still to be read."""
        calls: list[list[Part]] = []
        room = 0
        for sequence, length in lengths.items():
            seat, end = self._seats[sequence], sequence.length - 1
            row = rows.encode(rows.sampling_row(sequence.admission()))
            seat.read = min(seat.read, end - 1)
            while seat.read < end:
                if not room:
                    calls.append([])
                    room = self._model.shapes.max_tokens
                stop = min(seat.read + room, end)
                tokens = sequence.tokens(seat.read + 1, stop + 1)
                calls[-1].append((sequence, Reading(seat.read, tokens, seat.pages, row, length * (stop == end))))
                seat.read, room = stop, room - len(tokens)
        return calls

    def _launch(self, parts: list[Part], shard: int) -> Array:
        size = self._model.shapes.page_size
        places = [
            sequence.pages[position // size] * size + position % size
            for sequence, reading in parts
            for position in range(reading.start, reading.start + len(reading.token_ids))
        ]
        return self._head.launch(self._model.read_taps(places, shard), [reading for _, reading in parts])
