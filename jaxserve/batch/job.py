"""One run of a job: survey the input, take up what earlier runs saved, compute the rest, write the output."""

import asyncio
import contextlib
import functools
import logging
import reprlib
import time
from collections.abc import Awaitable, Callable, Generator, Iterator, Sequence
from typing import Any, TypeVar

from jaxserve.batch import lease, meter, output
from jaxserve.batch.errors import JobBusy, JobChanged, JobStopped
from jaxserve.batch.journal import Journal, first_use
from jaxserve.batch.progress import BatchStatus, Progress
from jaxserve.batch.pump import FIRST_WAIT, LONGEST_WAIT
from jaxserve.batch.reading.files import InputFile
from jaxserve.batch.reading.source import Block, Source
from jaxserve.batch.rows import Columns, Result
from jaxserve.batch.settings import InputSettings, RowSettings, RunSettings, chosen
from jaxserve.batch.storage import Place, StorageOut, aside, stepped
from jaxserve.batch.survey import Survey
from jaxserve.batch.workers import Workers
from jaxserve.protocol import ConfigError, JaxserveError, ModelInfo

HEAD_START = 1.0  # seconds in which the survey can refuse a job before its engine starts to load
_OF_ENGINE = ("fingerprint", "model", "dtype", "kernels", "device", "mesh", "determinism", "max_model_len", "page_size")
T = TypeVar("T")

logger = logging.getLogger("jaxserve")


class _Damaged(JobStopped):
    """Some saved results did not pass their checksum."""


