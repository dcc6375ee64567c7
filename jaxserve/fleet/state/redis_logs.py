"""`Logs` in Redis. docs/streams.md specifies the keys."""

from collections.abc import Sequence
from typing import Any

from jaxserve.fleet.state.logs import ENTRY_BYTES, LOG_BYTES, TTL_SECONDS, Fields, Name, Page, Then, Written, over_quota
from jaxserve.fleet.state.redis import LEASE_SECONDS, Redis, key_of

# KEYS: the log's fields, its entries, the tenant's logs by `until` and their sizes, and all logs that are owed a claim.
# A full Redis refuses a script only if its first write is one that takes memory, so each begins with such a write.
_BOOKS = f"""
local log, entries, order, sizes, open = unpack(KEYS)
local lease, ttl = {int(1000 * LEASE_SECONDS)}, {int(1000 * TTL_SECONDS)}
local function drop(key)
  redis.call('HINCRBY', sizes, 'total', 0 - (redis.call('HGET', sizes, key) or 0))
  redis.call('HDEL', sizes, key); redis.call('ZREM', order, key); redis.call('ZREM', open, key)
  return redis.call('DEL', key, key .. ':entries')
end
local function has_room(size, quota, most, keep)
  local total = redis.call('HINCRBY', sizes, 'total', 0)
  for _ = 1, 1000 do
    local before = now - (total + size > quota and keep or ttl)
    local oldest = redis.call('ZRANGEBYSCORE', order, 0, before, 'LIMIT', 0, 1)[1]
    if not oldest then break end
    drop(oldest)
    total = tonumber(redis.call('HGET', sizes, 'total'))
  end
  redis.call('PEXPIRE', sizes, ttl + lease)
  return total + size <= most
end
local function hold(ending)
  redis.call('HSET', log, '.until', ending); redis.call('ZADD', order, ending, log)
  if redis.call('HEXISTS', log, 'outcome') == 1 then redis.call('ZADD', open, ending, log) end
  for _, key in ipairs({{log, entries}}) do redis.call('PEXPIRE', key, ttl) end
  for _, key in ipairs({{order, sizes}}) do redis.call('PEXPIRE', key, ttl + lease) end
end
local function grow(size)
  redis.call('HINCRBY', sizes, log, size); redis.call('HINCRBY', sizes, 'total', size)
end
"""
# ARGV: the writer, the size, the quota, `keep`, and the fields.
CREATE = (
    _BOOKS
    + """
if redis.call('EXISTS', log) == 1 then return 0 end
if not has_room(ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[3]), ARGV[4]) then return -1 end
drop(log)
redis.call('HSET', log, '.writer', ARGV[1], '.wanted', now, unpack(ARGV, 5))
grow(ARGV[2]); hold(now + lease)
return 1
"""
)
# ARGV: the first entry or -1, the taker, and the fields' names. Only taking it writes, so a full Redis is still read.
READ = (
    _BOOKS
    + """
local ending, finished = unpack(redis.call('HMGET', log, '.until', '.finished'))
if not ending then return false end
local state = finished and 'finished' or tonumber(ending) > now and 'busy' or ARGV[2] ~= '' and 'yours' or 'orphaned'
if state == 'yours' then redis.call('HSET', log, '.writer', ARGV[2]); hold(now + lease) end
if not finished then redis.pcall('HSET', log, '.wanted', now) end
local found = ARGV[1] ~= '-1' and redis.call('LRANGE', entries, ARGV[1], -1) or {}
return {state, found, redis.call('HMGET', log, '.none', unpack(ARGV, 3))}
"""
)
# ARGV: the writer, what then, whether it is wanted, the quota, `keep`, how many entries, those, and the fields.
WRITE = (
    _BOOKS
    + f"""
local writer, finished, wanted, cancelled =
  unpack(redis.call('HMGET', log, '.writer', '.finished', '.wanted', '.cancel'))
if writer ~= ARGV[1] or finished then return false end
local last, size = 6 + ARGV[6], 0
for i = 7, last do size = size + {ENTRY_BYTES} + #ARGV[i] end
for i = last + 1, #ARGV, 2 do size = size + #ARGV[i + 1] - redis.call('HSTRLEN', log, ARGV[i]) end
hold(now + lease)
if last > 6 and ARGV[2] == 'keep' and not has_room(size, tonumber(ARGV[4]), 2 * ARGV[4], ARGV[5]) then return -1 end
for i = 7, last do redis.call('RPUSH', entries, ARGV[i]) end
if ARGV[3] == '1' then wanted = now end
redis.call('HSET', log, '.wanted', wanted, unpack(ARGV, last + 1))
grow(size); hold(ARGV[2] == 'keep' and now + lease or now)
if ARGV[2] == 'finish' then redis.call('HSET', log, '.finished', 1) end
return {{now - wanted, cancelled and 1 or 0}}
"""
)
CANCEL = "if redis.call('EXISTS', KEYS[1]) == 1 then redis.call('HSET', KEYS[1], '.cancel', 1) end"
DELETE = (
    _BOOKS
    + """
local writer = redis.call('HGET', log, '.writer')
if not writer or (ARGV[1] ~= '' and ARGV[1] ~= writer) then return 0 end
redis.call('DEL', log)
drop(log)
return 1
"""
)
CLAIM = "return redis.call('ZREM', KEYS[5], KEYS[1])"
REAP = """
local reaped = {}
for _, log in ipairs(redis.call('ZRANGEBYSCORE', KEYS[1], 0, now - ARGV[1], 'LIMIT', 0, 1000)) do
  redis.call('ZREM', KEYS[1], log)
  local fields = redis.call('HMGET', log, 'outcome', 'usage')
  if fields[1] then redis.call('HSET', log, '.finished', 1); reaped[#reaped + 1] = fields end
end
return reaped
"""


