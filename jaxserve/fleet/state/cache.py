"""Cached replies, within a size and a time. The oldest go first."""

import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Protocol

from jaxserve.fleet.state.redis import Redis

ENTRY_BYTES = 256  # what each takes beside its content
LARGEST_SHARE = 16  # no entry is more than this part of the cache

_BOOKS = """
local order, sizes = KEYS[1], KEYS[2]
local function drop(key)
  local size = redis.call('HGET', sizes, key) or 0
  redis.call('DEL', key); redis.call('ZREM', order, key); redis.call('HDEL', sizes, key)
  return redis.call('HINCRBY', sizes, 'total', 0 - size)
end
"""
# Whatever its eviction policy, Redis must never reach its limit on account of this cache, or it would drop or refuse
# streams. So the cache grows only while Redis is under half full, and above that gives way. ARGV: limit, TTL, value.
PUT = (
    _BOOKS
    + f"""
local limit, size = tonumber(ARGV[1]), #ARGV[3] > 0 and #ARGV[3] + {ENTRY_BYTES} or 0
local total = size > 0 and drop(KEYS[3]) or tonumber(redis.call('HGET', sizes, 'total') or 0)
local memory = redis.pcall('INFO', 'memory')
if type(memory) == 'string' then
  local used, most = tonumber(memory:match('used_memory:(%d+)')), tonumber(memory:match('maxmemory:(%d+)') or 0)
  if most > 0 then limit = math.min(limit, total + most / 2 - used) end
end
for _ = 1, 1000 do
  local oldest = redis.call('ZRANGE', order, 0, 0, 'WITHSCORES')
  if not oldest[1] then redis.call('DEL', sizes); total = 0; break end
  if total + size <= limit and tonumber(oldest[2]) > now then break end
  total = drop(oldest[1])
end
if size > 0 and total + size <= limit then
  redis.call('SET', KEYS[3], ARGV[3], 'PX', ARGV[2]); redis.call('ZADD', order, now + ARGV[2], KEYS[3])
  redis.call('HSET', sizes, KEYS[3], size); redis.call('HINCRBY', sizes, 'total', size)
end
return total
"""
)
GET = "return redis.call('GET', KEYS[1])"


class Cache(Protocol):
    async def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, value: bytes) -> None: ...

    async def trim(self) -> None:
        """Drops what has expired, or is in the way."""

    async def clear(self) -> None: ...


class MemoryCache:
    def __init__(self, limit: int, ttl: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._limit, self._ttl, self._clock, self._size = limit, ttl, clock, 0
        self._entries: OrderedDict[str, tuple[float, bytes]] = OrderedDict()

    async def get(self, key: str) -> bytes | None:
        expiry, value = self._entries.get(key, (0.0, None))
        return value if expiry > self._clock() else None

    def put(self, key: str, value: bytes) -> None:
        self._shrink(self._limit)
        if key not in self._entries and len(value) <= self._limit // LARGEST_SHARE:
            self._entries[key] = self._clock() + self._ttl, value
            self._size += ENTRY_BYTES + len(value)
            self._shrink(self._limit)

    async def trim(self) -> None:
        self._shrink(self._limit)

    async def clear(self) -> None:
        self._shrink(0)

    def _shrink(self, limit: int) -> None:
        while self._entries and (self._size > limit or next(iter(self._entries.values()))[0] <= self._clock()):
            self._size -= ENTRY_BYTES + len(self._entries.popitem(last=False)[1][1])


class RedisCache:
    """While Redis is out, nothing is found and nothing is kept."""

    def __init__(self, redis: Redis, limit: int, ttl: float) -> None:
        self._redis, self._limit, self._ttl = redis, limit, max(int(1000 * ttl), 1)

    async def get(self, key: str) -> bytes | None:
        return await self._redis.wish(GET, [f"cache:entry:{key}"])

    def put(self, key: str, value: bytes) -> None:
        if len(value) <= self._limit // LARGEST_SHARE:
            self._redis.later(self._redis.wish(PUT, _keys(key), self._limit, self._ttl, value))

    async def trim(self) -> None:
        await self._redis.wish(PUT, _keys(""), self._limit, self._ttl, b"")

    async def clear(self) -> None:
        while await self._redis.need(PUT, _keys(""), -1, self._ttl, b""):
            pass


def _keys(key: str) -> list[str]:
    return ["cache:order", "cache:sizes", f"cache:entry:{key}"]
