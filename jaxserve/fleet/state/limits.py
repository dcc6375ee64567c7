"""A tenant's requests and tokens in any 60 seconds, and its requests at once, over all servers.

A window is a count per second, and holds the present second and the 60 before it. Tokens are reserved when a request is
admitted, and corrected when it ends. Each server also counts its own. While Redis is out, it keeps to its share.
"""

import asyncio
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxserve.fleet.policy import Tier
from jaxserve.fleet.state.redis import LEASE_SECONDS, Redis, key_of

WINDOW = 61
SLOT_SECONDS = 2 * LEASE_SECONDS  # that a slot outlasts its server

# KEYS: the windows of requests and tokens, and the slots. ARGV: three limits, two amounts, the slot and its lease.
ADMIT = f"""
local second, refused, wait, used, clear = math.floor(now / 1000), 0, 0, {{}}, {{}}
for i = 1, 2 do
  local limit, counts, flat = tonumber(ARGV[i]), {{}}, redis.call('HGETALL', KEYS[i])
  used[i], clear[i] = 0, 0
  for j = 1, #flat, 2 do
    local at, count = tonumber(flat[j]), tonumber(flat[j + 1])
    if at <= second - {WINDOW} then redis.call('HDEL', KEYS[i], flat[j]) elseif count > 0 then
      counts[at], used[i], clear[i] = count, used[i] + count, math.max(clear[i], (at + {WINDOW}) * 1000 - now)
    end
  end
  local left, at = used[i], second - {WINDOW}
  while limit > 0 and left > 0 and left + ARGV[i + 3] > limit and at < second do
    at = at + 1
    left, refused, wait = left - (counts[at] or 0), i, math.max(wait, (at + {WINDOW}) * 1000 - now)
  end
end
local slots = tonumber(ARGV[3])
if refused == 0 and slots > 0 and redis.call('ZCOUNT', KEYS[3], now, 'inf') >= slots then refused, wait = 3, 1000 end
if refused == 0 then
  for i = 1, 2 do
    redis.call('HINCRBY', KEYS[i], second, ARGV[i + 3])
    redis.call('EXPIRE', KEYS[i], {WINDOW + 1})
    used[i], clear[i] = used[i] + ARGV[i + 3], (second + {WINDOW}) * 1000 - now
  end
  redis.call('ZREMRANGEBYSCORE', KEYS[3], 0, now)
  if ARGV[4] ~= '0' then redis.call('ZADD', KEYS[3], now + ARGV[7], ARGV[6]) end
  redis.call('PEXPIRE', KEYS[3], ARGV[7])
end
return {{refused, wait, second, used[1], used[2], clear[1], clear[2]}}
"""
# ARGV: the slot, the second of its admission, and the two corrections. What is used past a reservation counts now.
SETTLE = f"""
redis.call('ZREM', KEYS[3], ARGV[1])
for i = 1, 2 do
  if tonumber(ARGV[i + 2]) > 0 then
    redis.call('HINCRBY', KEYS[i], math.floor(now / 1000), ARGV[i + 2])
    redis.call('EXPIRE', KEYS[i], {WINDOW + 1})
  elseif redis.call('HEXISTS', KEYS[i], ARGV[2]) == 1 then
    redis.call('HINCRBY', KEYS[i], ARGV[2], ARGV[i + 2])
  end
end
return 1
"""
FREE = "for i, key in ipairs(KEYS) do redis.call('ZREM', key, ARGV[i]) end return 1"
# ARGV: the lease, XX to renew or NX to add, and the slots. Renewing must not bring back one that has just been freed.
RENEW = """
for i, key in ipairs(KEYS) do
  redis.call('ZADD', key, ARGV[2], now + ARGV[1], ARGV[i + 2])
  redis.call('PEXPIRE', key, ARGV[1])
end
return 1
"""


class Verdict(NamedTuple):
    refused: int  # 0, or which limit: 1 for requests, 2 for tokens, 3 for concurrency
    wait_ms: int
    second: int
    requests: int  # in the window
    tokens: int
    requests_clear_ms: int  # until the window is empty
    tokens_clear_ms: int


@dataclass(eq=False)
class Ticket:
    tenant: str
    amounts: tuple[int, int]  # requests and tokens
    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    own_second: int = 0
    shared_second: int = 0  # 0 unless Redis has counted it


@dataclass
class _Own:
    windows: tuple[Counter[int], Counter[int]] = field(default_factory=lambda: (Counter(), Counter()))
    slots: int = 0


