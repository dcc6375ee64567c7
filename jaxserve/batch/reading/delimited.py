"""CSV. The header is the row that names the job's columns, which also settles the delimiter and any title above it."""

import contextlib
import csv
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import IO

from jaxserve.batch.reading.files import InputFile
from jaxserve.batch.reading.records import MAX_ROW_CHARS, NOT_DECODED, TOO_LONG, Fault, Record, is_decoded
from jaxserve.protocol import ConfigError

HEADER_LINES = 50
DELIMITERS = ",;\t|"

logger = logging.getLogger("jaxserve")


def read_csv(
    file: InputFile, encoding: str | None, delimiter: str | None, suffices: Callable[[Sequence[str]], bool]
) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    with file.text(encoding, newline="") as text:
        rest = _lines(text, file.name)
        head = list(itertools.islice(rest, HEADER_LINES))
        delimiters = delimiter or ("\t" + DELIMITERS if file.ending in ("tsv", "tab") else DELIMITERS)
        skipped, delimiter = _find_header(head, delimiters, suffices)
        reader = csv.reader(itertools.chain(head[skipped:], rest), delimiter=delimiter, strict=True)
        header: list[str] = []
        doubted = False
        if any(line.strip(f" \t\r\n{DELIMITERS}") and "sep=" not in line.lower() for line in head[:skipped]):
            _warn(file.name, f"line {skipped + 1} is taken as the header, and the lines above it are left out")
        while True:
            line = skipped + reader.line_num + 1
            try:
                cells = next(reader, None)
            except csv.Error as error:
                if not header or skipped + reader.line_num > line or "end of data" in str(error):
                    raise ConfigError(
                        f"{file.name}, line {line}: a quote opens there and does not close its cell"
                    ) from None
                yield Record(
                    line, Fault('text follows a closing quote; quote the whole cell, and write "" for a quote')
                )
                continue
            if cells is None:
                return
            if not any(cell.strip(" \t\x1a\xa0") for cell in cells):
                continue
            if not header:
                header, names = _trimmed(cells), _names(cells, f"{file.name}, line {line}")
                unnamed = [f"column_{index + 1}" for index in range(len(names), len(cells))]
            elif len(header) < 2 or [cells[0].removeprefix("\ufeff"), *_trimmed(cells)[1:]] != header:  # joined files
                if len(cells) == len(header) > 1 and cells[0] in header and sorted(cells) == sorted(header):
                    raise ConfigError(f"{file.name}, line {line}: the header again, in another order; split the file")
                spanning = delimiter == "\t" and skipped + reader.line_num > line
                if not doubted and (doubted := spanning or len(cells) < len(header)):
                    doubt = "a quoted cell takes in further lines" if spanning else "fewer cells than the header has"
                    _warn(file.name, f"line {line}: {doubt}; check it, and any like it")
                yield Record(line, _row(names, unnamed, cells, delimiter))


def _lines(text: IO[str], name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARS:
            raise ConfigError(f"{name}, line {number}: {TOO_LONG}")
        if not is_decoded(line):
            raise ConfigError(f"{name}, line {number} {NOT_DECODED}")
        yield line


def _find_header(head: list[str], delimiters: str, suffices: Callable[[Sequence[str]], bool]) -> tuple[int, str]:
    """The lines above it, and the delimiter. Without one it takes the likeliest row, for the refusal to show."""
    if head and len(hint := head[0].rstrip("\r\n").strip('"')) == 5 and hint.lower().startswith("sep="):  # Excel's
        head, delimiters = ["", *head[1:]], delimiters if len(delimiters) == 1 else hint[4]
    lines = [(False, 0, 0, 0)]  # each that is not blank, as the delimiter that suits it best reads it
    for skipped, line in enumerate(head):
        readings = []
        for rank, delimiter in enumerate(delimiters):
            with contextlib.suppress(csv.Error):
                cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter), ()) if cell.strip()]
                readings.append((suffices(cells), min(len(cells), 2), -skipped, -rank))
        lines += [max(readings)] if readings and all(each[1] for each in readings) else []
    first = next((index for index, line in enumerate(lines) if line[0]), None)
    if first is not None and (after := lines[first + 1 : first + 2]) and after[0][:2] == (True, 2):  # it was a title
        first += 1
    _, _, skipped, rank = max(lines) if first is None else lines[first]
    return -skipped, delimiters[-rank]


@functools.lru_cache(64)
def _warn(file: str, doubt: str) -> None:
    """Once, although a job reads a file several times."""
    logger.warning("%s, %s", file, doubt)


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max((index + 1 for index, cell in enumerate(cells) if cell.strip()), default=0)]


def _names(cells: list[str], where: str) -> list[str]:
    names = [cell.strip() or f"column_{index + 1}" for index, cell in enumerate(_trimmed(cells))]
    seen: set[str] = set()
    for name in names:
        if name in seen:
            raise ConfigError(f"{where}: two columns are named {name!r}; give each its own name")
        seen.add(name)
    return names


def _row(names: list[str], unnamed: list[str], cells: list[str], delimiter: str) -> dict[str, str] | Fault:
    """`unnamed` are the columns after the header's last name. They count only where a row fills them."""
    if len(cells) > len(names) + len(unnamed) and (count := len(_trimmed(cells))) > len(names) + len(unnamed):
        return Fault(
            f"the row has {count} cells and the header {len(names)}; put a cell that holds {delimiter!r} in quotes, "
            "or give --delimiter"
        )
    row = dict(itertools.zip_longest(names, cells[: len(names)], fillvalue=""))
    return row | {name: cell for name, cell in zip(unnamed, cells[len(names) :], strict=False) if cell}
