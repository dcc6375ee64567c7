"""OpenAI's routes for files and batches, and the loop that keeps the stored batches running."""

import asyncio
import contextlib
import itertools
import logging
import re
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Generator, Iterator
from functools import partial
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import BaseRoute, Route

from jaxserve.api import calls
from jaxserve.api.access import Caller
from jaxserve.api.gate import Gate
from jaxserve.api.http.errors import Refusal, error_response, public
from jaxserve.api.http.exchange import Call, receive_body, route
from jaxserve.api.http.fields import Fields, json_object
from jaxserve.batch.errors import JobBusy
from jaxserve.batch.openai import URLS
from jaxserve.batch.pump import Keeper
from jaxserve.batch.service.runs import ENDS, BatchRun, model_named_in, task_of
from jaxserve.batch.service.store import Json, Store
from jaxserve.batch.service.upload import Form
from jaxserve.batch.storage import Place, aside, stepped
from jaxserve.protocol import ConfigError, InvalidRequest, JaxserveError, NotFound, Overloaded, checks

MAX_FILE_BYTES = 2**30
MAX_UPLOADS = 32  # at once
MAX_OPEN_BATCHES = 1000
RUNNING_AT_ONCE = 4  # so that a small batch need not wait for a large one
LOOK_SECONDS = 30.0  # for batches that another server has left
SWEEP_SECONDS = 3600.0
MAX_WINDOW_HOURS = 720
PURPOSES = ("batch", "assistants", "user_data", "fine-tune", "vision", "evals")
_TIMES = ("in_progress", "finalizing", "completed", "failed", "expired", "cancelling", "cancelled")

logger = logging.getLogger("jaxserve.api")


