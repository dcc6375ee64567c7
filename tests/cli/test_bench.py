import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from jaxserve.cli import load
from jaxserve.cli.load import Trace, Workload
from jaxserve.protocol import GenerationFailed, JaxserveError

SMALL = Workload(requests=6, input_len=(2, 9), output_len=(3, 8), shared_prefix=4, concurrency=2, token_range=(0, 255))


class Completions(BaseHTTPRequestHandler):
    """An OpenAI-style server that sends two tokens a chunk, then an empty closing chunk, then its usage."""

    def do_GET(self):
        self.reply(200, json.dumps({"data": [{"id": "listed"}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.calls.append((self.path, self.headers["authorization"], body))
        count = min(body["max_tokens"], self.server.most)
        usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": count}
        chunks = [{"choices": [{"text": "a\u2028b"}]}] * -(-count // 2) + [
            {"choices": [{"text": "", "finish_reason": "length"}]},
            {"choices": [], "usage": usage | {"prompt_tokens_details": {"cached_tokens": 1}}},
        ]
        lines = [f"data: {json.dumps(chunk, ensure_ascii=False)}" for chunk in chunks]
        self.reply(*self.server.instead or (200, "\r\n\r\n".join([": comment", *lines, "data: [DONE]", ""])))

    def reply(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def openai():
    with ThreadingHTTPServer(("127.0.0.1", 0), Completions) as server:
        server.calls, server.most, server.instead = [], 1000, None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_both_kinds_of_server_get_the_same_requests_and_are_counted_alike(address, backend, openai):
    backend.delay = 0.002
    reports = load.run(address, SMALL), load.run(openai.url + "/v1/", SMALL, api_key="key")
    ours = sorted((list(request.prompt_token_ids), request.sampling.max_tokens) for request in backend.requests[1:])
    assert ours == sorted((body["prompt"], body["max_tokens"]) for *_, body in openai.calls[1:])
    assert len({tuple(prompt[:4]) for prompt, _ in ours}) == 1
    assert {(r.sampling.temperature, r.sampling.ignore_eos, r.stream) for r in backend.requests} == {(0, True, True)}
    assert {(path, key, b["model"], b["temperature"], b["ignore_eos"]) for path, key, b in openai.calls} == {
        ("/v1/completions", "Bearer key", "listed", 0, True)
    }
    totals = 6, {}, sum(len(prompt) for prompt, _ in ours), sum(count for _, count in ours)
    assert [(r.completed, r.errors, r.prompt_tokens, r.output_tokens) for r in reports] == [totals] * 2
    assert (backend.peak, reports[1].cached_tokens) == (2, 6)


def test_a_short_reply_counts_in_no_figure(openai):
    openai.most = 2
    report = load.run(openai.url, SMALL)
    assert (report.completed, report.output_tokens, report.ttft_ms, sum(report.errors.values())) == (0, 0, {}, 6)


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((401, "wrong key"), "HTTP 401: wrong key"),
        ((200, "<html>"), "ended without usage"),
        ((200, "data: {\n"), "not in OpenAI's form"),
        ((200, 'data: {"error": "out of memory"}\n'), "out of memory"),
    ],
)
def test_a_server_that_cannot_be_measured_is_named(openai, reply, cause):
    openai.instead = reply
    with pytest.raises(JaxserveError, match=cause):
        load.run(openai.url, SMALL)


def test_figures_follow_from_the_arrival_times():
    traces = [Trace(1.0, [1.5, 1.75, 2.5], 10, 5, 4), Trace(0.0, [9.0], 99, 99, error="lost")]
    report = load.summarize(traces, 2.0, 0.0)
    assert (report.errors, report.output_tokens_per_second, report.prompt_tokens_per_second) == ({"lost": 1}, 2.5, 5)
    assert (report.ttft_ms["p50"], report.tpot_ms["p50"], report.latency_ms["p50"]) == (500, 250, 1500)
    assert (report.itl_ms["mean"], report.itl_ms["max"]) == (500, 750)


def test_percentiles_are_numpys():
    values = np.random.default_rng(0).exponential(size=37)
    expected = [values.mean(), *np.percentile(values, [50, 90, 99, 100])]
    assert list(load.spread(list(values)).values()) == pytest.approx(expected)


def test_arrivals_have_the_rate_that_was_asked_for():
    jobs = Workload(requests=2000, input_len=(1, 1), request_rate=50).jobs()
    gaps = np.diff([job.arrival for job in jobs])
    assert (gaps.mean(), gaps.std()) == pytest.approx((0.02, 0.02), rel=0.1)


def test_the_command_prints_a_table_or_json_and_fits_a_small_vocabulary(jaxserve, address):
    command = "bench", "--server", address, "--num-prompts", 3, "--input-len", 5, "--output-len", "4-4"
    status, out, _ = jaxserve(*command)
    assert (status, "output: 12 tokens" in out, "p99" in out, "time to first token" in out) == (0, True, True, True)
    figures = json.loads(jaxserve(*command, "--json", "--request-rate", 1000).out)
    assert (figures["prompt_tokens"], figures["workload"]["token_range"]) == (15, [0, 299])


def test_failed_requests_fail_the_command(jaxserve, address, backend):
    backend.fail_at = 3, GenerationFailed("no finite logit")
    status, _, err = jaxserve("bench", "--server", address, "--num-prompts", 2)
    assert (status, err) == (1, "error: 2 of 2 requests failed, 2 of them with: no finite logit\n")
