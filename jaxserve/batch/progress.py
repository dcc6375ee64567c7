"""The folder OUTPUT.progress, which docs/batch.md specifies.

Results are in files that are written once and never changed, so a kill at any moment leaves each whole or absent. A
row may be in several, with the same value. Nothing here needs a rename, an append or a lock.
"""

import contextlib
import gzip
import hashlib
import json
import os
import re
import uuid
import zlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from jaxserve.batch import lease
from jaxserve.batch.rows import Result
from jaxserve.batch.storage import Place
from jaxserve.protocol import ConfigError

FORMAT = 1
_PART = re.compile(r"(\d+)\.(?:some|(\d+)-(\d+)-(\d+)-(\d+))\.[0-9a-f]+\.json\.gz")


@dataclass
class Counts:
    done: int = 0  # rows, errors included
    errors: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0

    @classmethod
    def of(cls, results: Iterable[Result]) -> "Counts":
        counts = cls()
        for result in results:
            counts.count(result)
        return counts

    def count(self, result: Result, sign: int = 1) -> None:
        self.done += sign
        self.errors += sign * result.failed
        self.prompt_tokens += sign * result.prompt_tokens
        self.completion_tokens += sign * result.completion_tokens

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))


@dataclass(kw_only=True)
class BatchStatus(Counts):
    """How far a job is."""

    state: str  # finished, running or stopped; after a dry run, checked
    rows: int
    fingerprints: list[dict[str, Any]] = field(default_factory=list)  # of the engines that it has run on, in order


class Progress:
    """Its methods block."""

    def __init__(self, folder: Place) -> None:
        self.folder, self.scratch, self.runs = folder, folder / "tmp", folder / "runs"
        self.job: dict[str, Any] = {}
        self.parts: defaultdict[int, list[str]] = defaultdict(list)  # their names, by block

    @classmethod
    def beside(cls, output: Place) -> "Progress":
        return cls(Place(output.fs, f"{output.path}.progress"))

    def load(self) -> bool:
        """Whether there is a job."""
        self.job = self._read("job.json") or {}
        if self.job and self.job.get("format") != FORMAT:
            raise ConfigError(
                f"{self.folder} has progress format {self.job.get('format')}, and this jaxserve reads {FORMAT}; upgrade"
            )
        if self.job and not re.fullmatch(r"[0-9a-f]{32}", str(self.job.get("key"))):
            raise ConfigError(f"{self.folder / 'job.json'} is damaged; delete {self.folder} to start over")
        self.parts.clear()
        for name in self._results.names() if self.job else ():
            if match := _PART.fullmatch(name):
                self.parts[int(match[1])].append(name)
        return bool(self.job)

    def begin(self, job: dict[str, Any]) -> None:
        """A new key puts the results of any earlier job out of reach at once."""
        self.job, self.parts = {"format": FORMAT, "key": uuid.uuid4().hex, **job}, defaultdict(list)
        self.save_job()

    def save_job(self) -> None:
        self._write("job.json", self.job)

    def is_current(self) -> bool:
        return (self._read("job.json") or {}).get("key") == self.job["key"]

    def tidy(self) -> None:
        """Removes what killed runs and earlier jobs have left."""
        self.scratch.remove_folder()
        for name in self.folder.names():
            if re.fullmatch(r"results-[0-9a-f]{32}", name) and name != self._results.name:
                (self.folder / name).remove_folder()

    def erase(self) -> None:
        """All but the leases."""
        for name in ("job.json", "strikes.json", "output.json"):
            (self.folder / name).remove()
        self.job = {"key": ""}
        self.tidy()

    def remove_empty_folders(self) -> None:
        for folder in (self.runs / "tmp", self.runs, self.folder) if self.folder.local else ():
            with contextlib.suppress(OSError):
                os.rmdir(folder.path)

    def settled(self, block: int) -> Counts | None:
        """Its counts, if it is one file with all of its rows."""
        names = self.parts.get(block, ())
        match = _PART.fullmatch(names[0]) if len(names) == 1 else None
        return Counts(*map(int, match.groups()[1:])) if match and match[2] else None

    def read(self, block: int) -> dict[int, Result]:
        """By row. A result beats an error, and a damaged file counts as absent."""
        results: dict[int, Result] = {}
        for name in self.parts.get(block, ()):
            try:
                entries = json.loads(gzip.decompress((self._results / name).read() or b""))
            except (ValueError, EOFError, gzip.BadGzipFile, zlib.error):
                continue
            for result in map(Result._make, entries):
                if result.index not in results or results[result.index].failed:
                    results[result.index] = result
        return results

    def add(self, block: int, results: list[Result], *, whole: bool) -> None:
        """A whole block replaces the files that came before it."""
        label = "-".join(map(str, vars(Counts.of(results)).values())) if whole else "some"
        name = f"{block:07d}.{label}.{uuid.uuid4().hex[:12]}.json.gz"
        (self._results / name).write(gzip.compress(json.dumps(results).encode(), 1), self.scratch)
        if whole:
            self.discard(block)
        self.parts[block].append(name)

    def discard(self, block: int) -> None:
        for name in self.parts.pop(block, ()):
            (self._results / name).remove()

    def counts(self) -> Counts:
        return sum(map(self.counts_of, list(self.parts)), Counts())

    def counts_of(self, block: int) -> Counts:
        return self.settled(block) or Counts.of(self.read(block).values())

    def strikes(self) -> dict[int, tuple[int, int]]:
        stored = self._read("strikes.json") or {}
        entries = stored["rows"] if stored.get("key") == self.job["key"] else ()
        return {index: (strikes, alone) for index, strikes, alone in entries}

    def save_strikes(self, strikes: dict[int, tuple[int, int]]) -> None:
        self._write("strikes.json", {"key": self.job["key"], "rows": [[i, *pair] for i, pair in strikes.items()]})

    def is_published(self, output: Place) -> bool:
        return self._read("output.json") == self._seal(output)

    def mark_published(self, output: Place) -> None:
        self._write("output.json", self._seal(output))

    def status(self, output: Place) -> BatchStatus:
        counts, rows = self.counts(), self.job["rows"]
        state = "running" if lease.is_held(self.runs) else "stopped"
        if counts.done == rows and self.is_published(output):
            state = "finished"
        return BatchStatus(**vars(counts), state=state, rows=rows, fingerprints=self.job["fingerprints"])

    @property
    def _results(self) -> Place:
        return self.folder / f"results-{self.job['key']}"

    def _seal(self, output: Place) -> dict[str, Any]:
        names = " ".join(sorted(name for names in self.parts.values() for name in names))
        return {"key": self.job["key"], "results": hashlib.sha256(names.encode()).hexdigest(), "bytes": output.size()}

    def _read(self, name: str) -> dict[str, Any] | None:
        if (data := (self.folder / name).read()) is None:
            return None
        try:
            return dict(json.loads(data))
        except (ValueError, TypeError):
            if name != "job.json":  # the others can be made again
                return None
            raise ConfigError(f"{self.folder / name} is damaged; delete {self.folder} to start over") from None

    def _write(self, name: str, value: dict[str, Any]) -> None:
        (self.folder / name).write(json.dumps(value, indent=1).encode() + b"\n", self.scratch)
