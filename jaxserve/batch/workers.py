"""Where a job's rows run: on one `Backend` here, or on a cluster (ray.py)."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from typing import Protocol

from jaxserve.batch.errors import JobStopped
from jaxserve.batch.openai import OpenAITask
from jaxserve.batch.pump import FIRST_WAIT, LONGEST_WAIT, Keeper, Pump, Strikes
from jaxserve.batch.rows import Result, Row
from jaxserve.batch.settings import CallSettings, RowSettings
from jaxserve.batch.tasks import RowTask, Task
from jaxserve.protocol import Backend, ModelInfo, Overloaded, Unavailable, limits
from jaxserve.protocol.window import WINDOW_PER_SEQUENCE

logger = logging.getLogger("jaxserve")


class Workers(Protocol):
    async def start(self) -> ModelInfo:
        """The slow part, which can go on while the input is surveyed."""

    async def check(self, openai: bool) -> int:
        """Refuses a job that cannot run here. Returns the most rows that are held at once."""

    async def run(
        self, blocks: AsyncIterator[list[Row]], sizes: list[int], strikes: Strikes, done: Callable[[Result], None]
    ) -> None:
        """`sizes` are the lengths of `blocks`, and zeros."""


class BackendWorkers:
    def __init__(
        self, backend: Backend, keeper: Keeper, rows: RowSettings, calls: CallSettings, only_url: str | None = None
    ) -> None:
        self.backend, self._keeper, self._rows, self._calls, self._only_url = backend, keeper, rows, calls, only_url
        default = limits.BACKGROUND if keeper == "remote" else 0
        self._priority = default if calls.priority is None else calls.priority

    async def start(self) -> ModelInfo:
        """A server that is not there yet is waited for."""
        began, wait = time.monotonic(), FIRST_WAIT
        while True:
            try:
                self.info = await self.backend.info()
                return self.info
            except Unavailable as error:
                if self._keeper != "remote" or time.monotonic() - began >= self._calls.max_outage:
                    raise JobStopped(str(error)) from None
                if wait == FIRST_WAIT:
                    logger.warning("%s; trying again for up to %g s", error, self._calls.max_outage)
            await asyncio.sleep(wait)
            wait = min(2 * wait, LONGEST_WAIT)

    def task(self, openai: bool) -> Task:
        if openai:
            return OpenAITask(self.backend, self.info, self._rows, self._priority, self._only_url)
        return RowTask(self.backend, self.info, self._rows, self._priority)

    def pump(self, strikes: Strikes | None = None) -> Pump:
        return Pump(self.backend, self.info, self._keeper, self._calls.max_outage, strikes)

    async def check(self, openai: bool) -> int:
        self._task = self.task(openai)
        try:
            await self._task.check()
        except (Unavailable, Overloaded):
            logger.debug("The trial request did not run, so the rows will show whether the settings work")
        return WINDOW_PER_SEQUENCE * self.info.max_num_seqs

    async def run(
        self, blocks: AsyncIterator[list[Row]], sizes: list[int], strikes: Strikes, done: Callable[[Result], None]
    ) -> None:
        await self.pump(strikes).run_all(self._task, blocks, done)
