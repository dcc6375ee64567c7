"""configs/observability/ against a live server and, in the slow tests, against Prometheus's own programs."""

import json
import re
import shutil
import socket
import subprocess
from pathlib import Path

import httpx
import pytest
import yaml

from jaxserve.protocol import InvalidRequest
from tests.api.serving import serving
from tests.api.test_server import scrape
from tests.scripted import ScriptedBackend, ScriptedEncoder, wait_until

FOLDER = Path(__file__).parents[2] / "configs/observability"
DASHBOARD = json.loads((FOLDER / "dashboard.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
RULES = {rule["alert"]: rule for rule in yaml.safe_load((FOLDER / "alerts.yaml").read_text())["groups"][0]["rules"]}
FUNCTIONS = {"sum", "max", "count", "rate", "histogram_quantile", "label_values", "and"}
FROM_PROMETHEUS = {"instance", "job"}


@pytest.fixture(scope="module")
def server():
    backend = ScriptedBackend()
    with serving(backend, ScriptedEncoder()) as running:
        backend.fail_at = (0, InvalidRequest("a grammar, say"))
        running.post("/v1/completions", {"prompt": "a"})
        backend.fail_at = None
        yield running


def missing(query, samples, *texts):
    """The metrics, labels and label values that a query, or a legend or message about it, names in vain."""
    series = {"up": [{}]}
    for sample in samples:
        series.setdefault(sample.name, []).append(sample.labels)
    wanted = {name for group in re.findall(r"by \((.*?)\)", query) for name in group.split(", ")}
    wanted |= {
        *re.findall(r"label_values\(.*, (\w+)\)", query),
        *re.findall(r"{{ ?(?:\$labels\.)?(\w+)", "".join(texts)),
    }
    faults = [name for text in texts for name in re.findall(r"(?:vllm|jaxserve):\w+", text) if name not in series]
    bare = re.sub(r"by \(.*?\)|\[.*?]|, \w+\)$", "", query)
    for name, matchers in re.findall(r"\b([a-z][\w:]*)(?:{(.*?)})?", bare):
        if name in FUNCTIONS:
            continue
        if name not in series:
            faults.append(name)
            continue
        tests = re.findall(r'(\w+)[=!~]+"(.*?)"', matchers)
        for label in (wanted | {label for label, _ in tests}) - FROM_PROMETHEUS - set(series[name][0]):
            faults.append(f"{name}{{{label}}}")
        for label, values in tests:
            if label not in FROM_PROMETHEUS and not values.startswith("$"):
                faults += set(values.split("|")) - {labels.get(label) for labels in series[name]}
    return faults


def test_every_metric_label_and_value_in_use_exists(server):
    samples = scrape(server)
    uses = [(target["expr"], target["legendFormat"]) for target in TARGETS]
    uses += [(rule["expr"], *rule["annotations"].values()) for rule in RULES.values()]
    uses += [(variable["query"],) for variable in DASHBOARD["templating"]["list"] if variable["type"] == "query"]
    assert len(uses) > 50
    assert {query: faults for query, *texts in uses if (faults := missing(query, samples, *texts))} == {}
    wrong = 'sum by (kind) (rate(jaxserve:refusals_total{status="4xx"}[5m])) / vllm:nothing'
    assert missing(wrong, samples) == ["jaxserve:refusals_total{kind}", "4xx", "vllm:nothing"]


def test_the_manual_lists_exactly_the_metrics_that_exist(server):
    families = re.findall(r"^# TYPE (\w+:\w+) (\w+)$", server.get("/metrics").text, re.MULTILINE)
    manual = (FOLDER.parents[1] / "docs/observability.md").read_text()
    manual = re.sub(r"### The fleet.*?\n## ", "", manual, flags=re.DOTALL)  # tests/fleet checks those
    listed = re.findall(r"^\| `(\w+:\w+)` \| (\w+) \|", manual, re.MULTILINE)
    assert set(listed) == {(name, kind) for name, kind in families if not name.endswith("_created")}


def program(name):
    return shutil.which(name) or pytest.skip(f"needs {name}; Debian's prometheus package has it")


FINISHED = {"vllm:e2e_request_latency_seconds_count": "0+100x60"}
# By alert: the series that it needs, the one that decides, and that one's values when all is well and when it is not.
SCENARIOS = {
    "JaxserveDown": ({}, 'up{job="jaxserve"}', "1x60", "0x60"),
    "JaxserveNotServing": ({}, 'jaxserve:server_state{state="serving"}', "0x20 1x40", "0x60"),
    "JaxserveStalled": ({"vllm:num_requests_running": "1x60"}, "jaxserve:steps_total", "0+1x60", "5x60"),
    "JaxserveRequestsFailing": (
        FINISHED | {'jaxserve:request_failure_total{reason="Cancelled"}': "0+50x60"},
        'jaxserve:request_failure_total{reason="GenerationFailed"}',
        "0+1x60",
        "0+3x60",
    ),
    "JaxserveServerErrors": ({}, 'jaxserve:refusals_total{status="500"}', "0x55 1x5", "0+1x60"),
    "JaxserveOverloaded": ({}, 'jaxserve:request_failure_total{reason="Overloaded"}', "0x55 9x5", "0+1x60"),
    "JaxserveLowGoodput": (FINISHED, "jaxserve:goodput_requests_total", "0+91x60", "0+89x60"),
    "JaxserveCacheThrashing": (
        {"vllm:kv_cache_usage_perc": "0.95x60"},
        "vllm:num_preemptions_total",
        "0+5x60",
        "0+7x60",
    ),
    "JaxserveContextExhausted": (
        {"vllm:request_success_total": "0+100x60"},
        "jaxserve:context_exhausted_total",
        "0+4x60",
        "0+6x60",
    ),
    "JaxserveReplicasDiffer": (
        {'jaxserve:model_info{fingerprint="a"}': "1x60"},
        'jaxserve:model_info{fingerprint="b"}',
        "1x10",
        "1x60",
    ),
}


@pytest.mark.slow
def test_promtool_takes_the_files_and_each_alert_fires_only_when_it_should(tmp_path):
    assert SCENARIOS.keys() == RULES.keys()
    tests = []
    for alert, (needed, deciding, *values) in SCENARIOS.items():
        for firing, given in enumerate(values):
            series = [{"series": name, "values": each} for name, each in (needed | {deciding: given}).items()]
            count = f'count(ALERTS{{alertname="{alert}",alertstate="firing"}}) or vector(0)'
            check = {"expr": count, "eval_time": "60m", "exp_samples": [{"labels": "{}", "value": firing}]}
            tests.append({"interval": "1m", "input_series": series, "promql_expr_test": [check]})
    (cases := tmp_path / "cases.yaml").write_text(json.dumps({"rule_files": [f"{FOLDER}/alerts.yaml"], "tests": tests}))
    for arguments in (["check", "config", FOLDER / "prometheus.yaml"], ["test", "rules", cases]):
        done = subprocess.run([program("promtool"), *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_prometheus_scrapes_the_server_and_has_data_for_every_panel(server, tmp_path):
    config = yaml.safe_load((FOLDER / "prometheus.yaml").read_text())
    config |= {"global": {"scrape_interval": "200ms"}, "rule_files": [f"{FOLDER}/alerts.yaml"]}
    config["scrape_configs"][0]["static_configs"] = [{"targets": [server.url.removeprefix("http://")]}]
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def has_data(query):
        query = query.replace("$model", ".*").replace("$instance", ".*").replace("$__rate_interval", "1m")
        try:
            reply = httpx.get(f"http://{address}/api/v1/query", params={"query": query}, trust_env=False, verify=False)
        except httpx.ConnectError:
            return False
        assert reply.status_code in (200, 503), reply.text
        return reply.is_success and any(each["value"][1] != "NaN" for each in reply.json()["data"]["result"])

    def scraped_traffic():
        server.post("/v1/completions", {"prompt": "a", "stream": True})
        return has_data("rate(vllm:e2e_request_latency_seconds_count[1m]) > 0")

    with subprocess.Popen(
        [
            program("prometheus"),
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            f"--web.listen-address={address}",
        ],
        cwd=tmp_path,
    ) as process:
        try:
            wait_until(scraped_traffic, 60)
            empty = [target["expr"] for target in TARGETS if not has_data(target["expr"])]
        finally:
            process.terminate()
    assert ["prefix_cache" in query for query in empty] == [True]  # 0 / 0: the scripted counts stand still
