"""One generation with any number of readers, each at its own pace."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Hashable, Iterable

from jaxserve.protocol import DeadlineExceeded, Event, Unavailable


class Broadcast:
    def __init__(self) -> None:
        self.events: list[Event] = []
        self.readers = 0
        self._ended = False
        self._error: BaseException | None = None
        self._waiters: list[asyncio.Future[None]] = []

    def add(self, events: Iterable[Event]) -> None:
        self.events += events
        self._wake()

    def end(self, error: BaseException | None = None) -> None:
        if not self._ended:
            self._ended, self._error = True, error
            self._wake()

    async def read(self, deadline: float | None = None) -> AsyncGenerator[Event, None]:
        """From the first event. `deadline` is on the event loop's clock."""
        loop, position = asyncio.get_running_loop(), 0
        timer = None if deadline is None else loop.call_at(deadline, self._wake)
        self.readers += 1
        try:
            while position < len(self.events) or not self._ended:
                if position < len(self.events):
                    yield self.events[(position := position + 1) - 1]
                elif deadline is not None and loop.time() >= deadline - 0.001:
                    raise DeadlineExceeded("the request did not finish within its timeout")
                else:
                    self._waiters.append(waiter := loop.create_future())
                    await waiter
            if self._error:
                raise self._error
        finally:
            self.readers -= 1
            if timer:
                timer.cancel()

    def _wake(self) -> None:
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)


def deadline_of(timeout: float | None) -> float | None:
    return None if timeout is None else asyncio.get_running_loop().time() + min(timeout, 1e8)


class Flights:
    """Requests with one key share the generation that the first of them starts. It stops when the last has left."""

    def __init__(self) -> None:
        self._flights: dict[Hashable, tuple[Broadcast, asyncio.Task[None]]] = {}
        self.shared = 0

    async def join(
        self, key: Hashable, start: Callable[[], AsyncGenerator[Event, None]], timeout: float | None
    ) -> AsyncGenerator[Event, None]:
        if key in self._flights:
            self.shared += 1
        else:
            self._flights[key] = (broadcast := Broadcast()), asyncio.create_task(self._fly(key, start(), broadcast))
        broadcast, task = self._flights[key]
        try:
            async with contextlib.aclosing(broadcast.read(deadline_of(timeout))) as events:
                async for event in events:
                    yield event
        finally:
            if not broadcast.readers:
                self._forget(key, broadcast)
                task.cancel()

    async def _fly(self, key: Hashable, events: AsyncGenerator[Event, None], broadcast: Broadcast) -> None:
        try:
            async with contextlib.aclosing(events):
                async for event in events:
                    broadcast.add((event,))
            broadcast.end()
        except Exception as error:
            broadcast.end(error)
        finally:
            broadcast.end(Unavailable("the server closed before this request finished"))
            self._forget(key, broadcast)

    def _forget(self, key: Hashable, broadcast: Broadcast) -> None:
        if key in self._flights and self._flights[key][0] is broadcast:
            del self._flights[key]
