"""Books in Redis, which servers share.

A book is a hash: `h:NAME` for each value of its head, `e:ID` and `p:ID` for an entry and its place, and its own
accounts. It expires by a sweep and not by Redis's timer, so that its tenant's total stays right.
"""

import asyncio
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from jaxserve.assistant.books import FORMAT, Json, Key
from jaxserve.fleet.state.redis import Redis, key_of

ROOT = f"books:{FORMAT}"
SECONDS = 10.0

# KEYS are the book, the shelf of its tenant and kind, the books by expiry, and the tenants' totals.
SHARED = """
local book, shelf, expiring, totals = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
local function alive(key)
  return redis.call('EXISTS', key) == 1 and tonumber(redis.call('ZSCORE', expiring, key) or now + 1) > now
end
local function grow(key, bytes)
  redis.call('HINCRBY', key, 'size', bytes)
  redis.call('HINCRBY', totals, redis.call('HGET', key, 'tenant'), bytes)
end
local function drop(key)
  if redis.call('EXISTS', key) == 1 then
    grow(key, 0 - redis.call('HGET', key, 'size'))
    redis.call('ZREM', redis.call('HGET', key, 'shelf'), key)
    redis.call('UNLINK', key)
  end
  redis.call('ZREM', expiring, key)
end
local function head(key)
  local found = {}
  for name in string.gmatch(redis.call('HGET', key, 'names'), '%S+') do
    found[#found + 1] = '"' .. name .. '":' .. redis.call('HGET', key, 'h:' .. name)
  end
  return '{' .. table.concat(found, ',') .. '}'
end
"""
WRITE = """
local tenant, create, ttl, name, value, values = ARGV[1], ARGV[2], ARGV[3], ARGV[4], ARGV[5], tonumber(ARGV[6])
if not alive(book) then
  if create == '0' then return 0 end
  redis.call('HINCRBY', totals, tenant, 0) -- a full Redis refuses only a script's first write, if it needs room
  drop(book)
  redis.call('HSET', book, 'tenant', tenant, 'shelf', shelf, 'size', 0, 'names', '')
  local last = redis.call('ZRANGE', shelf, -1, -1, 'WITHSCORES')
  redis.call('ZADD', shelf, (last[2] or 0) + 1, book)
end
if name ~= '' and redis.call('HGET', book, 'h:' .. name) ~= value then return 0 end
for i = 7, #ARGV, 2 do
  if i < 7 + 2 * values then
    if redis.call('HSET', book, 'h:' .. ARGV[i], ARGV[i + 1]) == 1 then
      redis.call('HSET', book, 'names', redis.call('HGET', book, 'names') .. ' ' .. ARGV[i])
    end
  else
    grow(book, #ARGV[i + 1] - redis.call('HSTRLEN', book, 'e:' .. ARGV[i]))
    redis.call('HSET', book, 'e:' .. ARGV[i], ARGV[i + 1])
    redis.call('HSETNX', book, 'p:' .. ARGV[i], redis.call('HINCRBY', book, 'last', 1))
  end
end
if ttl ~= '' then redis.call('ZADD', expiring, now + ttl, book) end
return 1
"""
HEAD = "return alive(book) and head(book)"
HEADS = """
local found = {}
for _, key in ipairs(redis.call('ZRANGE', shelf, 0, -1)) do
  if alive(key) then found[#found + 1] = head(key) end
end
return found
"""
ENTRIES = """
local found, names = {}, {}
if not alive(book) then return found end
for i = 2, #ARGV do names[i - 1] = 'e:' .. ARGV[i] end
for _, name in ipairs(ARGV[1] == 'all' and redis.call('HKEYS', book) or names) do
  if string.sub(name, 1, 2) == 'e:' and redis.call('HEXISTS', book, name) == 1 then
    found[#found + 1] = redis.call('HMGET', book, 'p' .. string.sub(name, 2), name)
  end
end
return found
"""
REMOVE = """
local size = alive(book) and redis.call('HSTRLEN', book, 'e:' .. ARGV[1]) or 0
if size > 0 then
  redis.call('HDEL', book, 'e:' .. ARGV[1], 'p:' .. ARGV[1])
  grow(book, 0 - size)
end
return size
"""
# The first write frees memory, so that a full Redis allows the rest.
DELETE = "local was = alive(book); redis.call('ZREM', expiring, book); drop(book); return was"
USED = "return redis.call('HGET', totals, ARGV[1])"
SWEEP = """
local due = redis.call('ZRANGEBYSCORE', expiring, 0, now, 'LIMIT', 0, 200)
for _, key in ipairs(due) do redis.call('ZREM', expiring, key); drop(key) end
return #due
"""


class RedisBooks:
    def __init__(self, url: str) -> None:
        self._redis = Redis(url)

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
        def pairs() -> list[str]:
            named = [*head.items(), *((entry["id"], entry) for entry in entries)]
            return [text for name, value in named for text in (name, json.dumps(value))]

        options = (
            int(create),
            "" if ttl is None else round(ttl * 1000),
            *((when[0], json.dumps(when[1])) if when else ("", "")),
        )
        return bool(
            await self._run(WRITE, key, key_of(key.tenant), *options, len(head), *await asyncio.to_thread(pairs))
        )

    async def head(self, key: Key) -> Json | None:
        return json.loads(found) if (found := await self._run(HEAD, key)) else None

    async def heads(self, tenant: str, kind: str) -> list[Json]:
        found = await self._run(HEADS, Key(tenant, kind, ""))
        return await asyncio.to_thread(lambda: [json.loads(each) for each in found])

    async def entries(self, key: Key, ids: Sequence[str] | None = None) -> list[Json]:
        found = await self._run(ENTRIES, key, *(["all"] if ids is None else ["some", *set(ids)]))
        return await asyncio.to_thread(lambda: [json.loads(text) for _, text in sorted((int(p), t) for p, t in found)])

    async def remove(self, key: Key, entry: str) -> bool:
        return bool(await self._run(REMOVE, key, entry))

    async def delete(self, key: Key) -> bool:
        return bool(await self._run(DELETE, key))

    async def used(self, tenant: str) -> int:
        return int(await self._run(USED, Key(tenant, "", ""), key_of(tenant)) or 0)

    async def sweep(self) -> None:
        while await self._run(SWEEP, Key("", "", "")):
            pass

    async def close(self) -> None:
        await self._redis.close()

    async def _run(self, script: str, key: Key, *values: Any) -> Any:
        shelf, name = (hashlib.sha256(json.dumps(each).encode()).hexdigest()[:40] for each in (key[:2], key))
        keys = [f"{ROOT}:book:{name}", f"{ROOT}:shelf:{shelf}", f"{ROOT}:expiring", f"{ROOT}:totals"]
        return await self._redis.need(SHARED + script, keys, *values, seconds=SECONDS)
