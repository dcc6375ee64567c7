"""/v1/vector_stores."""

import asyncio
import secrets
import time
from collections import Counter
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute

from jaxserve.api.http import listing
from jaxserve.api.http.exchange import Call, Json, route
from jaxserve.api.http.fields import Fields
from jaxserve.api.http.responses.settings import metadata
from jaxserve.assistant.books import own
from jaxserve.assistant.context import not_found
from jaxserve.assistant.retrieval import filters
from jaxserve.assistant.retrieval.search import Wish, search
from jaxserve.assistant.retrieval.stores import Addition, Stores, file_key, is_current
from jaxserve.protocol import checks, limits

MAX_ADDED, MAX_QUERIES = 500, 8  # in one call
STATUSES = ("in_progress", "completed", "failed", "cancelled")
POLL = {"openai-poll-after-ms": "250"}


class VectorStores:
    def __init__(self, stores: Stores) -> None:
        self._stores, self._context = stores, stores.context

    def routes(self) -> list[BaseRoute]:
        store, batch = "/v1/vector_stores/{id}", "/v1/vector_stores/{id}/file_batches/{inner}"
        return [
            route("/v1/vector_stores", self._create),
            route("/v1/vector_stores", self._list, ["GET"]),
            route(store, self._store, ["GET", "POST", "DELETE"]),
            route(f"{store}/search", self._search),
            route(f"{store}/files", self._add),
            route(f"{store}/files", self._files, ["GET"]),
            route(f"{store}/files/{{inner}}", self._file, ["GET", "POST", "DELETE"]),
            route(f"{store}/files/{{inner}}/content", self._content, ["GET"]),
            route(f"{store}/file_batches", self._add_batch),
            route(batch, self._batch, ["GET"]),
            route(f"{batch}/cancel", self._batch),
            route(f"{batch}/files", self._files, ["GET"]),
        ]

    async def _create(self, call: Call) -> Json:
        fields = call.fields()
        values: Json = {"name": "", "metadata": {}, "expires_after": None} | _settings(fields)
        values["description"] = fields.take("description", checks.text, 512)
        additions = self._listed(fields)
        fields.finish()
        checked = await self._check(additions)
        head = await self._stores.create(values)
        await asyncio.shield(self._stores.add(head["id"], checked))
        return await self._shown(head)

    async def _list(self, call: Call) -> Json:
        page = listing.page(listing.query_of(call), await self._stores.all(), "your vector stores")
        return page | {"data": [await self._shown(head) for head in page["data"]]}

    async def _store(self, call: Call) -> Json:
        store = call.request.path_params["id"]
        if call.request.method == "DELETE":
            await asyncio.shield(self._stores.delete(store))
            return {"id": store, "object": "vector_store.deleted", "deleted": True}
        if call.request.method != "POST":
            return await self._shown(await self._stores.get(store))
        changes = _settings(fields := call.fields())
        fields.finish()
        cleared = {"expires_after": None} if call.body.get("expires_after", True) is None else {}
        return await self._shown(await self._stores.use(store, changes | cleared))

    async def _search(self, call: Call) -> Json:
        fields, store = call.fields(), call.request.path_params["id"]
        queries, wish = fields.require("query", _queries), Wish.read(fields, 10)
        fields.unsupported("rewrite_query", False)
        fields.finish()
        await self._stores.use(store)
        async with self._context.metered():
            found = await search(self._stores, [store], queries, wish)
        names = ("file_id", "filename", "score", "attributes", "page")
        data = [
            {name: each[name] for name in names} | {"content": [{"type": "text", "text": each["text"]}]}
            for each in found
        ]
        return {
            "object": "vector_store.search_results.page",
            "search_query": queries,
            "data": data,
            "has_more": False,
            "next_page": None,
        }

    async def _add(self, call: Call) -> Json:
        store, addition = call.request.path_params["id"], self._addition(call.fields())
        await self._stores.use(store)
        (head,) = await asyncio.shield(self._stores.add(store, await self._check([addition])))
        return _shown_file(store, head)

    async def _files(self, call: Call) -> Json:
        store, batch = call.request.path_params["id"], call.request.path_params.get("inner")
        query = listing.query_of(call)
        await (self._get_batch(store, batch) if batch else self._stores.get(store))
        wanted = [query.one_of("filter", *STATUSES)] if query.take("filter") else STATUSES
        heads = [
            each
            for each in await self._stores.files(store)
            if each["status"] in wanted and batch in (None, each["batch"])
        ]
        return listing.page(query, [_shown_file(store, head) for head in heads], "these files")

    async def _file(self, call: Call) -> Json | Response:
        store, file_id = call.request.path_params["id"], call.request.path_params["inner"]
        head = await self._stores.file(store, file_id)
        if call.request.method == "DELETE":
            await asyncio.shield(self._stores.remove(store, file_id))
            return {"id": file_id, "object": "vector_store.file.deleted", "deleted": True}
        if call.request.method == "POST":
            changes = {"attributes": (fields := call.fields()).take("attributes", filters.attributes, default={})}
            fields.finish()
            await self._context.books.write(file_key(store, file_id), changes)
            await self._context.invalidate(store)
            head |= changes
        return JSONResponse(_shown_file(store, head), headers=POLL)

    async def _content(self, call: Call) -> Json:
        store, file_id = call.request.path_params["id"], call.request.path_params["inner"]
        head = await self._stores.file(store, file_id)
        chunks = await self._context.books.entries(file_key(store, file_id))
        data = [{"type": "text", "text": each["text"], "page": each["page"]} for each in chunks]
        described = {"file_id": file_id, "filename": head["filename"], "attributes": head["attributes"]}
        return {
            "object": "vector_store.file_content.page",
            "data": data,
            "has_more": False,
            "next_page": None,
        } | described

    async def _add_batch(self, call: Call) -> Json:
        fields, store = call.fields(), call.request.path_params["id"]
        files = enumerate(fields.take("files", checks.items, MAX_ADDED, default=()))
        additions = self._listed(fields, fields.take("attributes", filters.attributes, default={}))
        additions += [self._addition(Fields(each, f"files[{index}]")) for index, each in files]
        fields.finish()
        if not additions:
            raise fields.refusal("file_ids", "or files must name at least one")
        await self._stores.use(store)
        checked, batch = await self._check(additions), f"vsfb_{secrets.token_hex(16)}"
        head = {"id": batch, "created_at": int(time.time())}
        await self._context.books.write(own(f"batches/{store}", batch), head, create=True)
        return _shown_batch(store, head, await asyncio.shield(self._stores.add(store, checked, batch)))

    async def _batch(self, call: Call) -> Response:
        store, batch = call.request.path_params["id"], call.request.path_params["inner"]
        head = await self._get_batch(store, batch)
        for each in await self._stores.files(store) if call.request.method == "POST" else ():
            if each["batch"] == batch:
                await self._stores.cancel(store, each)
        files = [each for each in await self._stores.files(store) if each["batch"] == batch]
        return JSONResponse(_shown_batch(store, head, files), headers=POLL)

    async def _get_batch(self, store: str, batch: str) -> Json:
        if (head := await self._context.books.head(own(f"batches/{store}", batch))) is None:
            raise not_found("file batch", batch)
        return head

    async def _check(self, additions: list[Addition]) -> list[Json]:
        async with self._context.metered():
            return await self._stores.check(list({each.file_id: each for each in additions}.values()))

    async def _shown(self, head: Json) -> Json:
        counts = _counts(files := await self._stores.files(head["id"]))
        status = "expired" if not is_current(head) else "in_progress" if counts["in_progress"] else "completed"
        used = sum(each["usage_bytes"] for each in files)
        return head | {"object": "vector_store", "status": status, "file_counts": counts, "usage_bytes": used}

    def _listed(self, fields: Fields, attributes: Json | None = None) -> list[Addition]:
        sizes, names = self._sizes(fields), fields.take("file_ids", checks.items, MAX_ADDED, default=())
        return [
            Addition(checks.text("a file id", name, limits.MAX_NAME_CHARS), attributes or {}, *sizes) for name in names
        ]

    def _addition(self, fields: Fields) -> Addition:
        file_id = fields.require("file_id", checks.text, limits.MAX_NAME_CHARS)
        addition = Addition(file_id, fields.take("attributes", filters.attributes, default={}), *self._sizes(fields))
        fields.finish()
        return addition

    def _sizes(self, fields: Fields) -> tuple[int, int]:
        strategy, settings = fields.inner("chunking_strategy"), self._stores.settings
        size, overlap = settings.chunk_tokens, settings.overlap_tokens
        if strategy.one_of("type", "auto", "static") == "static":
            size = (static := strategy.inner("static")).require("max_chunk_size_tokens", checks.integer, 16, 4096)
            overlap = static.require("chunk_overlap_tokens", checks.integer, 0, size // 2)
            static.finish()
        strategy.finish()
        return size, overlap


def _settings(fields: Fields) -> Json:
    """Those that are given."""
    values = {
        "name": fields.take("name", checks.text, limits.MAX_NAME_CHARS),
        "metadata": fields.take("metadata", metadata),
    }
    if fields.take("expires_after") is not None:
        anchor = (expiry := fields.inner("expires_after")).one_of("anchor", "last_active_at")
        values["expires_after"] = {"anchor": anchor, "days": expiry.require("days", checks.integer, 1, 365)}
        expiry.finish()
    return {name: value for name, value in values.items() if value is not None}


def _queries(name: str, given: Any) -> list[str]:
    listed = checks.items(name, [given] if isinstance(given, str) else given, MAX_QUERIES)
    if not listed or not all(checks.text(name, each, limits.MAX_PROMPT_CHARS).strip() for each in listed):
        checks.refuse(name, "a text or a list of texts, none of them empty", given)
    return list(listed)


def _counts(files: list[Json]) -> Json:
    return dict.fromkeys(STATUSES, 0) | Counter(each["status"] for each in files) | {"total": len(files)}


def _shown_file(store: str, head: Json) -> Json:
    shown = {
        name: head[name]
        for name in ("id", "created_at", "status", "last_error", "usage_bytes", "attributes", "filename")
    }
    sizes = {"max_chunk_size_tokens": head["size"], "chunk_overlap_tokens": head["overlap"]}
    return shown | {
        "object": "vector_store.file",
        "vector_store_id": store,
        "chunking_strategy": {"type": "static", "static": sizes},
    }


def _shown_batch(store: str, head: Json, files: list[Json]) -> Json:
    counts = _counts(files)
    status = next((each for each in ("in_progress", "cancelled", "completed", "failed") if counts[each]), "completed")
    return head | {
        "object": "vector_store.files_batch",
        "vector_store_id": store,
        "status": status,
        "file_counts": counts,
    }
