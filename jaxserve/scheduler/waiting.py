"""The sequences that wait: by priority, then by whose tenant has had the fewest tokens for its weight, then by arrival.

A tenant that was not waiting has saved up nothing. It starts level with those that were, less a small credit which
puts it at the front once.
"""

import heapq
from dataclasses import dataclass, field

from jaxserve.scheduler.sequence import Sequence


@dataclass(eq=False, slots=True)
class Share:
    """One tenant's part of a scheduler."""

    weight: float = 1.0
    used: float = 0.0  # tokens scheduled, each over the weight
    running: int = 0  # sequences
    members: int = 0  # sequences that have not finished
    queue: list[tuple[tuple[int, int], Sequence]] = field(default_factory=list)  # a heap
    abandoned: int = 0  # finished sequences still in it

    @property
    def has_backlog(self) -> bool:
        return self.members - self.running > 1

    def first(self) -> Sequence:
        while self.queue[0][1].finished:
            heapq.heappop(self.queue)
            self.abandoned -= 1
        return self.queue[0][1]


class Waiting:
    def __init__(self, credit: int) -> None:
        self.count = 0
        self.tenants = 0  # that have unfinished sequences
        self.metered = False  # tokens are counted only once a tenant has been seen
        self._credit, self._level = credit, 0.0
        self._shares: dict[str, Share] = {}
        self._queued: set[Share] = set()
        self._first: Sequence | None = None

    def add(self, sequence: Sequence) -> None:
        """A new one. It gets its `share`."""
        request = sequence.request
        self.metered |= bool(request.tenant)
        if not self.tenants:
            self._shares, self._level = {}, 0.0
        level = min((share.used for share in self._queued), default=self._level) - self._credit
        if request.tenant not in self._shares:  # those that are gone are kept only while they are ahead
            self._shares = {name: each for name, each in self._shares.items() if each.members or each.used > level}
            self._shares[request.tenant] = Share(used=level)
        share = sequence.share = self._shares[request.tenant]
        if share not in self._queued:
            share.used = max(share.used, level)
        self.tenants += not share.members
        share.weight, share.members = request.weight, share.members + 1
        self.put(sequence)

    def put(self, sequence: Sequence) -> None:
        heapq.heappush(sequence.share.queue, (sequence.rank, sequence))
        self._queued.add(sequence.share)
        self.count, self._first = self.count + 1, None

    def first(self) -> Sequence | None:
        """It stays the first until the queue changes, or `reconsider` is called."""
        if self._first is None and self._queued:
            heads = (share.first() for share in self._queued)
            self._first = min(heads, key=lambda each: (each.rank[0], each.share.used, each.rank[1]))
        return self._first

    def reconsider(self) -> None:
        if self.tenants > 1:
            self._first = None

    def take(self, sequence: Sequence) -> None:
        """Its tenant's first."""
        heapq.heappop(sequence.share.queue)
        self._level = max(self._level, sequence.share.used)
        self._shrunk(sequence.share)

    def finish(self, sequence: Sequence) -> None:
        """Whether or not it waits."""
        share = sequence.share
        share.members -= 1
        self.tenants -= not share.members
        if sequence.slot is None:
            share.abandoned += 1
            if 2 * share.abandoned > len(share.queue):
                share.queue, share.abandoned = sorted(entry for entry in share.queue if not entry[1].finished), 0
            self._shrunk(share)

    def _shrunk(self, share: Share) -> None:
        self.count, self._first = self.count - 1, None
        if len(share.queue) == share.abandoned:
            self._queued.remove(share)
