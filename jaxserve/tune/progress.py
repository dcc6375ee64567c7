"""What a run shows of itself: a bar or log lines, a file of measurements, and a plot."""

import json
import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from jaxserve.tune.folder import METRICS, PLOT
from sharding.figures import new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

HELD_OUT = "held_out_"
LOG_SECONDS = 10.0

Row = dict[str, float]  # a `step`, and what was measured in training it, or on held-out data after it

logger = logging.getLogger("jaxserve")


@dataclass(frozen=True)
class TrainingResult:
    path: Path  # of the exported model or adapter
    history: Sequence[Row] = field(repr=False)
    before: Row  # the first measurements on held-out data, and the last
    after: Row
    _headline: str = field(repr=False)

    def plot(self) -> "Figure":
        return plot(self.history, self._headline)


class Progress:
    def __init__(self, folder: Path, history: list[Row], step: int, steps: int, headline: str) -> None:
        """The file starts again from `history`, since a killed run may have got further than its checkpoint."""
        self.folder, self.history, self.steps, self.headline = folder, history, steps, headline
        (folder / METRICS).write_text("".join(json.dumps(row) + "\n" for row in history))
        self._bar = tqdm(total=steps, initial=step, unit="step", disable=None)  # None: only on a terminal
        self._logged = -LOG_SECONDS

    def trained(self, step: int, measured: Mapping[str, float]) -> None:
        self._record({"step": step, **measured})
        shown = _words({name: measured[name] for name in measured if name in ("loss", self.headline)})
        self._bar.set_postfix_str(shown, refresh=False)
        self._bar.update()
        if self._bar.disable and time.monotonic() - self._logged >= LOG_SECONDS:
            logger.info("Step %d of %d: %s", step, self.steps, _words(measured))
            self._logged = time.monotonic()

    def held_out(self, step: int, measured: Mapping[str, float]) -> None:
        self._record({"step": step} | {HELD_OUT + name: value for name, value in measured.items()})
        with tqdm.external_write_mode():
            logger.info("Held out, after %d of %d steps: %s", step, self.steps, _words(measured))

    def was_measured(self, step: int) -> bool:
        return any(row["step"] == step for row in _held_out(self.history[-1:]))

    def result(self, path: Path) -> TrainingResult:
        rows = _held_out(self.history) or [{}]
        return TrainingResult(path, self.history, rows[0], rows[-1], self.headline)

    def draw(self) -> None:
        try:
            plot(self.history, self.headline).savefig(self.folder / PLOT, dpi=110)
        except ImportError as error:
            logger.info("No %s: %s", PLOT, error)

    def close(self) -> None:
        self._bar.close()

    def _record(self, row: Row) -> None:
        self.history.append(row)
        with (self.folder / METRICS).open("a") as file:
            file.write(json.dumps(row) + "\n")


def plot(history: Sequence[Row], headline: str) -> "Figure":
    names = list(dict.fromkeys(("loss", headline)))
    figure = new_figure(5 * len(names), 3)
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        for key, label, style in ((name, "training", "C0-"), (HELD_OUT + name, "held out", "C1o-")):
            if points := [(row["step"], row[key]) for row in history if key in row]:
                axes.plot(*zip(*points, strict=True), style, label=label, linewidth=1)
                axes.legend()
        axes.set(xlabel="step", ylabel=name)
    return figure


def _held_out(history: Sequence[Row]) -> list[Row]:
    rows = (row for row in history if any(name.startswith(HELD_OUT) for name in row))
    return [{name.removeprefix(HELD_OUT): value for name, value in row.items()} for row in rows]


def _words(measured: Mapping[str, float]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {value:.4g}" for name, value in measured.items())
