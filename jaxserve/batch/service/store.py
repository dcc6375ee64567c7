"""A server's files and batches, in a folder or a bucket that outlasts it. docs/batch-api.md specifies the layout."""

import contextlib
import hashlib
import json
import os
import re
import reprlib
import secrets
import time
from collections.abc import Iterator
from typing import Any

from jaxserve.api.access import Caller
from jaxserve.api.http.errors import Refusal
from jaxserve.batch.storage import Place
from jaxserve.protocol import ConfigError

FORMAT = 1
PREFIXES = {"files": "file-", "batches": "batch_"}
OPERATOR = Caller()

Json = dict[str, Any]


class Store:
    """One tenant's. Its methods block. A record is written after the content that it describes, and removed before it.

    The marks on batches are in one place for all tenants, so that a server finds its work with one listing.
    """

    def __init__(self, root: Place, owner: Caller = OPERATOR) -> None:
        self.root, self.scratch, self._owner = root, root / "tmp", owner
        self.folder = root / "tenants" / hashlib.sha256(owner.tenant.encode()).hexdigest() if owner.tenant else root

    def new_id(self, kind: str) -> str:
        """Later ones sort later."""
        return f"{PREFIXES[kind]}{time.time_ns() // 1000:014x}{secrets.token_hex(12)}"

    def content(self, file_id: str) -> Place:
        return self.folder / "contents" / file_id

    def put(self, kind: str, record: Json) -> None:
        data = json.dumps({"format": FORMAT, "record": record}).encode()
        (self.folder / kind / f"{record['id']}.json").write(data, self.scratch)

    def find(self, kind: str, name: str) -> Json | None:
        if not re.fullmatch(rf"{PREFIXES[kind]}[0-9a-f]{{38}}", name):  # a caller's text never becomes a path
            return None
        if (data := (self.folder / kind / f"{name}.json").read()) is None:
            return None
        try:
            stored = json.loads(data)
            version, record = stored["format"], stored.get("record")
        except (ValueError, KeyError, TypeError):
            raise ConfigError(f"the stored record of {name} is damaged") from None
        if version != FORMAT:
            raise ConfigError(f"{name} is stored in format {version}, and this jaxserve reads {FORMAT}; upgrade")
        if kind == "files" and (record["expires_at"] or float("inf")) <= time.time():
            self.remove_file(name)
            return None
        return record

    def get(self, kind: str, name: str) -> Json:
        if (record := self.find(kind, name)) is None:
            noun = PREFIXES[kind][:-1]
            raise Refusal(f"there is no {noun} {reprlib.repr(name)}", status=404, code=f"{noun}_not_found")
        return record

    def listed(self, kind: str, after: str = "", *, newest_first: bool = True) -> Iterator[Json]:
        names = [name.removesuffix(".json") for name in (self.folder / kind).names()]
        for name in reversed(names) if newest_first else names:
            if not after or (name < after if newest_first else name > after):
                with contextlib.suppress(ConfigError):  # asking for it by its id tells why
                    yield from filter(None, [self.find(kind, name)])

    def add_file(self, file_id: str, name: str, purpose: str, seconds: int | None) -> Json:
        now = int(time.time())
        record = {"id": file_id, "object": "file", "bytes": self.content(file_id).size(), "created_at": now}
        record |= {"expires_at": seconds and now + seconds, "filename": name, "purpose": purpose, "status": "processed"}
        self.put("files", record)
        return record

    def add_batch(self, batch: Json) -> None:
        self.put("batches", batch)
        owner = json.dumps([self._owner.tenant, self._owner.tier]).encode() if self._owner.tenant else b""
        self.mark("open", batch["id"]).write(owner, self.scratch)

    def owner_of(self, batch_id: str) -> Caller:
        """Of an open batch."""
        try:
            tenant, tier = json.loads(self.mark("open", batch_id).read() or b'["", ""]')
        except (ValueError, TypeError):
            return Caller("\0", batch=True)  # who has no such batch, which its run then reports
        return Caller(tenant, tier, batch=True)

    def remove_file(self, file_id: str) -> None:
        (self.folder / "files" / f"{file_id}.json").remove()
        self.content(file_id).remove()

    def bytes_used(self) -> int:
        contents = self.folder / "contents"
        with contents.trying("list"):
            contents.fs.invalidate_cache()
            return contents.fs.du(contents.path) if contents.fs.exists(contents.path) else 0

    def mark(self, what: str, batch_id: str) -> Place:
        """`open` lists the unfinished batches, and `cancel` those that any server was asked to cancel."""
        return self.root / what / batch_id

    def open_batches(self) -> list[str]:
        return (self.root / "open").names()

    def sweep(self) -> None:
        """Removes all tenants' expired files, and what a killed server left of uploads."""
        for folder in (self.root, *(self.root / "tenants" / name for name in (self.root / "tenants").names())):
            (each := Store(self.root)).folder = folder
            each._sweep_files()
        for name in self.scratch.names():
            with contextlib.suppress(OSError):
                if _is_old(os.stat((self.scratch / name).path).st_mtime):
                    (self.scratch / name).remove()

    def _sweep_files(self) -> None:
        for _ in self.listed("files"):  # which drops those that have expired
            pass
        known = {name.removesuffix(".json") for name in (self.folder / "files").names()}
        running = {name[6:20] for name in self.open_batches()}  # a batch's files begin like its own id
        for name in set((self.folder / "contents").names()) - known:
            made = re.fullmatch(r"file-([0-9a-f]{14})[0-9a-f]{24}", name)
            if made and made[1] not in running and _is_old(int(made[1], 16) / 1e6):
                self.content(name).remove()


def _is_old(seconds: float) -> bool:
    """Older than any upload that could still be under way."""
    return seconds < time.time() - 86400
