"""A report's figures as Prometheus text, for a textfile collector or a Pushgateway."""

import base64
from collections import Counter
from datetime import datetime

import httpx
from prometheus_client import CollectorRegistry, Gauge, generate_latest

from jaxserve.api import network
from jaxserve.evaluation.baseline import RELATIVE
from jaxserve.evaluation.endpoint import shown
from jaxserve.evaluation.report import METRICS, Report
from jaxserve.protocol import Unavailable

JOB = "jaxserve_eval"
PUSH_SECONDS = 30.0
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def exposition(report: Report) -> str:
    registry, gauges = CollectorRegistry(), dict[str, Gauge]()

    def put(name: str, help: str, value: float, **own: str) -> None:
        labels = {"model_name": report.model, "suite": report.suite} | own
        if name not in gauges:
            gauges[name] = Gauge(f"jaxserve:eval_{name}", help, list(labels), registry=registry)
        gauges[name].labels(**labels).set(value)

    put("info", "What was evaluated.", 1, fingerprint=",".join(report.fingerprints), suite_digest=report.suite_digest)
    put("timestamp_seconds", "When the evaluation ended.", datetime.fromisoformat(report.created).timestamp())
    put("duration_seconds", "How long it took, without loading a model.", report.seconds)
    for task, scores in report.tasks.items():
        for metric, value in scores.metrics.items():
            put(metric, METRICS[metric][1], value, task=task)
        for kind, count in scores.examples.items():
            put("examples", "Examples that were scored.", count, task=task, kind=kind)
    if comparison := report.comparison:
        put("regressions", "Metrics that are worse than their tolerance allows.", len(report.regressions))
        flips = Counter((flip.task, flip.metric, flip.correct) for flip in comparison.flips)
        for change in comparison.changes:
            labels = {"task": change.task, "metric": change.metric}
            put("baseline", "A metric's value in the baseline.", change.baseline, **labels)
            put("regressed", "1 if a metric is worse than its tolerance allows.", change.regressed, **labels)
            if change.metric not in RELATIVE:
                for to, correct in (("wrong", False), ("right", True)):
                    count = flips[change.task, change.metric, correct]
                    put("flipped_examples", "Examples with another mark than in the baseline.", count, to=to, **labels)
    return generate_latest(registry).decode()


def push(report: Report, url: httpx.URL) -> None:
    """Replaces the group of this model and suite, unless the URL names a group itself."""
    if "/metrics/job" not in url.path:
        group = {"model_name": report.model, "suite": report.suite}  # in Base64, since a hub id has a slash
        labels = "".join(
            f"/{k}@base64/{base64.urlsafe_b64encode(v.encode()).decode() or '='}" for k, v in group.items()
        )
        url = url.copy_with(path=f"{url.path.rstrip('/').removesuffix('/metrics')}/metrics/job/{JOB}{labels}")
    try:
        response = httpx.put(
            url,
            content=exposition(report),
            headers={"content-type": CONTENT_TYPE},
            timeout=PUSH_SECONDS,
            trust_env=not network.is_loopback(url.host),
        )
    except httpx.HTTPError as error:
        raise Unavailable(f"cannot push to {shown(url)}: {str(error) or type(error).__name__}") from None
    if not response.is_success:
        raise Unavailable(f"cannot push to {shown(url)}: HTTP {response.status_code}: {response.text[:300]}")
