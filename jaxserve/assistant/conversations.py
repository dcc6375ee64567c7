"""/v1/conversations: lists of items that responses read and add to."""

import asyncio
import itertools
import secrets
import time
from typing import Any

from starlette.routing import BaseRoute

from jaxserve.api.http import listing
from jaxserve.api.http.errors import Refusal
from jaxserve.api.http.exchange import Call, Json, route
from jaxserve.api.http.fields import Fields
from jaxserve.api.http.responses import items
from jaxserve.api.http.responses.settings import metadata
from jaxserve.assistant.books import Key, own
from jaxserve.assistant.config import DAY
from jaxserve.assistant.context import not_found
from jaxserve.assistant.safety.guard import Safety
from jaxserve.assistant.tools.calls import without_passages
from jaxserve.assistant.turns.rendering import READERS, screen_new
from jaxserve.protocol import checks, limits

MAX_ADDED, MAX_ADDED_CHARS = 100, 1_000_000  # in one call. The characters are those that a policy has to read.


def _key(conversation: str) -> Key:
    return own("conversations", conversation)


class Conversations:
    def __init__(self, safety: Safety) -> None:
        self._safety, self._context, self._books = safety, safety.context, safety.context.books
        self._ttl = safety.context.config.conversations.ttl_days * DAY

    def routes(self) -> list[BaseRoute]:
        return [
            route("/v1/conversations", self._create),
            route("/v1/conversations/{id}", self._one, ["GET", "POST", "DELETE"]),
            route("/v1/conversations/{id}/items", self._items, ["GET", "POST"]),
            route("/v1/conversations/{id}/items/{inner}", self._item, ["GET", "DELETE"]),
        ]

    async def get(self, conversation: str) -> Json:
        if (head := await self._books.head(_key(conversation))) is None:
            raise not_found("conversation", conversation)
        return head | {"object": "conversation"}

    async def items(self, conversation: str, more: list[Json] | None = None, *, again: bool = False) -> list[Json]:
        """With `more`, it refuses if those could not be added. If they come `again`, it gives the items before them."""
        await self.get(conversation)
        listed = await self._books.entries(_key(conversation))
        if more and again:
            listed = list(itertools.takewhile(lambda each: each["id"] != more[0]["id"], listed))
        if more is not None:
            checks.items("the conversation", listed + more, limits.MAX_MESSAGES)
            _check_ids(listed + more)
        return listed

    async def has(self, conversation: str, some: list[Json]) -> bool:
        return bool(await self._books.entries(_key(conversation), [each["id"] for each in some]))

    async def append(self, conversation: str, added: list[Json]) -> bool:
        """All at once, so that turns which end together do not mix. False if the conversation is gone."""
        return await self._books.write(_key(conversation), {}, list(map(without_passages, added)), ttl=self._ttl)

    async def _create(self, call: Call) -> Json:
        fields, name = call.fields(), f"conv_{secrets.token_hex(24)}"
        head = {"id": name, "created_at": int(time.time()), "metadata": fields.take("metadata", metadata, default={})}
        _check_ids(added := await self._read(fields, fields.take("items", default=[])))
        await self._books.write(_key(name), head, list(map(without_passages, added)), create=True, ttl=self._ttl)
        return head | {"object": "conversation"}

    async def _one(self, call: Call) -> Json:
        head = await self.get(name := call.request.path_params["id"])
        if call.request.method == "DELETE":
            await asyncio.shield(self._erase(name))
            return {"id": name, "object": "conversation.deleted", "deleted": True}
        if call.request.method == "POST":
            head["metadata"] = (fields := call.fields()).take("metadata", metadata, default={})
            fields.finish()
            await self._books.write(_key(name), {"metadata": head["metadata"]}, ttl=self._ttl)
        return head

    async def _items(self, call: Call) -> Json:
        name, fields = call.request.path_params["id"], call.fields()
        if call.request.method != "POST":
            return listing.page(listing.query_of(call), await self.items(name), "this conversation's items")
        await self.items(name, added := await self._read(fields, fields.require("items")))
        if not await self.append(name, added):
            raise not_found("conversation", name)
        return listing.listing(added)

    async def _item(self, call: Call) -> Json:
        name, item = call.request.path_params["id"], call.request.path_params["inner"]
        head = await self.get(name)
        if not (found := await self._books.entries(_key(name), [item])):
            raise not_found("item", item)
        if call.request.method != "DELETE":
            return found[0]
        await asyncio.shield(self._erase(name, item))
        return head

    async def _erase(self, conversation: str, item: str = "") -> None:
        """What was derived goes first, so that a call which fails can be made again; and last, for a turn under way."""
        await self._context.invalidate(conversation)
        await (self._books.remove(_key(conversation), item) if item else self._books.delete(_key(conversation)))
        await self._context.invalidate(conversation)

    async def _read(self, fields: Fields, given: Any) -> list[Json]:
        added = items.read(list(checks.items("items", given, MAX_ADDED)), READERS)
        fields.finish()
        if any(each["type"] == "item_reference" for each in added):
            raise Refusal("items has a reference; give the item itself", param="items")
        await self._context.check_room()
        await screen_new(self._safety.guard(), added, MAX_ADDED_CHARS)
        return added


def _check_ids(listed: list[Json]) -> None:
    seen: set[str] = set()
    for each in listed:
        if each["id"] in seen:
            raise Refusal(
                f"the conversation would have the item {each['id']!r} twice; send only what is new", param="input"
            )
        seen.add(each["id"])
