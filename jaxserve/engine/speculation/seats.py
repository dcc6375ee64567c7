"""What drafters with a KV cache of their own share: a seat and pages for each sequence, and a record of its drafts.

Such a drafter reads a sequence only when asked to draft for it. So while it is not worth asking, it costs no time.
"""

import time
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from jaxserve.engine.speculation.drafter import Drafter, Outlook
from jaxserve.protocol import SamplingParams
from jaxserve.runner.shapes import Shapes
from jaxserve.scheduler import PagePool, Sequence

HOPE = 0.8  # the acceptance that is assumed of a drafter without a record
HALF_LIFE = 4.0  # seconds. A bad record fades, so that the drafter is tried again.
PRIOR_TOKENS = 8  # the weight of what is assumed, beside a record


@dataclass(slots=True)
class Record:
    half_life: float
    hits: float = 0.0
    tries: float = 0.0
    at: float = 0.0

    def add(self, hits: int, tries: int) -> None:
        fading = 0.5 ** (((now := time.monotonic()) - self.at) / self.half_life)
        self.hits, self.tries, self.at = self.hits * fading + hits, self.tries * fading + tries, now

    def rate(self, assumed: float) -> float:
        self.add(0, 0)
        return (self.hits + PRIOR_TOKENS * assumed) / (self.tries + PRIOR_TOKENS)


@dataclass(slots=True)
class Seat:
    slot: int
    sampling: SamplingParams
    pages: list[int] = field(default_factory=list)
    pages_sent: int = 0
    read: int = 0  # tokens of the sequence whose keys and values are stored
    ahead: int = 0  # tokens of its last draft that are stored after those


class SeatedDrafter(Drafter):
    def __init__(self, shapes: Shapes, cost: float, half_life: float = HALF_LIFE) -> None:
        self._shapes, self.cost = shapes, cost
        self._pool = PagePool(shapes.num_pages, shapes.page_size, caching=False)
        self._slots = list(range(shapes.max_sequences))
        self._seats: dict[Sequence, Seat] = {}
        self._overall = Record(half_life)
        self._records: WeakKeyDictionary[Sequence, Record] = WeakKeyDictionary()

    def outlook(self, sequence: Sequence, most: int) -> Outlook:
        for gone in [each for each in self._seats if each.finished or each.slot is None]:
            self._pool.release((left := self._seats.pop(gone)).pages)
            self._slots.append(left.slot)
        seat, most = self._seats.get(sequence), min(most, self._shapes.max_model_len - sequence.length)
        if not self._has_room(sequence, most):
            return Outlook([])
        rate = self._records.setdefault(sequence, Record(HALF_LIFE)).rate(self._overall.rate(HOPE))
        return Outlook([rate] * most, max(sequence.length - 2 - (seat.read if seat else 0), 0))

    def verified(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        self._count(sequence, accepted, min(accepted + 1, drafted))
        if seat := self._seats.get(sequence):
            seat.read += min(accepted, seat.ahead)

    def _count(self, sequence: Sequence, hits: int, tries: int) -> None:
        self._overall.add(hits, tries)
        self._records[sequence].add(hits, tries)

    def _pages_needed(self, sequence: Sequence, length: int) -> int:
        seat = self._seats.get(sequence)
        return max(self._pool.pages_for(sequence.length + length) - (len(seat.pages) if seat else 0), 0)

    def _has_room(self, sequence: Sequence, length: int) -> bool:
        seated = sequence in self._seats or bool(self._slots)
        return seated and self._pages_needed(sequence, length) <= self._pool.available

    def _seat(self, sequence: Sequence, length: int) -> bool:
        if not self._has_room(sequence, length):
            return False
        if sequence not in self._seats:
            # Penalties, bias and masks are left out, so that a whole draft is one call to the device.
            asked = sequence.request.sampling
            cuts = {name: getattr(asked, name) for name in ("temperature", "top_k", "top_p", "min_p")}
            self._seats[sequence] = Seat(self._slots.pop(), SamplingParams(**cuts, ignore_eos=True))
        self._seats[sequence].pages += self._pool.allocate(self._pages_needed(sequence, length))
        return True
