"""Hands out the rows that have no result yet, and saves results as they come."""

import asyncio
import contextlib
import datetime
import functools
import logging
import time
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from typing import Any

from jaxserve.batch.errors import JobChanged, JobStopped, TooManyErrors
from jaxserve.batch.progress import Counts, Progress
from jaxserve.batch.pump import FIRST_WAIT, LONGEST_WAIT, Strikes
from jaxserve.batch.reading.source import Block
from jaxserve.batch.rows import Columns, Result, Row
from jaxserve.batch.settings import RunSettings
from jaxserve.batch.storage import StorageFull, aside

SAVE_SECONDS, REMOTE_SAVE_SECONDS = 0.5, 5.0  # what a kill can cost, beside the rows in flight
OPEN_BLOCKS = 16  # beyond those that the workers hold: how far a job goes on past a slow row

logger = logging.getLogger("jaxserve")


@dataclass
class _Open:
    first: int
    size: int
    results: dict[int, Result]
    missing: set[int]
    unsaved: list[Result] = field(default_factory=list)


class Journal:
    def __init__(
        self, progress: Progress, sizes: list[int], columns: Columns, settings: RunSettings, max_outage: float
    ) -> None:
        """Blocks. `sizes` are those of the job's blocks."""
        self._progress, self._columns, self._settings, self._max_outage = progress, columns, settings, max_outage
        saved = [progress.counts_of(block) for block in range(len(sizes))]
        self.counts, self.fresh = sum(saved, Counts()), Counts()  # of the job, and of this run
        self.strikes: Strikes = progress.strikes()
        self.to_do = [n - c.done + c.errors * settings.retry_failed for n, c in zip(sizes, saved, strict=True)]
        self.first_error = ""
        self._saved_strikes, self._saved_fingerprints = dict(self.strikes), len(progress.job["fingerprints"])
        self._open: dict[int, _Open] = {}
        self._judged = Counts()
        self._completed, self._closed = asyncio.Event(), asyncio.Event()

    async def pending(self, blocks: AsyncGenerator[Block, None], held: int) -> AsyncGenerator[list[Row], None]:
        """Each block's rows, sorted so that neighbours share a prefix. The workers hold up to `held` rows at once."""
        async with contextlib.aclosing(blocks):
            async for block in blocks:
                settled = self._progress.settled(block.number)
                if settled and not (settled.errors and self._settings.retry_failed):
                    self._judge(settled)
                    continue
                while len(self._open) >= OPEN_BLOCKS + held // len(block.records):
                    self._closed.clear()
                    await self._closed.wait()
                results, rows = await aside(self._rows, block)
                self._open[block.number] = _Open(block.first, len(block.records), results, {r.index for r in rows})
                if rows:
                    yield rows
                else:
                    self._completed.set()

    def add(self, result: Result) -> None:
        """A row that already has its result is ignored."""
        block = next((each for each in self._open.values() if result.index in each.missing), None)
        if block is None:
            return
        if result.fingerprint and all(
            result.fingerprint != e["fingerprint"] for e in self._progress.job["fingerprints"]
        ):
            if not self._settings.allow_new_fingerprint:
                raise JobChanged(
                    f"a row came from an engine with another fingerprint, {result.fingerprint}; use the job's own, or "
                    "give --allow-new-fingerprint"
                )
            self._progress.job["fingerprints"].append(first_use({"fingerprint": result.fingerprint}, self.counts.done))
        if earlier := block.results.get(result.index):
            self.counts.count(earlier, -1)
        block.results[result.index] = result
        block.unsaved.append(result)
        block.missing.remove(result.index)
        self.counts.count(result)
        self.fresh.count(result)
        if result.failed and not self.first_error:
            error = result.columns["error"]
            self.first_error = error if isinstance(error, str) else error["message"]
        if not block.missing:
            self._completed.set()

    async def keep_saving(self) -> None:
        """Until it is cancelled."""
        pause, last = SAVE_SECONDS if self._progress.folder.local else REMOTE_SAVE_SECONDS, time.monotonic()
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(last + pause - time.monotonic()):
                    await self._completed.wait()
            self._completed.clear()
            if due := time.monotonic() >= last + pause:
                last = time.monotonic()
            await self.save(partial=due)

    async def save(self, *, partial: bool = True, patient: bool = True) -> None:
        async def store(function: Callable[[], None]) -> None:
            await (self._patiently(function) if patient else aside(function))

        progress, complete = self._progress, list[Counts]()
        if (count := len(progress.job["fingerprints"])) > self._saved_fingerprints:  # before any row that has it
            await store(progress.save_job)
            self._saved_fingerprints = count
        if (strikes := dict(self.strikes)) != self._saved_strikes:
            await store(lambda: progress.save_strikes(strikes))
            self._saved_strikes = strikes
        for number, block in list(self._open.items()):
            if (whole := not block.missing) or (partial and block.unsaved):
                results = [block.results[index] for index in sorted(block.results)] if whole else block.unsaved[:]
                await store(functools.partial(progress.add, number, results, whole=whole))
                del block.unsaved[: len(results)]
            if whole:
                complete.append(Counts.of(self._open.pop(number).results.values()))
                self._closed.set()
        if patient:
            self._judge(sum(complete, Counts()))

    def _rows(self, block: Block) -> tuple[dict[int, Result], list[Row]]:
        results, rows = self._progress.read(block.number), []
        for index, record in enumerate(block.records, block.first):
            if index not in results or (results[index].failed and self._settings.retry_failed):
                rows.append(self._columns.row(index, record))
        return results, sorted(rows, key=Row.order)

    def _judge(self, complete: Counts) -> None:
        """Bad rows finish first, so a share is taken only over whole blocks, or over the whole job."""
        self._judged += complete
        rate, total = self._settings.max_error_rate, self._progress.job["rows"]
        errors = self.fresh.errors if self._settings.retry_failed else self.counts.errors
        for failed, rows in ((self._judged.errors, self._judged.done), (errors, total)):
            if failed > rate * rows + 1e-9:
                first = f"; the first is {self.first_error}" if self.first_error else ""
                raise TooManyErrors(f"{failed} of {rows} rows failed, which is over max_error_rate={rate:g}{first}")

    async def _patiently(self, function: Callable[[], None]) -> None:
        began, wait = time.monotonic(), FIRST_WAIT
        while True:
            try:
                return await aside(function)
            except JobStopped as error:
                if isinstance(error, StorageFull) or time.monotonic() - began >= self._max_outage:
                    raise
                if wait == FIRST_WAIT:
                    logger.warning("%s; trying again", error)
            await asyncio.sleep(wait)
            wait = min(2 * wait, LONGEST_WAIT)


def first_use(engine: dict[str, Any], rows_before: int) -> dict[str, Any]:
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    return engine | {"since": now, "rows_before": rows_before}
