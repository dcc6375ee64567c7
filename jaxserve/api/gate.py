"""Stands between the APIs and a `Backend` that may still be loading, or be on its way out."""

import contextlib
from collections.abc import AsyncGenerator, Sequence

from jaxserve.protocol import Backend, Chat, Event, ModelInfo, Request, Unavailable


class Gate:
    """A `Backend` that refuses new calls unless it is serving. Health checks read `state`; any thread can set it."""

    def __init__(self) -> None:
        self.state = "loading"  # then "serving"; then "draining" or "failed"
        self.active = 0  # generations that have not ended
        self._backend: Backend | None = None

    @property
    def serving(self) -> bool:
        return self.state == "serving"

    def open(self, backend: Backend) -> None:
        self._backend, self.state = backend, "serving"

    async def info(self) -> ModelInfo:
        return await self._admit().info()

    async def tokenize(self, prompt: str | Chat, *, add_special_tokens: bool = True) -> list[int]:
        return await self._admit().tokenize(prompt, add_special_tokens=add_special_tokens)

    async def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        return await self._admit().detokenize(token_ids, skip_special_tokens=skip_special_tokens)

    async def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        backend = self._admit()
        self.active += 1
        try:
            async with contextlib.aclosing(backend.generate(request)) as events:
                async for event in events:
                    yield event
        finally:
            self.active -= 1

    def _admit(self) -> Backend:
        if self._backend is None or not self.serving:
            raise Unavailable(f"the server takes no requests now ({self.state}); retry, or use another replica")
        return self._backend
