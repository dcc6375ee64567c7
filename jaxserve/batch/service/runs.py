"""Takes one stored batch from `validating` to its end, as a job at background priority."""

import asyncio
import contextlib
import hashlib
import itertools
import logging
import time
from collections.abc import AsyncGenerator, Generator
from typing import Any

from jaxserve.api.gate import Gate
from jaxserve.api.http.errors import Refusal
from jaxserve.batch import lease, output
from jaxserve.batch.errors import JobStopped
from jaxserve.batch.job import Job
from jaxserve.batch.progress import Counts, Progress
from jaxserve.batch.pump import Keeper
from jaxserve.batch.reading.files import InputFile
from jaxserve.batch.reading.text import read_json
from jaxserve.batch.rows import Result, Row, model_of
from jaxserve.batch.service.store import Json, Store
from jaxserve.batch.settings import CallSettings, InputSettings, RowSettings, RunSettings
from jaxserve.batch.storage import aside, stepped
from jaxserve.batch.workers import BackendWorkers
from jaxserve.protocol import (
    Backend,
    ConfigError,
    Encoded,
    EncodeRequest,
    Event,
    InvalidRequest,
    NotFound,
    Request,
    Task,
    limits,
)
from jaxserve.protocol.backend import Wrapper

WATCH_SECONDS, WAKE_SECONDS = 1.0, 0.1
MAX_OUTAGE = 60.0  # then it is left for the next look at the open batches
MAX_REQUESTS = 10_000_000  # a compressed file could hold any number
ENDS = ("completed", "failed", "expired", "cancelled")
TASKS: dict[str, Task] = {"embeddings": "embed", "classify": "classify", "score": "score", "rerank": "score"}

logger = logging.getLogger("jaxserve.api")


def task_of(endpoint: str) -> Task:
    return TASKS.get(endpoint.rpartition("/")[2], "generate")


def model_named_in(store: Store, file_id: str) -> str:
    """Blocks. Knowing it from the start keeps a batch from servers that share the store and lack the model."""
    with contextlib.closing(read_json(InputFile(store.content(file_id), file_id), None)) as records:  # type: ignore[type-var]
        for record in itertools.islice(records, 100):
            with contextlib.suppress(InvalidRequest):
                if name := model_of(record.values()):
                    return name
    return ""


