"""Comparing with a baseline, and the stored form of one. `report-v1.json` is never written again."""

import json
import math
from dataclasses import astuple
from pathlib import Path

import pytest

from jaxserve.evaluation.baseline import BaselineMismatch
from jaxserve.evaluation.report import load_report
from jaxserve.protocol import ConfigError
from tests.evaluation.models import Words, trusted, worse
from tests.scripted import ScriptedBackend

STORED = Path(__file__).with_name("report-v1.json")
ROWS = Path(__file__).with_name("sample.jsonl").read_text().splitlines()


def regressed(report):
    return [f"{change.task}/{change.metric}" for change in report.regressions]


def test_a_stored_report_of_version_1_is_still_a_baseline(score):
    stored, report = load_report(STORED), score(*reversed(ROWS), backend=trusted(), baseline=STORED, tolerance=0)
    assert stored.tasks["prose"].metrics["perplexity"] == pytest.approx(math.e)
    assert stored.tasks["facts"].metrics == {"exact_match": 1}
    assert stored.tasks["sense"].metrics == {"accuracy": 0.5, "accuracy_norm": 1}
    assert (report.suite_digest, report.tasks) == (stored.suite_digest, stored.tasks)
    assert (report.regressions, report.comparison.flips) == ([], [])


def test_a_saved_report_reads_back_equal(score, tmp_path):
    report = score(*ROWS, backend=worse(), baseline=STORED)
    report.save(path := tmp_path / "new" / "report.json")
    assert load_report(path) == report
    assert list(path.parent.iterdir()) == [path]


def test_a_worse_model_regresses_and_its_flips_are_listed(score):
    report = score(*ROWS, backend=worse(), baseline=STORED)
    assert regressed(report) == ["prose/perplexity", "facts/exact_match"]
    flips = [astuple(flip) for flip in report.comparison.flips]
    assert flips == [("suite.jsonl, line 2", "france", "facts", "exact_match", False, " Paris.", " Lyon")]
    better = score(*ROWS, backend=trusted(), baseline=report, tolerance=0)
    assert (better.regressions, [flip.correct for flip in better.comparison.flips]) == ([], [True])


@pytest.mark.parametrize(
    ("tolerance", "expected"),
    [  # perplexity rises by e ** (1/4) - 1 = 28.4%, and exact match falls by 0.5
        (0.28, ["prose/perplexity", "facts/exact_match"]),
        (["29%"], ["facts/exact_match"]),
        (0.5, []),
        ({"exact_match": 0.5}, ["prose/perplexity"]),
        (["facts/exact_match=0.49", "exact_match=1", "prose/*=0.3"], ["facts/exact_match"]),
    ],
)
def test_the_narrowest_tolerance_counts(score, tolerance, expected):
    assert regressed(score(*ROWS, backend=worse(), baseline=STORED, tolerance=tolerance)) == expected


def test_a_loss_of_exactly_the_tolerance_passes(score):
    rows = [{"prompt": f"q{n}", "answer": "a"} for n in range(10)]
    before, after = (Words(answers={f"q{n}": "a" for n in range(right)}) for right in (8, 7))
    assert regressed(score(*rows, backend=after, baseline=score(*rows, backend=before), tolerance=0.1)) == []


@pytest.mark.parametrize("tolerance", ["-1", "2", "nan", "much", "perplxity=0.1", "prose/accuracy=0.1", "other/*=0"])
def test_a_tolerance_that_means_nothing_is_refused(score, tolerance):
    with pytest.raises(ConfigError, match=r"a share from 0 to 1|fits nothing"):
        score(*ROWS, baseline=STORED, tolerance=tolerance)


def test_across_tokenizers_bits_per_byte_is_judged_in_place_of_perplexity(score):
    row = {"text": "a bbbb"}
    baseline = score(row, backend=ScriptedBackend())  # 173.7 nats, in 6 tokens and 6 bytes
    assert regressed(score(row, backend=Words(cost=140), baseline=baseline)) == []  # in 1 token and 5 bytes
    assert regressed(score(row, backend=Words(cost=150), baseline=baseline)) == ["default/bits_per_byte"]


def test_a_baseline_of_other_content_is_refused_before_anything_runs(score):
    with pytest.raises(BaselineMismatch, match=r"1 of the 4 .* \(first: suite.jsonl, line 4\), and 2 of the 5"):
        score(*ROWS[:3], {"text": "new words"}, backend=(backend := trusted()), baseline=STORED)
    assert backend.pieces == []


def test_the_window_is_the_baselines(score):
    baseline = score(ROWS[0], backend=Words(), window=3)
    assert score(ROWS[0], backend=Words(), baseline=baseline).window == 3
    with pytest.raises(BaselineMismatch, match="windows of 3 tokens, not 4"):
        score(ROWS[0], baseline=baseline, window=4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "has version 2, and this jaxserve reads version 1"),
        ({"format": None}, "is not a report"),
        ({"examples": [{}]}, "damaged at examples.0.key"),
        ({"tasks": {}}, "the exact_match of task 'facts' is None"),
        ({"window": 0}, "its window is 0"),
        (None, "not valid JSON"),
    ],
)
def test_a_baseline_that_cannot_be_trusted_is_refused(score, tmp_path, change, message):
    text = STORED.read_text()
    (path := tmp_path / "baseline.json").write_text(json.dumps(json.loads(text) | change) if change else text[:99])
    with pytest.raises(ConfigError, match=message):
        score(*ROWS, baseline=path)
