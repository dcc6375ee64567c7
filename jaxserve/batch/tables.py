"""Results as Arrow tables. Their schema is fixed before the first row runs."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from jaxserve.batch import kinds
from jaxserve.batch.output import KeptOpen, passed
from jaxserve.batch.reading.records import Record, spellings
from jaxserve.batch.rows import Columns, Result

GROUP_ROWS, GROUP_BYTES = 2**16, 32 * 2**20
TYPES = {
    **dict.fromkeys(("id", "text", "finish_reason", "error"), pa.string()),
    **dict.fromkeys(("prompt_tokens", "completion_tokens"), pa.int64()),
    **dict.fromkeys(("embedding", "probs"), pa.list_(pa.float32())),
    "score": pa.float64(),
    "samples": pa.list_(pa.struct({"text": pa.string(), "finish_reason": pa.string()})),
    "logprobs": pa.list_(pa.list_(pa.struct({"token_id": pa.int64(), "token": pa.string(), "logprob": pa.float64()}))),
    "tool_calls": pa.list_(pa.struct(dict.fromkeys(("id", "name", "arguments"), pa.string()))),
}


def schema_of(names: Sequence[str], passing: Mapping[str, Any]) -> pa.Schema:
    types = {name: kinds.arrow_type(kind) for name, kind in passing.items()}
    others = [(name, pa.string() if kind is None else kind) for name, kind in types.items()]
    return pa.schema([(name, TYPES[name]) for name in names] + others)


def own_columns(results: Sequence[Result], names: Sequence[str]) -> dict[str, pa.Array]:
    return {name: pa.array([result.columns.get(name) for result in results], TYPES[name]) for name in names}


def passed_columns(records: Sequence[Record], columns: Columns, passing: Mapping[str, Any]) -> dict[str, Any]:
    types = {name: kinds.arrow_type(kind) for name, kind in passing.items()}
    if records[0].source:
        return _from_arrow(records, columns, types)
    cells: dict[str, list[Any]] = {name: [] for name in types}
    as_text = any(kind is None for kind in types.values())
    for record in records:
        keys, values = passed(columns, record)
        texts = spellings(record.payload) if as_text and keys and isinstance(record.payload, str) else {}
        for name, kind in types.items():
            value = values[keys[name]] if name in keys else None
            cells[name].append(texts[keys[name]] if kind is None and value is not None else value)
    return {name: pa.array(cells[name], pa.string() if kind is None else kind) for name, kind in types.items()}


def _from_arrow(records: Sequence[Record], columns: Columns, types: Mapping[str, pa.DataType]) -> dict[str, Any]:
    """Values never become Python's, so none can change."""
    chunks: dict[str, list[pa.Array]] = {name: [] for name in types}
    sources = (record.source for record in records if record.source)
    for _, group in itertools.groupby(sources, key=lambda source: id(source[0])):
        batches, rows = zip(*group, strict=True)
        keys = columns.split(tuple(batches[0].schema.names)).passing
        for name, kind in types.items():
            if name in keys:
                chunks[name].append(_taken(batches[0].column(keys[name]), rows).cast(kind))
            else:
                chunks[name].append(pa.nulls(len(rows), kind))
    return {name: pa.chunked_array(chunks[name], kind) for name, kind in types.items()}


def _taken(column: pa.Array, rows: Sequence[int]) -> pa.Array:
    try:
        return column.take(rows)
    except pa.ArrowNotImplementedError:  # as for string_view
        return pa.concat_arrays([column.slice(row, 1) for row in rows])


@contextlib.contextmanager
def parquet_writer(file: IO[bytes], schema: pa.Schema) -> Iterator[Callable[[pa.Table], None]]:
    """Gathers small tables into row groups of a useful size."""
    held: list[pa.Table] = []

    def write(table: pa.Table | None) -> None:
        held.extend([] if table is None else [table])
        full = sum(map(len, held)) >= GROUP_ROWS or sum(each.nbytes for each in held) >= GROUP_BYTES
        if held and (full or table is None):
            writer.write_table(pa.concat_tables(held))
            held.clear()

    with pq.ParquetWriter(KeptOpen(file), schema, compression="zstd") as writer:
        yield write
        write(None)
