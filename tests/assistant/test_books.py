import asyncio
import sqlite3

import pytest

from jaxserve.assistant.books import Key
from jaxserve.assistant.books.redis import RedisBooks
from jaxserve.assistant.books.sqlite import SqliteBooks
from jaxserve.protocol import ConfigError

KEY = Key("acme", "notes", "one")


@pytest.fixture
def run(shared, tmp_path):
    def run(work):
        async def opened():
            books = RedisBooks(shared["redis"]) if shared else SqliteBooks(tmp_path / "books.sqlite")
            try:
                await work(books)
            finally:
                await books.close()

        asyncio.run(opened())

    return run


def test_entries_keep_their_order_and_a_repeated_id_its_place(run):
    async def work(books):
        assert not await books.write(KEY, {"a": 1})
        await books.write(KEY, {"a": 1, "b": []}, [{"id": str(n), "v": "\ud83d\0"} for n in range(12)], create=True)
        await books.write(KEY, {"a": 2**62}, [{"id": "3", "v": 0.1}, {"id": "x"}])
        assert await books.remove(KEY, "0")
        assert not await books.remove(KEY, "0")
        assert await books.head(KEY) == {"a": 2**62, "b": []}
        assert [each["id"] for each in await books.entries(KEY)] == [*map(str, range(1, 12)), "x"]
        assert await books.entries(KEY, ["10", "gone", "3"]) == [{"id": "3", "v": 0.1}, {"id": "10", "v": "\ud83d\0"}]

    run(work)


def test_a_write_that_names_another_value_does_nothing(run):
    async def work(books):
        await books.write(KEY, {"attempt": "a"}, create=True)
        assert not await books.write(KEY, {"done": 1}, [{"id": "x"}], when=("attempt", "b"))
        assert (await books.head(KEY), await books.entries(KEY)) == ({"attempt": "a"}, [])
        assert await books.write(KEY, {"done": 1}, when=("attempt", "a"))

    run(work)


def test_what_expires_or_is_deleted_gives_its_room_back(run):
    async def work(books):
        entry, size = {"id": "x"}, len('{"id": "x"}')
        for name, ttl in (("one", 0.05), ("two", None), ("three", 100)):
            await books.write(KEY._replace(name=name), {"name": name}, [entry], create=True, ttl=ttl)
        assert (await books.used("acme"), await books.used("other")) == (3 * size, 0)
        await asyncio.sleep(0.1)
        assert (await books.head(KEY), await books.entries(KEY), await books.write(KEY, {})) == (None, [], False)
        assert await books.heads("acme", "notes") == [{"name": "two"}, {"name": "three"}]
        assert await books.heads("other", "notes") == []
        await books.sweep()
        assert await books.delete(KEY._replace(name="two"))
        assert await books.used("acme") == size

    run(work)


def test_a_newer_or_foreign_file_is_refused_and_left_alone(tmp_path):
    (db := sqlite3.connect(newer := tmp_path / "newer")).execute("PRAGMA user_version = 2")
    db.close()
    with pytest.raises(ConfigError, match="format 2"):
        SqliteBooks(newer)
    (foreign := tmp_path / "foreign").write_text("notes " * 100)
    with pytest.raises(ConfigError, match="not a database"):
        SqliteBooks(foreign)
    assert foreign.read_text() == "notes " * 100
