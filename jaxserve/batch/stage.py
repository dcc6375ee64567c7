"""An engine that takes rows from any number of threads: what a Ray actor holds."""

import asyncio
import hashlib
import json
from collections.abc import AsyncIterator, Mapping
from typing import Any

from jaxserve.batch.reading.records import Record
from jaxserve.batch.rows import EXTRAS, OUTPUTS, Columns, Result, Row
from jaxserve.batch.settings import CallSettings, RowSettings
from jaxserve.batch.supervised import Opener, Supervised
from jaxserve.batch.workers import BackendWorkers
from jaxserve.protocol import ConfigError, ModelInfo, blocking


class Stage:
    """It starts its engine on first use."""

    def __init__(self, opener: Opener, rows: RowSettings, calls: CallSettings, openai: bool = False) -> None:
        self._backend, self._columns, self.openai = Supervised(opener), Columns(rows), openai
        self._workers = BackendWorkers(self._backend, "restarting", rows, calls)
        self._starting, self._started = asyncio.Lock(), False

    def info(self) -> ModelInfo:
        return blocking.run(self._workers.start())

    def start(self) -> ModelInfo:
        blocking.run(self._start())
        return self._workers.info

    def close(self) -> None:
        blocking.run(self._backend.aclose())

    def run(self, rows: list[Row]) -> list[Result]:
        """In no order."""
        return blocking.run(self._run(rows))

    def transform(self, batch: Any) -> Any:
        """An Arrow table of results and passed-through columns, from a table, a data frame or a mapping of arrays."""
        import pyarrow as pa

        from jaxserve.batch import tables
        from jaxserve.batch.reading.parquet import plain_rows

        if isinstance(batch, Mapping):
            batch = {name: list(v) if v.dtype == object or v.ndim > 1 else v for name, v in batch.items()}
        table, settings = batch if isinstance(batch, pa.Table) else pa.table(batch), self._columns.settings
        split = self._columns.split(tuple(table.column_names))
        roles = {*split.roles, *(settings.sampling or ())} if settings.task == "generate" else set()
        names = [*OUTPUTS[settings.task], *(name for role, name in EXTRAS.items() if role in roles)]
        if not self._columns.suffices(table.column_names):
            raise ConfigError(f"the columns {', '.join(table.column_names)} hold no prompt; give a template")
        if clash := next((key for name, key in split.passing.items() if name.strip().lower() in names), None):
            raise ConfigError(f"the column {clash!r} clashes with the output's; give rename={{{clash!r}: NEW}}")
        rows = [self._row(index, values) for index, values in enumerate(plain_rows(table))]
        results = sorted(self.run(sorted(rows, key=Row.order)), key=lambda result: result.index)
        return pa.table(tables.own_columns(results, names) | {name: table[key] for name, key in split.passing.items()})

    def _row(self, index: int, values: dict[str, Any]) -> Row:
        """A pipeline has no files and lines, so a missing id comes from the row's content."""
        content = hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:24]
        row = self._columns.row(index, Record(0, values), content)
        row.where = f"row {row.id}"
        return row

    async def _start(self) -> None:
        async with self._starting:
            if not self._started:
                await self._workers.start()
                await self._workers.check(self.openai)
                self._task, self._pump, self._started = self._workers.task(self.openai), self._workers.pump(), True

    async def _run(self, rows: list[Row]) -> list[Result]:
        async def blocks() -> AsyncIterator[list[Row]]:
            yield rows

        await self._start()
        results: list[Result] = []
        await self._pump.run_all(self._task, blocks(), results.append)
        return results
