"""JSON lines, JSON arrays and plain text."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from typing import IO

from jaxserve.batch.reading.files import InputFile
from jaxserve.batch.reading.records import MAX_ROW_CHARS, NOT_DECODED, TOO_LONG, Fault, Record, is_decoded, lines
from jaxserve.protocol import ConfigError

READ_CHARS = 2**18
_BETWEEN = re.compile(r"[\s,\ufeff]*")
_BREAK = re.compile(r"\n\s*")


def read_text(file: InputFile, encoding: str | None) -> Iterator[Record]:
    with file.text(encoding) as text:
        for number, line in lines(text):
            if isinstance(line, str) and not is_decoded(line):
                raise ConfigError(f"{file.name}, line {number} {NOT_DECODED}")
            yield Record(number, {"prompt": line} if isinstance(line, str) else line)


def read_json(file: InputFile, encoding: str | None) -> Iterator[Record]:
    with file.text(encoding) as text:
        by_line = _is_by_line([line for _, line in itertools.islice(lines(text), 2)])
    with file.text(encoding) as text:
        for number, row in lines(text) if by_line else _documents(text, file.name):
            readable = isinstance(row, Fault) or is_decoded(row)
            yield Record(number, row if readable else Fault(f"the row {NOT_DECODED}"))


def _is_by_line(first: list[str | Fault]) -> bool:
    """Or else it is an array, or objects that each take several lines."""
    if not first or isinstance(first[0], Fault):
        return len(first) != 1
    if not (line := first[0].strip()).startswith("["):
        return line != "{"
    with contextlib.suppress(ValueError, RecursionError):
        json.loads(line)
        return len(first) > 1
    return False


def _documents(text: IO[str], name: str) -> Iterator[tuple[int, str]]:
    """After a mistake there is no telling where the next one starts, so it refuses the file."""
    decoder, buffer, at, line, in_array, ended = json.JSONDecoder(), "", 0, 1, False, False
    while True:
        start = _BETWEEN.match(buffer, at).end()  # type: ignore[union-attr]
        line, at = line + buffer.count("\n", at, start), start
        if buffer.startswith("]" if in_array else "[", at):
            in_array, at = not in_array, at + 1
            continue
        if ended and at == len(buffer):
            if in_array:
                raise ConfigError(f"{name} is cut short: its JSON array has no closing bracket")
            return
        try:
            value, end = decoder.raw_decode(buffer, at)
        except (ValueError, RecursionError) as error:
            if ended or len(buffer) - at > MAX_ROW_CHARS:
                cause = getattr(error, "msg", "it is nested too deeply, or has too long a number")
                line += buffer.count("\n", at, getattr(error, "pos", at))
                raise ConfigError(
                    f"{name}, line {line}: not valid JSON: {cause}{'' if ended else f', or {TOO_LONG}'}"
                ) from None
            end = len(buffer)
        if end == len(buffer) and not ended:
            more = text.read(max(READ_CHARS, len(buffer) - at))
            buffer, at, ended = buffer[at:] + more, 0, not more
            continue
        row = _BREAK.sub("", buffer[at:end])  # a line break cannot be inside a string
        yield line, f'{{"prompt":{row}}}' if isinstance(value, str) else row
        line, at = line + buffer.count("\n", at, end), end