class Batches:
    """Only creating a batch passes the gate, so that results can be fetched while the server loads or drains."""

    def __init__(self, folder: Place, quota_bytes: int, gate: Gate, engines: Keeper = "final") -> None:
        self._gate, self._folder, self._quota, self._engines = gate, folder, quota_bytes, engines
        self._owners: dict[str, Caller] = {}  # of the open batches
        self._running: dict[str, tuple[BatchRun, asyncio.Task[None]]] = {}
        self._resting: dict[str, float] = {}  # until when a batch that could not run here is left alone
        self._woken, self._keeper = asyncio.Event(), list[asyncio.Task[None]]()
        self._uploads: dict[str, int] = {}  # bytes so far
        self.on_delete: list[Callable[[str], Awaitable[None]]] = []  # each is told a file's id before the file goes

    @property
    def _store(self) -> Store:
        return Store(self._folder, calls.current().caller)

    def routes(self) -> list[BaseRoute]:
        return [
            Route("/v1/files", self._upload, methods=["POST"]),
            route("/v1/files", partial(self._list, "files"), ["GET"]),
            route("/v1/files/{id}", self._file, ["GET", "DELETE"]),
            route("/v1/files/{id}/content", self._content, ["GET"]),
            route("/v1/batches", self._create),
            route("/v1/batches", partial(self._list, "batches"), ["GET"]),
            route("/v1/batches/{id}", self._batch, ["GET"]),
            route("/v1/batches/{id}/cancel", self._cancel),
        ]

    async def record(self, file_id: str) -> Json:
        return await aside(self._store.get, "files", file_id)

    async def content(self, file_id: str, most: int) -> tuple[Json, bytes]:
        """One of the caller's files, of at most so many bytes, and its record."""
        if (record := await self.record(file_id))["bytes"] > most:
            message = f"{file_id} has {record['bytes']} bytes; the limit here is {most}"
            raise Refusal(message, status=413, code="file_too_large")
        return record, await aside(self._store.content(file_id).read) or b""

    async def add(self, name: str, purpose: str, data: bytes) -> Json:
        """An upload that came in one piece."""
        store, file_id = self._store, self._store.new_id("files")
        if await aside(store.bytes_used) + len(data) + sum(self._uploads.values()) > self._quota:
            raise self._full()
        await aside(store.content(file_id).write, data, store.scratch)
        return await aside(store.add_file, file_id, name, purpose, None)

    def _full(self) -> Refusal:
        return Refusal(
            f"your files would pass their limit of {self._quota} bytes; delete some", status=413, code="storage_full"
        )

    def open(self) -> None:
        self._keeper.append(asyncio.create_task(self._keep_running()))

    async def close(self) -> None:
        """What has finished is saved, and the next start takes up the rest."""
        tasks = [*self._keeper, *(task for _, task in self._running.values())]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _keep_running(self) -> None:
        swept = -SWEEP_SECONDS
        while self._gate.up:
            self._woken.clear()
            try:
                now, owners = time.monotonic(), await aside(self._open_batches)
                self._resting = {name: until for name, until in self._resting.items() if until > now}
                waiting = [name for name in owners if name not in self._running and name not in self._resting]
                cancelled = await aside((self._folder / "cancel").names) if waiting else []
                turns = Counter(owners[name].tenant for name in self._running if name in owners)
                for name in sorted(waiting, key=lambda name: _next_turn(turns, owners[name].tenant)):
                    if len(self._running) < RUNNING_AT_ONCE or name in cancelled:
                        run = BatchRun(self._gate, Store(self._folder, owners[name]), name, self._engines)
                        self._running[name] = run, asyncio.create_task(self._run(name, run, owners[name]))
                if now > swept + SWEEP_SECONDS:
                    swept = now
                    await aside(self._store.sweep)
            except JaxserveError as error:
                logger.warning("cannot look for batches: %s", error)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(LOOK_SECONDS):
                    await self._woken.wait()

    def _open_batches(self) -> dict[str, Caller]:
        """Blocks. Oldest first, with their owners."""
        store, known = Store(self._folder), self._owners
        owners = self._owners = {name: known.get(name) or store.owner_of(name) for name in store.open_batches()}
        return owners

    async def _run(self, name: str, run: BatchRun, owner: Caller) -> None:
        calls.act_for(owner)
        try:
            await run.run()
        except Exception as error:
            self._resting[name] = time.monotonic() + LOOK_SECONDS - 1
            if self._gate.serving and not isinstance(error, JobBusy | NotFound):
                logger.warning("batch %s is paused: %s", name, error, exc_info=not isinstance(error, JaxserveError))
        finally:
            del self._running[name]
            self._woken.set()

    async def _upload(self, request: Request) -> Response:
        file_id = self._store.new_id("files")
        try:
            if len(self._uploads) >= MAX_UPLOADS:
                raise Overloaded(f"the server is taking its limit of {MAX_UPLOADS} uploads; retry shortly")
            self._uploads[file_id] = 0
            return JSONResponse(await self._receive(request, file_id))
        except ClientDisconnect:
            return Response(status_code=400)
        except Exception as error:
            return error_response(public(error))
        finally:
            self._uploads.pop(file_id, None)

    async def _receive(self, request: Request, file_id: str) -> Json:
        free, content = self._quota - await aside(self._store.bytes_used), self._store.content(file_id)

        def check(size: int) -> None:
            self._uploads[file_id] = size
            if size > MAX_FILE_BYTES:
                raise Refusal(
                    f"the file passes the limit of {MAX_FILE_BYTES} bytes; split it", status=413, code="file_too_large"
                )
            if sum(self._uploads.values()) > free:
                raise self._full()

        def saving() -> Generator[Any, bytes | None, None]:
            """Gets the body's parts, and then None. Closing it early leaves no file."""
            with content.creating(self._store.scratch) as file:
                form = Form(request.headers.get("content-type", ""), file)
                while (part := (yield None)) is not None:
                    form.write(part)
                fields = Fields(form.finish())
                fields.require("purpose")
                purpose = fields.one_of("purpose", *PURPOSES)
                fields.one_of("expires_after[anchor]", "created_at")
                seconds = fields.take("expires_after[seconds]", lambda name, text: _lifetime(name, _number(text)))
                fields.finish()
            yield self._store.add_file(file_id, form.filename or "", purpose, seconds)

        async def take(part: bytes) -> None:
            check(self._uploads[file_id] + len(part))
            await aside(steps.send, part)

        check(int(request.headers.get("content-length", 0)))
        check(0)
        steps = saving()
        try:
            await aside(next, steps)
            await receive_body(request, take)
            return await aside(steps.send, None)
        finally:
            await aside(steps.close)

    async def _file(self, call: Call) -> Json:
        record = await aside(self._store.get, "files", name := call.request.path_params["id"])
        if call.request.method != "DELETE":
            return record
        for batch_id in await aside(self._store.open_batches):
            batch = await aside(self._store.find, "batches", batch_id)
            if batch and batch["input_file_id"] == name and batch["status"] not in ENDS:
                raise Refusal(f"{batch_id} still reads this file; cancel it first", status=409, code="file_in_use")
        for forget in self.on_delete:
            await forget(name)
        await aside(self._store.remove_file, name)
        return {"id": name, "object": "file", "deleted": True}

    async def _content(self, call: Call) -> Response:
        record = await aside(self._store.get, "files", call.request.path_params["id"])
        content = self._store.content(record["id"])

        def parts() -> Generator[bytes, None, None]:
            with content.trying("read"), content.fs.open(content.path, "rb") as file:
                yield from iter(partial(file.read, 2**18), b"")

        headers = {"content-length": str(record["bytes"]), "x-content-type-options": "nosniff"}
        return StreamingResponse(stepped(parts()), 200, headers, "application/octet-stream")

    async def _list(self, kind: str, call: Call) -> Json:
        query = Fields(dict(call.request.query_params))
        most, default = (10_000, 10_000) if kind == "files" else (100, 20)
        limit = query.take("limit", lambda name, text: checks.integer(name, _number(text), 1, most), default=default)
        after, newest_first = query.name("after"), query.one_of("order", "desc", "asc") == "desc"
        purpose = query.name("purpose") if kind == "files" else ""
        query.finish()

        def page() -> list[Json]:
            records: Iterator[Json] = self._store.listed(kind, after, newest_first=newest_first)
            found = itertools.islice((each for each in records if purpose in ("", each.get("purpose"))), limit + 1)
            return list(found if kind == "files" else map(self._shown, found))

        data = (found := await aside(page))[:limit]
        ends = {"first_id": data[0]["id"] if data else None, "last_id": data[-1]["id"] if data else None}
        return {"object": "list", "data": data, **ends, "has_more": len(found) > limit}

    async def _create(self, call: Call) -> Json:
        fields, now = call.fields(), int(time.time())
        file_id = fields.require("input_file_id", checks.text, 256)
        fields.require("endpoint")
        endpoint, window = (
            fields.one_of("endpoint", *URLS),
            fields.take("completion_window", checks.text, 8, default="24h"),
        )
        if not re.fullmatch(r"[1-9][0-9]*h", window) or int(window[:-1]) > MAX_WINDOW_HOURS:
            raise fields.refusal("completion_window", f"must be from 1h to {MAX_WINDOW_HOURS}h, got {window!r}")
        metadata, expiry = fields.take("metadata", _metadata), fields.inner("output_expires_after")
        expiry.one_of("anchor", "created_at")
        seconds = expiry.take("seconds", _lifetime)
        expiry.finish()
        fields.finish()
        self._gate.admit()
        if (await aside(self._store.get, "files", file_id))["purpose"] != "batch":
            raise fields.refusal("input_file_id", "names a file whose purpose is not batch")
        if (
            sum(owner.tenant == calls.tenant() for owner in (await aside(self._open_batches)).values())
            >= MAX_OPEN_BATCHES
        ):
            raise Overloaded(f"you have the limit of {MAX_OPEN_BATCHES} unfinished batches; retry later", 60)
        if await aside(self._store.bytes_used) > self._quota:
            raise Refusal(f"your files are over {self._quota} bytes; delete some", status=413, code="storage_full")
        batch: Json = {
            "id": self._store.new_id("batches"),
            "object": "batch",
            "endpoint": endpoint,
            "status": "validating",
        }
        batch |= {"input_file_id": file_id, "completion_window": window, "metadata": metadata}
        batch |= {"created_at": now, "expires_at": now + 3600 * int(window[:-1])}
        batch |= dict.fromkeys(("model", "errors", "output_file_id", "error_file_id", "usage"))
        batch |= dict.fromkeys(f"{status}_at" for status in _TIMES)
        batch |= {"request_counts": {"total": 0, "completed": 0, "failed": 0}}
        batch |= {"output_expires_after": seconds and {"anchor": "created_at", "seconds": seconds}}
        with contextlib.suppress(NotFound, InvalidRequest, ConfigError):  # validation reports these
            named = await aside(model_named_in, self._store, file_id)
            batch["model"] = (await self._gate.find(named, task_of(endpoint)))[1].model
        await aside(self._store.add_batch, batch)
        self._woken.set()
        return batch

    async def _batch(self, call: Call) -> Json:
        return await aside(lambda: self._shown(self._store.get("batches", call.request.path_params["id"])))

    async def _cancel(self, call: Call) -> Json:
        batch = await self._batch(call)
        if batch["status"] in ("completed", "failed", "expired"):
            raise Refusal(f"the batch is already {batch['status']}", status=409, code="batch_ended")
        if batch["status"] not in ("cancelling", "cancelled"):
            await aside(self._store.mark("cancel", batch["id"]).write, b"%d" % time.time(), self._store.scratch)
        batch = await aside(self._shown, batch)
        self._resting.pop(batch["id"], None)
        (self._running[batch["id"]][0].woken if batch["id"] in self._running else self._woken).set()
        return batch

    def _shown(self, batch: Json) -> Json:
        """Only the server that runs a batch writes its record, so a cancellation is kept beside it."""
        if batch["status"] not in ENDS and (asked := self._store.mark("cancel", batch["id"]).read()):
            return batch | {"status": "cancelling", "cancelling_at": int(asked)}
        return batch


def _next_turn(turns: Counter[str], tenant: str) -> int:
    turns[tenant] += 1
    return turns[tenant]


def _number(text: str) -> int | str:
    return int(text) if re.fullmatch(r"[0-9]{1,18}", text) else text


def _lifetime(name: str, seconds: Any) -> int:
    return checks.integer(name, seconds, 3600, 30 * 86400)


def _metadata(name: str, value: Any) -> Json:
    for key in checks.items(name, json_object(name, value).keys(), 16):
        checks.text(f"{name}.{checks.text(f'a key of {name}', key, 64)}", value[key], 512)
    return value
