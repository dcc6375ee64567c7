"""The loop that every method shares."""

import contextlib
import logging
import math
import os
import pkgutil
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields
from typing import Any

import jax

from jaxserve.engine.source import find
from jaxserve.engine.startup import nothing_left_behind
from jaxserve.models.atomic_folder import atomic_folder
from jaxserve.protocol import ConfigError, GenerationFailed, JaxserveError
from jaxserve.runner.versions import default_settings
from jaxserve.tune import export
from jaxserve.tune.batches import PADDING
from jaxserve.tune.data import Data
from jaxserve.tune.folder import CHECKPOINTS, EXPORT, Notes, RunFolder, checked_output, open_folder
from jaxserve.tune.method import Method
from jaxserve.tune.methods import METHODS
from jaxserve.tune.placement import open_layout
from jaxserve.tune.progress import HELD_OUT, Progress, TrainingResult
from jaxserve.tune.settings import TuneSettings
from jaxserve.tune.start import Start
from jaxserve.tune.stepper import State, Stepper

# A resumed run may change these settings freely, since they change at most the rounding,
FREE = {"mesh", "remat", "eval_every", "save_every", "keep_checkpoints", "allow_changes", "merge", "encoding"}
FREE |= {"revision", "chat_template", "held_out", "states"}  # or what they name is compared by its content,
FIXED = ("method", "the model's weights", "lora_rank", "lora_alpha", "lora_modules", "optimizer")  # and these never

logger = logging.getLogger("jaxserve")


class Diverged(JaxserveError):
    """A loss or a gradient was not finite."""


class Stopped(JaxserveError):
    """The run was asked to stop, and has saved its state."""


def train(model: str | os.PathLike[str], data: Data, output: str | os.PathLike[str], **settings: Any) -> TrainingResult:
    """Trains `model` on `data`, or resumes the run that `output` holds, and exports it to `output/model`.

    `data` is a file, a folder or a glob of JSON lines, or a list of such rows. The keywords are the flags of
    `jaxserve tune`; docs/tune.md has them, and the forms of the data.
    """
    return run(model, data, output, TuneSettings.from_keywords(**settings))


@default_settings()
@nothing_left_behind()
def run(
    model: Any, data: Data, output: Any, settings: TuneSettings, stop: Callable[[], bool] = lambda: False
) -> TrainingResult:
    """Whatever can be refused cheaply is refused before the weights are loaded. `stop` is asked at every step."""
    path = checked_output(output)
    for source in (data, settings.held_out):
        if isinstance(source, str | os.PathLike) and path.is_relative_to(os.path.realpath(os.path.expanduser(source))):
            raise ConfigError(f"the output {path} would be read as data, since it is inside {source}; choose another")
    with contextlib.closing(method := open_method(model, settings)):
        facts = _facts(settings) | {"the data": method.read(data), "batch_size": method.batch_size}
        facts |= method.start.identity()
        with open_folder(path, settings.keep_checkpoints) as folder, _explained():
            return _Loop(method, folder, facts, stop).run()


def open_method(model: Any, settings: TuneSettings) -> Method:
    if not isinstance(model, str | os.PathLike):
        raise ConfigError(f"model must be a hub id or a folder, got a {type(model).__name__}")
    layout, name = open_layout(settings.mesh), os.fspath(model)
    start = Start(name, find(name, settings.revision), settings, layout)
    return pkgutil.resolve_name(METHODS[settings.method].home)(start)


