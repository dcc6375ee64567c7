"""However a job is interrupted, its output is that of an undisturbed run."""

import asyncio
import contextlib
import errno
import itertools
import json
import os
import random
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxserve import batch_status, merge_batches
from jaxserve.batch import journal, lease
from jaxserve.batch.errors import JobBusy, JobChanged, JobStopped, TooManyErrors
from jaxserve.protocol import ConfigError, GenerationFailed
from tests.batch.buckets import Bucket
from tests.batch.jobs import Seeded, expected, numbered, on, read, run, write
from tests.scripted import wait_until

pytestmark = pytest.mark.usefixtures("here", "small_blocks")
SAMPLE = Path(__file__).parent / "version-1"


@pytest.fixture
def bucket(monkeypatch):
    monkeypatch.setattr(Bucket, "objects", {})
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.02)
    monkeypatch.setattr(journal, "REMOTE_SAVE_SECONDS", 0.002)
    return Bucket.objects


def dying_after(count, backend=None):
    backend = backend or Seeded()
    backend.before = lambda _: setattr(backend, "closed", len(backend.requests) > count)
    return backend


def interrupted(rows=40, after=20, **settings):
    with pytest.raises(JobStopped):
        run(write("in.jsonl", numbered(rows)), "out.jsonl", dying_after(after), **settings)
    assert not Path("out.jsonl").exists()
    assert 0 < batch_status("out.jsonl").done < rows


def test_rows_come_in_input_order_and_run_in_the_order_of_their_prefixes():
    status = run(write("in.jsonl", rows := numbered(20)), "out.jsonl", backend := Seeded())
    assert read("out.jsonl") == expected(rows)
    assert backend.prompts == [p for start in (0, 8, 16) for p in sorted(r["prompt"] for r in rows[start : start + 8])]
    assert (status.state, status.done, status.completion_tokens) == ("finished", 20, 160)


def test_a_resume_runs_only_what_is_missing_and_a_finished_job_nothing():
    interrupted()
    before = batch_status("out.jsonl")
    run("in.jsonl", "out.jsonl", backend := Seeded())
    assert (before.state, len(backend.requests)) == ("stopped", 40 - before.done)
    written = os.stat("out.jsonl")
    run("in.jsonl", "out.jsonl", backend := Seeded())
    assert (backend.requests, os.stat("out.jsonl").st_ino) == ([], written.st_ino)
    os.remove("out.jsonl")
    run("in.jsonl", "out.jsonl", backend)
    assert (backend.requests, read("out.jsonl")) == ([], expected(numbered(40)))


def test_on_an_object_store_a_job_survives_death_before_any_one_write(bucket, monkeypatch):
    """A dead run changes nothing more, and leaves its lease behind."""
    monkeypatch.setattr(lease, "_system", itertools.count().__next__)  # each run is on another machine
    monkeypatch.setattr(lease, "SILENT_BEATS", 1)
    write("in.jsonl", rows := numbered(20))
    for lifetime in itertools.count():
        bucket.clear()
        bucket["b/in.jsonl"], changes = Path("in.jsonl").read_bytes(), itertools.count()

        def die(path, lifetime=lifetime, changes=changes):
            if next(changes) >= lifetime:
                raise ConnectionError("gone")

        with monkeypatch.context() as patches, contextlib.suppress(JobStopped):
            patches.setattr(Bucket, "before_change", staticmethod(die))
            run("bucket://b/*.jsonl", "bucket://b/out.jsonl", Seeded(delay=0.001), max_outage=0)
            if next(changes) <= lifetime:
                break
        early = bucket.get("b/out.jsonl")
        run("bucket://b/*.jsonl", "bucket://b/out.jsonl")
        assert [json.loads(line) for line in bucket["b/out.jsonl"].splitlines()] == expected(rows)
        assert early in (None, bucket["b/out.jsonl"])
    assert lifetime > 8


def test_a_short_outage_of_the_storage_is_waited_out(bucket, monkeypatch):
    failures = [TimeoutError(), ConnectionError()]

    def flaky(path):
        if "results-" in path and failures:
            raise failures.pop()

    monkeypatch.setattr(Bucket, "before_change", staticmethod(flaky))
    assert run(write("in.jsonl", numbered(20)), "bucket://b/out.parquet").state == "finished"
    assert pq.read_table("b/out.parquet", filesystem=Bucket()).to_pylist() == expected(numbered(20))
    assert failures == []


@pytest.mark.parametrize("room", range(2, 9))
def test_a_full_disk_stops_the_job_and_loses_nothing(room, monkeypatch):
    syncs, real = itertools.count(), os.fsync

    def fsync(descriptor):
        if os.path.isfile(f"/proc/self/fd/{descriptor}") and next(syncs) >= room:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(descriptor)

    with monkeypatch.context() as patches:
        patches.setattr(os, "fsync", fsync)
        with pytest.raises(JobStopped, match="No space left on device; make room"):
            run(write("in.jsonl", numbered(32)), "out.jsonl")
    assert not os.path.exists("out.jsonl") or read("out.jsonl") == expected(numbered(32))
    run("in.jsonl", "out.jsonl")
    assert read("out.jsonl") == expected(numbered(32))


