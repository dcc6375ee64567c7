"""Books in one SQLite file, which several processes on a machine can share."""

import asyncio
import json
import os
import sqlite3
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from jaxserve.assistant.books import FORMAT, Json, Key
from jaxserve.protocol import ConfigError, Unavailable

T = TypeVar("T")
SWEPT_AT_ONCE = 200
SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS books (
    number INTEGER PRIMARY KEY, tenant TEXT, kind TEXT, name TEXT, head TEXT, expires REAL, size INTEGER,
    UNIQUE (tenant, kind, name));
CREATE INDEX IF NOT EXISTS expiring ON books (expires);
CREATE TABLE IF NOT EXISTS entries (
    place INTEGER PRIMARY KEY, book INTEGER REFERENCES books ON DELETE CASCADE, id TEXT, value TEXT, UNIQUE (book, id));
CREATE TABLE IF NOT EXISTS tenants (tenant TEXT PRIMARY KEY, size INTEGER);
CREATE TRIGGER IF NOT EXISTS grown AFTER UPDATE OF size ON books BEGIN
    INSERT INTO tenants VALUES (new.tenant, new.size - old.size)
    ON CONFLICT (tenant) DO UPDATE SET size = size + excluded.size; END;
CREATE TRIGGER IF NOT EXISTS dropped AFTER DELETE ON books BEGIN
    UPDATE tenants SET size = size - old.size WHERE tenant = old.tenant; END;
PRAGMA user_version = {FORMAT};
COMMIT;
"""
NAMED, ALIVE = "tenant = ? AND kind = ? AND name = ?", "(expires IS NULL OR expires > ?)"


class SqliteBooks:
    def __init__(self, path: Path, clock: Callable[[], float] = time.time) -> None:
        try:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            if not path.exists():
                os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
            self._db = sqlite3.connect(path, 10, isolation_level=None, check_same_thread=False)
            if (version := self._db.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
                self._db.close()
                raise ConfigError(f"{path} is in format {version}, and this jaxserve reads {FORMAT}; upgrade")
            settings = "journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON", "secure_delete = ON"
            self._db.executescript("".join(f"PRAGMA {each};" for each in settings) + SCHEMA)
        except (OSError, sqlite3.Error) as error:
            raise ConfigError(f"cannot keep the assistant's data in {path}: {error}") from None
        self._clock, self._thread = clock, ThreadPoolExecutor(1, "jaxserve-books")

    async def write(
        self,
        key: Key,
        head: Mapping[str, Any] = {},
        entries: Sequence[Json] = (),
        *,
        create: bool = False,
        ttl: float | None = None,
        when: tuple[str, Any] | None = None,
    ) -> bool:
        def write() -> bool:
            if not (found := self._find(key)) and create:
                self._db.execute(f"DELETE FROM books WHERE {NAMED}", key)
                self._db.execute("INSERT INTO books VALUES (NULL, ?, ?, ?, '{}', NULL, 0)", key)
                found = self._find(key)
            if not found or (when and found[1].get(when[0]) != when[1]):
                return False
            number, grown = found[0], 0
            for entry in entries:
                grown += len(value := json.dumps(entry)) - self._size(number, entry["id"])
                self._db.execute(
                    "INSERT INTO entries VALUES (NULL, ?1, ?2, ?3) ON CONFLICT (book, id) DO UPDATE SET value = ?3",
                    (number, entry["id"], value),
                )
            self._db.execute(
                "UPDATE books SET head = ?, expires = coalesce(?, expires), size = size + ? WHERE number = ?",
                (json.dumps({**found[1], **head}), None if ttl is None else self._clock() + ttl, grown, number),
            )
            return True

        return await self._run(write, writes=True)

    async def head(self, key: Key) -> Json | None:
        return found[1] if (found := await self._run(lambda: self._find(key))) else None

    async def heads(self, tenant: str, kind: str) -> list[Json]:
        query = f"SELECT head FROM books WHERE tenant = ? AND kind = ? AND {ALIVE} ORDER BY number"
        return await self._run(lambda: self._values(query, tenant, kind, self._clock()))

    async def entries(self, key: Key, ids: Sequence[str] | None = None) -> list[Json]:
        some, names = ("", ()) if ids is None else ("AND id IN (SELECT value FROM json_each(?))", (json.dumps(ids),))
        book = f"(SELECT number FROM books WHERE {NAMED} AND {ALIVE})"
        query = f"SELECT value FROM entries WHERE book = {book} {some} ORDER BY place"
        return await self._run(lambda: self._values(query, *key, self._clock(), *names))

    async def remove(self, key: Key, entry: str) -> bool:
        def remove() -> bool:
            if not (found := self._find(key)) or not (size := self._size(found[0], entry)):
                return False
            self._db.execute("DELETE FROM entries WHERE book = ? AND id = ?", (found[0], entry))
            self._db.execute("UPDATE books SET size = size - ? WHERE number = ?", (size, found[0]))
            return True

        return await self._run(remove, writes=True)

    async def delete(self, key: Key) -> bool:
        query = f"DELETE FROM books WHERE {NAMED} AND {ALIVE}"
        return await self._run(lambda: self._db.execute(query, (*key, self._clock())).rowcount > 0, writes=True)

    async def used(self, tenant: str) -> int:
        query = "SELECT total(size) FROM tenants WHERE tenant = ?"
        return int(await self._run(lambda: self._db.execute(query, (tenant,)).fetchone()[0]))

    async def sweep(self) -> None:
        query = f"DELETE FROM books WHERE number IN (SELECT number FROM books WHERE expires <= ? LIMIT {SWEPT_AT_ONCE})"
        while await self._run(lambda: self._db.execute(query, (self._clock(),)).rowcount, writes=True):
            pass
        await self._run(lambda: self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall())  # it has old pages

    async def close(self) -> None:
        await self._run(self._db.close)
        self._thread.shutdown(wait=False)

    def _find(self, key: Key) -> tuple[int, Json] | None:
        query = f"SELECT number, head FROM books WHERE {NAMED} AND {ALIVE}"
        return (
            (row[0], json.loads(row[1])) if (row := self._db.execute(query, (*key, self._clock())).fetchone()) else None
        )

    def _size(self, book: int, entry: str) -> int:
        query = "SELECT total(length(value)) FROM entries WHERE book = ? AND id = ?"
        return int(self._db.execute(query, (book, entry)).fetchone()[0])

    def _values(self, query: str, *values: Any) -> list[Json]:
        return [json.loads(text) for (text,) in self._db.execute(query, values).fetchall()]

    async def _run(self, work: Callable[[], T], *, writes: bool = False) -> T:
        def transaction() -> T:
            self._db.execute("BEGIN IMMEDIATE")
            with self._db:
                return work()

        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, transaction if writes else work)
        except (sqlite3.Error, RuntimeError) as error:
            raise Unavailable(f"the assistant's database cannot be used: {error}; retry") from None
