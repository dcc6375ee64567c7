"""The way from the engine's thread to callers' event loops."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from jaxserve.engine.generation import Generation
from jaxserve.protocol import Event, JaxserveError

Events = asyncio.Queue[Event | JaxserveError]  # unbounded, but admission has counted all that can come
Outbox = list[tuple[Generation, Event | JaxserveError]]


class Listeners:
    def __init__(self) -> None:
        self._queues: dict[Generation, tuple[asyncio.AbstractEventLoop, Events]] = {}

    @contextlib.contextmanager
    def listen(self, generation: Generation) -> Iterator[Events]:
        events: Events = asyncio.Queue()
        self._queues[generation] = (asyncio.get_running_loop(), events)
        try:
            yield events
        finally:
            del self._queues[generation]

    def deliver(self, outbox: Outbox) -> list[Generation]:
        """Wakes each event loop once, however many requests the step served. Returns those whose loop has closed."""
        by_loop: dict[asyncio.AbstractEventLoop, list[tuple[Events, Event | JaxserveError]]] = {}
        for generation, event in outbox:
            if listener := self._queues.get(generation):
                by_loop.setdefault(listener[0], []).append((listener[1], event))
        abandoned = []
        for loop, deliveries in by_loop.items():
            try:
                loop.call_soon_threadsafe(_put_all, deliveries)
            except RuntimeError:
                abandoned += [generation for generation, (own, _) in self._queues.copy().items() if own is loop]
        return abandoned

    def fail_all(self, error: Callable[[], JaxserveError]) -> None:
        self.deliver([(generation, error()) for generation in self._queues.copy()])


def _put_all(deliveries: list[tuple[Events, Event | JaxserveError]]) -> None:
    for events, event in deliveries:
        events.put_nowait(event)
