"""The limit on what unfinished requests may hold, in tokens."""

import threading
from collections import Counter

from jaxserve.protocol import EncodeRequest, Overloaded, Request, limits

MIN_QUEUED_TOKENS = 8_000_000


class QueueRoom:
    """For any thread.

    Background work leaves half of it to others, and a tenant holds no more than it leaves free. Either rule lets in a
    request so large that it must go alone.
    """

    def __init__(self, limit: int) -> None:
        self.limit, self.held = limit, 0
        self._tenants: Counter[str] = Counter()
        self._lock = threading.Lock()

    def reserve(self, request: Request | EncodeRequest, size: int, held: int = 0) -> int:
        """Raises what a request holds from `held` to `size`, or refuses it."""
        with self._lock:
            others, own = self.held - held, self._tenants[request.tenant] - held
            if others + size > (self.limit // 2 if request.priority == limits.BACKGROUND and others else self.limit):
                raise Overloaded(f"the queue is full: it holds {self.held} of {self.limit} tokens; retry shortly")
            if request.tenant and own and own + size > self.limit - others - size:
                raise Overloaded(f"your requests hold their share of the queue, {own} tokens; retry shortly")
            self.held += size - held
            self._tenants[request.tenant] = own + size
        return size

    def release(self, request: Request | EncodeRequest, size: int) -> None:
        with self._lock:
            self.held -= size
            if left := self._tenants.pop(request.tenant) - size:
                self._tenants[request.tenant] = left
