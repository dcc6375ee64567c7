"""The manifests, against Kubernetes' schemas and against the commands that they run."""

import re
from pathlib import Path

import kubernetes_validate
import pytest
import typer
import yaml

from jaxserve.api.http.edge import OPEN_PATHS
from jaxserve.api.metrics import GAUGES
from jaxserve.cli.app import app
from jaxserve.fleet import policy

FOLDER = Path(__file__).parents[2] / "configs/kubernetes"
RESOURCES = [each for path in sorted(FOLDER.glob("*.yaml")) for each in yaml.safe_load_all(path.read_text())]


def pods(resource):
    spec = resource.get("spec", {})
    group = spec.get("leaderWorkerTemplate", {})
    return [pod for pod in (spec.get("template"), group.get("leaderTemplate"), group.get("workerTemplate")) if pod]


PODS = [pod for resource in RESOURCES for pod in pods(resource)]


def test_built_in_kinds_and_all_pods_are_valid():
    built_in = [each for each in RESOURCES if "." not in each["apiVersion"]]
    for resource in (*built_in, *({"apiVersion": "v1", "kind": "Pod"} | pod for pod in PODS)):
        kubernetes_validate.validate(resource, "1.33", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(built_in[1] | {"spec": {"clusterIp": "None"}}, "1.33", strict=True)


def test_commands_parse_probes_need_no_key_and_a_drain_fits_its_time():
    ours = [(pod["spec"], each) for pod in PODS for each in pod["spec"]["containers"] if "jaxserve" in each["image"]]
    assert len(ours) == 5
    for spec, container in ours:
        name, *arguments = (re.sub(r"\$\(\w+\)", "1", each) for each in container["args"])
        given = typer.main.get_command(app).commands[name].make_context(name, arguments).params
        pause = container.get("lifecycle", {}).get("preStop", {"exec": {"command": [0]}})["exec"]["command"][-1]
        assert int(pause) + given["grace_period"] + 6 <= spec["terminationGracePeriodSeconds"]
        assert {probe["httpGet"]["path"] for key, probe in container.items() if key.endswith("Probe")} <= OPEN_PATHS


def test_scalers_read_metrics_that_exist_of_pods_that_exist():
    queries = [
        t["metadata"]["query"] for each in RESOURCES if each["kind"] == "ScaledObject" for t in each["spec"]["triggers"]
    ]
    assert len(queries) == 6
    for query in queries:
        metric, name = re.fullmatch(r'sum\((\S+)\{app="(\S+)"\}\)', query).groups()
        assert metric in GAUGES
        assert {"app": name, "jaxserve/role": "replica"} in [pod["metadata"]["labels"] for pod in PODS]
    assert policy.parse(RESOURCES[0]["data"]["policy.yaml"].encode(), "policy.yaml").has_tenants
