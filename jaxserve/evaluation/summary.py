"""A report as a person reads it."""

from jaxserve.evaluation.baseline import RELATIVE
from jaxserve.evaluation.report import METRICS, Change, Flip, Report

FLIPS_SHOWN = 20
OUTPUT_CHARS = 60


def summary(report: Report) -> str:
    comparison = report.comparison
    lines = [f"{report.suite}: {len(report.examples)} examples on {_engine(report.model, report.fingerprints)}"]
    lines[0] += f", in {report.seconds:.1f} s"
    if comparison:
        lines.append(f"baseline: {_engine(comparison.model, comparison.fingerprints)}, of {comparison.created}")
    lines += ["", *_table(report)]
    if comparison and comparison.flips:
        lines += ["", *map(_flip, comparison.flips[:FLIPS_SHOWN])]
        if (more := len(comparison.flips) - FLIPS_SHOWN) > 0:
            lines.append(f"and {more} more, which --output and --json list")
    if comparison:
        count = len(report.regressions)
        lines += ["", f"{count or 'no'} regression{'s' * (count > 1)}"]
    return "\n".join(lines) + "\n"


def _engine(model: str, fingerprints: list[str]) -> str:
    return f"{model} ({', '.join(fingerprints)})" if fingerprints else model


def _table(report: Report) -> list[str]:
    changes = {(each.task, each.metric): each for each in report.comparison.changes} if report.comparison else {}
    rows = [["task", "metric", "examples", "value", *["baseline", "change", "tolerance", ""] * bool(changes)]]
    for task, scores in [*report.tasks.items(), *[("", report.overall)] * (len(report.tasks) > 1)]:
        for metric, value in scores.metrics.items():
            row = [task or "(all)", metric, str(scores.examples[METRICS[metric][0]]), _figure(value)]
            rows.append(row + (_cells(changes[task, metric]) if (task, metric) in changes else []))
    widths = [max(len(row[column]) for row in rows if column < len(row)) for column in range(len(rows[0]))]
    return [
        "  ".join(cell.rjust(widths[i]) if i > 1 else cell.ljust(widths[i]) for i, cell in enumerate(row)).rstrip()
        for row in rows
    ]


def _figure(value: float) -> str:
    return f"{value:.4f}" if value < 1e6 else f"{value:.3e}"


def _cells(change: Change) -> list[str]:
    relative, step = change.metric in RELATIVE and change.baseline, change.value - change.baseline
    moved = f"{step / change.baseline:+.2%}" if relative else f"{step:+.4f}"
    allowed = (
        "" if change.tolerance is None else f"{100 * change.tolerance:g}%" if relative else f"{change.tolerance:g}"
    )
    return [_figure(change.baseline), moved, allowed, "REGRESSED" * change.regressed]


def _flip(flip: Flip) -> str:
    was, now = (
        ("…" * (len(text) > OUTPUT_CHARS) + text[-OUTPUT_CHARS:]) for text in (flip.baseline_output, flip.output)
    )
    named = ", ".join(filter(None, (flip.id, f"{flip.task}/{flip.metric}")))
    return f"now {'right' if flip.correct else 'wrong'}: {flip.where} ({named}): {was!r} -> {now!r}"
