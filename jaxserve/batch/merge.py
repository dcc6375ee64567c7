"""Joins the outputs of a job's shards into the one that the job would have written unsharded."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import IO, Any

from jaxserve.batch import output
from jaxserve.batch.errors import JobChanged
from jaxserve.batch.progress import BatchStatus, Counts, Progress
from jaxserve.batch.reading import files
from jaxserve.batch.reading.files import InputFile
from jaxserve.batch.settings import InputSettings
from jaxserve.batch.storage import Place
from jaxserve.protocol import ConfigError

ROWS_AT_ONCE = 2**14  # of all shards together


def status_of(destination: Place) -> tuple[BatchStatus, dict[str, Any]]:
    if not (progress := Progress.beside(destination)).load():
        raise ConfigError(f"no job has {destination} as its output: there is no {progress.folder.name} beside it")
    return progress.status(destination), progress.job


def merge(
    patterns: Sequence[str | os.PathLike[str]], destination: Place, *, overwrite: bool, allow_new_fingerprint: bool
) -> BatchStatus:
    if destination.size() and not overwrite:
        raise ConfigError(f"{destination} exists; give --overwrite to replace it")
    shards, statuses = _in_order(files.find(patterns, destination))
    engines = {engine["fingerprint"]: engine for status in statuses for engine in status.fingerprints}
    if len(engines) > 1 and not allow_new_fingerprint:
        raise JobChanged(f"the shards ran on {len(engines)} fingerprints; give --allow-new-fingerprint to merge them")
    kind = output.format_of(destination.name)
    if other := next((shard for shard in shards if output.format_of(shard.place.name) != kind), None):
        raise ConfigError(f"{other.name} and {destination.name} differ in format; merging does not convert")
    parent, _, name = destination.path.rpartition("/")
    (folder := Place(destination.fs, f"{parent}/.{name}.merging")).remove_folder()  # what a killed merge has left
    with destination.creating(folder) as file, contextlib.ExitStack() as stack:
        opened = [stack.enter_context(shard.binary()) for shard in shards]
        if kind == "parquet":
            _merge_tables(opened, file)
        else:
            with output.compressing(file, destination.name) as stream:
                for turn in itertools.zip_longest(*opened, fillvalue=b""):
                    stream.write(b"".join(turn))
    folder.remove_folder()
    counts = sum((Counts(s.done, s.errors, s.prompt_tokens, s.completion_tokens) for s in statuses), Counts())
    return BatchStatus(**vars(counts), state="finished", rows=counts.done, fingerprints=list(engines.values()))


def _in_order(given: Sequence[InputFile]) -> tuple[list[InputFile], list[BatchStatus]]:
    found: dict[int, tuple[InputFile, BatchStatus]] = {}
    first: Any = None
    for file in given:
        status, job = status_of(file.place)
        index, count = InputSettings(shard=job["settings"].get("shard")).share
        identity = job["settings"] | {"shard": count}, job["files"]
        if identity != (first := first or identity):
            raise JobChanged(f"{file.name} and {given[0].name} are not shards of one job: inputs or settings differ")
        if status.state != "finished":
            raise ConfigError(f"{file.name} is not finished, or was changed since; run its command again")
        if index in found:
            raise ConfigError(f"{file.name} and {found[index][0].name} are both shard {index}/{count}")
        found[index] = file, status
    if missing := [f"{index}/{count}" for index in range(count) if index not in found]:
        raise ConfigError(f"{len(missing)} of {count} shards are missing or unfinished: {', '.join(missing[:20])}")
    return [found[index][0] for index in range(count)], [found[index][1] for index in range(count)]


def _merge_tables(opened: Sequence[IO[bytes]], file: IO[bytes]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    from jaxserve.batch.tables import parquet_writer

    size = max(ROWS_AT_ONCE // len(opened), 1)

    def pieces(parquet: pq.ParquetFile) -> Iterator[pa.Table]:
        """All but the last have `size` rows, wherever the row groups end."""
        held = parquet.schema_arrow.empty_table()
        for group in range(parquet.num_row_groups):
            for batch in parquet.iter_batches(size, [group]):
                if len(held := pa.concat_tables([held, pa.table(batch)])) >= size:
                    yield held[:size]
                    held = held[size:]
        yield held

    parquets = [pq.ParquetFile(each, buffer_size=2**16, pre_buffer=False) for each in opened]
    with parquet_writer(file, parquets[0].schema_arrow) as write:
        for turn in itertools.zip_longest(*map(pieces, parquets)):
            tables = [table for table in turn if table]
            places = [row for table in tables for row in range(len(table))]
            if tables:
                write(pa.concat_tables(tables).take(sorted(range(len(places)), key=places.__getitem__)))
