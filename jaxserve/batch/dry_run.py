"""Takes every row as far as the model, and counts it there."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from jaxserve.batch.errors import TooManyErrors
from jaxserve.batch.job import Job
from jaxserve.batch.progress import BatchStatus
from jaxserve.batch.rows import Row
from jaxserve.batch.storage import stepped
from jaxserve.batch.workers import BackendWorkers
from jaxserve.protocol import Backend, Encoded, EncodeRequest, Event, InvalidRequest, Request, TextPair

ERRORS_SHOWN = 20
AT_ONCE = 64

logger = logging.getLogger("jaxserve")


class _Counted(Exception):
    """The request would have run."""


class _Counting:
    def __init__(self, backend: Backend, workers: BackendWorkers, status: BatchStatus) -> None:
        self._backend, self._info, self._status = backend, workers.info, status

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    async def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        request.check_fits(self._info.vocab_size, self._info.max_model_len)
        self._status.prompt_tokens += len(request.prompt_token_ids)
        self._status.completion_tokens += request.sampling.n * request.token_budget(self._info.max_model_len)
        raise _Counted
        yield  # makes this a generator

    async def encode(self, request: EncodeRequest) -> Encoded:
        keep, limit, total = request.truncate_prompt_tokens, self._info.max_model_len, 0
        for given in request.inputs:
            texts = given if isinstance(given, TextPair) else [given]
            count = sum([len(await self._backend.tokenize(t) if isinstance(t, str) else t) for t in texts])
            if (count := min(count - (len(texts) - 1), (limit if keep == -1 else keep) or count)) > limit:
                raise InvalidRequest(
                    f"the input has {count} tokens, over the model's {limit}; give --truncate-prompt-tokens -1"
                )
            total += count
        self._status.prompt_tokens += total
        raise _Counted


async def dry_run(job: Job, workers: BackendWorkers, max_error_rate: float) -> BatchStatus:
    """`completion_tokens` is the most that the job can produce."""
    await job.look()
    await job.refuse_changes()
    await workers.start()
    status = BatchStatus(state="checked", rows=job.survey.rows)
    workers.backend = _Counting(workers.backend, workers, status)  # type: ignore[assignment]
    task = workers.task(bool(job.survey.openai))
    with contextlib.suppress(_Counted):
        await task.check()
    status.prompt_tokens = status.completion_tokens = 0

    async def fault(row: Row) -> str | None:
        try:
            if row.fault:
                raise InvalidRequest(row.fault)
            await task.run([row])
        except _Counted:
            pass
        except InvalidRequest as error:
            return f"{row.where}: {error}"
        return None

    async with contextlib.aclosing(stepped(job.blocks())) as blocks:
        async for block in blocks:
            for start in range(0, len(block.records), AT_ONCE):
                rows = [job.columns.row(0, record) for record in block.records[start : start + AT_ONCE]]
                _note(status, await asyncio.gather(*map(fault, rows), return_exceptions=True))
    if status.errors > max_error_rate * status.rows + 1e-9:
        raise TooManyErrors(
            f"{status.errors} of {status.rows} rows would fail, which is over max_error_rate={max_error_rate:g}"
        )
    return status


def _note(status: BatchStatus, faults: Sequence[str | BaseException | None]) -> None:
    for fault in faults:
        if isinstance(fault, BaseException):
            raise fault
        status.done += 1
        status.errors += fault is not None
        if fault and status.errors <= ERRORS_SHOWN:
            logger.warning("%s", fault)
