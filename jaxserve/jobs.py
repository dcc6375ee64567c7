"""Offline jobs from Python. This joins `batch` to an engine, which only the engine's own process imports."""

import asyncio
import contextlib
import difflib
import functools
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import fields
from typing import Any

from jaxserve.batch import merge, output
from jaxserve.batch.dry_run import dry_run
from jaxserve.batch.job import Job
from jaxserve.batch.progress import BatchStatus, Progress
from jaxserve.batch.reading import files
from jaxserve.batch.settings import CallSettings, InputSettings, RaySettings, RowSettings, RunSettings
from jaxserve.batch.stage import Stage
from jaxserve.batch.storage import Place
from jaxserve.batch.supervised import Opener, Supervised
from jaxserve.batch.workers import BackendWorkers
from jaxserve.engine.config import EngineConfig
from jaxserve.protocol import ConfigError, SamplingParams, blocking
from jaxserve.protocol.adapted import adapted, loading
from jaxserve.protocol.frontend import AsyncFrontend, Frontend

Path = str | os.PathLike[str]
GROUPS = (RowSettings, InputSettings, RunSettings, CallSettings, RaySettings)


def run_batch(
    model: Path | Frontend | AsyncFrontend,
    input: Path | Sequence[Path],
    output: Path,
    sampling_params: SamplingParams | Mapping[str, Any] | None = None,
    *,
    adapter: Path | None = None,
    **settings: Any,
) -> BatchStatus:
    """`jaxserve batch`. The keywords are its flags and the engine's; docs/batch.md has them.

    `model` is a hub id or a folder, whose engine gets a process of its own; or an `LLM` or a `Client`, which stays
    open. Call it again after any failure, and it resumes.
    """
    own, engine = _split(settings, sampling_params, GROUPS)
    if not isinstance(model, Frontend | AsyncFrontend):
        return run(_opener(model, engine, adapter, weightless=bool(own.get("dry_run"))), input, output, own)
    if unused := [*engine, *(["ray"] if own.get("ray") else [])]:
        raise ConfigError(f"{unused[0]} does not apply to an engine that is running already; give a model's name")
    return run(Frontend(adapted(model.backend, adapter)), input, output, own)


def batch_status(output: Path) -> BatchStatus:
    """Of the job with this output, whether or not it is running."""
    return merge.status_of(_destination(output))[0]


def merge_batches(
    shards: Path | Sequence[Path], output: Path, *, overwrite: bool = False, allow_new_fingerprint: bool = False
) -> BatchStatus:
    """Joins the outputs of all shards of a job, in the input's order."""
    options = {"overwrite": overwrite, "allow_new_fingerprint": allow_new_fingerprint}
    return merge.merge(_several(shards), _destination(output), **options)


class RayStage:
    """For `Dataset.map_batches`: each actor holds an engine. It takes `run_batch`'s model and its keywords for rows."""

    def __init__(
        self,
        model: Path,
        sampling_params: SamplingParams | Mapping[str, Any] | None = None,
        *,
        adapter: Path | None = None,
        **settings: Any,
    ) -> None:
        own, engine = _split(settings, sampling_params, (RowSettings, CallSettings))
        self._stage = Stage(_opener(model, engine, adapter), make(RowSettings, own), make(CallSettings, own))

    def __call__(self, batch: Any) -> Any:
        return self._stage.transform(batch)


def run(
    engine: Opener | Frontend | AsyncFrontend, inputs: Path | Sequence[Path], path: Path, values: Mapping[str, Any]
) -> BatchStatus:
    rows, reading, running, calls, cluster = (make(group, values) for group in GROUPS)
    destination = _destination(path)
    parquet = output.format_of(destination.name) == "parquet"
    job = Job(
        files.find(_several(inputs), destination), Progress.beside(destination), rows, reading, running, parquet=parquet
    )
    if cluster.ray and not running.dry_run:
        from jaxserve.batch.ray import RayWorkers

        assert callable(engine)
        with contextlib.closing(RayWorkers(engine, rows, calls, cluster)) as on_ray:
            return blocking.run(job.run(on_ray, destination, calls.max_outage))

    async def here() -> BatchStatus:
        async with workers_on(engine, rows, calls) as workers:
            if running.dry_run:
                return await dry_run(job, workers, running.max_error_rate)
            return await job.run(workers, destination, calls.max_outage)

    return blocking.run(here())


@contextlib.asynccontextmanager
async def workers_on(
    engine: Opener | Frontend | AsyncFrontend, rows: RowSettings, calls: CallSettings
) -> AsyncIterator[BackendWorkers]:
    if isinstance(engine, Frontend | AsyncFrontend):
        yield BackendWorkers(engine.backend, "final" if hasattr(engine.backend, "failure") else "remote", rows, calls)
        return
    backend = Supervised(engine)
    try:
        yield BackendWorkers(backend, "restarting", rows, calls)
    finally:
        task = asyncio.current_task()
        await backend.aclose(gently=not (task and task.cancelling()))


def make(group: Any, values: Mapping[str, Any]) -> Any:
    return group(**{spec.name: values[spec.name] for spec in fields(group) if spec.name in values})


def _opener(model: Path, settings: Mapping[str, Any], adapter: Path | None, *, weightless: bool = False) -> Opener:
    name = os.fspath(adapter) if isinstance(adapter, os.PathLike) else adapter
    return functools.partial(_open, EngineConfig.from_keywords(model, **loading(settings, name)), name, weightless)


def _open(config: EngineConfig, adapter: str | None, weightless: bool) -> Any:
    from jaxserve.engine.opening import open_engine
    from jaxserve.engine.weightless import open_weightless

    return open_weightless(config) if weightless else adapted(open_engine(config), adapter)


def _split(settings: Mapping[str, Any], sampling: Any, groups: Sequence[Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The job's keywords, and the engine's. A sampling field can be a keyword too, as it is a flag."""
    own = {spec.name for group in groups for spec in fields(group)} - {"sampling"}
    engine, of_sampling = ({spec.name for spec in fields(group)} for group in (EngineConfig, SamplingParams))
    for name in settings.keys() - own - engine - of_sampling:
        nearest = difflib.get_close_matches(name, own | engine | of_sampling, n=1)
        raise ConfigError(f"unknown setting {name!r}" + (f"; did you mean {nearest[0]}?" if nearest else ""))
    loose = {name: value for name, value in settings.items() if name in of_sampling - own}
    if loose and sampling is not None:
        raise ConfigError(f"{next(iter(loose))} is a sampling field; put it in sampling_params")
    picked = [{name: value for name, value in settings.items() if name in names} for names in (own, engine)]
    return picked[0] | {"sampling": loose or sampling}, picked[1]


def _several(paths: Path | Sequence[Path]) -> Sequence[Path]:
    return paths if isinstance(paths, list | tuple) else [paths]  # type: ignore[list-item]


def _destination(path: Path) -> Place:
    """Through any link, since the finished file replaces what is there."""
    place = Place.at(path)
    if os.fspath(path).endswith("/"):
        raise ConfigError(f"the output is one file; name it, as in {os.fspath(path)}results.jsonl")
    if place.local and os.path.lexists(place.path):
        place = Place(place.fs, os.path.realpath(place.path))
        if (os.path.exists(place.path) and not os.path.isfile(place.path)) or place.path.startswith("/proc/"):
            raise ConfigError(f"the output {os.fspath(path)} is a folder, a pipe or a device; name a file")
    return place
