"""Vector stores and their files: what is kept of them, and how a file is indexed.

A store is a book. Each of its files is another, whose entries are the chunks. Every indexing of a file has an id, its
`attempt`, and only the attempt that the book names counts: so a file that is deleted or added again while it is being
indexed leaves nothing behind, and neither does a server that dies.
"""

import asyncio
import contextlib
import logging
import secrets
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from jaxserve.api import calls
from jaxserve.api.access import Caller
from jaxserve.api.http.errors import Refusal, public
from jaxserve.assistant.books import Json, Key, own
from jaxserve.assistant.config import DAY, Retrieval
from jaxserve.assistant.context import Context, not_found
from jaxserve.assistant.retrieval.chunks import chunks
from jaxserve.assistant.retrieval.index import Index
from jaxserve.batch.service.routes import Batches
from jaxserve.media import documents
from jaxserve.protocol import InvalidRequest, Overloaded, Unavailable

MAX_STORES, MAX_FILES = 1000, 10_000  # of a tenant, and of a store
CHECKED_AT_ONCE, INDEXED_AT_ONCE, EMBEDDED_AT_ONCE = 2, 2, 64
RETRY_SECONDS = 5.0
EVERYONE = "\0"  # in place of a tenant, for the list of all stores

logger = logging.getLogger("jaxserve")


@dataclass(frozen=True)
class Addition:
    file_id: str
    attributes: Json
    size: int  # of a chunk, in tokens
    overlap: int


def file_key(store: str, file_id: str) -> Key:
    return own(f"files/{store}", file_id)


def is_current(head: Json | None) -> bool:
    """Of a store or a file."""
    return head is not None and (head["expires_at"] or float("inf")) > time.time()