class _Loop:
    def __init__(self, method: Method, folder: RunFolder, facts: Mapping[str, Any], stop: Callable[[], bool]) -> None:
        self.method, self.folder, self.facts, self.stop, self.settings = method, folder, facts, stop, method.settings
        per_epoch = len(method.training) / method.items_per_step
        self.steps = self.settings.steps or math.ceil(self.settings.epochs * per_epoch)
        self.step = self.saved = folder.latest or 0
        self.history = self._resumed() if self.step else []

    def run(self) -> TrainingResult:
        weights, self.frozen = self.method.parameters()
        self.stepper = Stepper(self.method, weights, self.steps)
        size = sum(array.size for array in weights.values())
        words = "Training %s weights for %d steps on %d examples, with %d held out; mesh %s"
        logger.info(words, f"{size:,}", self.steps, *self.method.counts, self.method.start.layout)
        if self.step:
            logger.info("Resuming after step %d", self.step)
            weights.clear()
        self.state: State = (
            self.folder.state(self.step, self.stepper.like) if self.step else self.stepper.initial(weights)
        )
        self.progress = Progress(self.folder.path, self.history, self.step, self.steps, self.method.headline)
        with contextlib.closing(self.progress):
            try:
                while self.step < self.steps:
                    self._take_step()
                self._finish()
            except GenerationFailed as error:  # a method that samples meets spoilt weights before the loss does
                self.progress.draw()
                raise (self._diverged(f"sampling failed ({error})") if self.step else error) from None
            except (Diverged, Stopped):
                self.progress.draw()
                raise
        self.progress.draw()
        return self.progress.result(self.folder.path / EXPORT)

    def _take_step(self) -> None:
        """A state is saved only after the next step's loss and gradient have shown it to be sound."""
        began, weights = time.monotonic(), self.state.weights
        draw = self.method.draw(self.step, weights, self.frozen)
        gradient = self.stepper.gradient(weights, self.frozen, draw.batches)
        measured, seconds = self._finite({**gradient.measured, **draw.measured}), time.monotonic() - began
        if self.step % (self.settings.eval_every or math.ceil(self.steps / 5)) == 0:
            self._measure_held_out()
        if (stopping := self.stop()) or self.step % self.settings.save_every == 0:
            self._save()
        if stopping:
            raise Stopped(f"stopped after step {self.step} of {self.steps}; the same command resumes")
        began = time.monotonic()
        self.state = self.stepper.update(self.state, gradient)
        measured["learning_rate"] = float(self.stepper.schedule(self.step))
        measured["tokens"] = sum(int((batch.examples != PADDING).sum()) for batch in draw.batches)
        self.step += 1
        self.progress.trained(self.step, measured | {"seconds": seconds + time.monotonic() - began})

    def _finish(self) -> None:
        weights = self.state.weights
        if not self.method.held and self.saved < self.step:  # then nothing else would try the last update
            draw = self.method.draw(self.step, weights, self.frozen)
            self._finite(self.stepper.gradient(weights, self.frozen, draw.batches[:1]).measured)
        self._measure_held_out()
        self._save()
        try:
            with atomic_folder(self.folder.path / EXPORT, lambda earlier: None) as folder:
                self.method.export(weights, self.frozen, folder)
                export.carry_over(self.folder.path / EXPORT, folder)
        except OSError as error:
            raise ConfigError(
                f"cannot write {self.folder.path / EXPORT}: {error}; the same command tries again"
            ) from None
        self.folder.wait()
        logger.info("Wrote %s", self.folder.path / EXPORT)

    def _measure_held_out(self) -> None:
        if self.method.held and not self.progress.was_measured(self.step):
            draw = self.method.draw_held_out(self.state.weights, self.frozen)
            measured = self.stepper.measure(self.state.weights, self.frozen, draw.batches)
            self.progress.held_out(self.step, self._finite({**measured, **draw.measured}, "held-out "))

    def _save(self) -> None:
        if self.step > self.saved:
            self.folder.save(self.step, self.state, Notes(self.facts, list(self.history)))
            self.saved = self.step

    def _finite(self, measured: dict[str, float], kind: str = "") -> dict[str, float]:
        if not (bad := [name for name, value in measured.items() if not math.isfinite(value)]):
            return measured
        name = "loss" if "loss" in bad else bad[0]
        raise self._diverged(f"the {kind}{name} is {measured[name]}")

    def _diverged(self, sign: str) -> Diverged:
        advice = "There is no checkpoint yet; try a lower learning_rate" if self.step else "Check the model's weights"
        if self.saved:
            kept = self.folder.path / CHECKPOINTS / str(self.saved)
            advice = f"The last good checkpoint is {kept}; resume from it with a lower learning_rate and allow_changes"
        return Diverged(f"after {self.step} steps {sign}, so the run stopped. {advice}")

    def _resumed(self) -> list[dict[str, float]]:
        facts, history = self.folder.notes(self.step)
        changed = [name for name, value in self.facts.items() if facts.get(name, value) != value]
        for name in sorted(changed, key=lambda name: name not in FIXED):
            difference = f"{name} was {facts[name]}, and is now {self.facts[name]}"
            if name in FIXED or not self.settings.allow_changes:
                way = "" if name in FIXED else ", or set allow_changes to go on from its checkpoint"
                raise ConfigError(f"{self.folder.path} holds another run: {difference}. Choose another output{way}")
            logger.warning("Resuming although %s", difference)
        if self.step > self.steps:
            raise ConfigError(
                f"{self.folder.path} has already taken {self.step} steps, more than the {self.steps} asked"
            )
        if "the data" in changed and any(
            name.startswith(HELD_OUT) for name in history[-1]
        ):  # so that it is measured again
            history.pop()
        return history


def _facts(settings: TuneSettings) -> dict[str, Any]:
    values = {spec.name: getattr(settings, spec.name) for spec in fields(settings) if spec.name not in FREE}
    return {name: getattr(v, "__name__", type(v).__name__) if callable(v) else v for name, v in values.items()}


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise ConfigError(
            "the devices ran out of memory. Lower batch_size and raise accumulation, lower max_length, keep remat on, "
            f"train an adapter, or use a larger mesh ({str(error).splitlines()[0][:200]})"
        ) from None
