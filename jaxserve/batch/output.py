"""Writes results as JSON lines or as Parquet, each row with the columns that its input passes through."""

import base64
import bz2
import contextlib
import gzip
import io
import json
import lzma
import math
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import IO, Any

from jaxserve.batch.reading.files import COMPRESSED, FORMATS
from jaxserve.batch.reading.records import Record, spellings
from jaxserve.batch.rows import Columns, Result
from jaxserve.protocol import ConfigError, InvalidRequest

_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")  # to Python's `splitlines`, though not to JSON
_dumps = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), allow_nan=False).encode


def format_of(name: str) -> str:
    plain = COMPRESSED.sub("", name.lower())
    ending, compression = plain.rpartition(".")[2] if "." in plain else "", name.lower()[len(plain) :]
    found = FORMATS.get(ending, "jsonl" if ending not in ("xlsx", "xls") else "")
    if compression not in {"jsonl": ("", ".gz", ".bz2", ".xz", ".zst"), "parquet": ("",)}.get(found, ()):
        raise ConfigError(
            f"the output {name} must end in .parquet or .jsonl, the latter perhaps with .gz, .bz2, .xz or .zst"
        )
    return found


@contextlib.contextmanager
def compressing(file: IO[bytes], name: str) -> Iterator[Any]:
    """The same lines always give the same bytes."""
    ending = name.lower().rpartition(".")[2]
    if ending == "zst":
        import pyarrow

        with pyarrow.CompressedOutputStream(KeptOpen(file), "zstd") as stream:
            yield stream
    elif ending in ("gz", "bz2", "xz"):
        with (
            gzip.GzipFile("", "wb", 6, file, 0)
            if ending == "gz"
            else {"bz2": bz2, "xz": lzma}[ending].open(file, "wb") as stream
        ):
            yield stream
    else:
        yield file


class KeptOpen(io.RawIOBase):
    """Arrow closes what it writes to, and only a whole file may be closed."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        return self._file.write(data)

    def tell(self) -> int:
        return self._file.tell()


def passed(columns: Columns, record: Record) -> tuple[dict[str, str], dict[str, Any]]:
    """The keys of those that pass through, by name, and the record's values. An unreadable row has none."""
    try:
        values = record.values()
        return columns.split(tuple(values)).passing, values
    except InvalidRequest:
        return {}, {}


def json_lines(
    results: Sequence[Result], names: Sequence[str], columns: Columns, records: Sequence[Record] | None
) -> bytes:
    """`names` are the job's own columns, if they are fixed. `records` are given if any column passes through."""
    lines = []
    for place, result in enumerate(results):
        line = encode({name: result.columns.get(name) for name in names} if names else result.columns)
        if records:
            passing, values = passed(columns, record := records[place])
            texts = spellings(record.payload) if passing and isinstance(record.payload, str) else None
            pairs = (f",{_dumps(name)}:{texts[key] if texts else encode(values[key])}" for name, key in passing.items())
            line = f"{line[:-1]}{''.join(pairs)}}}"
        lines.append(line + "\n")
    text = _LINE_BREAKS.sub(lambda found: f"\\u{ord(found[0]):04x}", "".join(lines))
    return text.encode(errors="backslashreplace")  # which is JSON's own escape for a lone surrogate


def encode(value: Any) -> str:
    """JSON has no bytes, which become base64, and no NaN or infinity, which become null. Decimals keep every digit."""
    try:
        return _dumps(value)
    except (TypeError, ValueError):
        if isinstance(value, dict):
            return f"{{{','.join(f'{_dumps(str(key))}:{encode(item)}' for key, item in value.items())}}}"
        if isinstance(value, list | tuple):
            return f"[{','.join(map(encode, value))}]"
        if isinstance(value, float | Decimal):
            return str(value) if math.isfinite(value) else "null"
        return _dumps(base64.b64encode(value).decode() if isinstance(value, bytes) else str(value))
