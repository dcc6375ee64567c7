"""Keeps a `Backend` full of rows, and tells a row's own failure from an outage.

A failure that names no row gives each row in flight a strike. Strikes make a row take more of the lanes, until it runs
alone. Only then can it be blamed: it must bring down, several times over, an engine that is well without it.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Literal

from jaxserve.batch.errors import JobStopped
from jaxserve.batch.rows import Result, Row
from jaxserve.batch.tasks import Task
from jaxserve.protocol import (
    Backend,
    EncodeRequest,
    GenerationFailed,
    InvalidRequest,
    JaxserveError,
    ModelInfo,
    NotFound,
    Overloaded,
    Request,
    SamplingParams,
    TextPair,
    Unauthenticated,
)
from jaxserve.protocol.window import MIN_RETRY_SECONDS, WINDOW_PER_SEQUENCE, complete

NARROWING = 8  # each strike after the first leaves a row this many times less company
DEATHS_ALONE = 3
MAX_BLAMED_IN_A_ROW = 10  # with no success between them; then it is the engine that is broken
CONTROL_FACTOR = 4  # a server must stay well for so many times as long as it lasted with the row
FIRST_WAIT, LONGEST_WAIT = 0.1, 10.0
PROBE_SECONDS = 60.0

# An engine in a process of ours restarts, one in this process cannot, and a server can be out for reasons of its own.
Keeper = Literal["restarting", "final", "remote"]
Strikes = dict[int, tuple[int, int]]  # by a row's index: its strikes, and how many it got alone

logger = logging.getLogger("jaxserve")


class Lanes:
    """A semaphore whose users take several places at once, in the order in which they came."""

    def __init__(self, width: int) -> None:
        self.width = self.free = width
        self._turn, self._freed = asyncio.Lock(), asyncio.Event()

    @contextlib.asynccontextmanager
    async def take(self, count: int) -> AsyncIterator[None]:
        async with self._turn:
            while self.free < count:
                self._freed.clear()
                await self._freed.wait()
            self.free -= count
        try:
            yield
        finally:
            self.free += count
            self._freed.set()


class Pump:
    def __init__(
        self, backend: Backend, info: ModelInfo, keeper: Keeper, max_outage: float, strikes: Strikes | None = None
    ) -> None:
        self._backend, self._info, self._keeper, self._max_outage = backend, info, keeper, max_outage
        self.strikes: Strikes = {} if strikes is None else strikes
        self._lanes, self._recovering = Lanes(WINDOW_PER_SEQUENCE * info.max_num_seqs), asyncio.Lock()
        self._down: JaxserveError | None = None  # the last failure, until a probe has succeeded
        self._failing_since: float | None = None
        self._blamed: set[int] = set()  # rows, since the last success
        self._proven = bool(self.strikes)  # a row has succeeded, or an earlier run has narrowed the fault down

    @property
    def width(self) -> int:
        return self._lanes.width

    async def run_all(self, task: Task, blocks: AsyncIterator[list[Row]], done: Callable[[Result], None]) -> None:
        """The next block starts while the last rows of this one run.

        A blamed row's result is held back until another row succeeds: an engine can answer the probe and nothing else.
        """
        held: list[Result] = []
        in_hand = asyncio.Semaphore(max(self.width // task.rows_at_once, 4))

        async def one(rows: Sequence[Row]) -> None:
            results = await self.run(task, rows)
            results, held[:] = [*held, *results], []
            for result in results:
                (held.append if result.index in self._blamed else done)(result)
            in_hand.release()

        try:
            async with asyncio.TaskGroup() as group:
                async for rows in blocks:
                    for start in range(0, len(rows), task.rows_at_once):
                        await in_hand.acquire()
                        group.create_task(one(rows[start : start + task.rows_at_once]))
        except ExceptionGroup as errors:
            if len(self._blamed) >= MAX_BLAMED_IN_A_ROW:  # the strikes were the engine's
                self.strikes.clear()
            raise errors.exceptions[0] from errors.exceptions[0].__cause__
        if len(held) > 1 and not self._proven:
            self.strikes |= dict.fromkeys((result.index for result in held), (1, 0))
            raise JobStopped(f"the engine failed on each of {len(held)} rows and ran none, so the fault may be its own")
        for result in held:
            done(result)

    async def run(self, task: Task, rows: Sequence[Row]) -> list[Result]:
        """A result for each, or `JobStopped`."""
        if len(rows) > 1 and any(row.fault or self._is_alone(row) for row in rows):
            return await self._halves(task, rows)
        if rows[0].fault:
            return [task.failed(rows[0], InvalidRequest(rows[0].fault))]
        while len(rows) == 1 or not self._is_alone(rows[0]):
            try:
                if (results := await self._attempt(task, rows)) is not None:
                    break
            except (InvalidRequest, GenerationFailed) as error:
                results = [task.failed(rows[0], error)] if len(rows) == 1 else await self._halves(task, rows)
                break
            except Overloaded as refusal:
                if self._lanes.free == self.width:  # so it is not our own rows that fill the queue
                    self._check_patience(refusal)
                await asyncio.sleep(min(max(refusal.retry_after, MIN_RETRY_SECONDS), LONGEST_WAIT))
        else:
            results = await self._halves(task, rows)
        for row in rows:
            self.strikes.pop(row.index, None)
        return results

    async def _halves(self, task: Task, rows: Sequence[Row]) -> list[Result]:
        return [*await self.run(task, rows[: len(rows) // 2]), *await self.run(task, rows[len(rows) // 2 :])]

    def _lanes_for(self, row: Row) -> int:
        strikes = self.strikes.get(row.index, (0, 0))[0]
        return min(NARROWING ** min(max(strikes - 1, 0), 8), self.width)

    def _is_alone(self, row: Row) -> bool:
        return self._lanes_for(row) == self.width

    async def _attempt(self, task: Task, rows: Sequence[Row]) -> list[Result] | None:
        """None if it is to be tried again."""
        first = rows[0]
        async with self._lanes.take(lanes := self._lanes_for(first)):
            if self._down:
                await self._recover()
            strikes, alone = self.strikes.get(first.index, (0, 0))
            if alone >= DEATHS_ALONE:
                return [self._blame(task, first)]
            began = time.monotonic()
            try:
                results = await task.run(rows)
            except (InvalidRequest, GenerationFailed, Overloaded):
                raise
            except (NotFound, Unauthenticated) as error:
                raise JobStopped(f"the server no longer takes this job: {error}") from None
            except JaxserveError as error:
                if not self._down:
                    logger.warning("%s; trying again", error)
                self._down, self._failing_since = error, self._failing_since or time.monotonic()
                if lanes == self.width and await self._is_well_without(time.monotonic() - began):
                    alone, self._failing_since = alone + 1, None
                else:
                    alone = 0
                self.strikes |= dict.fromkeys((row.index for row in rows), (strikes + 1, alone))
                return None
            self._failing_since, self._blamed, self._proven = None, set(), True
            return results

    def _blame(self, task: Task, row: Row) -> Result:
        self._blamed.add(row.index)
        if (blamed := len(self._blamed)) >= MAX_BLAMED_IN_A_ROW:
            raise JobStopped(f"the engine failed on each of {blamed} rows in turn, so the fault is its own")
        logger.warning("%s brought the engine down %d times when it ran alone", row.where, DEATHS_ALONE)
        return task.failed(
            row, InvalidRequest(f"the row brought the engine down {DEATHS_ALONE} times when it ran alone")
        )

    async def _is_well_without(self, lasted: float) -> bool:
        """A server that keeps going down by itself would otherwise get a long row blamed."""
        if self._keeper != "remote":
            return True
        await self._recover()
        end = time.monotonic() + CONTROL_FACTOR * lasted
        while not (failure := await self._probe()):
            if time.monotonic() >= end:
                return True
            await asyncio.sleep(FIRST_WAIT / 2)
        self._down = failure
        self._check_patience(failure)
        return False

    async def _recover(self) -> None:
        async with self._recovering:
            wait = FIRST_WAIT
            while self._down:
                if self._keeper == "restarting":  # its start may take longer than an outage is waited for
                    self._failing_since = self._failing_since if wait > FIRST_WAIT else None
                failure = await self._probe()
                if failure and self._keeper == "final":
                    raise JobStopped(str(self._down))
                self._down = failure
                if failure:
                    self._check_patience(failure)
                    await asyncio.sleep(wait)
                    wait = min(2 * wait, LONGEST_WAIT)

    def _check_patience(self, failure: JaxserveError) -> None:
        self._failing_since = self._failing_since or time.monotonic()
        if (seconds := time.monotonic() - self._failing_since) >= self._max_outage:
            raise JobStopped(f"no row has run for {seconds:.0f} s: {failure}")

    async def _probe(self) -> JaxserveError | None:
        """The smallest real request."""
        task, timeout = self._info.tasks[0], PROBE_SECONDS if self._keeper == "remote" else None
        try:
            if task == "generate":
                request = Request([0], SamplingParams(max_tokens=1), stream=False, timeout=timeout)
                await complete(self._backend, request, None)
            else:
                given = TextPair("a", "b") if task == "score" else "a"
                await self._backend.encode(EncodeRequest(task, [given], timeout=timeout))
        except (InvalidRequest, GenerationFailed, Overloaded):
            return None
        except JaxserveError as error:
            return error
        return None
