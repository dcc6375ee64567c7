"""/v1/files and /v1/batches, driven by the `openai` package."""

import contextlib
import functools
import json
import shutil
import time
from pathlib import Path

import httpx
import openai
import pytest

from jaxserve.batch import journal
from jaxserve.batch.service import routes, runs
from jaxserve.batch.storage import Place
from jaxserve.protocol.limits import BACKGROUND
from tests.api.serving import serving
from tests.batch.buckets import Bucket
from tests.batch.jobs import Seeded, answer, on
from tests.scripted import INFO, wait_until

pytestmark = pytest.mark.usefixtures("here", "small_blocks")
URL = "/v1/completions"


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(runs, "WATCH_SECONDS", 0.02)
    monkeypatch.setattr(journal, "SAVE_SECONDS", 0.02)
    monkeypatch.setattr(Bucket, "objects", {})


@contextlib.contextmanager
def client_of(backend, folder="data", quota=10**6, **settings):
    service = functools.partial(routes.Batches, Place.at(folder), quota)
    with serving(backend, services=[service], **settings) as server, server.openai() as client:
        yield client


def lines(count, **body):
    bodies = ({"model": INFO.model, "prompt": f"p{index}", "seed": index} | body for index in range(count))
    rows = ({"custom_id": f"c{index}", "method": "POST", "url": URL, "body": each} for index, each in enumerate(bodies))
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def start(client, data, **options):
    file = client.files.create(file=("näme.jsonl", data), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=URL, completion_window="24h", **options)


def ended(client, batch_id):
    wait_until(lambda: client.batches.retrieve(batch_id).status in runs.ENDS)
    return openai.types.Batch.model_validate(client.batches.retrieve(batch_id).to_dict())


def results(client, file_id):
    return [json.loads(line) for line in client.files.content(file_id).text.splitlines()]


def texts(client, batch):
    return [
        (r["custom_id"], r["response"]["body"]["choices"][0]["text"]) for r in results(client, batch.output_file_id)
    ]


def right(count):
    return [(f"c{index}", answer(index, f"p{index}")) for index in range(count)]


@pytest.mark.parametrize("folder", ["data", "bucket://b/data"])
def test_the_openai_package_drives_a_batch_through(folder):
    others = [
        {"custom_id": "url", "url": "/v1/embeddings", "body": {}},
        {"custom_id": "m", "url": URL, "body": {"model": "x"}},
    ]
    data = lines(20) + b"not json\n" + "\n".join(map(json.dumps, others)).encode()
    with client_of(backend := Seeded(), folder) as client:
        created = start(client, data, metadata={"team": "a"})
        batch = ended(client, created.id)
        assert (created.status, batch.status, batch.metadata, batch.model) == (
            "validating",
            "completed",
            {"team": "a"},
            INFO.model,
        )
        assert batch.request_counts.to_dict() == {"total": 23, "completed": 20, "failed": 3}
        assert (texts(client, batch), batch.usage.output_tokens) == (right(20), 160)
        causes = [
            "line 21: the row is not valid JSON",
            "line 22: url must be /v1/completions",
            "line 23: a batch has one model",
        ]
        for result, cause in zip(results(client, batch.error_file_id), causes, strict=True):
            assert cause in result["error"]["message"]
        assert {request.priority for request in backend.requests} == {BACKGROUND}

        given = client.files.retrieve(batch.input_file_id)
        assert (given.filename, given.bytes, client.files.content(given.id).content) == ("näme.jsonl", len(data), data)
        assert {file.id for file in client.files.list(limit=1)} == {given.id, batch.output_file_id, batch.error_file_id}
        assert [file.id for file in client.files.list(purpose="batch")] == [given.id]
        second = start(client, lines(1))
        assert [each.id for each in client.batches.list(limit=1)] == [second.id, batch.id]
        assert ended(client, second.id).error_file_id is None
        assert client.files.delete(given.id).deleted
        with pytest.raises(openai.NotFoundError):
            client.files.content(given.id)
        wait_until(lambda: not any((Place.at(folder) / name).names() for name in ("open", "jobs")))


def test_a_batch_resumes_after_a_restart_but_not_on_a_server_without_its_model():
    with client_of(first := Seeded(delay=0.02)) as client:
        batch = start(client, lines(200))
        wait_until(lambda: client.batches.retrieve(batch.id).request_counts.completed > 10)
    with client_of(other := on("beef", model="other")) as client:
        time.sleep(0.1)
        assert (client.batches.retrieve(batch.id).status, other.requests) == ("in_progress", [])
    with client_of(second := Seeded()) as client:
        assert texts(client, ended(client, batch.id)) == right(200)
    assert 0 < len(second.requests) <= 200 - len(first.requests) + 2 * INFO.max_num_seqs


