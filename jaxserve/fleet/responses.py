"""The Responses API's store in shared logs, so that any server can fetch, follow, continue or cancel a response."""

import asyncio
import contextlib
import json
import uuid
from collections.abc import AsyncGenerator, Callable, Sequence

from jaxserve.api import calls
from jaxserve.api.http import payload
from jaxserve.api.http.responses.items import Json
from jaxserve.api.http.responses.store import decode
from jaxserve.fleet.journal import POLL_SECONDS
from jaxserve.fleet.state.logs import Logs, Name, Then
from jaxserve.fleet.state.redis import BEAT_SECONDS
from jaxserve.protocol import JaxserveError, Unavailable

LOST = "the server that ran this response was lost; create it again"


class SharedStore:
    def __init__(self, logs: Logs) -> None:
        self._logs, self._me = logs, uuid.uuid4().hex
        self._running: dict[Name, tuple[Callable[[], None], asyncio.Task[None]]] = {}

    async def begin(self, response: Json, items: Sequence[Json], on_cancel: Callable[[], None]) -> None:
        name, fields = _name(response["id"]), {"response": await _bytes(response), "items": await _bytes(list(items))}
        await self._logs.create(name, self._me, fields)
        self._running[name] = on_cancel, asyncio.create_task(self._hold(name))

    async def append(self, response_id: str, event: Json) -> None:
        fields = {"response": await _bytes(event["response"])} if "response" in event else {}
        fields["events"] = b"%d" % (event["sequence_number"] + 1)
        await self._write(_name(response_id), [await _bytes(event)], fields, "keep")

    async def finish(self, response: Json, events: Sequence[Json]) -> None:
        name = _name(response["id"])
        try:
            if events and (page := await self._logs.read(name, ["events"])):  # an interrupted write may have landed
                events = [event for event in events if event["sequence_number"] >= int(page.fields.get("events", 0))]
            entries = [await _bytes(event) for event in events]
            await self._write(name, entries, {"response": await _bytes(response)}, "finish")
        finally:
            self._let_go(name)

    async def response(self, response_id: str) -> Json | None:
        if (page := await self._logs.read(_name(response_id), ["response"])) is None:
            return None
        lost = {"status": "failed", "error": {"code": "server_error", "message": LOST}}
        return await decode(page.fields["response"].decode()) | (lost if page.state == "orphaned" else {})

    async def items(self, response_id: str) -> list[Json] | None:
        page = await self._logs.read(_name(response_id), ["items"])
        return await decode(page.fields["items"].decode()) if page else None

    async def events(self, response_id: str, after: int) -> AsyncGenerator[Json, None]:
        while page := await self._logs.read(_name(response_id), (), after + 1):
            after += len(page.entries)
            for entry in page.entries:
                yield json.loads(entry)
            if page.state == "finished":
                return
            if page.state == "orphaned":
                raise Unavailable(LOST)
            await asyncio.sleep(POLL_SECONDS)

    async def cancel(self, response_id: str) -> None:
        await self._logs.cancel(name := _name(response_id))
        if name in self._running:
            self._running[name][0]()
        while (page := await self._logs.read(name, ())) and page.state == "busy":
            await asyncio.sleep(POLL_SECONDS)

    async def delete(self, response_id: str) -> bool:
        self._let_go(name := _name(response_id))
        return await self._logs.delete(name)

    async def _write(self, name: Name, entries: list[bytes], fields: dict[str, bytes], then: Then) -> None:
        written = await self._logs.write(name, self._me, entries, fields, then)
        if (written is None or written.cancelled) and name in self._running:
            self._running[name][0]()

    async def _hold(self, name: Name) -> None:
        while True:
            await asyncio.sleep(BEAT_SECONDS)
            with contextlib.suppress(JaxserveError):
                await self._write(name, [], {}, "keep")

    def _let_go(self, name: Name) -> None:
        if name in self._running:
            self._running.pop(name)[1].cancel()


def _name(response_id: str) -> Name:
    return Name(calls.tenant(), response_id)


async def _bytes(value: object) -> bytes:
    return (await payload.encode(value)).encode()
