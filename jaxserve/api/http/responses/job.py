"""Runs one response to its end, for a caller that waits or in the background, and keeps the store up to date."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator

from jaxserve.api.http.answer import INLINE_POSITIONS
from jaxserve.api.http.errors import public
from jaxserve.api.http.logprobs import chat_logprobs
from jaxserve.api.http.responses.items import Json
from jaxserve.api.http.responses.output import Output
from jaxserve.api.http.responses.store import Store
from jaxserve.protocol import Backend, JaxserveError, Request, Unavailable

ADMISSION_SECONDS = 0.25  # a backend tells that it has taken a request only by its first event, which can take minutes


class Work:
    """What fills a response's output: one generation."""

    def __init__(self, backend: Backend, request: Request, output: Output) -> None:
        self.backend, self.request, self.output = backend, request, output

    async def steps(self) -> AsyncGenerator[None, None]:
        """Yields whenever the output has grown."""
        top = self.request.sampling.logprobs or 0
        async with contextlib.aclosing(self.backend.generate(self.request)) as events:
            async for event in events:
                if len(positions := event.logprobs or ()) > INLINE_POSITIONS:
                    self.output.add(event, await asyncio.to_thread(chat_logprobs, positions, top))
                else:
                    self.output.add(event, chat_logprobs(positions, top))
                yield
        if not (self.output.latest and self.output.latest.finish_reason):
            raise Unavailable("the reply ended before its sample had finished")

    async def end(self, error: JaxserveError | None) -> None:
        self.output.end(error, await self.reasoning_tokens())

    async def reasoning_tokens(self) -> int:
        """Counted from the text: how tokens fall into events depends on the load."""
        if text := "".join(self.output.reasoning):
            try:
                return len(await self.backend.tokenize(text, add_special_tokens=False))
            except Exception as error:  # the output is worth more than this figure
                public(error)
        return 0


class Job:
    """Use `events` or `start`, once. A response whose id nobody has learned leaves nothing in the store."""

    def __init__(self, work: Work, store: Store | None, items: list[Json]) -> None:
        self._work, self.output, self._store, self._items = work, work.output, store, items
        self._announced = False
        self._ending: asyncio.Task[None] | None = None
        self.task: asyncio.Task[None] | None = None

    async def events(self) -> AsyncGenerator[Json, None]:
        """A refusal is raised before the first. A later failure is told by the last two."""
        pending, error = self.output.events, None
        await self._begin()
        try:
            async with contextlib.aclosing(self._work.steps()) as steps:
                async for _ in steps:
                    self._announced = True
                    while pending:
                        yield pending.popleft()
        except Exception as cause:
            if not self._announced:
                raise
            error = public(cause)
        finally:
            await self._end(error)
        while pending:
            yield pending.popleft()

    async def start(self) -> None:
        """Returns once the request runs, or seems to be queued. A refusal by then is raised."""
        await self._begin()
        self.output.queue()
        verdict: asyncio.Future[JaxserveError | None] = asyncio.get_running_loop().create_future()
        self.task = asyncio.create_task(self._run(verdict))
        try:
            await asyncio.wait([verdict], timeout=ADMISSION_SECONDS)
            if verdict.done() and (error := verdict.result()):
                raise error
        except BaseException:
            await self.cancel()
            if self._store:
                await self._store.delete(self.output.id)
            raise

    async def cancel(self) -> None:
        """Returns once the store has the last word."""
        if self.task:
            self._interrupt()
            await asyncio.wait([self.task])

    def _interrupt(self) -> None:
        if self.task and not self._ending and not self.task.cancelling():
            self.task.cancel()

    async def _run(self, verdict: asyncio.Future[JaxserveError | None]) -> None:
        self._announced, error = True, None
        try:
            await self._flush()
            async with contextlib.aclosing(self._work.steps()) as steps:
                async for _ in steps:
                    if not verdict.done():
                        verdict.set_result(None)
                    await self._flush()
        except Exception as cause:
            error = public(cause)
            if not verdict.done():
                verdict.set_result(error)
        finally:
            with contextlib.suppress(JaxserveError):  # a store that is out tells its readers so itself
                await self._end(error)

    async def _flush(self) -> None:
        pending = self.output.events
        while pending and self._store:
            await self._store.append(self.output.id, pending[0])
            pending.popleft()  # only now, so that an interrupted write leaves no gap in the numbers

    async def _begin(self) -> None:
        if self._store:
            status = self.output.response["status"] if self.output.response["background"] else "in_progress"
            await self._store.begin(self.output.response | {"status": status}, self._items, self._interrupt)
        self._items = []

    async def _end(self, error: JaxserveError | None) -> None:
        """In a task of its own, which a caller that leaves cannot cut short."""
        self._ending = asyncio.create_task(self._conclude(error))
        await asyncio.shield(self._ending)

    async def _conclude(self, error: JaxserveError | None) -> None:
        output = self.output
        await self._work.end(error)
        if self._store and self._announced:
            await self._store.finish(output.response, list(output.events) if self.task else ())
        elif self._store:
            await self._store.delete(output.id)