def test_saved_results_that_were_damaged_run_again():
    run(write("in.jsonl", numbered(24)), "out.jsonl")
    os.remove("out.jsonl")
    first, second, _ = sorted(Path("out.jsonl.progress").glob("results-*/*"))
    first.write_bytes(first.read_bytes()[:-3])
    second.unlink()
    run("in.jsonl", "out.jsonl", backend := Seeded())
    assert (len(backend.requests), read("out.jsonl")) == (16, expected(numbered(24)))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"max_tokens": 4}, "max_tokens was unset, and is 4"),
        ({"seed": 1}, "seed was unset, and is 1"),
        ({"template": "Q: {prompt}"}, "template was unset"),
        ({"shard": "1/2"}, "shard was unset.*its own output"),
        ({"limit": 30}, "limit was unset"),
    ],
)
def test_a_resume_with_other_settings_is_refused(settings, named):
    interrupted()
    with pytest.raises(JobChanged, match=named):
        run("in.jsonl", "out.jsonl", **settings)


def test_a_resume_with_other_input_is_refused_and_one_with_the_same_rows_is_not():
    interrupted()
    original = Path("in.jsonl").read_text()
    for changed, named in (
        (original.replace("is a", "is A", 1), "content of the input in.jsonl"),
        (original * 2, "dup"),
    ):
        Path("in.jsonl").write_text(changed)
        with pytest.raises(ConfigError, match=named):
            run("in.jsonl", "out.jsonl")
    with pytest.raises(JobChanged, match=r"in\.jsonl had 40 rows, and has 41"):
        run(write("in.jsonl", numbered(41)), "out.jsonl")
    os.mkdir("moved")
    Path("moved/in.jsonl").write_text(original, newline="\r\n")
    run("moved/in.jsonl", "out.jsonl")
    assert read("out.jsonl") == expected(numbered(40))


def test_an_input_that_changes_under_a_running_job_gives_no_row():
    rows, backend = [row | {"pad": "x" * 3000} for row in numbered(80)], Seeded()
    original = write(Path("in.jsonl"), rows).read_bytes()

    def edit(_):
        with open("in.jsonl", "r+b") as file:
            file.write(original.replace(b"is a", b"IS A"))

    backend.before = edit
    with pytest.raises(JobChanged, match="changed while the job ran"):
        run("in.jsonl", "out.jsonl", backend)
    assert not any("IS A" in prompt for prompt in backend.prompts)


def test_another_fingerprint_needs_a_flag_and_is_recorded():
    interrupted()
    done = batch_status("out.jsonl").done
    with pytest.raises(JobChanged, match="dtype was 'float32', and is 'bfloat16'"):
        run("in.jsonl", "out.jsonl", on("beef", dtype="bfloat16"))
    run("in.jsonl", "out.jsonl", on("beef"), allow_new_fingerprint=True)
    recorded = [(each["fingerprint"], each["rows_before"]) for each in batch_status("out.jsonl").fingerprints]
    assert recorded == [("f00d", 0), ("beef", done)]


def test_an_engine_that_is_replaced_under_a_running_job_stops_it():
    backend = Seeded()
    backend.before = lambda _: len(backend.requests) > 20 and setattr(backend, "model_info", on("beef").model_info)
    with pytest.raises(JobChanged, match="another fingerprint, beef"):
        run(write("in.jsonl", numbered(40)), "out.jsonl", backend)


def test_overwrite_replaces_only_what_is_not_this_job():
    Path("out.jsonl").write_text("precious")
    with pytest.raises(JobChanged, match="--overwrite"):
        run(write("in.jsonl", numbered(9)), "out.jsonl")
    assert Path("out.jsonl").read_text() == "precious"
    for seed, computed in ((5, 9), (0, 9), (0, 0)):
        run("in.jsonl", "out.jsonl", backend := Seeded(), seed=seed, overwrite=True)
        assert len(backend.requests) == computed
    assert read("out.jsonl") == expected(numbered(9))
    assert len(list(Path("out.jsonl.progress").glob("results-*"))) == 1


def test_retry_failed_runs_only_the_error_rows():
    def fail(prompt):
        if prompt.startswith("5"):
            raise GenerationFailed("no finite logit")

    backend, rows = Seeded(), numbered(40)
    backend.before, failing = fail, sorted(row["prompt"] for row in rows if row["prompt"].startswith("5"))
    assert run(write("in.jsonl", rows), "out.jsonl", backend).errors == len(failing) > 2
    assert run("in.jsonl", "out.jsonl").errors == len(failing)
    backend = Seeded()
    assert run("in.jsonl", "out.jsonl", backend, retry_failed=True, max_error_rate=0).errors == 0
    assert (sorted(backend.prompts), read("out.jsonl")) == (failing, expected(rows))


