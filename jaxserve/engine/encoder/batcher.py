"""The thread that runs an encoder's steps, each filled with the inputs of any requests."""

import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from typing import Any

import numpy as np

from jaxserve.protocol import Stats, Unavailable
from jaxserve.protocol.limits import BACKGROUND
from jaxserve.runner.encoder import EncoderRunner, Input
from jaxserve.scheduler.fair_queue import FairQueue
from jaxserve.scheduler.scheduler import BACKGROUND_DIVISOR

logger = logging.getLogger("jaxserve")


class Job:
    """One request's inputs. `result` gets float32 `[inputs, width]`, and cancelling it does not stop the work."""

    def __init__(self, inputs: Sequence[Input], width: int, priority: int, tenant: str = "", weight: float = 1) -> None:
        self.tenant, self.weight = tenant, weight
        self.inputs, self.priority, self.lengths = inputs, priority, [len(ids) for ids, _ in inputs]
        self.values, self.unfinished, self.started = np.empty((len(inputs), width), np.float32), len(inputs), False
        self.result: Future[np.ndarray] = Future()


class Batcher:
    """Its public methods are for any thread. A step starts as soon as there is an input: none waits for company."""

    def __init__(self, runner: EncoderRunner, step_timeout: float, max_background_tokens: int | None = None) -> None:
        self._runner, self._step_timeout = runner, step_timeout
        # An accelerator would idle while the host packs a step. A CPU's cores are busy either way.
        self.steps_ahead = int(runner.platform != "cpu")
        self._changed = threading.Condition()  # guards the queue and the jobs
        self._queue: FairQueue[Job] = FairQueue(max_background_tokens or runner.max_tokens // BACKGROUND_DIVISOR)
        self._jobs: set[Job] = set()
        self._in_flight: deque[tuple[list[tuple[Job, int]], Any]] = deque()
        self._tokens = self._steps = 0
        self._busy_since: float | None = None
        self._stopping, self._death, self._ended = False, "", threading.Event()
        self._thread = threading.Thread(target=self._main, name="jaxserve-encoder", daemon=True)
        self._thread.start()
        threading.Thread(target=self._watch, name="jaxserve-watchdog", daemon=True).start()

    def submit(self, job: Job) -> None:
        with self._changed:
            self.check_open()
            self._jobs.add(job)
            self._queue.add(job, job.lengths, job.priority, job.tenant, job.weight)
            self._changed.notify()

    def drop(self, job: Job) -> None:
        with self._changed:
            self._jobs.discard(job)
            self._queue.drop(job)

    def check_open(self) -> None:
        if self._stopping:
            raise self._why_ended()

    def stop(self) -> None:
        """Waits until the device's memory is free, unless a step has hung."""
        self._end("")
        if threading.current_thread() is not self._thread:  # the garbage collector calls this from any thread
            while not self._death and not self._ended.wait(0.05):
                pass

    def failure(self) -> str | None:
        return self._death or None

    def stats(self) -> Stats:
        started = [job.started for job in list(self._jobs) if job.started or job.priority != BACKGROUND]
        return Stats(running=sum(started), waiting=started.count(False), prompt_tokens=self._tokens, steps=self._steps)

    def _why_ended(self) -> Unavailable:
        return Unavailable(self._death or "the engine was closed; create a new one to go on")

    def _end(self, cause: str) -> None:
        with self._changed:
            self._stopping, self._death = True, self._death or cause
            jobs, self._jobs = self._jobs, set()
            self._changed.notify()
        for job in jobs:
            with contextlib.suppress(InvalidStateError):  # it was cancelled, or has just finished
                job.result.set_exception(self._why_ended())

    def _main(self) -> None:
        try:
            while self._turn():
                pass
        except BaseException as error:
            logger.exception("The engine died")
            self._end(f"the engine died: {type(error).__name__}: {error}")
        finally:
            self._busy_since = None
            try:
                self._runner.close()
            finally:
                self._ended.set()

    def _turn(self) -> bool:
        self._busy_since = None
        with self._changed:
            self._changed.wait_for(lambda: self._stopping or self._queue or self._in_flight)
            if self._stopping:
                return False
            taken = self._queue.take(self._runner.max_tokens, self._runner.max_inputs)
        self._busy_since = time.monotonic()
        if taken:
            for job, _ in taken:
                job.started = True
            self._in_flight.append((taken, self._runner.launch([job.inputs[index] for job, index in taken])))
        if not taken or len(self._in_flight) > self.steps_ahead:
            self._record(*self._in_flight.popleft())
        return True

    def _record(self, taken: list[tuple[Job, int]], launched: Any) -> None:
        values = np.asarray(launched)
        self._steps += 1
        for row, (job, index) in enumerate(taken):
            job.values[index] = values[row]
            job.unfinished -= 1
            self._tokens += job.lengths[index]
            if not job.unfinished:
                with contextlib.suppress(InvalidStateError):
                    job.result.set_result(job.values)

    def _watch(self) -> None:
        """A hung step cannot be interrupted, but nobody need wait for it."""
        while not self._ended.wait(min(self._step_timeout / 4, 1)):
            if (since := self._busy_since) is not None and time.monotonic() - since > self._step_timeout:
                return self._end(f"a step has run for more than step_timeout={self._step_timeout:g} s")