class Limits:
    def __init__(self, redis: Redis | None, clock: Callable[[], float] = time.monotonic) -> None:
        self._redis, self._clock, self._alone_until = redis, clock, 0.0
        self._own: dict[str, _Own] = {}
        self._tickets: set[Ticket] = set()
        self._doubtful: deque[Ticket] = deque(maxlen=10_000)  # they have ended, and may still have a slot in Redis

    async def admit(self, ticket: Ticket, tier: Tier) -> Verdict:
        """An admitted ticket must be settled. One for no request takes no slot."""
        limits, redis = [tier.requests_per_minute, tier.tokens_per_minute, tier.concurrency], self._redis
        shared = None
        alone = self._clock() < self._alone_until and self._own.get(ticket.tenant)  # Redis has missed some
        if alone and (verdict := self._judge(alone, limits, ticket.amounts)).refused:
            return verdict
        if redis:
            arguments = (*limits, *ticket.amounts, ticket.name, int(1000 * SLOT_SECONDS))
            asking = redis.later(redis.wish(ADMIT, _keys(ticket.tenant), *arguments))
            try:
                shared = await asyncio.shield(asking)
            except asyncio.CancelledError:
                asking.add_done_callback(lambda _: self._undo(ticket, asking))
                raise
            if not shared:
                self._alone_until = self._clock() + WINDOW
            limits = [limit and max(limit // redis.servers, 1) for limit in limits]
        own = self._own.setdefault(ticket.tenant, _Own())
        verdict = Verdict(*shared) if shared else self._judge(own, limits, ticket.amounts)
        if not verdict.refused:
            ticket.own_second, ticket.shared_second = int(self._clock()), verdict.second if shared else 0
            for window, amount in zip(own.windows, ticket.amounts, strict=True):
                window[ticket.own_second] += amount
            own.slots += bool(ticket.amounts[0])
            self._tickets.add(ticket)
        elif redis and not shared:
            self._doubtful.append(ticket)
        return verdict

    def settle(self, ticket: Ticket, used: tuple[int, int]) -> asyncio.Task[None] | None:
        """Frees its slot. The task, if any, ends once other servers know. A second call does nothing."""
        if ticket not in self._tickets:
            return None
        self._tickets.remove(ticket)
        own, changes = self._own[ticket.tenant], [a - b for a, b in zip(used, ticket.amounts, strict=True)]
        own.slots -= bool(ticket.amounts[0])
        for window, change in zip(own.windows, changes, strict=True):
            window[int(self._clock()) if change > 0 else ticket.own_second] += change
        if self._redis and not ticket.shared_second:
            self._doubtful.append(ticket)
        return self._tell(ticket, changes) if ticket.shared_second else None

    async def beat(self) -> None:
        """Renews the slots, and forgets what has left the windows."""
        oldest, busy = int(self._clock()) - WINDOW, {ticket.tenant for ticket in self._tickets}
        for tenant, own in list(self._own.items()):
            for window in own.windows:
                for second in [second for second in window if second <= oldest]:
                    del window[second]
            if tenant not in busy and not any(own.windows):
                del self._own[tenant]
        if not (self._redis and self._redis.up):
            return
        for mode, counted in (("XX", True), ("NX", False)):
            for some in _batches([t for t in self._tickets if t.amounts[0] and bool(t.shared_second) == counted]):
                keys, names = [_keys(ticket.tenant)[2] for ticket in some], [ticket.name for ticket in some]
                if await self._redis.wish(RENEW, keys, int(1000 * SLOT_SECONDS), mode, *names):
                    for ticket in some:
                        ticket.shared_second = ticket.shared_second or 1  # a second that no window has
        doubtful, self._doubtful = list(self._doubtful), deque(maxlen=self._doubtful.maxlen)
        for some in _batches(doubtful):
            if not await self._redis.wish(FREE, [_keys(t.tenant)[2] for t in some], *(t.name for t in some)):
                self._doubtful += some

    def _tell(self, ticket: Ticket, changes: list[int]) -> asyncio.Task[None]:
        async def tell(redis: Redis) -> None:
            if not await redis.wish(SETTLE, _keys(ticket.tenant), ticket.name, ticket.shared_second, *changes):
                self._doubtful.append(ticket)

        assert self._redis
        return self._redis.later(tell(self._redis))

    def _undo(self, ticket: Ticket, asked: asyncio.Task[list[int] | None]) -> None:
        """Its caller left before Redis answered."""
        if not asked.cancelled() and (reply := asked.result()) and not (verdict := Verdict(*reply)).refused:
            ticket.shared_second = verdict.second
            self._tell(ticket, [0, -ticket.amounts[1]])

    def _judge(self, own: _Own, limits: list[int], amounts: tuple[int, int]) -> Verdict:
        """As `ADMIT` does."""
        now, refused, wait, used, clear = self._clock(), 0, 0.0, [], []
        for number, (window, limit, amount) in enumerate(zip(own.windows, limits, amounts, strict=False), 1):
            counts = sorted((at, count) for at, count in window.items() if at > int(now) - WINDOW and count > 0)
            used.append(left := sum(count for _, count in counts))
            clear.append(counts[-1][0] + WINDOW - now if counts else 0.0)
            for at, count in counts:
                if limit and left + amount > limit:
                    left, refused, wait = left - count, number, max(wait, at + WINDOW - now)
        if not refused and 0 < limits[2] <= own.slots:
            refused, wait = 3, 1.0
        if not refused:
            used, clear = [a + b for a, b in zip(used, amounts, strict=True)], [int(now) + WINDOW - now] * 2
        return Verdict(refused, int(1000 * wait), int(now), *used, *(int(1000 * each) for each in clear))


def _batches(tickets: list[Ticket]) -> list[list[Ticket]]:
    return [tickets[start : start + 500] for start in range(0, len(tickets), 500)]


def _keys(tenant: str) -> list[str]:
    name = key_of(tenant)
    return [f"requests:{name}", f"tokens:{name}", f"slots:{name}"]
