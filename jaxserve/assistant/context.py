"""What every stage is handed: the settings, the books, and the server's models."""

import contextlib
import hashlib
import json
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np

from jaxserve.api import calls
from jaxserve.api.gate import Gate
from jaxserve.api.http.errors import Refusal
from jaxserve.assistant.books import Books, own
from jaxserve.assistant.config import Assistant, Profile
from jaxserve.fleet.tenants.metering import Meter
from jaxserve.protocol import Backend, EncodeRequest, ModelInfo, Task, Unavailable, limits

ENCODED_AT_ONCE = 256

T = TypeVar("T")


def digest(*parts: Any) -> str:
    """Of JSON values, for the caller's tenant alone."""
    return hashlib.sha256(json.dumps([calls.tenant(), *parts]).encode()).hexdigest()[:40]


def not_found(what: str, name: str, param: str | None = None) -> Refusal:
    return Refusal(
        f"there is no {what} {name[:80]!r}", param=param, status=404, code=f"{what.replace(' ', '_')}_not_found"
    )


class Recent(Generic[T]):
    """The latest values, up to a total weight."""

    def __init__(self, most: int, weigh: Callable[[T], int] = lambda _: 1) -> None:
        self._values: OrderedDict[str, T] = OrderedDict()
        self._room, self._weigh = most, weigh

    def get(self, key: str) -> T | None:
        if key in self._values:
            self._values.move_to_end(key)
        return self._values.get(key)

    def put(self, key: str, value: T) -> T:
        if key not in self._values:
            self._values[key], self._room = value, self._room - self._weigh(value)
        while self._room < 0:
            self._room += self._weigh(self._values.popitem(last=False)[1])
        return value


@dataclass(frozen=True)
class Context:
    config: Assistant
    books: Books
    gate: Gate
    meter: Meter
    erasers: dict[str, Callable[[str], Awaitable[object]]] = field(default_factory=dict)  # by what they erase

    @property
    def profile(self) -> Profile:
        return self.config.profile(calls.tenant())

    def model(self, name: str, task: Task) -> tuple[Backend, ModelInfo]:
        """For a stage's own use: no tier limits it, and no policy screens it."""
        info = self.gate.catalog.infos().get(name)
        if not self.gate.up and self.gate.state != "draining":
            self.gate.admit()
        if not info or task not in info.tasks:
            raise Unavailable(f"the assistant needs the model {name!r} to {task}, and no such model is served")
        return self.gate.catalog.backend(name, task), info

    async def encode(
        self, name: str, task: Task, inputs: Sequence[Any], *, idle: bool = False, raw: bool = False
    ) -> np.ndarray:
        """An input is cut to fit. With `idle`, it takes only the capacity that requests leave; `raw` gives logits."""
        backend, rows = self.model(name, task)[0], []
        options: Any = {"tenant": calls.tenant(), "priority": limits.BACKGROUND * idle, "use_activation": not raw}
        options |= {"normalize": True} if task == "embed" else {}
        for start in range(0, len(inputs), ENCODED_AT_ONCE):
            request = EncodeRequest(task, inputs[start : start + ENCODED_AT_ONCE], -1, **options)
            rows.append((await backend.encode(request)).values)
        return np.concatenate(rows)

    @contextlib.asynccontextmanager
    async def metered(self) -> AsyncIterator[None]:
        """Work that counts as one request of the caller's tier, and that a draining server waits for."""
        (caller := calls.current().caller).check()
        with self.gate.running():
            ticket = await self.meter.admit(caller.tenant, self.meter.policies.tier(caller), 0)
            try:
                yield
            finally:
                if ticket:
                    self.meter.limits.settle(ticket, ticket.amounts)

    async def check_room(self) -> None:
        """Before work begins, so that what it has made is never refused."""
        if await self.books.used(calls.tenant()) > (most := self.config.conversations.tenant_storage_mb) * 1e6:
            message = f"your conversations, responses and vector stores hold their limit of {most:g} MB; delete some"
            raise Refusal(message, status=413, code="storage_full")

    async def derive(self, source: str, kind: str, name: str) -> None:
        """Notes that something was made from a conversation, a response or a vector store."""
        days = max(self.config.conversations.ttl_days, self.config.conversations.response_ttl_days)
        ttl = 86_400 * (days + (self.config.semantic_cache.ttl_days if self.config.semantic_cache else 0))
        await self.books.write(own("derived", source), {}, [{"id": name, "kind": kind}], create=True, ttl=ttl)

    async def invalidate(self, source: str) -> None:
        """Erases all that was made from it."""
        for each in await self.books.entries(key := own("derived", source)):
            erase = self.erasers.get(each["kind"])
            await (erase(each["id"]) if erase else self.books.delete(own(each["kind"], each["id"])))
            await self.books.remove(key, each["id"])
