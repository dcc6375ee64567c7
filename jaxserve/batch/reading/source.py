"""A job's input as one stream of records, cut into the blocks by which its progress is kept."""

import hashlib
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass

from jaxserve.batch.reading.delimited import read_csv
from jaxserve.batch.reading.files import InputFile
from jaxserve.batch.reading.records import Record
from jaxserve.batch.reading.text import read_json, read_text
from jaxserve.batch.settings import InputSettings
from jaxserve.protocol import ConfigError

# Both are part of the progress format.
BLOCK_ROWS = 1024
BLOCK_BYTES = 8 * 2**20


@dataclass(frozen=True)
class Block:
    number: int
    first: int  # its first row's place in the output
    records: list[Record]
    checksum: bytes


class Source:
    def __init__(
        self, files: Sequence[InputFile], settings: InputSettings, suffices: Callable[[Sequence[str]], bool]
    ) -> None:
        """`suffices` says whether a job can be made from columns of these names."""
        self.files, self.settings, self._suffices = files, settings, suffices
        formats = {settings.input_format or file.format(): file.name for file in reversed(files)}
        if len(formats) > 1:
            kinds = " and ".join(f"{name} is {kind}" for kind, name in formats.items())
            raise ConfigError(f"a job's inputs have one format, but {kinds}; give a glob such as '*.jsonl'")
        (self.format,) = formats

    def records(self) -> Iterator[Record]:
        """Of all shards."""
        return itertools.islice(self._numbered(), self.settings.limit)

    def blocks(self, records: Iterable[Record] | None = None) -> Generator[Block, None, None]:
        """Of this shard."""
        index, count = self.settings.share
        own, first = itertools.islice(self.records() if records is None else records, index, None, count), 0
        for number in itertools.count():
            taken, size, checksum = [], 0, hashlib.blake2b(digest_size=16)
            for record in own:
                taken.append(record)
                checksum.update(content := record.content())
                if (size := size + len(content)) >= BLOCK_BYTES or len(taken) == BLOCK_ROWS:
                    break
            if not taken:
                return
            yield Block(number, first, taken, checksum.digest())
            first += len(taken)

    def _numbered(self) -> Iterator[Record]:
        for file in self.files:
            for number, record in enumerate(self._read(file), 1):
                record.file, record.number = file.name, number
                yield record

    def _read(self, file: InputFile) -> Iterator[Record]:
        if self.format == "parquet":
            from jaxserve.batch.reading.parquet import read_parquet

            return read_parquet(file)
        if self.format == "csv":
            return read_csv(file, self.settings.encoding, self.settings.delimiter, self._suffices)
        return (read_text if self.format == "text" else read_json)(file, self.settings.encoding)
