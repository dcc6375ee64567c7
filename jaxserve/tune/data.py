"""Reads training data, and checks every line of it before anything runs."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxserve.batch.reading import files
from jaxserve.batch.reading.records import NOT_DECODED, Fault, Record, is_decoded
from jaxserve.batch.reading.text import read_json
from jaxserve.protocol import ConfigError, InvalidRequest
from jaxserve.tune.settings import USUAL_HELD_OUT, TuneSettings

MAX_TOKENS, MAX_EXAMPLES = 2**30, 10_000_000  # they are held in memory, at 8 bytes a token
TEXT_CHARS = 2**20  # of a plain text file that are tokenized at a time
FAULTS_SHOWN = 10

Data = str | os.PathLike[str] | Iterable[Mapping[str, Any]]  # a file, a folder or a glob; or the rows themselves
Parse = Callable[[dict[str, Any]], Sequence[Any]]  # a row's examples, each with its `tokens`; or `InvalidRequest`

logger = logging.getLogger("jaxserve")


class TooLong(InvalidRequest):
    def __init__(self, tokens: int, length: int, what: str = "the example") -> None:
        super().__init__(f"{what} has {tokens} tokens, and a row has {length}; raise max_length, or set skip_long")


@dataclass(frozen=True)
class Dataset:
    training: list[Any]
    held_out: list[Any]
    digest: str  # of the rows, in order


def read_dataset(data: Data, parse: Parse, settings: TuneSettings) -> Dataset:
    examples, digest = _read(data, parse, settings)
    if settings.held_out is not None:
        others, own = _read(settings.held_out, parse, settings)
        return Dataset(examples, others, f"{digest}, with {own} held out")
    count = min(int(len(examples) * settings.held_out_share), USUAL_HELD_OUT)
    if settings.held_out_share and not count:
        logger.warning("%d examples are too few to hold any out; give held_out to measure on others", len(examples))
    held = set(np.random.default_rng(settings.seed).choice(len(examples), count, replace=False).tolist())
    return Dataset([e for i, e in enumerate(examples) if i not in held], [examples[i] for i in sorted(held)], digest)


def _read(data: Data, parse: Parse, settings: TuneSettings) -> tuple[list[Any], str]:
    examples: list[Any] = []
    faults, skipped, tokens, digest = list[str](), list[str](), 0, hashlib.sha256()
    for record in _records(data, settings.encoding):
        try:
            row = {key: value for key, value in record.values().items() if value is not None}
            found = parse(row)
        except InvalidRequest as error:
            if isinstance(error, TooLong) and settings.skip_long:
                skipped.append(record.where)
            elif len(faults) == FAULTS_SHOWN:
                raise ConfigError("\n".join([*faults, "and more lines"])) from None
            else:
                faults.append(f"{record.where}: {error}")
            continue
        digest.update(json.dumps(row, default=str).encode())
        examples += found
        if (tokens := tokens + sum(len(each.tokens) for each in found)) > MAX_TOKENS or len(examples) > MAX_EXAMPLES:
            raise ConfigError(f"{record.where}: the data passes {MAX_TOKENS:,} tokens or {MAX_EXAMPLES:,} examples")
    if faults:
        raise ConfigError("\n".join(faults))
    if skipped:
        logger.warning("Leaving out %d examples that are longer than a row; the first is %s", len(skipped), skipped[0])
    if not examples:
        name = data if isinstance(data, str | os.PathLike) else "the data"
        raise ConfigError(f"{name} has no examples{' that fit max_length' if skipped else ''}")
    return examples, digest.hexdigest()[:16]


def _records(data: Data, encoding: str | None) -> Iterator[Record]:
    if isinstance(data, Mapping | bytes) or not isinstance(data, os.PathLike | Iterable):
        raise ConfigError(f"data must be a path, or a list of examples; got a {type(data).__name__}")
    if not isinstance(data, str | os.PathLike):
        for number, row in enumerate(data, 1):
            fault = Fault(f"an example must be a dict, got a {type(row).__name__}")
            yield Record(0, dict(row) if isinstance(row, Mapping) else fault, file="the data", number=number)
        return
    for file in files.find([data], None):
        if (kind := files.FORMATS.get(file.ending)) in ("csv", "parquet"):
            raise ConfigError(f"{file.name} is a table, and training data is JSON lines or text; convert it")
        for record in _texts(file, encoding) if kind == "text" else read_json(file, encoding):
            record.file = file.name
            yield record


def _texts(file: files.InputFile, encoding: str | None) -> Iterator[Record]:
    """A file is one document, or if it is long several, which end with a line."""
    with file.text(encoding) as stream:
        line = 1
        while text := stream.read(TEXT_CHARS) + stream.readline(TEXT_CHARS):
            if not is_decoded(text):
                line += next(i for i, each in enumerate(text.split("\n")) if not is_decoded(each))
                raise ConfigError(f"{file.name}, line {line} {NOT_DECODED}")
            if text.strip():
                yield Record(line, {"text": text.removeprefix("\ufeff")})
            line += text.count("\n")
