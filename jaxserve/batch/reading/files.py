"""Finds a job's input files, and opens them through their compression and encoding."""

import bz2
import codecs
import contextlib
import glob
import gzip
import io
import itertools
import lzma
import os
import posixpath
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

from jaxserve.batch.storage import Place
from jaxserve.protocol import ConfigError

MAX_FILES = 1_000_000
COMPRESSED = re.compile(r"\.(gz|gzip|bz2|xz|zst|zstd|lz4|zip)$", re.IGNORECASE)
FORMATS = {
    **dict.fromkeys(("jsonl", "ndjson", "json"), "jsonl"),
    **dict.fromkeys(("parquet", "pq", "parq"), "parquet"),
    **dict.fromkeys(("csv", "tsv", "tab"), "csv"),
    **dict.fromkeys(("txt", "text"), "text"),
}
_SPREADSHEETS = ("xlsx", "xlsm", "xls", "ods", "numbers")
_MARKS = (  # UTF-32's begins like UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_DAMAGE = (EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError, zipfile.BadZipFile, UnicodeError)


@dataclass(frozen=True)
class InputFile:
    place: Place
    name: str  # below the folder that all inputs share, without the ending of a compression

    @property
    def ending(self) -> str:
        return posixpath.splitext(self.name)[1][1:].lower()

    def format(self) -> str:
        if self.ending in _SPREADSHEETS:
            raise ConfigError(f"{self.name} is a spreadsheet; save it as CSV UTF-8")
        if self.ending in FORMATS:
            return FORMATS[self.ending]
        with self.binary() as file:
            head = file.read(64)
        if head.startswith(b"PAR1"):
            return "parquet"
        if head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{"):
            return "jsonl"
        raise ConfigError(f"the name {self.name} does not tell its format; give --input-format")

    @contextlib.contextmanager
    def binary(self) -> Iterator[IO[bytes]]:
        """Decompressed, whatever its name says."""
        with self.place.trying("read"), contextlib.ExitStack() as files:
            with self.place.fs.open(self.place.path, "rb", **({} if self.place.local else {"cache_type": "none"})) as f:
                magic = f.read(10)
            raw = files.enter_context(self.place.fs.open(self.place.path, "rb"))
            try:
                yield files.enter_context(self._decompressed(magic, raw))
            except (*_DAMAGE, OSError) as error:
                if isinstance(error, _DAMAGE) or (self.place.local and getattr(error, "errno", None) is None):
                    raise ConfigError(f"{self.name} is damaged or cut short: {error}") from None
                raise

    @contextlib.contextmanager
    def text(self, encoding: str | None, newline: str | None = None) -> Iterator[IO[str]]:
        """A byte that is not in the encoding becomes a lone surrogate, so that its line can be named."""
        with self.binary() as file:
            head = file.read(64)
        marked = next((name for mark, name in _MARKS if head.startswith(mark)), None)
        if head.startswith(b"PAR1\x15"):
            raise ConfigError(f"{self.name} is a Parquet file; give --input-format parquet")
        if b"\0" in head[:4] and not marked and not encoding:
            guess = "utf-16-be" if head[0] == 0 else "utf-16-le"
            raise ConfigError(f"{self.name} is not UTF-8 text; save it as UTF-8, or try --encoding {guess}")
        with self.binary() as file:
            yield io.TextIOWrapper(file, marked or encoding or "utf-8", "surrogateescape", newline)

    def _decompressed(self, magic: bytes, raw: Any) -> Any:
        if magic.startswith(b"\x1f\x8b"):
            return gzip.open(raw)
        if re.match(rb"BZh[1-9](1AY&SY|\x17rE8P)", magic):
            return bz2.open(raw)
        if magic.startswith(b"\xfd7zXZ\0"):
            return lzma.open(raw)
        if codec := {b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4"}.get(magic[:4]):
            import pyarrow

            return io.BufferedReader(pyarrow.CompressedInputStream(raw, codec))
        if magic.startswith(b"PK\x03\x04"):
            archive = zipfile.ZipFile(raw)
            members = [each for each in archive.infolist() if not each.is_dir() and _is_data(each.filename)]
            if len(members) != 1 or members[0].flag_bits & 1:
                raise ConfigError(f"{self.name} is a zip archive of several files, or is encrypted; unpack it")
            return archive.open(members[0])
        return contextlib.nullcontext(raw)


def find(patterns: Sequence[str | os.PathLike[str]], output: Place | None) -> list[InputFile]:
    """Each is a file, a folder or a glob. The job's own output is no match, or its second run would have more input."""
    places: dict[str, Place] = {}
    for pattern in patterns:
        given = Place.at(pattern)
        with given.trying("read"):
            found = _matches(given)
        if output and found != [given]:
            found = [p for p in found if str(p) != str(output) and not str(p).startswith(f"{output}.progress/")]
        if not found:
            raise ConfigError(f"no input file matches {given}")
        places |= {str(place): place for place in found}
    if not 0 < len(places) <= MAX_FILES:
        raise ConfigError(f"there are {len(places)} input files; give 1 to {MAX_FILES}")
    if output and any(_is_same(place, output) for place in places.values()):
        raise ConfigError(f"{output} is both an input and the output; name another output")
    shared = shared_start([url.split("/")[:-1] for url in places])
    names = ("/".join(url.split("/")[shared:]).encode(errors="backslashreplace").decode() for url in places)
    return [InputFile(place, COMPRESSED.sub("", name)) for place, name in zip(places.values(), names, strict=True)]


def shared_start(sequences: Sequence[Sequence[Any]]) -> int:
    """How many items all begin with."""
    return sum(1 for _ in itertools.takewhile(lambda items: len(set(items)) == 1, zip(*sequences, strict=False)))


def _matches(given: Place) -> list[Place]:
    fs, path = given.fs, given.path
    fs.invalidate_cache()
    if fs.isfile(path):
        return [given]
    if fs.isdir(path):
        paths = [each for each in fs.find(path) if _is_data(each[len(path) :])]
    elif given.local and os.path.exists(path):
        raise ConfigError(f"{given} is a pipe or a device, and a job reads its input more than once; save it to a file")
    elif given.local:
        paths = [each for each in glob.glob(path, recursive=True) if os.path.isfile(each)]
    elif glob.has_magic(path):
        paths = [each for each, info in fs.glob(path, detail=True).items() if info["type"] == "file"]
    else:
        paths = [] if fs.info(path)["type"] != "file" else [path]  # it raises the cause, which `isfile` hides
    return [Place(fs, each) for each in sorted(paths)]


def _is_data(path: str) -> bool:
    """Not `.DS_Store`, nor Spark's `_SUCCESS`."""
    return not any(part.startswith((".", "_")) for part in path.split("/"))


def _is_same(one: Place, other: Place) -> bool:
    return os.path.realpath(one.path) == os.path.realpath(other.path) if one.local else str(one) == str(other)
