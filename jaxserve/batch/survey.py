"""Reads the whole input before any row runs: to count it, to sign it, and to refuse what would spoil the job."""

import contextlib
import hashlib
import reprlib
import sqlite3
from collections.abc import Generator, Iterator
from typing import Any

from jaxserve.batch import kinds
from jaxserve.batch.errors import JobStopped
from jaxserve.batch.reading.records import Record
from jaxserve.batch.reading.source import Source
from jaxserve.batch.rows import EXTRAS, OUTPUTS, SAMPLING, Columns, Row, is_openai, model_of
from jaxserve.protocol import ConfigError, InvalidRequest

MAX_COLUMNS = 1000
IDS_AT_ONCE = 4096


class Survey:
    """Its memory grows by a checksum per block and per file. Ids are sorted on disk."""

    def __init__(self, source: Source, columns: Columns, *, with_types: bool) -> None:
        self._source, self._columns, self._with_types = source, columns, with_types
        self.openai: bool | None = None  # the first row that can be read decides
        self.first_model = ""  # that a line of an OpenAI batch names
        self.rows = 0  # of this shard
        self.checksums: list[bytes] = []  # by block
        self.sizes: list[int] = []
        self.passing: dict[str, Any] = {}  # by name, with its kind if types are wanted
        self.roles: set[str] = set(columns.settings.sampling or ())
        self.bad, self.first_bad = 0, ""
        self._files: dict[str, tuple[int, Any]] = {}
        self._keys: dict[str, None] = {}
        self._seen = 0

    @property
    def files(self) -> list[dict[str, Any]]:
        return [{"name": name, "rows": n, "sha256": hashed.hexdigest()} for name, (n, hashed) in self._files.items()]

    @property
    def outputs(self) -> list[str]:
        task = self._columns.settings.task
        return [*OUTPUTS[task], *(name for role, name in EXTRAS.items() if role in self.roles and task == "generate")]

    @property
    def sampling_columns(self) -> list[str]:
        split = (self._columns.split((key,)).roles for key in self._keys if key.isprintable())
        return [key for roles in split for role, key in roles.items() if role in SAMPLING]

    def steps(self) -> Generator[int, None, None]:
        """Yields the rows seen so far."""
        try:
            with contextlib.closing(sqlite3.connect("", check_same_thread=False)) as ids:
                ids.execute("pragma journal_mode = off")
                ids.execute("create table ids (id text, place text)")
                for block in self._source.blocks(self._looked_at(ids)):
                    self.checksums.append(block.checksum)
                    self.sizes.append(len(block.records))
                    self.rows += len(block.records)
                    yield self._seen
                self._check_columns()
                _check_ids(ids, "custom_id" if self.openai else "id")
        except sqlite3.Error as error:
            raise JobStopped(f"cannot sort the ids in the folder for temporary files: {error}") from None

    def _looked_at(self, ids: sqlite3.Connection) -> Iterator[Record]:
        found = []
        for record in self._source.records():
            count, hashed = self._files.get(record.file) or (0, hashlib.sha256())
            hashed.update(record.content())
            self._files[record.file], self._seen = (count + 1, hashed), self._seen + 1
            row = Row(0, record.default_id, record.where, {})
            try:
                self._look(row, record)
            except InvalidRequest as error:
                self.bad, self.first_bad = self.bad + 1, self.first_bad or f"{row.where}: {error}"
            except ConfigError as error:
                raise ConfigError(f"{row.where}: {error}") from None
            found.append((row.id, row.where))
            if len(found) == IDS_AT_ONCE:
                ids.executemany("insert into ids values (?, ?)", found)
                found.clear()
            yield record
        ids.executemany("insert into ids values (?, ?)", found)

    def _look(self, row: Row, record: Record) -> None:
        values = record.values()
        if self.openai is None:
            self.openai = self._columns.openai = is_openai(values)
        if self.openai:
            self.first_model = self.first_model or model_of(values)
        else:
            self._keys.update(dict.fromkeys(values))
            if len(self._keys) > MAX_COLUMNS:
                raise ConfigError(f"the input has more than {MAX_COLUMNS} columns; nest some in one")
            split = self._columns.split(tuple(values))
            self.roles.update(split.roles)
            self._note_types(split.passing, values, record)
        self._columns.fill(row, values)

    def _note_types(self, passing: dict[str, str], values: dict[str, Any], record: Record) -> None:
        if not self._with_types:
            self.passing.update(dict.fromkeys(passing))
        elif not record.source:
            for name, key in passing.items():
                self.passing[name] = kinds.widened(self.passing.get(name), values[key])
        elif record.number == 1:
            schema = record.source[0].schema
            for name, key in passing.items():
                self.passing[name] = kinds.unified(name, self.passing.get(name), schema.field(key).type)

    def _check_columns(self) -> None:
        settings, keys = self._columns.settings, list(self._keys)
        if not self._seen:
            raise ConfigError(f"{self._source.files[0].name} has no rows")
        if self.openai and self.bad < self._seen:
            if unused := [name for name in _NOT_FOR_OPENAI if getattr(settings, name) not in (None, False, "generate")]:
                raise ConfigError(f"{unused[0]} does not apply to OpenAI batch lines, each of which is a whole request")
            return
        has = f"the input's columns are {', '.join(map(reprlib.repr, keys[:20]))}"
        if keys and (unknown := [name for name in settings.rename or () if name not in keys]):
            raise ConfigError(f"there is no column {unknown[0]!r} to rename; {has}")
        names = {self._columns.renamed(key).strip().lower() for key in keys}
        for what, wanted in (("to keep", settings.keep or ()), ("for the template", self._columns.fields)):
            if keys and (unknown := sorted(name for name in wanted if name.strip().lower() not in names)):
                raise ConfigError(f"there is no column {unknown[0]!r} {what}; {has}")
        if keys and not self._columns.suffices(keys):
            raise ConfigError(f"there is no column named prompt; {has}. Name one with --template '{{column}}'")
        if self.bad == self._seen:
            raise ConfigError(f"no row can be used; the first is {self.first_bad}")
        for name in self.passing:
            if name.strip().lower() in self.outputs:
                key = next(key for key in keys if self._columns.renamed(key) == name)
                raise ConfigError(
                    f"the input's column {name!r} clashes with the output's; give --rename '{key}=input_{name}'"
                )


_NOT_FOR_OPENAI = ("task", "template", "chat", "system", "truncate_prompt_tokens", "dimensions", "rename", "keep")


def _check_ids(ids: sqlite3.Connection, name: str) -> None:
    ids.execute("create table twice as select id, min(rowid) as first from ids group by id having count(*) > 1")
    if not (earliest := ids.execute("select id from twice order by first limit 1").fetchone()):
        return
    places = [place for (place,) in ids.execute("select place from ids where id = ? order by rowid limit 2", earliest)]
    (count,) = ids.execute("select count(*) from twice").fetchone()
    others = f", and {count - 1} more occur twice too" if count > 1 else ""
    advice = "make them differ" + (", or number the rows instead with --rename id=source_id" if name == "id" else "")
    raise ConfigError(
        f"duplicate {name} {reprlib.repr(earliest[0])} at {places[0]} and at {places[1]}{others}; {advice}"
    )
