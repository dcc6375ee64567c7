"""One evaluation from start to end. `evaluate` is its Python entry point."""

import difflib
import logging
import os
import time
from dataclasses import fields, replace
from datetime import UTC, datetime
from typing import Any

from jaxserve.evaluation.baseline import Tolerances, check_comparable, compare
from jaxserve.evaluation.report import Report, Result, load_report, scores_of
from jaxserve.evaluation.scoring import Scorer, patiently
from jaxserve.evaluation.settings import USUAL_WINDOW, WINDOWS, EvalSettings
from jaxserve.evaluation.suite import read_suite
from jaxserve.protocol import Backend, ConfigError, blocking
from jaxserve.protocol.adapted import adapted
from jaxserve.protocol.frontend import AsyncFrontend, Frontend

Path = str | os.PathLike[str]

logger = logging.getLogger("jaxserve")


def evaluate(
    model: Frontend | AsyncFrontend,
    suite: Path,
    baseline: Report | Path | None = None,
    *,
    adapter: str | None = None,
    **settings: Any,
) -> Report:
    """`jaxserve eval` on an `LLM` or a `Client`, which stays open. The keywords are its flags; docs/eval.md has them.

    A regression raises nothing: look at the report's `regressions`.
    """
    if not isinstance(model, Frontend | AsyncFrontend):
        raise ConfigError(f"evaluate takes an LLM or a Client, got {model!r}; write evaluate(LLM(name), suite)")
    known = [spec.name for spec in fields(EvalSettings)]
    for name in settings.keys() - known:
        nearest = difflib.get_close_matches(name, known, n=1)
        raise ConfigError(f"unknown setting {name!r}" + (f"; did you mean {nearest[0]}?" if nearest else ""))
    return blocking.run(Evaluation(suite, baseline, EvalSettings(**settings)).run(adapted(model.backend, adapter)))


class Evaluation:
    """Making one checks all that needs no model, so that a mistake costs no load."""

    def __init__(self, suite: Path, baseline: Report | Path | None, settings: EvalSettings) -> None:
        self.suite, self._settings = read_suite(suite, settings), settings
        self._tolerances = Tolerances(settings.tolerance, self.suite)
        self._baseline = baseline if baseline is None or isinstance(baseline, Report) else load_report(baseline)
        if self._baseline:
            check_comparable(self._baseline, self.suite, settings.window)
        elif settings.tolerance is not None:
            raise ConfigError("a tolerance needs a baseline to compare with; add --baseline FILE")

    async def run(self, backend: Backend) -> Report:
        began, info = time.monotonic(), await patiently(backend.info, self._settings.timeout)
        if "generate" not in info.tasks:
            raise ConfigError(f"model {info.model!r} is an encoder; only a model that generates can be evaluated")
        usual = self._baseline.window if self._baseline else max(min(USUAL_WINDOW, info.max_model_len - 1), WINDOWS[0])
        window, scorer = self._settings.window or usual, Scorer(backend, info, self._settings)
        results = await scorer.score(self.suite.examples, window)
        if len(fingerprints := sorted(scorer.fingerprints - {""})) > 1:
            logger.warning(
                "the scores mix %d engines, with fingerprints %s", len(fingerprints), ", ".join(fingerprints)
            )
        tasks: dict[str, list[Result]] = {}
        for result in results:
            tasks.setdefault(result.task, []).append(result)
        report = Report(
            suite=self.suite.name,
            suite_digest=self.suite.digest,
            model=info.model,
            fingerprints=fingerprints,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            seconds=round(time.monotonic() - began, 3),
            window=window,
            overall=scores_of(results),
            tasks={task: scores_of(found) for task, found in tasks.items()},
            examples=results,
        )
        if self._baseline is None:
            return report
        return replace(report, comparison=compare(report, self._baseline, self._tolerances))
