"""Parquet, a few rows at a time."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from jaxserve.batch.reading.files import InputFile
from jaxserve.batch.reading.records import Record
from jaxserve.protocol import ConfigError

BATCH_ROWS = 256


def read_parquet(file: InputFile) -> Iterator[Record]:
    with file.binary() as binary:
        try:
            parquet = pq.ParquetFile(binary, buffer_size=2**20, pre_buffer=False)
            names = parquet.schema_arrow.names
            if twice := [name for name in names if names.count(name) > 1]:
                raise ConfigError(f"{file.name}: two columns are named {twice[0]!r}; give each its own name")
            for group in range(parquet.num_row_groups):  # a reader of them all holds on to what it has read
                for batch in parquet.iter_batches(BATCH_ROWS, [group], use_threads=False):
                    for row, values in enumerate(plain_rows(batch)):
                        yield Record(0, values, (batch, row))
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise ConfigError(f"{file.name} cannot be read as Parquet: {error}") from None


def plain_rows(table: pa.Table | pa.RecordBatch) -> Iterator[dict[str, Any]]:
    names = table.schema.names
    return (dict(zip(names, values, strict=True)) for values in zip(*map(_plain, table.columns), strict=True))


def _plain(column: pa.Array) -> list[Any]:
    kind = _without_times(column.type)
    return (column if kind == column.type else column.cast(kind)).to_pylist()


def _without_times(kind: pa.DataType) -> pa.DataType:
    """Times become text, since Python's own types would drop their nanoseconds."""
    if pa.types.is_temporal(kind):
        return pa.string()
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_without_times(field.type)) for field in kind])
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        inner = _without_times(kind.value_type)
        return kind if inner == kind.value_type else pa.large_list(inner)
    return kind
