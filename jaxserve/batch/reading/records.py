"""A row as it stands in its file."""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from json.scanner import make_scanner
from typing import IO, Any

from jaxserve.protocol import InvalidRequest

MAX_ROW_CHARS = 32 * 2**20
MAX_DEPTH = 128
TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARS} characters"
NOT_DECODED = "has bytes that are not in its encoding; save the file as UTF-8, or give --encoding, such as cp1252"

_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
_BRACKET = re.compile(r"[][{}]")
_GAP = re.compile(r"[\s{:,]")
_SPACE = re.compile(r"\s*")
_scan = make_scanner(json.JSONDecoder(strict=False))  # type: ignore[arg-type]


@dataclass(frozen=True, slots=True)
class Fault:
    """Why a row cannot be read."""

    cause: str


@dataclass(slots=True)
class Record:
    line: int  # 0 in a file that has no lines
    payload: str | dict[str, Any] | Fault  # JSON stays text until it is needed
    source: tuple[Any, int] | None = None  # an Arrow batch and the row in it
    file: str = ""
    number: int = 0  # among the file's rows, from 1

    @property
    def where(self) -> str:
        return f"{self.file}, line {self.line}" if self.line else f"{self.file}, row {self.number}"

    @property
    def default_id(self) -> str:
        return f"{self.file}:{self.number}"

    def values(self) -> dict[str, Any]:
        if isinstance(self.payload, Fault):
            raise InvalidRequest(self.payload.cause)
        return parse(self.payload) if isinstance(self.payload, str) else self.payload

    def content(self) -> bytes:
        """What a job's checksums cover. It is part of the progress format."""
        if isinstance(self.payload, dict):
            return b"%d %b\n" % (self.line, json.dumps(self.payload, default=str).encode())
        text = self.payload if isinstance(self.payload, str) else ""
        return b"%d %b\n" % (self.line, text.encode(errors="surrogatepass"))


def parse(text: str) -> dict[str, Any]:
    if is_too_deep(text):
        raise InvalidRequest(f"the row is nested deeper than the limit of {MAX_DEPTH} levels")
    try:
        values = json.loads(text)
    except json.JSONDecodeError as error:
        raise InvalidRequest(f"the row is not valid JSON: {error.msg}, at column {error.colno}") from None
    except ValueError:
        raise InvalidRequest("the row holds an integer with too many digits") from None
    if not isinstance(values, dict):
        raise InvalidRequest('the row must be a JSON object, such as {"prompt": "Hello"}')
    return values


def is_too_deep(text: str) -> bool:
    if text.count("[") + text.count("{") <= MAX_DEPTH:
        return False
    steps = (1 if bracket[0] in "[{" else -1 for bracket in _BRACKET.finditer(_STRING.sub("", text)))
    return any(depth > MAX_DEPTH for depth in itertools.accumulate(steps))


def spellings(text: str) -> dict[str, str]:
    """A valid JSON object's values as they are written. Parsing and writing them again would round long numbers."""
    found, at = dict[str, str](), 0
    while True:
        while _GAP.match(text, at):
            at += 1
        if text[at] == "}":
            return found
        key, at = _scan(text, at)
        start = _SPACE.match(text, text.index(":", at) + 1).end()  # type: ignore[union-attr]
        _, at = _scan(text, start)
        found[key] = text[start:at]


def is_decoded(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def lines(file: IO[str]) -> Iterator[tuple[int, str | Fault]]:
    """Those that are not blank, with their numbers. No more than the limit of a line is ever held."""
    for number in itertools.count(1):
        if not (line := file.readline(MAX_ROW_CHARS + 1)):
            return
        if len(line) > MAX_ROW_CHARS and not line.endswith("\n"):
            while line and not line.endswith("\n"):
                line = file.readline(2**20)
            yield number, Fault(TOO_LONG)
        elif (line := line.removeprefix("\ufeff").removesuffix("\n")).strip(" \t\x1a\xa0"):  # files joined by `cat`
            yield number, line
