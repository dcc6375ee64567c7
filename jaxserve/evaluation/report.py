"""The result of an evaluation. Written as JSON it is a stored format, since any report can be a later baseline."""

import json
import math
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import pydantic

from jaxserve.batch.storage import Place
from jaxserve.protocol import ConfigError

FORMAT = "jaxserve-eval"
VERSION = 1  # raise it when an example's key, or the score of the same replies, changes
MAX_REPORT_BYTES = 2**30
MAX_EXPONENT = 700  # a perplexity stays finite, as JSON needs

METRICS = {  # name: (the kind of example that has it, what it is)
    "perplexity": ("perplexity", "Per token, over all texts. Lower is better."),
    "bits_per_byte": ("perplexity", "Of UTF-8, over all texts. Lower is better."),
    "exact_match": ("exact_match", "Share of answers that match."),
    "accuracy": ("multiple_choice", "Share of questions whose likeliest choice is right."),
    "accuracy_norm": ("multiple_choice", "Share of questions whose likeliest choice per character is right."),
}


@dataclass(frozen=True, kw_only=True)
class Result:
    """Of one example."""

    key: str  # a hash of its content
    where: str
    id: str | None = None
    task: str
    kind: str
    correct: dict[str, bool] = field(default_factory=dict)  # by metric
    outputs: dict[str, str] = field(default_factory=dict)  # by metric: the answer, or the choice that won
    logprobs: list[float] = field(default_factory=list)  # of the text, or of each choice
    tokens: int = 0  # of a text, those that were scored
    bytes: int = 0


@dataclass(frozen=True)
class Scores:
    metrics: dict[str, float]
    examples: dict[str, int]  # by kind
    tokens: int  # that perplexity is over


@dataclass(frozen=True)
class Change:
    task: str
    metric: str
    baseline: float
    value: float
    tolerance: float | None  # None if this metric is shown and not judged
    regressed: bool


@dataclass(frozen=True)
class Flip:
    """An example that was right and is wrong, or the reverse."""

    where: str
    id: str | None
    task: str
    metric: str
    correct: bool  # now
    baseline_output: str
    output: str


@dataclass(frozen=True)
class Comparison:
    model: str  # the baseline's, as are the next two
    fingerprints: list[str]
    created: str
    changes: list[Change]
    flips: list[Flip]


@dataclass(frozen=True, kw_only=True)
class Report:
    suite: str
    suite_digest: str
    model: str
    fingerprints: list[str]  # more than one if the model changed during the run, or replicas differ
    created: str  # in ISO 8601
    seconds: float
    window: int
    overall: Scores
    tasks: dict[str, Scores]
    comparison: Comparison | None = None
    examples: list[Result] = field(repr=False)

    @property
    def regressions(self) -> list[Change]:
        return [change for change in self.comparison.changes if change.regressed] if self.comparison else []

    def to_json(self) -> str:
        """An example takes one line, so that two baselines can be compared with `diff`."""
        values = asdict(self)
        rows = [json.dumps({name: value for name, value in row.items() if value}) for row in values.pop("examples")]
        head = json.dumps(
            {"format": FORMAT, "version": VERSION, "regressed": bool(self.regressions)} | values, indent=2
        )
        return head.removesuffix("\n}") + ',\n  "examples": [\n    ' + ",\n    ".join(rows) + "\n  ]\n}\n"

    def save(self, path: str | os.PathLike[str]) -> None:
        write_whole(destination(path), self.to_json())


def scores_of(results: Sequence[Result]) -> Scores:
    kinds = {kind: [each for each in results if each.kind == kind] for kind, _ in METRICS.values()}
    metrics, texts = {}, kinds["perplexity"]
    if tokens := sum(text.tokens for text in texts):
        nats = -math.fsum(text.logprobs[0] for text in texts)
        metrics["perplexity"] = math.exp(min(nats / tokens, MAX_EXPONENT))
        metrics["bits_per_byte"] = nats / math.log(2) / sum(text.bytes for text in texts)
    for metric in METRICS:
        if marks := [each.correct[metric] for each in results if metric in each.correct]:
            metrics[metric] = sum(marks) / len(marks)
    return Scores(metrics, {kind: len(found) for kind, found in kinds.items() if found}, tokens)


def load_report(path: str | os.PathLike[str]) -> Report:
    place = Place.at(path)
    if (place.size() or 0) > MAX_REPORT_BYTES:
        raise ConfigError(f"the baseline {place} is larger than the limit of {MAX_REPORT_BYTES} bytes")
    if (data := place.read()) is None:
        raise ConfigError(f"the baseline {place} does not exist; make it with --output, on the model that you trust")
    try:
        values: Any = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"the baseline {place} is not valid JSON: {error}; give a file that --output wrote") from None
    if not isinstance(values, dict) or values.get("format") != FORMAT:
        raise ConfigError(f"the baseline {place} is not a report of jaxserve eval; give a file that --output wrote")
    if values.get("version") != VERSION:
        raise ConfigError(
            f"the baseline {place} has version {values.get('version')!r}, and this jaxserve reads version {VERSION}; "
            "use the jaxserve that wrote it, or make a new one with --output"
        )
    try:
        return pydantic.TypeAdapter(Report).validate_python(values)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise ConfigError(
            f"the baseline {place} is damaged at {'.'.join(map(str, first['loc']))}: {first['msg']}; make a new one"
        ) from None


def destination(path: str | os.PathLike[str]) -> Place:
    """Through any link, since the finished file replaces what is there."""
    place = Place.at(path)
    if not place.local:
        return place
    real = os.path.realpath(place.path)
    if (
        os.fspath(path).endswith("/")
        or real.startswith("/proc/")
        or (os.path.exists(real) and not os.path.isfile(real))
    ):
        raise ConfigError(f"{os.fspath(path)} is a folder, a pipe or a device; name a file")
    folder = os.path.dirname(real)
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    if not os.path.isdir(folder) or not os.access(folder, os.W_OK):
        raise ConfigError(f"cannot write {os.fspath(path)}: {folder} is not a folder that can be written to")
    return Place(place.fs, real)


def write_whole(place: Place, text: str) -> None:
    """A reader sees the old file or the new one. The unfinished one has no ending, so no collector takes it."""
    place.write(text.encode(), scratch=Place(place.fs, os.path.dirname(place.path)))
