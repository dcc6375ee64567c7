"""The requests that one connection runs at once, on a KServe stream or a WebSocket."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from jaxserve.api.gate import Gate

MAX_REQUESTS = 256
MAX_BYTES = 64 * 2**20  # of their messages together; one request alone always has room
POLL_SECONDS = 0.25


class InFlight:
    """A request keeps its place until its last reply is written, which bounds what a caller that stalls can hold."""

    def __init__(self) -> None:
        self._sizes: dict[asyncio.Task[None], int] = {}
        self._bytes = 0
        self._reader: asyncio.Task[None] | None = None

    def has_room(self, size: int) -> bool:
        return not self._sizes or (len(self._sizes) < MAX_REQUESTS and self._bytes + size <= MAX_BYTES)

    async def wait_for_room(self, size: int) -> None:
        while not self.has_room(size):
            await asyncio.wait(self._sizes, return_when=asyncio.FIRST_COMPLETED)

    def start(self, size: int, request: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """`request` reports its own errors."""
        task = asyncio.create_task(request)
        self._sizes[task] = size
        self._bytes += size
        task.add_done_callback(self._end)
        return task

    async def finished(self) -> None:
        while self._sizes:
            await asyncio.wait(self._sizes)

    async def serve(self, gate: Gate, read: Callable[[], Coroutine[Any, Any, None]]) -> bool:
        """Runs `read`, which starts the requests, and cancels those that it leaves behind.

        Returns True if it stopped `read` because the server is on its way out and no request is left.
        """
        reader = self._reader = asyncio.create_task(read())
        try:
            while not (await asyncio.wait([reader], timeout=POLL_SECONDS))[0]:
                if gate.state in ("draining", "failed") and not self._sizes:
                    return True
            if not reader.cancelled():
                reader.result()
            return False
        finally:
            tasks = [reader, *self._sizes]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def stop(self) -> None:
        """Makes `serve` return."""
        if self._reader:
            self._reader.cancel()

    def _end(self, task: asyncio.Task[None]) -> None:
        self._bytes -= self._sizes.pop(task)