class RedisLogs:
    def __init__(self, redis: Redis, kind: str, quota: int, keep: float) -> None:
        self._redis, self._kind, self._quota, self._keep = redis, kind, quota, int(1000 * keep)

    async def create(self, name: Name, writer: str, fields: Fields) -> bool:
        size = LOG_BYTES + sum(map(len, fields.values()))
        return bool(await self._run(CREATE, name, writer, size, self._quota, self._keep, *_flat(fields)))

    async def read(self, name: Name, fields: Sequence[str], start: int | None = None, taker: str = "") -> Page | None:
        if (reply := await self._run(READ, name, -1 if start is None else start, taker, *fields)) is None:
            return None
        state, entries, (_, *values) = reply
        return Page({k: v for k, v in zip(fields, values, strict=True) if v is not None}, entries, state.decode())

    async def write(
        self, name: Name, writer: str, entries: Sequence[bytes], fields: Fields, then: Then, *, wanted: bool = False
    ) -> Written | None:
        settings = (writer, then, int(wanted), self._quota, self._keep, len(entries))
        reply = await self._run(WRITE, name, *settings, *entries, *_flat(fields))
        return reply and Written(reply[0] / 1000, bool(reply[1]))

    async def cancel(self, name: Name) -> None:
        await self._run(CANCEL, name)

    async def delete(self, name: Name, writer: str = "") -> bool:
        return bool(await self._run(DELETE, name, writer))

    async def claim(self, name: Name) -> bool:
        return bool(await self._run(CLAIM, name))

    async def reap(self, orphaned_for: float) -> list[list[bytes]]:
        return await self._redis.need(REAP, [f"{self._kind}:open"], int(1000 * orphaned_for))

    async def _run(self, script: str, name: Name, *args: Any) -> Any:
        tenant = f"{self._kind}:{key_of(name.tenant)}"
        log = f"{tenant}:log:{key_of(name.log)}"
        keys = [log, f"{log}:entries", f"{tenant}:order", f"{tenant}:sizes", f"{self._kind}:open"]
        if (reply := await self._redis.need(script, keys, *args)) == -1:
            raise over_quota(self._quota)
        return reply


def _flat(fields: Fields) -> list[str | bytes]:
    return [part for pair in fields.items() for part in pair]  # type: ignore[misc]
