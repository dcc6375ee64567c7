"""Judges a report against an earlier one."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from jaxserve.evaluation.report import METRICS, Change, Comparison, Flip, Report
from jaxserve.evaluation.settings import WINDOWS
from jaxserve.evaluation.suite import Suite
from jaxserve.protocol import ConfigError

USUAL_TOLERANCE = 0.01
ROUNDING = 1e-12  # 0.8 - 0.7 is a little more than 0.1
RELATIVE = ("perplexity", "bits_per_byte")  # lower is better, and a tolerance is a share of the baseline's value


class BaselineMismatch(ConfigError):
    """The baseline measured something else, so its scores say nothing about these."""


class Tolerances:
    """By `TASK/METRIC`, `TASK/*`, `METRIC` or the empty name. The first of those that is there counts."""

    def __init__(self, given: Any, suite: Suite) -> None:
        if isinstance(given, Mapping):
            pairs = list(given.items())
        else:
            entries = [] if given is None else given if isinstance(given, list | tuple) else [given]
            pairs = [str(entry).rpartition("=")[::2] for entry in entries]
        self._values = {str(name).strip(): _amount(value) for name, value in pairs}
        known = {name for task, metric in _measured(suite) for name in self._names(task, metric)}
        for name in self._values.keys() - known - METRICS.keys():
            tasks = sorted({example.task for example in suite.examples})
            raise ConfigError(
                f"the tolerance for {name!r} fits nothing in {suite.name}; write METRIC, TASK/METRIC or TASK/*. The "
                f"metrics are {', '.join(METRICS)}; the tasks are {', '.join(tasks[:10])}{', ...' * (len(tasks) > 10)}"
            )

    def of(self, task: str, metric: str) -> float:
        return next((self._values[n] for n in self._names(task, metric) if n in self._values), USUAL_TOLERANCE)

    @staticmethod
    def _names(task: str, metric: str) -> tuple[str, ...]:
        return f"{task}/{metric}", f"{task}/*", metric, ""


def _amount(value: Any) -> float:
    text = str(value).strip()
    try:
        amount = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        amount = math.nan
    if not 0 <= amount <= 1:
        raise ConfigError(f"a tolerance must be a share from 0 to 1, such as 0.02 or 2%, got {value!r}")
    return amount


def _measured(suite: Suite) -> set[tuple[str, str]]:
    kinds = {(example.task, example.kind) for example in suite.examples}
    return {(task, metric) for task, kind in kinds for metric in METRICS if METRICS[metric][0] == kind}


def check_comparable(baseline: Report, suite: Suite, window: int | None) -> None:
    then, now = Counter(each.key for each in baseline.examples), Counter(each.key for each in suite.examples)
    if then != now:
        added, gone = now - then, then - now
        first = next((f" (first: {each.where})" for each in suite.examples if each.key in added), "")
        raise BaselineMismatch(
            f"the baseline is of another suite: {added.total()} of the {now.total()} examples here are new or changed"
            f"{first}, and {gone.total()} of the {then.total()} in its {baseline.suite} are gone. --normalize and "
            "--max-tokens count as content. Run the same suite, or make a new baseline with --output"
        )
    if window not in (None, baseline.window) and baseline.overall.tokens:
        raise BaselineMismatch(
            f"the baseline scored texts in windows of {baseline.window} tokens, not {window}; leave out --window"
        )
    if not WINDOWS[0] <= baseline.window <= WINDOWS[1]:
        raise ConfigError(f"the baseline is damaged: its window is {baseline.window}; make a new one")
    for task, metric in sorted(_measured(suite)):
        value = baseline.tasks[task].metrics.get(metric) if task in baseline.tasks else None
        if value is None or not 0 <= value < math.inf:
            raise ConfigError(f"the baseline is damaged: the {metric} of task {task!r} is {value}; make a new one")


def compare(report: Report, baseline: Report, tolerances: Tolerances) -> Comparison:
    """Each task is judged alone, so that a gain in one cannot hide a loss in another."""
    earlier = {each.key: each for each in baseline.examples}
    retokenized = {each.task for each in report.examples if each.tokens != earlier[each.key].tokens}
    changes = []
    for task, scores in report.tasks.items():
        unjudged = "perplexity" if task in retokenized else "bits_per_byte"  # per token, tokenizers do not compare
        for metric, value in scores.metrics.items():
            was, tolerance = baseline.tasks[task].metrics[metric], tolerances.of(task, metric)
            excess = value - was * (1 + tolerance) if metric in RELATIVE else was - tolerance - value
            judged = metric != unjudged
            changes.append(
                Change(task, metric, was, value, tolerance if judged else None, judged and excess > ROUNDING)
            )
    flips = [
        Flip(
            each.where, each.id, each.task, metric, now, earlier[each.key].outputs.get(metric, ""), each.outputs[metric]
        )
        for each in report.examples
        for metric, now in each.correct.items()
        if now != earlier[each.key].correct.get(metric, now)
    ]
    flips.sort(key=lambda flip: flip.correct)
    return Comparison(baseline.model, baseline.fingerprints, baseline.created, changes, flips)
