"""Reads a suite, and checks every line of it before anything runs."""

import hashlib
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass

from jaxserve.batch.reading import files
from jaxserve.batch.reading.records import Record
from jaxserve.batch.reading.text import read_json
from jaxserve.batch.storage import Place
from jaxserve.evaluation.answers import basic
from jaxserve.evaluation.examples import KEYS, Example, example_of
from jaxserve.evaluation.settings import EvalSettings
from jaxserve.protocol import ConfigError, InvalidRequest

MAX_EXAMPLES = 200_000
MAX_SUITE_CHARS = 64 * 2**20
MAX_TASKS = 1000  # each is a few series in Prometheus
FAULTS_SHOWN = 10

logger = logging.getLogger("jaxserve")


@dataclass(frozen=True)
class Suite:
    name: str
    places: tuple[Place, ...]
    examples: tuple[Example, ...]

    @property
    def digest(self) -> str:
        """Of its content, in any order."""
        return hashlib.sha256(" ".join(sorted(example.key for example in self.examples)).encode()).hexdigest()[:16]


def read_suite(path: str | os.PathLike[str], settings: EvalSettings) -> Suite:
    """`path` is a file, a folder or a glob."""
    found, name = files.find([path], None), Place.at(path).name.encode(errors="backslashreplace").decode()
    examples, faults, ignored = list[Example](), list[str](), set[str]()
    for record in _records(found, name, settings.encoding):
        try:
            row = record.values()
            examples.append(example_of(row, record.where, settings))
            ignored |= row.keys() - KEYS
        except InvalidRequest as error:
            faults.append(f"{record.where}: {error}")
    if faults:
        more = [f"and {len(faults) - FAULTS_SHOWN} more lines"] * (len(faults) > FAULTS_SHOWN)
        raise ConfigError("\n".join(faults[:FAULTS_SHOWN] + more))
    if not examples:
        raise ConfigError(f'{name} has no examples; write one a line, such as {{"prompt": "2 + 2 =", "answer": "4"}}')
    if len(tasks := sorted({example.task for example in examples})) > MAX_TASKS:
        raise ConfigError(f"{name} has {len(tasks)} tasks; the limit is {MAX_TASKS}. To name one example, use id")
    spellings: dict[str, str] = {}
    for task in tasks:
        if (other := spellings.setdefault(basic(task), task)) != task:
            logger.warning("%s has the tasks %r and %r, which are scored apart", name, other, task)
    if ignored := ignored - {"metadata"}:
        logger.warning("%s has keys that are not used: %s", name, ", ".join(repr(k[:40]) for k in sorted(ignored)[:10]))
    return Suite(name, tuple(file.place for file in found), tuple(examples))


def _records(found: list[files.InputFile], name: str, encoding: str | None) -> Iterator[Record]:
    count = size = 0
    for file in found:
        if files.FORMATS.get(file.ending) in ("csv", "parquet"):
            raise ConfigError(f"{file.name} is a table, and a suite is JSON lines; convert it")
        for record in read_json(file, encoding):
            count, size = count + 1, size + (len(record.payload) if isinstance(record.payload, str) else 0)
            if count > MAX_EXAMPLES or size > MAX_SUITE_CHARS:
                limit = f"{MAX_EXAMPLES} examples" if count > MAX_EXAMPLES else f"{MAX_SUITE_CHARS} characters"
                raise ConfigError(f"{name} passes the limit of {limit} at line {record.line}; split it")
            record.file = file.name
            yield record
