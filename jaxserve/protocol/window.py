"""Runs any number of prompts through a `Backend`, a bounded window of them at a time."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import replace

from jaxserve.protocol.backend import Backend
from jaxserve.protocol.errors import DeadlineExceeded, JaxserveError, Overloaded, Unavailable
from jaxserve.protocol.outputs import RequestOutput, add_event, empty_output
from jaxserve.protocol.prompts import Draft
from jaxserve.protocol.request import Request

WINDOW_PER_SEQUENCE = 2  # requests in flight per sequence that the engine can run, so that one is always waiting
TOKENIZING_WINDOW = 16
MIN_RETRY_SECONDS = 0.01


@contextlib.asynccontextmanager
async def within(timeout: float | None) -> AsyncIterator[Callable[[], float | None]]:
    """Raises `DeadlineExceeded` after `timeout` seconds. Gives a function that tells the seconds left."""
    clock = asyncio.get_running_loop().time
    limit = asyncio.timeout(timeout)

    def left() -> float | None:
        end = limit.when()
        return None if end is None else max(end - clock(), 0.0)

    try:
        async with limit:
            yield left
    except TimeoutError:
        if not limit.expired():
            raise
        raise DeadlineExceeded(f"the call did not finish within its timeout of {timeout:g} s") from None


async def complete_all(
    backend: Backend, drafts: Sequence[Draft], timeout: float | None, on_finished: Callable[[], object]
) -> list[RequestOutput]:
    """Results in the order of `drafts`. All are checked before the first runs, and one failure cancels the rest."""
    prepared: dict[int, tuple[Request, str | None]] = {}
    outputs: dict[int, RequestOutput] = {}
    room = asyncio.Condition()

    async def prepare(index: int) -> None:
        prepared[index] = await drafts[index].prepare(backend, info, stream=False)

    async def finish(index: int) -> None:
        request, text = prepared.pop(index)
        while index not in outputs:
            try:
                attempt = request if timeout is None else replace(request, timeout=left())
                outputs[index] = await complete(backend, attempt, text)
            except Overloaded as refusal:
                # The queue has room once one of our own requests ends, which is often long before `retry_after`.
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(max(refusal.retry_after, MIN_RETRY_SECONDS)), room:
                        await room.wait()
        on_finished()
        async with room:
            room.notify(2)  # more than one, so that the window grows back

    async with within(timeout) as left:
        info = await backend.info()
        await _for_each(len(drafts), prepare, TOKENIZING_WINDOW)
        await _for_each(len(drafts), finish, WINDOW_PER_SEQUENCE * info.max_num_seqs)
    return [outputs[index] for index in range(len(drafts))]


async def complete(backend: Backend, request: Request, text: str | None) -> RequestOutput:
    output = empty_output(request, text)
    async with contextlib.aclosing(backend.generate(request)) as events:
        async for event in events:
            add_event(output, event)
    if not output.finished:
        raise Unavailable("the reply ended before every sample had finished")
    return output


async def _for_each(count: int, action: Callable[[int], Awaitable[None]], window: int) -> None:
    indices = iter(range(count))

    async def work() -> None:
        for index in indices:
            try:
                await action(index)
            except JaxserveError as error:
                if count > 1:
                    error.args = (f"prompt {index}: {error}",)
                raise

    workers = [asyncio.create_task(work()) for _ in range(min(count, max(window, 1)))]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            if not worker.cancelling():
                worker.cancel()
        await asyncio.gather(*workers, return_exceptions=True)
