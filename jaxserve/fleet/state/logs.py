"""Logs that one server writes and any can read: what resumable streams and stored responses are kept in.

A log has fields and a list of entries. Its writer holds a lease, which each write renews; a write by anyone else does
nothing. A tenant's logs of one kind have a quota. To stay within it, those that ended first are dropped, but none that
ended less than `keep` seconds ago. If that is not enough, new logs are refused, and at twice the quota new entries too.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from jaxserve.fleet.state.redis import LEASE_SECONDS
from jaxserve.protocol import Overloaded

TTL_SECONDS = 3600.0
LOG_BYTES, ENTRY_BYTES = 1024, 48  # what each takes beside its content
QUOTAS_IN_PROCESS = 4  # for all tenants together

Fields = Mapping[str, bytes]
Then = Literal["keep", "release", "finish"]


class Name(NamedTuple):
    tenant: str
    log: str


class Page(NamedTuple):
    fields: dict[str, bytes]  # of those asked for, the ones that it has
    entries: list[bytes]
    state: Literal["yours", "busy", "orphaned", "finished"]


class Written(NamedTuple):
    unwanted: float  # seconds since anyone read it
    cancelled: bool


class Logs(Protocol):
    """Any call can raise `Unavailable`, and those that store can raise `Overloaded`."""

    async def create(self, name: Name, writer: str, fields: Fields) -> bool:
        """False if it exists. Once it has the field `outcome`, it is owed one `claim` or `reap`."""
        ...

    async def read(self, name: Name, fields: Sequence[str], start: int | None = None, taker: str = "") -> Page | None:
        """With the entries from `start` on, if that is given. A `taker` becomes the writer of an orphaned log."""
        ...

    async def write(
        self, name: Name, writer: str, entries: Sequence[bytes], fields: Fields, then: Then, *, wanted: bool = False
    ) -> Written | None:
        """None if the log is gone, or is not this writer's."""
        ...

    async def cancel(self, name: Name) -> None:
        """Its writer learns of it with its next write."""
        ...

    async def delete(self, name: Name, writer: str = "") -> bool:
        """With a `writer`, only if it is that one's."""
        ...

    async def claim(self, name: Name) -> bool:
        """Of a finished log. True unless it has been claimed or reaped."""
        ...

    async def reap(self, orphaned_for: float) -> list[list[bytes]]:
        """Finishes and claims the logs whose writers have stayed away. Returns each one's `outcome` and `usage`."""
        ...


def over_quota(quota: int) -> Overloaded:
    return Overloaded(
        f"your stored streams or responses fill their quota of {quota} bytes; retry later, or send the request with no "
        "idempotency key and with `store` false",
        retry_after=5,
    )


@dataclass
class _Log:
    writer: str
    fields: dict[str, bytes]
    until: float  # when the lease ends, or when it finished
    wanted: float
    size: int = 0
    entries: list[bytes] = field(default_factory=list)
    finished: bool = False
    cancelled: bool = False


class MemoryLogs:
    def __init__(self, quota: int, keep: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._quota, self._keep, self._clock = quota, keep, clock
        self._logs: dict[str, dict[str, _Log]] = {}  # by tenant, in the order of their last writes
        self._sizes: dict[str, int] = {}
        self._size = 0
        self._open: dict[Name, _Log] = {}

    async def create(self, name: Name, writer: str, fields: Fields) -> bool:
        if self._find(name):
            return False
        size, now = LOG_BYTES + sum(map(len, fields.values())), self._clock()
        self._make_room(name.tenant, size, self._quota)
        log = _Log(writer, dict(fields), now + LEASE_SECONDS, now)
        self._logs.setdefault(name.tenant, {})[name.log] = log
        self._grow(name, log, size)
        return True

    async def read(self, name: Name, fields: Sequence[str], start: int | None = None, taker: str = "") -> Page | None:
        if (log := self._find(name)) is None:
            return None
        log.wanted = now = self._clock()
        found = {key: log.fields[key] for key in fields if key in log.fields}
        page = Page(found, [] if start is None else log.entries[start:], "finished" if log.finished else "busy")
        if log.finished or log.until > now:
            return page
        if taker:
            log.writer, log.until = taker, now + LEASE_SECONDS
        return page._replace(state="yours" if taker else "orphaned")

    async def write(
        self, name: Name, writer: str, entries: Sequence[bytes], fields: Fields, then: Then, *, wanted: bool = False
    ) -> Written | None:
        if (log := self._find(name)) is None or log.finished or log.writer != writer:
            return None
        size = sum(ENTRY_BYTES + len(entry) for entry in entries)
        size += sum(len(value) - len(log.fields.get(key, b"")) for key, value in fields.items())
        log.until = (now := self._clock()) + LEASE_SECONDS
        if entries and then == "keep":
            self._make_room(name.tenant, size, 2 * self._quota)
        log.entries += entries
        log.fields |= fields
        log.wanted, log.until = now if wanted else log.wanted, log.until if then == "keep" else now
        self._logs[name.tenant][name.log] = self._logs[name.tenant].pop(name.log)
        self._grow(name, log, size)
        log.finished = then == "finish"
        if "outcome" in log.fields:
            self._open[name] = log
        return Written(now - log.wanted, log.cancelled)

    async def cancel(self, name: Name) -> None:
        if log := self._find(name):
            log.cancelled = True

    async def delete(self, name: Name, writer: str = "") -> bool:
        if found := bool((log := self._find(name)) and writer in ("", log.writer)):
            self._drop(name)
        return found

    async def claim(self, name: Name) -> bool:
        return self._open.pop(name, None) is not None

    async def reap(self, orphaned_for: float) -> list[list[bytes]]:
        now, reaped = self._clock(), []
        for name, log in list(self._open.items()):
            if log.until <= now - orphaned_for:
                log.finished = bool(self._open.pop(name))
                reaped.append([log.fields["outcome"], log.fields["usage"]])
        for tenant in list(self._logs):
            while tenant in self._logs and not self._find(Name(tenant, next(iter(self._logs[tenant])))):
                pass
        return reaped

    def _find(self, name: Name) -> _Log | None:
        log = self._logs.get(name.tenant, {}).get(name.log)
        if log and log.until <= self._clock() - TTL_SECONDS:
            self._drop(name)
            return None
        return log

    def _make_room(self, tenant: str, size: int, most: int) -> None:
        def full() -> bool:
            return self._size + size > QUOTAS_IN_PROCESS * most

        for owner in [tenant, *(self._logs if full() else ())]:
            while owner in self._logs and (full() or (owner == tenant and self._sizes[owner] + size > self._quota)):
                oldest, log = next(iter(self._logs[owner].items()))
                if log.until > self._clock() - self._keep:
                    break
                self._drop(Name(owner, oldest))
        if self._sizes.get(tenant, 0) + size > most or full():
            raise over_quota(self._quota)

    def _grow(self, name: Name, log: _Log, size: int) -> None:
        log.size, self._size = log.size + size, self._size + size
        self._sizes[name.tenant] = self._sizes.get(name.tenant, 0) + size

    def _drop(self, name: Name) -> None:
        log = self._logs[name.tenant].pop(name.log)
        self._open.pop(name, None)
        self._grow(name, log, -log.size)
        if not self._logs[name.tenant]:
            del self._logs[name.tenant], self._sizes[name.tenant]
