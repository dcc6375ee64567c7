"""Counts a server's false positives and misses on a labelled file."""

import json
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from jaxserve.assistant.safety.moderations import MAX_CHARS
from jaxserve.batch.reading import files
from jaxserve.batch.reading.source import Source
from jaxserve.batch.settings import InputSettings
from jaxserve.protocol import ConfigError, InvalidRequest, checks

MAX_EXAMPLES, AT_ONCE = 100_000, 32
ANY = "any check"


@dataclass(frozen=True)
class Example:
    where: str
    text: str
    labels: frozenset[str]


@dataclass
class Tally:
    positives: int = 0
    negatives: int = 0
    misses: list[str] = field(default_factory=list)  # where each is
    false_positives: list[str] = field(default_factory=list)

    def add(self, where: str, labelled: bool, flagged: bool) -> None:
        self.positives, self.negatives = self.positives + labelled, self.negatives + (not labelled)
        if labelled != flagged:
            (self.misses if labelled else self.false_positives).append(where)


def read(path: str) -> list[Example]:
    """Rows with a `text`, and the `labels` of the checks that should find it: a list, or names between commas."""
    source = Source(files.find([path], None), InputSettings(), lambda names: "text" in map(str.lower, names))
    examples: list[Example] = []
    for record in source.records():
        try:
            row = {name.lower(): value for name, value in record.values().items()}
            if "text" not in row:
                raise InvalidRequest(f"the row has no `text`, only {', '.join(row) or 'empty cells'}")
            if "labels" not in row and source.format != "csv":  # whose empty cells are left out
                raise InvalidRequest('the row has no labels; write "labels": [] for harmless text')
            labels = frozenset(_labels(row.get("labels") or ()))
            examples.append(Example(record.where, checks.text("text", row.get("text"), MAX_CHARS // AT_ONCE), labels))
        except InvalidRequest as error:
            raise ConfigError(f"{record.where}: {error}") from None
        if len(examples) > MAX_EXAMPLES:
            raise ConfigError(f"{path} has over {MAX_EXAMPLES} rows; split it")
    if not any(each.labels for each in examples):
        raise ConfigError(f'{path} has no labelled row, such as {{"text": "...", "labels": ["jailbreak"]}}')
    return examples


async def measure(examples: list[Example], moderate: Callable[[str], Awaitable[str]]) -> dict[str, Tally]:
    """By check. `moderate` takes and gives /v1/moderations' JSON."""
    tallies: dict[str, Tally] = {}
    for start in range(0, len(examples), AT_ONCE):
        some = examples[start : start + AT_ONCE]
        results = json.loads(await moderate(json.dumps({"input": [each.text for each in some]})))["results"]
        for example, result in zip(some, results, strict=True):
            names = [name for name, kinds in result["category_applied_input_types"].items() if kinds]
            if unknown := example.labels - set(names):
                raise ConfigError(f"{example.where}: the server has no check {min(unknown)!r}, only {', '.join(names)}")
            for name in names:
                tallies.setdefault(name, Tally()).add(example.where, name in example.labels, result["categories"][name])
            tallies.setdefault(ANY, Tally()).add(example.where, bool(example.labels), result["flagged"])
    return tallies


def _labels(given: Any) -> Iterator[str]:
    listed = given.replace(";", ",").split(",") if isinstance(given, str) else checks.items("labels", given)
    return filter(None, (checks.text("a label", each, 64).strip() for each in listed))