def test_too_many_errors_abort_the_job_but_a_few_that_finish_first_do_not():
    rows = [{"prompt": "" if index % 4 == 0 else "fine"} for index in range(400)]
    with pytest.raises(TooManyErrors, match=r"over max_error_rate=0\.2; the first is in\.jsonl, line 1"):
        run(write("in.jsonl", rows), "out.jsonl", backend := Seeded(delay=0.002), max_error_rate=0.2)
    assert len(backend.requests) < 150
    assert run("in.jsonl", "out.jsonl", max_error_rate=0.25).errors == 100


def test_a_second_run_is_refused_while_the_first_lives(monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.05)
    monkeypatch.setattr(lease, "SILENT_BEATS", 200)
    go, backend = threading.Event(), Seeded()

    async def slowly(text, tokenize=backend.tokenize):
        while not go.is_set():
            await asyncio.sleep(0.01)
        return await tokenize(text)

    backend.tokenize = slowly
    write("in.jsonl", numbered(20))
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(run, "in.jsonl", "out.jsonl", backend) for _ in range(2)]
        try:
            wait_until(lambda: any(each.done() for each in runs) and os.path.exists("out.jsonl.progress/job.json"))
            assert batch_status("out.jsonl").state == "running"
        finally:
            go.set()
    assert {type(each.exception()) for each in runs} == {JobBusy, type(None)}
    assert read("out.jsonl") == expected(numbered(20))


def test_two_runs_that_both_hold_the_lease_still_write_each_row_once(monkeypatch):
    monkeypatch.setattr(lease, "hold", lambda _: contextlib.nullcontext())
    monkeypatch.setattr("jaxserve.batch.progress.Progress.tidy", lambda _: None)
    monkeypatch.setattr(journal, "SAVE_SECONDS", 0.002)
    interrupted(200)
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(run, "in.jsonl", "out.jsonl", Seeded(delay=delay)) for delay in (0.001, 0.002)]
    assert all(each.exception() is None or isinstance(each.exception(), JobStopped) for each in runs)
    run("in.jsonl", "out.jsonl")
    assert read("out.jsonl") == expected(numbered(200))


@pytest.mark.parametrize("ending", ["jsonl", "jsonl.zst", "parquet"])
def test_three_shards_merge_into_the_clean_runs_output(ending, monkeypatch):
    monkeypatch.setattr("jaxserve.batch.merge.ROWS_AT_ONCE", 15)
    monkeypatch.setattr("jaxserve.batch.tables.GROUP_ROWS", 8)
    write("in.jsonl", [{"prompt": row["prompt"], "k": row["k"]} for row in numbered(50)])
    run("in.jsonl", f"clean.{ending}")
    for index in (2, 0):
        run("in.jsonl", f"part-{2 - index}.{ending}", shard=f"{index}/3")
    with pytest.raises(ConfigError, match="1 of 3 shards are missing or unfinished: 1/3"):
        merge_batches("part-*", f"merged.{ending}")
    run("in.jsonl", f"part-1.{ending}", shard="1/3", seed=1)
    with pytest.raises(JobChanged, match="not shards of one job"):
        merge_batches("part-*", f"merged.{ending}")
    run("in.jsonl", f"part-1.{ending}", shard="1/3", overwrite=True)
    assert merge_batches("part-*", f"merged.{ending}").rows == 50
    content = pq.read_table if ending == "parquet" else lambda name: pa.input_stream(name).read()
    assert content(f"merged.{ending}") == content(f"clean.{ending}")


def test_progress_of_format_1_resumes(monkeypatch):
    monkeypatch.setattr("jaxserve.batch.reading.source.BLOCK_ROWS", 1024)
    shutil.copytree(SAMPLE / "job", ".", dirs_exist_ok=True)
    for name in ("csv", "jsonl", "parquet"):
        assert batch_status(f"{name}.jsonl").done == 2
        run(f"in.{name}", f"{name}.jsonl", backend := Seeded(), max_tokens=8)
        assert len(backend.requests) == 2  # the trial, and the last row
        assert [row["text"] for row in read(f"{name}.jsonl")] == [row["text"] for row in expected(numbered(3))]


def test_progress_of_a_later_format_is_left_alone():
    interrupted()
    manifest = Path("out.jsonl.progress/job.json")
    manifest.write_text(manifest.read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(ConfigError, match="progress format 2, and this jaxserve reads 1"):
        run("in.jsonl", "out.jsonl", overwrite=True)


@pytest.mark.parametrize("kills", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_kill_9_at_random_moments_changes_nothing(kills, spawn, here):
    rows, moments = numbered(500 * kills), random.Random(kills)
    command = ("batch", 0.01, write(here / "in.jsonl", rows), here / "out.jsonl")
    for _ in range(kills):
        process = spawn(*command, module="tests.batch.jobs")
        wait_until(lambda process=process: psutil.Process(process.pid).children() or process.poll() is not None)
        time.sleep(moments.uniform(0, 1.2))
        engines = psutil.Process(process.pid).children()
        process.kill()
        assert process.finish() == -9  # which waits for all that hold its output open
        assert engines
    assert spawn(*command, module="tests.batch.jobs").finish() == 0
    assert read("out.jsonl") == expected(rows)
