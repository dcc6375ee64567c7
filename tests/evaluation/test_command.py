"""`jaxserve eval`, on a model in its process and on a server's two ports."""

import base64
import contextlib
import http.server
import json
import math
import threading
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.api.serving import serving
from tests.evaluation.models import Words, trusted, worse
from tests.scripted import INFO

SUITE, STORED = (Path(__file__).with_name(name) for name in ("sample.jsonl", "report-v1.json"))


@pytest.fixture(scope="module")
def server():
    with serving(Words(model="first", cost=9), trusted(), api_key="key") as running:
        yield running


@pytest.fixture
def locally(jaxserve, monkeypatch):
    def run(backend, *flags, suite=SUITE):
        monkeypatch.setattr("jaxserve.cli.local.load", lambda *_: backend)
        return jaxserve("eval", "a/model", suite, *flags)

    return run


@contextlib.contextmanager
def stand_in(replies):
    """Answers a path with its (status, body), or else with that of "*". Gives its URL and what it has received."""
    received = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            received.append((self.command, self.path, self.rfile.read(int(self.headers["content-length"] or 0))))
            status, body = replies.get(self.path, replies["*"])
            self.send_response_only(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        do_GET = do_POST = do_PUT = answer

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{listener.server_port}", received
        finally:
            listener.shutdown()


def samples(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def value(found, name, **labels):
    (one,) = [s.value for s in found if s.name == f"jaxserve:eval_{name}" and labels.items() <= s.labels.items()]
    return one


def test_a_first_run_makes_the_baseline_that_fails_a_worse_model(locally, tmp_path):
    baseline = tmp_path / "baseline.json"
    assert locally(backend := trusted(), "--output", baseline).status == 0
    assert backend.closed
    same, bad = locally(trusted(), "--baseline", baseline), locally(worse(), "--baseline", baseline)
    assert (same.status, same.out.splitlines()[-1]) == (0, "no regression")
    assert (bad.status, bad.out.splitlines()[-1]) == (3, "2 regressions")
    rows = [" ".join(line.split()) for line in bad.out.splitlines()]
    assert "prose perplexity 1 3.4903 2.7183 +28.40% 1% REGRESSED" in rows
    assert "now wrong: sample.jsonl, line 2 (france, facts/exact_match): ' Paris.' -> ' Lyon'" in rows
    assert locally(worse(), "--baseline", baseline, "--tolerance", "0.3", "--tolerance", "facts/*=0.5").status == 0


@pytest.mark.parametrize("port", ["address", "url"])
def test_both_ports_of_a_server_give_the_local_scores(jaxserve, server, port):
    where = ["--server", getattr(server, port), "--json"]
    status, out, _ = jaxserve("eval", INFO.model, SUITE, *where, "--api-key", "key")
    ours, stored = json.loads(out), json.loads(STORED.read_text())
    assert (status, ours["examples"], ours["fingerprints"]) == (0, stored["examples"], ["f00d"])
    assert json.loads(jaxserve("eval", SUITE, *where, "--api-key", "key").out)["model"] == "first"
    for flags, cause in (([], "API key"), (["--api-key", "key", "--dtype", "float32"], "leave out --dtype")):
        status, _, err = jaxserve("eval", SUITE, *where, *flags)
        assert (status, cause in err) == (1, True), err


@pytest.mark.parametrize(
    ("reply", "message"), [((404, {}), "has no /tokenize"), ((200, []), "not in the form"), ((500, "oh"), "HTTP 500")]
)
def test_an_endpoint_that_cannot_be_evaluated_says_why(jaxserve, reply, message):
    with stand_in({"/v1/models": (200, {"data": [{"id": "m"}]}), "*": reply}) as (url, _):
        status, _, err = jaxserve("eval", SUITE, "--server", url.replace("//", "//me:secret@") + "/v1")
    assert (status, message in err, "secret" in err) == (1, True, False), err


def test_mistakes_are_found_before_a_model_loads(jaxserve, suite, tmp_path):
    own = suite({"text": "a b"})
    (link := tmp_path / "link.json").symlink_to(own)
    for arguments, expected, message in [
        ([suite("{", name="bad.jsonl")], 1, "bad.jsonl, line"),
        ([own, "--baseline", STORED], 4, "of another suite"),
        ([own, "--baseline", tmp_path / "none.json"], 1, "does not exist; make it with --output"),
        ([own, "--tolerance", "0.1"], 1, "needs a baseline"),
        ([own, "--output", link], 1, "is both the suite and --output"),
        ([SUITE, "--baseline", STORED, "--output", STORED], 1, "is both --baseline and --output"),
        ([own, "--prometheus", tmp_path], 1, "is a folder"),
        ([own, "--output", own / "report.json"], 1, "not a folder that can be written to"),
        ([own, "--pushgateway", "9091"], 1, "expected a URL"),
        ([], 1, "expected MODEL and SUITE"),
    ]:
        status, _, err = jaxserve("eval", "a/model", *arguments)
        assert (status, message in err) == (expected, True), err


def test_a_regression_is_exported_and_the_old_file_is_replaced_whole(locally, tmp_path):
    (path := tmp_path / "eval.prom").write_text("old")
    with path.open() as reader:
        result = locally(worse(), "--baseline", STORED, "--prometheus", path, "--json")
        assert reader.read() == "old"
    assert (result.status, json.loads(result.out)["regressed"], list(tmp_path.iterdir())) == (3, True, [path])
    found = samples(path.read_text())
    assert value(found, "perplexity", task="prose", suite="sample.jsonl") == pytest.approx(math.exp(5 / 4))
    assert value(found, "baseline", task="facts") == 1
    assert [value(found, "regressed", metric=metric) for metric in ("exact_match", "accuracy")] == [1, 0]
    assert [value(found, "flipped_examples", task="facts", to=to) for to in ("wrong", "right")] == [1, 0]
    assert value(found, "regressions") == 2


def test_any_name_survives_as_a_label(locally, suite, tmp_path):
    task = 'a "b"\\n\n} 1 é'
    locally(trusted(), "--prometheus", tmp_path / "eval.prom", suite=suite({"task": task, "text": "a b"}))
    found = samples((tmp_path / "eval.prom").read_text(encoding="utf-8"))
    assert value(found, "examples", task=task, model_name=INFO.model) == 1


def test_metrics_are_pushed_to_a_group_of_the_model_and_suite(locally):
    with stand_in({"*": (200, ""), "/metrics/job/mine": (400, "no")}) as (url, received):
        assert locally(trusted(), "--pushgateway", url).status == 0
        failed = locally(trusted(), "--pushgateway", f"{url}/metrics/job/mine")
        assert (failed.status, "HTTP 400" in failed.err) == (1, True)
        assert locally(worse(), "--pushgateway", f"{url}/metrics/job/mine", "--baseline", STORED).status == 3
    method, path, body = received[0]
    model, name = (base64.urlsafe_b64encode(text.encode()).decode() for text in (INFO.model, "sample.jsonl"))
    assert (method, path) == ("PUT", f"/metrics/job/jaxserve_eval/model_name@base64/{model}/suite@base64/{name}")
    assert value(samples(body.decode()), "accuracy", task="sense") == 0.5
