"""`jaxserve batch`, `batch-status`, `batch-merge` and `kafka`."""

import json
import logging
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxserve.batch.settings import (
    CallSettings,
    InputSettings,
    KafkaSettings,
    RaySettings,
    RowSettings,
    RunSettings,
)
from jaxserve.cli import opening, terminal
from jaxserve.cli.flags import ConfigFile, with_settings
from jaxserve.cli.serve import Model
from jaxserve.cli.settings import SamplingFlags, pick
from jaxserve.cli.stopping import stoppable
from jaxserve.protocol import ConfigError, blocking, limits

Schema = Annotated[
    str | None, typer.Option("--json-schema", metavar="FILE", help="Hold every answer to the JSON schema in this file.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the status as JSON.")]

logger = logging.getLogger("jaxserve")


@with_settings(SamplingFlags, RowSettings, InputSettings, RunSettings, CallSettings, RaySettings, *opening.FLAGS)
def batch(
    words: Annotated[
        list[str],
        typer.Argument(metavar="MODEL INPUT... OUTPUT", help="MODEL can be left out with --server or --config."),
    ],
    json_schema: Schema = None,
    as_json: AsJson = False,
    config: ConfigFile = None,
    **given: Any,
) -> None:
    """Run every row of some files through a model. Run it again to resume."""
    from jaxserve import jobs

    if len(words) < (2 if config or "server" in given else 3):
        raise ConfigError(f"expected MODEL, INPUT and OUTPUT, got {len(words)} of them")
    model, *inputs, output = words if len(words) > 2 else [None, *words]
    if "ray" in given and "server" in given:
        raise ConfigError("--ray starts engines and --server uses one that runs; give one of them")
    began = time.monotonic()
    with stoppable("the same command resumes the job"), opening.engine(model, config, given) as engine:
        status = jobs.run(engine, inputs, output, _job_settings(given, json_schema))  # type: ignore[arg-type]
    _print(status, as_json, f"; {time.monotonic() - began:.1f} s" + ("" if given.get("dry_run") else f"; {output}"))


def batch_status(output: Annotated[str, typer.Argument(help="The job's output.")], as_json: AsJson = False) -> None:
    """Show how far a job is."""
    from jaxserve import jobs

    _print(jobs.batch_status(output), as_json)


def batch_merge(
    words: Annotated[list[str], typer.Argument(metavar="SHARD... OUTPUT", help="The shards' outputs, or a glob.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace OUTPUT if it exists.")] = False,
    allow_new_fingerprint: Annotated[
        bool, typer.Option("--allow-new-fingerprint", help="Merge shards that ran on different engines.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Join the outputs of a job's shards, in the input's order."""
    from jaxserve import jobs

    if len(words) < 2:
        raise ConfigError("expected the shards' outputs, and then the file to write")
    with stoppable("nothing was written"):
        status = jobs.merge_batches(
            words[:-1], words[-1], overwrite=overwrite, allow_new_fingerprint=allow_new_fingerprint
        )
    _print(status, as_json, f"; {words[-1]}")


@with_settings(KafkaSettings, SamplingFlags, RowSettings, CallSettings, *opening.FLAGS)
def kafka(model: Model = None, json_schema: Schema = None, config: ConfigFile = None, **given: Any) -> None:
    """Take requests from one Kafka topic, and write their results to another."""
    from jaxserve import jobs
    from jaxserve.batch.kafka import KafkaWorker

    values = _job_settings(given, json_schema)
    rows, calls = jobs.make(RowSettings, values), jobs.make(CallSettings, values)
    worker = KafkaWorker(jobs.make(KafkaSettings, values), rows, calls.max_outage)

    async def work() -> None:
        async with jobs.workers_on(engine, rows, calls) as workers:
            await worker.run(workers)

    with stoppable("unfinished requests stay in the topic", usual=True), opening.engine(model, config, given) as engine:
        try:
            blocking.run(work())
        finally:
            logger.info("Wrote %d results and %d dead letters", worker.results, worker.dead_letters)


def _job_settings(given: dict[str, Any], schema_file: str | None) -> dict[str, Any]:
    sampling = {name: value for name, value in pick(SamplingFlags, given).items() if name != "seed"}
    if schema_file is not None:
        try:
            with Path(schema_file).expanduser().open("rb") as file:
                sampling["structured_outputs"] = {"json": json.loads(file.read(4 * limits.MAX_GRAMMAR_CHARS))}
        except OSError as error:
            raise ConfigError(f"cannot read the schema {schema_file}: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"the schema {schema_file} is not valid JSON: {error}") from None
    more = RowSettings(sampling=given.get("sampling")).sampling or {}
    if twice := sorted(more.keys() & sampling.keys()):
        raise ConfigError(f"{twice[0]} is set by its own flag and by --sampling; keep one")
    seed = RowSettings(seed=given.get("seed", 0), sampling=given.get("sampling")).seed
    return given | {"sampling": more | sampling, "seed": seed}


def _print(status: Any, as_json: bool, ending: str = "") -> None:
    from jaxserve.batch.meter import summary

    if as_json:
        return print(json.dumps(asdict(status)))
    terminal.write(summary(status) + ending + "\n")
    for engine in status.fingerprints if len(status.fingerprints) > 1 else ():
        terminal.write(
            f"fingerprint {engine['fingerprint']}: since {engine['since']}, after {engine['rows_before']:,} rows\n"
        )
