"""The order in which an encoder takes the inputs of many requests."""

import heapq
import itertools
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

from jaxserve.protocol.limits import BACKGROUND

Owner = TypeVar("Owner", bound=Hashable)


class FairQueue(Generic[Owner]):
    """Lower priorities go first. Requests of one priority get equal shares of tokens, however many inputs they have.

    Each request waits with its next input, under the reading of a clock at which that input would end if every request
    were served a token per tick. The clock follows the inputs that are taken, so none waits for ever among its equals.
    A tenant's requests together get the share of its weight.
    Background inputs share a step with no others, and go one at a time if they are longer than their cap.
    """

    def __init__(self, max_background_tokens: int = 0) -> None:
        self._background_tokens = max_background_tokens
        self._heap: list[
            tuple[int, float, int, int, Owner]
        ] = []  # priority, end, arrival, the input's index, its owner
        self._lengths: dict[Owner, Sequence[int]] = {}
        self._tenants: dict[Owner, tuple[str, float]] = {}
        self._requests: Counter[str] = Counter()  # by tenant
        self._clock, self._arrivals = 0.0, itertools.count()

    def __len__(self) -> int:
        """Requests with inputs left."""
        return len(self._lengths)

    def add(self, owner: Owner, lengths: Sequence[int], priority: int = 0, tenant: str = "", weight: float = 1) -> None:
        self._lengths[owner], self._tenants[owner] = lengths, (tenant, weight)
        self._requests[tenant] += 1
        heapq.heappush(self._heap, (priority, self._end(owner, 0), next(self._arrivals), 0, owner))

    def drop(self, owner: Owner) -> None:
        if self._forget(owner) and len(self._heap) > 2 * len(self._lengths):
            self._heap = [entry for entry in self._heap if entry[-1] in self._lengths]
            heapq.heapify(self._heap)

    def take(self, max_tokens: int, max_inputs: int) -> list[tuple[Owner, int]]:
        """The next step's inputs, each as its owner and index. It ends at the first that does not fit."""
        taken: list[tuple[Owner, int]] = []
        spare = self._background_tokens
        while self._heap and len(taken) < max_inputs:
            priority, end, arrival, index, owner = self._heap[0]
            lengths = self._lengths.get(owner)
            if lengths is not None and lengths[index] > (spare if priority == BACKGROUND and taken else max_tokens):
                break
            heapq.heappop(self._heap)
            if lengths is None:
                continue
            taken.append((owner, index))
            spare = min(spare, max_tokens) - lengths[index] if priority == BACKGROUND else 0
            max_tokens, self._clock = max_tokens - lengths[index], max(self._clock, end)
            if index + 1 < len(lengths):
                heapq.heappush(self._heap, (priority, self._end(owner, index + 1), arrival, index + 1, owner))
            else:
                self._forget(owner)
        return taken

    def _end(self, owner: Owner, index: int) -> float:
        tenant, weight = self._tenants[owner]
        return self._clock + self._lengths[owner][index] * (self._requests[tenant] / weight if tenant else 1)

    def _forget(self, owner: Owner) -> bool:
        if found := self._lengths.pop(owner, None) is not None:
            self._requests -= Counter([self._tenants.pop(owner)[0]])
        return found
