"""Gathers what is to be said while the last message is on its way, so that many parts cost one write."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

BATCH_BYTES = 2**20  # a message takes no further part beyond this

Message = TypeVar("Message")


class Outbox(Generic[Message]):
    def __init__(self, kind: Callable[[], Message]) -> None:
        self._kind, self._size = kind, 0
        self._messages: deque[Message] = deque()
        self._woken, self.empty = asyncio.Event(), asyncio.Event()
        self.empty.set()

    def next(self, size: int = 0) -> Message:
        """The message to which a part of this size is to be added, at once."""
        if not self._messages or self._size + size > BATCH_BYTES:
            self._messages.append(self._kind())
            self._size = 0
            self._woken.set()
            self.empty.clear()
        self._size += size
        return self._messages[-1]

    async def send(self, write: Callable[[Message], Awaitable[None]]) -> None:
        """Until it is cancelled, or a write fails."""
        while await self._woken.wait():
            while self._messages:
                await write(self._messages.popleft())
            self._woken.clear()
            self.empty.set()