class Stores:
    def __init__(self, context: Context, settings: Retrieval, index: Index, files: Batches) -> None:
        self.context, self.settings, self.index = context, settings, index
        self._files, self._books = files, context.books
        self._tasks: dict[Key, asyncio.Task[None]] = {}
        self._workers, self._checking = asyncio.Semaphore(INDEXED_AT_ONCE), asyncio.Semaphore(CHECKED_AT_ONCE)
        self._turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # a tenant waits for one worker at a time
        files.on_delete.append(self._forget)

    async def create(self, values: Json) -> Json:
        if len(await self.all()) >= MAX_STORES:
            raise InvalidRequest(f"you have the limit of {MAX_STORES} vector stores; delete some")
        name = f"vs_{secrets.token_hex(16)}"
        await self._books.write(Key(EVERYONE, "stores", name), {"id": name, "tenant": calls.tenant()}, create=True)
        head = {"id": name, "created_at": (now := int(time.time())), "last_active_at": now} | values
        await self._books.write(own("stores", name), head := head | _expiry(head), create=True)
        return head

    async def all(self) -> list[Json]:
        return await self._books.heads(calls.tenant(), "stores")

    async def get(self, store: str) -> Json:
        if (head := await self._books.head(own("stores", store))) is None:
            raise not_found("vector store", store)
        return head

    async def use(self, store: str, changes: Json | None = None) -> Json:
        """One that has not expired, whose time starts again."""
        if not is_current(head := await self.get(store)):
            raise Refusal(f"the vector store {store} has expired; make a new one", code="vector_store_expired")
        if changes or time.time() > head["last_active_at"] + 60:
            changes = (changes or {}) | {"last_active_at": int(time.time())}
            await self._books.write(own("stores", store), changes := changes | _expiry(head | changes))
        return head | (changes or {})

    async def delete(self, store: str) -> None:
        await self.get(store)
        await self._books.delete(own("stores", store))
        await self._tend(store)

    async def files(self, store: str) -> list[Json]:
        return list(filter(is_current, await self._books.heads(calls.tenant(), f"files/{store}")))

    async def file(self, store: str, file_id: str) -> Json:
        await self.get(store)
        if (head := await self._books.head(file_key(store, file_id))) is None or not is_current(head):
            raise not_found("file", file_id)
        return head

    async def check(self, additions: list[Addition]) -> list[Json]:
        """Refuses all of them if one can never be read. Gives what `add` takes."""
        await self.context.check_room()
        heads = []
        for each in additions:
            record, data = await self._files.content(each.file_id, documents.MAX_BYTES)
            try:
                async with self._checking:
                    await documents.check(data, record["filename"])
            except InvalidRequest as error:
                raise Refusal(f"{record['filename']}: {error}", param="file_id", code="invalid_file") from None
            size = min(each.size, await self._room())
            head = {name: record[name] for name in ("id", "filename", "expires_at")} | {"attributes": each.attributes}
            heads.append(head | {"size": size, "overlap": min(each.overlap * size // each.size, size // 2)})
        return heads

    async def add(self, store: str, checked: list[Json], batch: str = "") -> list[Json]:
        if len({each["id"] for each in (*await self.files(store), *checked)}) > MAX_FILES:
            raise InvalidRequest(f"a vector store holds at most {MAX_FILES} files")
        return [await self._begin(store, each | {"created_at": int(time.time()), "batch": batch}) for each in checked]

    async def remove(self, store: str, file_id: str) -> None:
        if head := await self._books.head(key := file_key(store, file_id)):
            await self._books.delete(key)
            await self._abandon(key, head)
            await self.context.invalidate(store)

    async def cancel(self, store: str, head: Json) -> None:
        key = file_key(store, head["id"])
        if await self._books.write(key, {"status": "cancelled"}, when=("status", "in_progress")):
            await self._abandon(key, head)

    async def tend_all(self) -> None:
        """Takes up what a stopped server left, or a new embedder needs, and erases what has expired."""
        await self.index.sweep(time.time())
        for each in await self._books.heads(EVERYONE, "stores"):
            calls.act_for(Caller(each["tenant"]))
            await self._tend(each["id"])

    async def close(self) -> None:
        for task in (tasks := list(self._tasks.values())):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _tend(self, store: str) -> None:
        head = await self._books.head(own("stores", store))
        for file in await self._books.heads(calls.tenant(), f"files/{store}"):
            if not is_current(head) or not is_current(file):
                await self.remove(store, file["id"])
            elif file["status"] == "completed" and file["index"] != await self.index.identity():
                await self._begin(store, file)
            elif file["status"] == "in_progress" and file_key(store, file["id"]) not in self._tasks:
                self._start(store, file)
        if head is None:
            for batch in await self._books.heads(calls.tenant(), f"batches/{store}"):
                await self._books.delete(own(f"batches/{store}", batch["id"]))
            await self._books.delete(Key(EVERYONE, "stores", store))

    async def _forget(self, file_id: str) -> None:
        for store in await self.all():
            await self.remove(store["id"], file_id)

    async def _abandon(self, key: Key, head: Json) -> None:
        if task := self._tasks.pop(key, None):
            task.cancel()
        await self.index.delete({"attempt": head["attempt"]})

    async def _begin(self, store: str, head: Json) -> Json:
        await self.remove(store, head["id"])
        head = head | {"status": "in_progress", "attempt": secrets.token_hex(12), "usage_bytes": 0, "last_error": None}
        await self._books.write(file_key(store, head["id"]), head, create=True)
        self._start(store, head)
        return head

    def _start(self, store: str, head: Json) -> None:
        task = self._tasks[key := file_key(store, head["id"])] = asyncio.create_task(self._work(store, head))
        task.add_done_callback(lambda _: self._tasks.pop(key) if self._tasks.get(key) is task else None)

    async def _work(self, store: str, head: Json) -> None:
        key, entries, outcome = file_key(store, head["id"]), list[Json](), dict[str, Any]()
        while not outcome:
            try:
                async with self._turns[calls.tenant()], self._workers:
                    entries = entries or await self._read(head)
                    outcome = await self._embed(store, head, entries)
            except (Unavailable, Overloaded):
                await asyncio.sleep(RETRY_SECONDS)
            except Exception as error:
                code = "invalid_file" if isinstance(error, InvalidRequest) else "server_error"
                entries, outcome = [], {"status": "failed", "last_error": {"code": code, "message": str(public(error))}}
        with contextlib.suppress(Unavailable):  # the next round of tending begins again
            if not await self._books.write(key, outcome, entries, when=("attempt", head["attempt"])) or not entries:
                await self.index.delete({"attempt": head["attempt"]})
            await self.context.invalidate(store)

    async def _room(self) -> int:
        backend, info = self.context.model(self.settings.embedder, "embed")
        return info.max_model_len - len(await backend.tokenize(self.settings.passage_prefix))

    async def _read(self, head: Json) -> list[Json]:
        await self.context.check_room()
        pages = await documents.read((await self._files.content(head["id"], documents.MAX_BYTES))[1], head["filename"])
        size = min(head["size"], await self._room())

        async def count(text: str) -> int:
            backend, _ = self.context.model(self.settings.embedder, "embed")
            return len(await backend.tokenize(text, add_special_tokens=False))

        found = [
            (page.number, text) for page in pages async for text in chunks(page.text, count, size, head["overlap"])
        ]
        return [{"id": str(number), "page": page, "text": text} for number, (page, text) in enumerate(found)]

    async def _embed(self, store: str, head: Json, entries: list[Json]) -> Json:
        identity, place = await self.index.identity(), {"group": store, "file": head["id"], "attempt": head["attempt"]}
        for start in range(0, len(entries), EMBEDDED_AT_ONCE):
            some = entries[start : start + EMBEDDED_AT_ONCE]
            vectors = await self.index.embed([each["text"] for each in some], passages=True)
            await self.index.add(vectors, [place | {"chunk": each["id"]} for each in some])
        return {"status": "completed", "index": identity, "usage_bytes": sum(len(e["text"].encode()) for e in entries)}


def _expiry(head: Json) -> Json:
    return {"expires_at": head["expires_after"] and head["last_active_at"] + DAY * head["expires_after"]["days"]}