class BatchRun:
    def __init__(self, gate: Gate, store: Store, batch_id: str, engines: Keeper) -> None:
        self._gate, self._store, self._id, self._engines = gate, store, batch_id, engines
        self._progress = Progress(store.folder / "jobs" / batch_id)
        self.woken = asyncio.Event()  # to look for a cancellation at once

    async def run(self) -> None:
        """Raises `JobBusy` if another server has it, and `NotFound` if this one lacks its model."""
        self._batch = await aside(self._store.get, "batches", self._id)
        if self._batch["model"] and self._batch["status"] not in ENDS and not await self._reason_to_end():
            await self._gate.find(self._batch["model"])
        async with lease.hold(self._progress.runs):
            self._batch = await aside(self._store.get, "batches", self._id)
            if self._batch["status"] not in ENDS:
                try:
                    await self._run()
                except (ConfigError, InvalidRequest) as error:
                    failure = {"code": getattr(error, "code", "invalid_file"), "message": str(error), "param": None}
                    await self._become("failed", errors={"object": "list", "data": [failure | {"line": None}]})
            await aside(self._progress.erase)
            for mark in ("cancel", "open"):
                await aside(self._store.mark(mark, self._id).remove)
        await aside(self._progress.remove_empty_folders)

    async def _run(self) -> None:
        batch, rows = self._batch, RowSettings(seed=int(hashlib.sha256(self._id.encode()).hexdigest()[:12], 16))
        if not await aside(self._store.find, "files", batch["input_file_id"]):
            raise Refusal("the input file has been deleted, or has expired", code="file_not_found")
        file = InputFile(self._store.content(batch["input_file_id"]), batch["input_file_id"])
        inputs = InputSettings(input_format="jsonl", limit=MAX_REQUESTS + 1)
        # Nobody is there to give a flag after an upgrade, and each reply names its own fingerprint.
        job = await aside(Job, [file], self._progress, rows, inputs, RunSettings(allow_new_fingerprint=True))
        job.survey.openai = job.columns.openai = True
        await job.look()
        if job.survey.rows > MAX_REQUESTS:
            raise Refusal(f"the file has more than {MAX_REQUESTS} requests; split it", code="too_many_requests")
        await aside(self._progress.load)
        if reason := await self._reason_to_end():
            return await self._end(job, reason)
        try:
            backend, info = await self._gate.find(batch["model"] or job.survey.first_model, task_of(batch["endpoint"]))
        except NotFound as error:
            if batch["model"]:
                raise  # another server has it, or this one after its next start
            raise Refusal(str(error), code="model_not_found") from None
        calls = CallSettings(priority=limits.BACKGROUND)
        workers = BackendWorkers(_Patient(backend, self._gate), self._engines, rows, calls, batch["endpoint"])
        await workers.start()
        held = await workers.check(True)
        await aside(job.adopt, info)
        if batch["status"] == "validating":
            await self._become("in_progress", model=info.model, **_counted(job.survey.rows, Counts()))
        await self._end(job, await self._compute(job, workers, held))

    async def _compute(self, job: Job, workers: BackendWorkers, held: int) -> str:
        computing = asyncio.create_task(job.compute(workers, held, MAX_OUTAGE, quiet=True))
        computing.add_done_callback(lambda _: self.woken.set())
        try:
            while not computing.done():
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(WATCH_SECONDS):
                        await self.woken.wait()
                self.woken.clear()
                if self._gate.state == "draining":
                    raise JobStopped("the server is shutting down")
                if not computing.done() and (reason := await self._reason_to_end()):
                    return reason
                if (
                    job.journal
                    and not (counted := _counted(job.survey.rows, job.journal.counts)).items() <= self._batch.items()
                ):
                    await self._save(counted)
            computing.result()
            return "completed"
        finally:
            computing.cancel()
            await asyncio.gather(computing, return_exceptions=True)

    async def _reason_to_end(self) -> str | None:
        if await aside(self._store.mark("cancel", self._id).size) is not None:
            return "cancelled"
        return "expired" if time.time() >= self._batch["expires_at"] else None

    async def _end(self, job: Job, status: str) -> None:
        if status == "completed":
            await self._become("finalizing")
        counts, files = Counts(), Json()
        async with contextlib.aclosing(stepped(self._write_files(job, status, counts, files))) as steps:
            async for _ in steps:
                pass
        if status == "cancelled":
            files["cancelling_at"] = int(await aside(self._store.mark("cancel", self._id).read) or 0)
        await self._become(status, **files, **_counted(job.survey.rows, counts))

    def _write_files(self, job: Job, status: str, counts: Counts, files: Json) -> Generator[None, None, None]:
        """Their ids follow from the batch's, so a second attempt replaces the first."""
        store, seconds = self._store, (self._batch["output_expires_after"] or {}).get("seconds")
        stem = self._id.removeprefix("batch_")
        ids = {
            kind: f"file-{stem[:14]}{hashlib.sha256((stem + kind).encode()).hexdigest()[:24]}"
            for kind in ("output", "error")
        }
        with contextlib.ExitStack() as stack:
            streams = {
                kind: stack.enter_context(store.content(name).creating(store.scratch)) for kind, name in ids.items()
            }
            for block in job.blocks():
                saved = self._progress.read(block.number) if self._progress.job else {}
                for index, record in enumerate(block.records, block.first):
                    if (result := saved.get(index)) is None and status == "completed":
                        self._progress.discard(block.number)
                        raise JobStopped(f"some saved results of {self._id} are damaged, and will run again")
                    result = result or _unfinished(job.columns.row(index, record), status)
                    counts.count(result)
                    streams["error" if result.failed else "output"].write(
                        output.json_lines([result], (), job.columns, None)
                    )
                yield
        for kind, count in (("output", counts.done - counts.errors), ("error", counts.errors)):
            if count:
                store.add_file(ids[kind], f"{self._id}_{kind}.jsonl", "batch_output", seconds)
            else:
                store.content(ids[kind]).remove()
            files[f"{kind}_file_id"] = ids[kind] if count else None

    async def _become(self, status: str, **changes: Any) -> None:
        await self._save({"status": status, f"{status}_at": int(time.time()), **changes})
        logger.info("batch %s is %s", self._id, status.replace("_", " "))

    async def _save(self, changes: Json) -> None:
        self._batch |= changes
        await aside(self._store.put, "batches", dict(self._batch))


class _Patient(Wrapper):
    """Rows wait while the server sleeps. To refuse them would count against them, as if they had brought it down."""

    def __init__(self, backend: Backend, gate: Gate) -> None:
        super().__init__(backend)
        self._gate, self._watch = gate, asyncio.Lock()

    async def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        await self._awake()
        async with contextlib.aclosing(self.inner.generate(request)) as events:
            async for event in events:
                yield event

    async def encode(self, request: EncodeRequest) -> Encoded:
        await self._awake()
        return await self.inner.encode(request)

    async def _awake(self) -> None:
        async with self._watch:
            while self._gate.state == "asleep":
                await asyncio.sleep(WAKE_SECONDS)


def _unfinished(row: Row, status: str) -> Result:
    error = {
        "code": f"batch_{status}",
        "message": f"{row.where}: the batch {'was ' * (status == 'cancelled')}{status} before this request ran",
    }
    name = hashlib.sha256(row.id.encode()).hexdigest()[:32]
    return Result(row.index, {"id": f"batch_req_{name}", "custom_id": row.id, "response": None, "error": error}, True)


def _counted(total: int, counts: Counts) -> Json:
    tokens = {"input_tokens": counts.prompt_tokens, "output_tokens": counts.completion_tokens}
    details = {"input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 0}}
    return {
        "request_counts": {"total": total, "completed": counts.done - counts.errors, "failed": counts.errors},
        "usage": tokens | details | {"total_tokens": sum(tokens.values())},
    }