class Job:
    journal: Journal | None = None

    def __init__(
        self,
        files: Sequence[InputFile],
        progress: Progress,
        rows: RowSettings,
        inputs: InputSettings,
        run: RunSettings,
        *,
        parquet: bool = False,
    ) -> None:
        """Blocks."""
        self.progress, self._run, self._parquet, self._chosen = progress, run, parquet, chosen(rows, inputs)
        self.columns = Columns(rows)
        self.source = Source(files, inputs, self.columns.suffices)
        self.columns.from_cells = self.source.format == "csv"
        self.survey = Survey(self.source, self.columns, with_types=parquet)

    async def look(self) -> None:
        survey, last = self.survey, time.monotonic()
        async with contextlib.aclosing(stepped(survey.steps())) as steps:
            async for seen in steps:
                if time.monotonic() > last + meter.LINE_SECONDS:
                    logger.info("Checked %s rows so far", f"{seen:,}")
                    last = time.monotonic()
        if survey.openai and self._parquet:
            raise ConfigError("the results of OpenAI batch lines are JSON lines; end the output's name in .jsonl")
        if survey.bad:
            logger.warning("%s cannot be used; the first is %s", meter.counted(survey.bad, "row"), survey.first_bad)
        if names := survey.sampling_columns:
            logger.info("These columns set a row's sampling, unless you --rename them: %s", ", ".join(names))

    async def run(self, workers: Workers, destination: Place, max_outage: float) -> BatchStatus:
        await aside(self._check_destination, destination)
        try:
            async with lease.hold(self.progress.runs):
                info = await self._look_and_start(workers, max_outage)
                if self.survey.first_model not in ("", info.model):
                    logger.warning(
                        "The lines name the model %r; they run on %s", self.survey.first_model[:200], info.model
                    )
                held = await workers.check(bool(self.survey.openai))
                await aside(self.adopt, info)
                finish = functools.partial(self._finish, workers, held, destination, max_outage)
                with contextlib.suppress(_Damaged):
                    return await _through_outages(finish, max_outage)
                return await _through_outages(finish, max_outage)
        finally:
            if not self.progress.job:  # a refused job leaves nothing behind
                self.progress.remove_empty_folders()

    def adopt(self, info: ModelInfo) -> None:
        """Blocks. Resumes the stored job if it is this one."""
        progress, engine = self.progress, {name: getattr(info, name) for name in _OF_ENGINE}
        changes = self._changes()
        if (
            progress.job
            and not changes
            and all(info.fingerprint != e["fingerprint"] for e in progress.job["fingerprints"])
        ):
            if self._run.allow_new_fingerprint:
                progress.job["fingerprints"].append(first_use(engine, progress.counts().done))
                progress.save_job()
            elif not self._run.overwrite:
                first = progress.job["fingerprints"][0]
                differences = "; ".join(_differences({name: first.get(name) for name in engine}, engine))
                raise JobChanged(
                    f"this output was begun on another engine, whose tokens can differ: {differences}. Give "
                    "--allow-new-fingerprint to go on regardless, or --overwrite to start over"
                )
            else:
                changes = ["the fingerprint"]
        if changes or not progress.job:
            survey = self.survey
            job = {"settings": self._chosen, "files": survey.files, "rows": survey.rows}
            progress.begin(job | {"fingerprints": [first_use(engine, 0)]})
        progress.tidy()

    async def compute(self, workers: Workers, held: int, max_outage: float, *, quiet: bool = False) -> None:
        """However it ends, the rows that have finished are saved, if the storage allows."""
        self.journal = journal = await aside(
            Journal, self.progress, self.survey.sizes, self.columns, self._run, max_outage
        )
        if journal.counts.done and not quiet:
            logger.info("Resuming with %s of %s rows done", f"{journal.counts.done:,}", f"{self.survey.rows:,}")
        began, rows = time.monotonic(), journal.pending(stepped(self.blocks()), held)
        tasks = [asyncio.create_task(workers.run(rows, journal.to_do, journal.strikes, journal.add))]
        tasks.append(asyncio.create_task(journal.keep_saving()))
        tasks += [] if quiet else [asyncio.create_task(meter.show(journal, self.survey.rows))]
        try:
            try:
                (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0].pop().result()
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
                await rows.aclose()
        except BaseException:
            with contextlib.suppress(JaxserveError):
                await journal.save(patient=False)
            raise
        await journal.save()
        if journal.fresh.done and not quiet:
            seconds = time.monotonic() - began
            logger.info(
                "Ran %s in %.1f s: %s",
                meter.counted(journal.fresh.done, "row"),
                seconds,
                meter.speed(journal.fresh, seconds),
            )
        if journal.first_error and not quiet:
            logger.warning(
                "%s failed; the first is %s", meter.counted(journal.fresh.errors, "row"), journal.first_error
            )

    def blocks(self) -> Generator[Block, None, None]:
        """The input again, held to what the survey saw."""
        expected = iter(self.survey.checksums)
        for block in self.source.blocks():
            if block.checksum != next(expected, None):
                raise JobChanged(f"the input changed while the job ran, at or after {block.records[0].where}")
            yield block
        if next(expected, None):
            raise JobChanged("the input became shorter while the job ran")

    async def refuse_changes(self) -> None:
        await aside(self.progress.load)
        if (changes := self._changes()) and not self._run.overwrite:
            advice = "give each shard its own output" if changes[0].startswith("shard ") else "undo that to resume"
            raise JobChanged(
                f"this output belongs to another job: {'; '.join(changes[:10])}. "
                f"{advice.capitalize()}, or give --overwrite to start over"
            )

    def _check_destination(self, destination: Place) -> None:
        if not self.progress.load() and destination.size() and not self._run.overwrite:
            raise JobChanged(
                f"{destination} exists, and {self.progress.folder.name} does not; give --overwrite to replace it"
            )

    async def _look_and_start(self, workers: Workers, max_outage: float) -> ModelInfo:
        async def look() -> None:
            self.survey = Survey(self.source, self.columns, with_types=self._parquet)
            await self.look()
            await self.refuse_changes()
            looked.set()

        async def start() -> ModelInfo:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HEAD_START):
                    await looked.wait()
            return await workers.start()

        looked = asyncio.Event()
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(_through_outages(look, max_outage))
                started = group.create_task(start())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from errors.exceptions[0].__cause__
        return started.result()

    def _changes(self) -> list[str]:
        if not (stored := self.progress.job):
            return []
        then, now = (_flat(settings) for settings in (stored["settings"], self._chosen))
        return list(_differences(then, now)) or list(_file_changes(stored["files"], self.survey.files))

    async def _finish(self, workers: Workers, held: int, destination: Place, max_outage: float) -> BatchStatus:
        await self.compute(workers, held, max_outage)
        if not await aside(self.progress.is_published, destination):
            async with contextlib.aclosing(stepped(self._publish(destination))) as steps:
                async for _ in steps:
                    pass
        return await aside(self.progress.status, destination)

    def _publish(self, destination: Place) -> Generator[None, None, None]:
        survey, damaged = self.survey, False
        names = [] if survey.openai else survey.outputs
        with destination.creating(self.progress.scratch) as file, contextlib.ExitStack() as stack:
            if self._parquet:
                from jaxserve.batch import tables

                write = stack.enter_context(
                    tables.parquet_writer(file, schema := tables.schema_of(names, survey.passing))
                )
            else:
                stream = stack.enter_context(output.compressing(file, destination.name))
            for results, block in self._saved():
                records = block.records if block else None
                if damaged := damaged or not results:
                    pass
                elif self._parquet:
                    others = tables.passed_columns(records, self.columns, survey.passing) if records else {}
                    write(tables.pa.table(tables.own_columns(results, names) | others, schema))
                else:
                    stream.write(output.json_lines(results, names, self.columns, records))
                yield
            if damaged:
                raise _Damaged(f"results saved in {self.progress.folder} keep coming back damaged")
            if not self.progress.is_current():
                raise JobBusy("another run has started this output over")
        self.progress.mark_published(destination)

    def _saved(self) -> Iterator[tuple[list[Result], Block | None]]:
        """Each block's results, and its input if columns pass through. A damaged one has none, and is forgotten."""
        blocks = self.blocks() if self.survey.passing else None
        for number in range(len(self.survey.checksums)):
            results, counts = self.progress.read(number), self.progress.settled(number)
            if not counts or len(results) != counts.done:
                logger.warning("The saved results of block %d are damaged or gone; its rows run again", number)
                self.progress.discard(number)
                results = {}
            yield list(results.values()), next(blocks) if blocks else None


