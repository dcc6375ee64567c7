"""Finished responses in the books, so that `previous_response_id` outlasts the server."""

from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any

from jaxserve.api.http.responses.items import Json
from jaxserve.api.http.responses.store import Store
from jaxserve.assistant.books import own
from jaxserve.assistant.config import DAY
from jaxserve.assistant.context import Context
from jaxserve.assistant.tools.calls import without_passages


class KeptStore:
    """The server's usual store has a response while it runs, and a background one's events."""

    def __init__(self, context: Context, running: Store) -> None:
        self._context, self._books, self._running = context, context.books, running
        self.append, self.cancel = running.append, running.cancel
        context.erasers.update(responses=self.delete, events=self._erase_events)

    async def begin(self, response: Json, items: Sequence[Json], on_cancel: Callable[[], None]) -> None:
        await self._running.begin(response, list(map(without_passages, items)), on_cancel)
        if conversation := source_of(response):
            await self._context.derive(conversation, "responses", response["id"])

    async def finish(self, response: Json, events: Sequence[Json]) -> None:
        name, ttl = response["id"], self._context.config.conversations.response_ttl_days * DAY
        try:
            if (items := await self._running.items(name)) is not None:
                kept = response | {"output": list(map(without_passages, response["output"]))}
                entries: list[Json] = [{"id": "response", "value": kept}, {"id": "items", "value": items}]
                await self._books.write(own("responses", name), {}, entries, create=True, ttl=ttl)
        finally:
            deleted = await self._running.response(name) is None
            await self._running.finish(response, events)
        if deleted:  # while it was being written
            await self._books.delete(own("responses", name))
        elif not response["background"]:
            await self._running.delete(name)

    async def response(self, response_id: str) -> Json | None:
        running = await self._running.response(response_id)  # first, since it moves from there to here
        return await self._kept(response_id, "response") or running

    async def items(self, response_id: str) -> list[Json] | None:
        running = await self._running.items(response_id)
        return await self._kept(response_id, "items") if running is None else running

    def events(self, response_id: str, after: int) -> AsyncGenerator[Json, None]:
        return self._running.events(response_id, after)

    async def delete(self, response_id: str) -> bool:
        found = await self._running.delete(response_id) | await self._books.delete(own("responses", response_id))
        await self._context.invalidate(response_id)
        return found

    async def _erase_events(self, response_id: str) -> None:
        """They can quote a file. Those of a response that still runs are left to expire."""
        if await self._books.head(own("responses", response_id)) is not None:
            await self._running.delete(response_id)

    async def _kept(self, response_id: str, part: str) -> Any:
        return next((each["value"] for each in await self._books.entries(own("responses", response_id), [part])), None)


def source_of(response: Json) -> str:
    """The conversation whose items it holds, if any."""
    return (response.get("conversation") or {}).get("id") or response.get("source_conversation") or ""
