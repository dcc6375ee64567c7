"""A row that kills the engine is an error row, and an outage never is."""

import functools
import itertools
import os
import signal
import time
from pathlib import Path

import pytest

from jaxserve import Client, batch_status, jobs, run_batch
from jaxserve.batch import pump
from jaxserve.batch.errors import JobChanged, JobStopped
from jaxserve.protocol import Overloaded, Unauthenticated, Unavailable
from jaxserve.protocol.limits import BACKGROUND
from tests.api.serving import serving
from tests.batch.buckets import Bucket, Upload
from tests.batch.jobs import Seeded, expected, load, numbered, read, run, write
from tests.scripted import wait_until

pytestmark = pytest.mark.usefixtures("here")


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(pump, "FIRST_WAIT", 0.002)
    monkeypatch.setattr(pump, "LONGEST_WAIT", 0.02)


def with_poison(word):
    rows = numbered(30)
    rows[11]["prompt"] = word
    return write("in.jsonl", rows)


def assert_only_the_poison_failed():
    rows, right = read("out.jsonl"), expected(numbered(30))
    assert rows.pop(11)["error"] == "in.jsonl, line 12: the row brought the engine down 3 times when it ran alone"
    assert rows == right[:11] + right[12:]


def run_remote(backend, **settings):
    with serving(backend) as server, Client(server.address) as client:
        return run_batch(client, "in.jsonl", "out.jsonl", **settings)


@pytest.mark.parametrize("word", ["SEGV", "DIE"])
@pytest.mark.slow
def test_a_row_that_keeps_killing_the_engines_process_becomes_an_error_row(word):
    jobs.run(functools.partial(load, {"model": 0.01}), with_poison(word), "out.jsonl", {"max_outage": 0})
    assert_only_the_poison_failed()


def test_strikes_outlast_a_run_whose_engine_cannot_be_restarted():
    with_poison("DIE")
    for _ in range(5):
        with pytest.raises(JobStopped, match="the engine died"):
            run("in.jsonl", "out.jsonl")
    run("in.jsonl", "out.jsonl")
    assert_only_the_poison_failed()


def test_a_row_that_keeps_killing_a_server_becomes_an_error_row():
    backend, back_at = Seeded(delay=0.002), [0.0]

    def crash(prompt):
        if prompt == "POISON":
            back_at[0] = time.monotonic() + 0.03
        if time.monotonic() < back_at[0]:
            raise Unavailable("restarting")

    backend.before = crash
    with_poison("POISON")
    run_remote(backend)
    assert_only_the_poison_failed()


def test_a_server_that_goes_down_by_itself_gets_no_row_blamed():
    """It answers a few requests after each start, and is never up for as long as a real row takes."""
    backend, probes = Seeded(delay=0.001), itertools.count()

    def flap(prompt):
        if "number" in prompt or next(probes) % 2:
            raise Unavailable("down again")

    backend.before = flap
    write("in.jsonl", numbered(2))
    with pytest.raises(JobStopped, match="down again"):
        run_remote(backend, max_outage=0.4)
    assert len([prompt for prompt in backend.prompts if "number" in prompt]) > 12
    assert batch_status("out.jsonl").done == 0


@pytest.mark.parametrize("error", [Unavailable("gone"), Overloaded("full", 0.01), Unauthenticated("rotated")])
def test_a_long_outage_stops_the_job_with_no_error_row(error):
    def fail(_):
        if len(backend.requests) > 20:
            raise error

    backend = Seeded()
    backend.before = fail
    write("in.jsonl", numbered(60))
    with pytest.raises(JobStopped, match=str(error)):
        run_remote(backend, max_outage=0.2)
    status = batch_status("out.jsonl")
    assert (status.errors, 0 < status.done <= 20) == (0, True)
    run_remote(Seeded())
    assert read("out.jsonl") == expected(numbered(60))


def test_short_outages_are_waited_out_at_background_priority():
    def fail(_):
        if len(backend.requests) % 25 > 19:
            raise Unavailable("gone") if len(backend.requests) % 2 else Overloaded("full", 0.001)

    backend = Seeded()
    backend.before = fail
    write("in.jsonl", numbered(60))
    run_remote(backend)
    assert read("out.jsonl") == expected(numbered(60))
    assert {request.priority for request in backend.requests if len(request.prompt_token_ids) > 1} == {BACKGROUND}


def test_an_engine_that_no_row_survives_stops_the_job(monkeypatch):
    def fail(prompt):
        if "number" in prompt:
            raise Unavailable("broken")

    monkeypatch.setattr(pump, "CONTROL_FACTOR", 0)
    monkeypatch.setattr(pump, "MAX_BLAMED_IN_A_ROW", 3)
    backend = Seeded()
    backend.before = fail
    write("in.jsonl", numbered(30))
    with pytest.raises(JobStopped, match="the fault is its own"):
        run_remote(backend)
    assert batch_status("out.jsonl").errors == 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_what_has_finished(number, spawn, here):
    process = spawn(
        "batch", 0.02, write(here / "in.jsonl", numbered(5000)), here / "out.jsonl", module="tests.batch.jobs"
    )
    wait_until(lambda: list(Path("out.jsonl.progress").glob("results-*/*")))
    process.send_signal(number)
    assert process.finish() == 128 + number
    assert "the same command resumes the job" in process.seen
    assert batch_status("out.jsonl").state == "stopped"
    assert os.listdir("out.jsonl.progress/runs") == ["tmp"]


@pytest.mark.parametrize("count", [5, 30])
def test_a_server_that_answers_only_the_probe_gets_no_row_blamed(count):
    def fail(prompt):
        if "number" in prompt:
            raise Unavailable("out of memory")

    backend = Seeded()
    backend.before = fail
    write("in.jsonl", numbered(count))
    with pytest.raises(JobStopped, match="its own"):
        run_remote(backend)
    backend.before = lambda _: None
    assert (run_remote(backend).errors, read("out.jsonl")) == (0, expected(numbered(count)))


@pytest.mark.parametrize("failing", [2, 3, 4])
def test_a_store_that_fails_a_read_is_tried_again(failing, monkeypatch):
    reads, fetch = itertools.count(1), Upload._fetch_range

    def flaky(self, start, end):
        if next(reads) == failing:
            raise ConnectionResetError
        return fetch(self, start, end)

    monkeypatch.setattr(Bucket, "objects", {"b/in.jsonl": write(Path("in.jsonl"), numbered(3)).read_bytes()})
    monkeypatch.setattr(Upload, "_fetch_range", flaky)
    run("bucket://b/in.jsonl", "out.jsonl")
    assert (read("out.jsonl"), next(reads) > failing) == (expected(numbered(3)), True)


def test_a_dry_run_refuses_what_the_run_would():
    run(write("in.jsonl", numbered(2)), "out.jsonl")
    with pytest.raises(JobChanged, match="seed"):
        run("in.jsonl", "out.jsonl", seed=5, dry_run=True)