@pytest.mark.parametrize("ending", ["cancelled", "expired"])
def test_a_batch_that_ends_early_keeps_its_results_and_names_the_rest(ending, monkeypatch):
    with client_of(Seeded(delay=0.02)) as client:
        batch = start(client, lines(400))
        wait_until(lambda: client.batches.retrieve(batch.id).request_counts.completed > 0)
        with pytest.raises(openai.ConflictError, match="still reads this file"):
            client.files.delete(batch.input_file_id)
        if ending == "cancelled":
            assert client.batches.cancel(batch.id).status == "cancelling"
        else:
            monkeypatch.setattr(runs, "time", type("Later", (), {"time": lambda: time.time() + 86401}))
        batch = ended(client, batch.id)
        done, rest = texts(client, batch), results(client, batch.error_file_id)
    assert (batch.status, {each["error"]["code"] for each in rest}) == (ending, {f"batch_{ending}"})
    assert set(done) < set(right(400))
    assert len({name for name, _ in done} | {each["custom_id"] for each in rest}) == len(done) + len(rest) == 400


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (lines(2) * 2, "duplicate custom_id 'c0'"),
        (lines(2, model="gpt-4o"), "is not served"),
        (b"", "no rows"),
        (b"a,b", "no row can"),
    ],
)
def test_a_file_that_cannot_run_fails_its_batch(data, cause):
    with client_of(Seeded()) as client:
        batch = ended(client, start(client, data).id)
    assert batch.status == "failed"
    assert cause in batch.errors.data[0].message


def test_bad_calls_are_refused_and_leave_nothing(monkeypatch):
    monkeypatch.setattr(routes, "MAX_FILE_BYTES", 3000)
    with client_of(Seeded(), quota=4000, api_key="none") as client:
        url, key = str(client.base_url), {"authorization": "Bearer none"}
        kept = client.files.create(file=b"x" * 2000, purpose="user_data")
        for data, purpose, cause in (
            (b"x" * 3001, "batch", "split it"),
            (b"x" * 2100, "batch", "delete some"),
            (b"", "fun", "purpose"),
        ):
            with pytest.raises(openai.APIStatusError, match=cause):
                client.files.create(file=data, purpose=purpose)
        for file_id, endpoint, cause in (
            (kept.id, URL, "purpose is not batch"),
            ("../x", URL, "no file"),
            (kept.id, "/x", "endpoint"),
        ):
            with pytest.raises(openai.APIStatusError, match=cause):
                client.batches.create(input_file_id=file_id, endpoint=endpoint, completion_window="24h")
        with httpx.Client(base_url=url, trust_env=False) as plain:
            form = key | {"content-type": "multipart/form-data; boundary=b"}
            part = b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n'
            for content, cause in (
                (part + b"cut", "cut short"),
                (b"--b\r\n\0: x\r\n", "malformed"),
                (iter([part, b"x" * 4000]), "split it"),
            ):
                assert cause in plain.post("files", content=content, headers=form).text
            assert "multipart" in plain.post("files", json={}, headers=key).text
            assert {plain.get(path).status_code for path in ("files", f"files/{kept.id}/content", "batches")} == {401}
    assert [path.name for path in Path("data").rglob("*") if path.is_file()] in (
        [kept.id, f"{kept.id}.json"],
        [f"{kept.id}.json", kept.id],
    )


def test_a_file_expires(monkeypatch):
    with client_of(Seeded()) as client:
        file = client.files.create(file=b"x", purpose="batch", expires_after={"anchor": "created_at", "seconds": 3600})
        assert client.files.retrieve(file.id).expires_at == file.created_at + 3600
        monkeypatch.setattr(
            "jaxserve.batch.service.store.time", type("Later", (), {"time": lambda: time.time() + 3601})
        )
        assert list(client.files.list()) == []
    assert list(Path("data/contents").iterdir()) == []


def test_a_store_of_format_1_opens_and_its_batch_goes_on(monkeypatch):
    monkeypatch.setattr(runs, "time", type("Then", (), {"time": lambda: 0}))
    shutil.copytree(Path(__file__).parent / "version-1/data", "data")
    with client_of(backend := Seeded()) as client:
        (batch,) = client.batches.list()
        assert texts(client, ended(client, batch.id)) == right(3)
    assert backend.prompts == ["p2"]


def test_serve_resumes_a_batch_after_kill_9(spawn, here):
    (here / "hold").touch()
    first = spawn("serve", here, "--data-dir", here / "data").ready()
    options = {"api_key": "none", "http_client": openai.DefaultHttpxClient(trust_env=False)}
    with openai.OpenAI(base_url=f"{first.url}/v1", **options) as client:
        batch = start(client, lines(3, max_tokens=2) + lines(4).splitlines()[3])  # the last is held
        wait_until(lambda: list(here.glob("data/jobs/*/results-*/*")))
        first.kill()
        first.finish()
        (here / "hold").unlink()
        client.base_url = f"{spawn('serve', here, '--data-dir', here / 'data').ready().url}/v1"
        assert texts(client, ended(client, batch.id)) == [
            ("c0", "de"),
            ("c1", "de"),
            ("c2", "de"),
            ("c3", "defghijklmnopqrs"),
        ]
