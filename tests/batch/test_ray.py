"""Jobs and pipelines on a local Ray cluster."""

import functools
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pyarrow as pa
import pytest

from jaxserve import RayStage, batch_status
from jaxserve.batch.settings import CallSettings, RowSettings
from jaxserve.batch.stage import Stage
from jaxserve.protocol import ConfigError
from tests.batch.jobs import expected, load, numbered, read, write
from tests.engines import SMALL
from tests.scripted import wait_until


@pytest.fixture
def offline(here, monkeypatch):
    """Ray asks the clouds' metadata services where it is, even with its reports off, unless this file tells it."""
    from ray._common.usage import usage_lib

    (here / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    with mock.patch.object(usage_lib, "get_cloud_from_metadata_requests") as asked:
        told = usage_lib.get_cluster_config_to_report(str(here / "ray_bootstrap_config.yaml"))
    assert (told.cloud_provider, asked.called) == ("local", False)
    monkeypatch.setenv("HOME", str(here))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system, this keeps it to loopback
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"CPU": 2, "GPU": 0, "TPU": 0}')


@pytest.mark.slow
@pytest.mark.usefixtures("offline")
def test_a_job_on_two_workers_survives_the_death_of_one(spawn, here):
    rows = numbered(1200)
    command = ("batch", 0.05, write(here / "in.jsonl", rows), here / "out.jsonl", "--ray", "local", "--ray-workers", 2)
    process = spawn(*command, module="tests.batch.jobs")

    def engines():
        found = []
        for child in psutil.Process(process.pid).children(recursive=True):
            try:
                found += [child] * ("jaxserve.batch.supervised" in child.cmdline())
            except psutil.Error:
                continue
        return found

    wait_until(
        lambda: process.poll() or (list(Path("out.jsonl.progress").glob("results-*/*")) and len(engines()) == 2), 200
    )
    victim = engines()[0]
    assert batch_status("out.jsonl").done < len(rows)
    victim.parent().kill()
    assert process.finish() == 0, process.seen
    assert read("out.jsonl") == expected(rows)
    assert not victim.is_running() or victim.status() == psutil.STATUS_ZOMBIE


def test_the_stage_takes_a_table_or_arrays_and_passes_other_columns_through():
    stage, rows = Stage(functools.partial(load, {"model": 0}), RowSettings(), CallSettings()), numbered(20)
    try:
        assert stage.transform(pa.Table.from_pylist(rows)).to_pylist() == expected(rows)
        arrays = {"prompt": np.array(["a", "b", "a", None], object), "k": np.array([1, 2, 1, 4], np.int8)}
        table = stage.transform(arrays)
        first, second, third, fourth = table.to_pylist()
        assert (first, table["k"].type) == (third, pa.int8())
        assert first["id"] != second["id"]
        assert "no prompt" in fourth["error"]
        with pytest.raises(ConfigError, match="'text' clashes"):
            stage.transform(pa.table({"prompt": ["a"], "text": ["b"]}))
    finally:
        stage.close()
    with pytest.raises(ConfigError, match="unknown setting 'shard'"):
        RayStage("model", shard="0/2")


@pytest.mark.slow
@pytest.mark.usefixtures("offline")
def test_the_stage_runs_a_real_engine_in_a_users_pipeline(checkpoint):
    script = f"""
        import jaxserve, ray
        settings = {SMALL} | {{"model": {str(checkpoint("llama3"))!r}, "max_tokens": 5}}
        ray.init("local")
        rows = ray.data.read_json("in.jsonl").map_batches(
            jaxserve.RayStage, fn_constructor_kwargs=settings, compute=ray.data.ActorPoolStrategy(size=1), batch_size=4
        ).take_all()
        jaxserve.run_batch(input="in.jsonl", output="out.parquet", **settings)
        assert sorted(rows, key=lambda row: row["k"]) == ray.data.read_parquet("out.parquet").take_all(), rows
        print("equal", len(rows), sum(row["error"] is None for row in rows))
    """
    write("in.jsonl", [{"id": index, "prompt_token_ids": [5, 7 + index], "k": index} for index in range(9)])
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True, env=os.environ
    )
    assert "equal 9 9" in done.stdout, done.stderr