def _flat(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name != "sampling"} | settings.get("sampling", {})


def _differences(then: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    shown = reprlib.Repr()
    shown.maxstring = 80
    for name in then | now:
        # A schema's order of keys shapes the output, and `==` would overlook it.
        if then.get(name) != now.get(name) or (
            isinstance(now.get(name), dict) and name != "rename" and str(then[name]) != str(now[name])
        ):
            was, is_now = (shown.repr(each[name]) if name in each else "unset" for each in (then, now))
            yield f"{name} was {was}, and is {is_now}"


def _file_changes(then: list[dict[str, Any]], now: list[dict[str, Any]]) -> Iterator[str]:
    before, after = ({file["name"]: file for file in files} for files in (then, now))
    for name in before | after:
        if name not in after or name not in before:
            yield f"the input {name} is {'gone' if name in before else 'new'}"
        elif (rows := before[name]["rows"]) != after[name]["rows"]:
            yield f"the input {name} had {rows} rows, and has {after[name]['rows']}"
        elif before[name] != after[name]:
            yield f"the content of the input {name} has changed"
    if before == after and list(before) != list(after):
        yield "the input files come in another order"


async def _through_outages(work: Callable[[], Awaitable[T]], max_outage: float) -> T:
    """Starts it again after the storage has failed. An attempt that lasted a while ends the outage before it."""
    since, wait = None, FIRST_WAIT
    while True:
        began = time.monotonic()
        try:
            return await work()
        except StorageOut as error:
            if since is None or time.monotonic() - began > 2 * max_outage:
                since, wait = time.monotonic(), FIRST_WAIT
            if time.monotonic() - since >= max_outage:
                raise
            if wait == FIRST_WAIT:
                logger.warning("%s; trying again", error)
        await asyncio.sleep(wait)
        wait = min(2 * wait, LONGEST_WAIT)
