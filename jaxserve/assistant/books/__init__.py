"""Where the assistant keeps everything: conversations, responses, vector stores and their text.

A *book* has a head of named JSON values, and an ordered list of entries that each have an `id`. One write is atomic,
which is why concurrent turns need no lock. docs/conversations.md specifies the stored format.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from jaxserve.api import calls

FORMAT = 1

Json = dict[str, Any]


class Key(NamedTuple):
    tenant: str
    kind: str
    name: str


def own(kind: str, name: str) -> Key:
    """Of the caller's tenant."""
    return Key(calls.tenant(), kind, name)


class Books(Protocol):
    """A book that has expired is like one that never was. A store that is out raises `Unavailable`."""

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
        """Sets these values, and appends the entries. One whose id is there already replaces that in its place.

        It does nothing, and returns False, if the book is missing and not to be created, or its head's value of the
        name in `when` is another. With `ttl`, the book expires so many seconds from now.
        """
        ...

    async def head(self, key: Key) -> Json | None: ...

    async def heads(self, tenant: str, kind: str) -> list[Json]:
        """Oldest first."""
        ...

    async def entries(self, key: Key, ids: Sequence[str] | None = None) -> list[Json]:
        """All, or those of `ids` that exist, in the book's order."""
        ...

    async def remove(self, key: Key, entry: str) -> bool: ...

    async def delete(self, key: Key) -> bool: ...

    async def used(self, tenant: str) -> int:
        """Bytes of entries."""
        ...

    async def sweep(self) -> None:
        """Erases what has expired."""
        ...

    async def close(self) -> None: ...
