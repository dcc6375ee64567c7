"""The engine's thread: schedule, launch, record. The host stays a step ahead of the device."""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxserve.engine.generation import Generation
from jaxserve.engine.guidance import Guidance
from jaxserve.engine.listeners import Listeners, Outbox
from jaxserve.engine.speculation.drafter import Drafter
from jaxserve.engine.speculation.speculator import Speculator
from jaxserve.engine.tiers.cache import Tiers
from jaxserve.protocol import Event, GenerationFailed, JaxserveError, Stats, Unavailable
from jaxserve.protocol.limits import BACKGROUND
from jaxserve.runner.launched import Launched, Masks
from jaxserve.runner.runner import Runner
from jaxserve.scheduler import DataShards, JointStep

if TYPE_CHECKING:
    from jaxserve.engine.hosts.group import Group

logger = logging.getLogger("jaxserve")

DECODE_SLICE = 0.03  # seconds of decoding in one launch: a token may wait for one, and a new request for two
NOT_FINITE_MESSAGE = (
    "the model gave no finite logit to choose from: it produced NaN or infinity, or every token was masked. "
    "If its dtype is float16, try bfloat16"
)


class InFlight(NamedTuple):
    step: JointStep
    launched: Launched
    at: float


class Loop:
    """Its public methods are for any thread, but for `switch` and `report`; the rest runs in its own."""

    def __init__(
        self,
        scheduler: DataShards,
        runner: Runner,
        listeners: Listeners,
        step_timeout: float,
        group: "Group | None",
        drafter: Drafter,
        tiers: Tiers | None,
    ) -> None:
        self._scheduler, self._runner, self._listeners, self._step_timeout = scheduler, runner, listeners, step_timeout
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._outbox: Outbox = []
        self._in_flight: deque[InFlight] = deque()
        self._active: set[Generation] = set()
        self._guidance = Guidance(self)
        self._speculator = Speculator(drafter, self._guidance)
        drafter.attach(runner)
        self._prompt_tokens = self._generation_tokens = self._forced_tokens = self._steps = 0
        self._earlier = Stats()  # what the schedulers before a `switch` counted
        self._decode_time, self._last_result = DECODE_SLICE, 0.0
        self._busy_since: float | None = None
        self._stopping, self._death = False, ""
        self._group, self._tiers = group, tiers
        self.ended = threading.Event()
        self._thread = threading.Thread(target=self._main, name="jaxserve-engine", daemon=True)
        self._thread.start()
        threading.Thread(target=self._watch, name="jaxserve-watchdog", daemon=True).start()
        if group:
            group.when_failed(self.fail)

    def submit(self, generation: Generation) -> None:
        self._inbox.put(partial(self._add, generation))

    def cancel(self, generation: Generation) -> None:
        self._inbox.put(partial(self._drop, generation))

    def post(self, function: Callable[[], None]) -> None:
        """Runs `function` in the engine's thread, between steps. If it raises, the engine dies."""
        self._inbox.put(function)

    def call(self, function: Callable[[], Any]) -> Any:
        """Like `post`, but waits for the result."""
        future: Future[Any] = Future()
        self.post(lambda: future.set_result(function()))
        while not future.done():
            if self.ended.is_set() or self.failure():
                raise self.why_ended()
            wait([future], timeout=0.05)
        return future.result()

    def drain(self) -> None:
        """Waits until every request submitted so far has ended."""
        while not self.call(lambda: self._scheduler.idle and not self._in_flight):
            time.sleep(0.02)

    def finish_with(self, adapter: int) -> None:
        """Waits until every request submitted so far for the adapter in this place has ended."""
        running = self.call(lambda: {each for each in self._active if each.adapter == adapter})
        while running and self.call(lambda: running & self._active):
            time.sleep(0.02)

    def unused(self, adapters: set[int]) -> int:
        """Waits for one of these places that no request has."""
        while not (free := self.call(lambda: adapters - {each.adapter for each in self._active})):
            time.sleep(0.02)
        return min(free)

    def switch(self, scheduler: DataShards, runner: Runner | None = None) -> None:
        """In the engine's thread, once it has drained. Without a runner, nothing may be submitted."""
        self._earlier, self._scheduler = self.stats(), scheduler
        if runner:
            self._runner = runner
            self._speculator.drafter.attach(runner)

    def drives(self, scheduler: DataShards) -> bool:
        return self._scheduler is scheduler

    def report(self, generation: Generation, outcome: Event | JaxserveError) -> None:
        """In the engine's thread. An error ends the whole request."""
        self._outbox.append((generation, outcome))
        if isinstance(outcome, JaxserveError):
            return self._drop(generation)
        self._generation_tokens += len(outcome.token_ids)
        self._forced_tokens, generation.forced_tokens = self._forced_tokens + generation.forced_tokens, 0
        if outcome.finish_reason:
            self._scheduler.finish(generation.samples[outcome.index].sequence)
            if generation.finished:
                self._active.discard(generation)

    def fail(self, cause: str) -> None:
        """Ends the engine without waiting for its step, which may never return."""
        self._death = self._death or cause
        if self._group:
            self._group.fail(f"host 0 failed: {cause}")
        self.stop()

    def stop(self) -> None:
        """Waits until the device's memory is free, unless a step has hung."""
        self._inbox.put(partial(setattr, self, "_stopping", True))
        if threading.current_thread() is not self._thread:  # the garbage collector calls this from any thread
            while not self.failure() and not self.ended.wait(0.05):
                pass
            self._listeners.fail_all(self.why_ended)

    def failure(self) -> str | None:
        return self._death or None

    def why_ended(self) -> Unavailable:
        return Unavailable(self.failure() or "the engine was closed; create a new one to go on")

    def stats(self) -> Stats:
        shards, earlier = self._scheduler.schedulers, self._earlier
        running = {sequence.owner for shard in shards for sequence in list(shard.running)}
        return Stats(
            running=len(running),
            waiting=sum(each.request.priority != BACKGROUND for each in self._active.copy() - running),
            kv_cache_usage=sum(shard.pool.usage for shard in shards) / len(shards),
            prompt_tokens=self._prompt_tokens,
            generation_tokens=self._generation_tokens,
            prefix_cache_queries=earlier.prefix_cache_queries + sum(shard.cache_queries for shard in shards),
            prefix_cache_hits=earlier.prefix_cache_hits + sum(shard.cache_hits for shard in shards),
            preemptions=earlier.preemptions + sum(shard.preemptions for shard in shards),
            steps=self._steps,
            expert_tokens=tuple(self._runner.expert_load.tokens.sum(axis=0).tolist()),
            shard_sequences=tuple(shard.load for shard in shards),
            forced_tokens=self._forced_tokens,
            late_masks=self._guidance.late_masks,
            drafts=self._speculator.drafts,
            draft_tokens=self._speculator.draft_tokens,
            accepted_tokens=self._speculator.accepted_tokens,
        )

    def _main(self) -> None:
        try:
            while not self._stopping:
                self._turn()
            if self._tiers and self._tiers.lasting and not self._death:
                while self._in_flight:
                    self._record(*self._in_flight.popleft())
                self._busy_since = None
                self._tiers.save()
            if self._group and not self._death:
                self._runner.executor.wait()
                self._group.close()
        except BaseException as error:
            if not self._group or self._group.blame(error):
                logger.exception("The engine died")
            lost = self._group.failure if self._group else ""
            self._death = self._death or lost or f"the engine died: {type(error).__name__}: {error}"
        finally:
            self._busy_since = None
            try:
                if self._tiers:
                    self._tiers.close()
                self._runner.close()
                self._speculator.drafter.close()
            finally:
                self.ended.set()
                self._listeners.fail_all(self.why_ended)

    def _watch(self) -> None:
        """A hung step cannot be interrupted, but nobody need wait for it."""
        while not self.ended.wait(min(self._step_timeout / 4, 1.0)):
            since = self._busy_since
            if since is not None and time.monotonic() - since > self._step_timeout:
                self.fail(f"a step has run for more than step_timeout={self._step_timeout:g} s")
                return

    def _turn(self) -> None:
        self._busy_since = time.monotonic()
        while not self._inbox.empty():
            self._inbox.get()()
        # One step in each stage and one behind them; more would only delay new requests.
        launchable = len(self._in_flight) <= self._scheduler.stages and not self._stopping
        launchable = launchable and self._speculator.prepare(self._scheduler, self._runner, bool(self._in_flight))
        if launchable and (step := self._scheduler.schedule(self._max_repeats)):
            if self._tiers:
                self._tiers.transfer()
            began = time.monotonic()
            launched = self._runner.launch(step.plan, self._masks(step))
            self._in_flight.append(InFlight(step, launched, began))
            self._speculator.drafter.launched(launched)
        elif self._in_flight:
            self._record(*self._in_flight.popleft())
        elif not self._outbox and not self._stopping:
            self._wait_for_work()
        if self._outbox:
            outbox, self._outbox = self._outbox, []
            for generation in self._listeners.deliver(outbox):
                self._drop(generation)

    def _wait_for_work(self) -> None:
        assert self._scheduler.idle or self._scheduler.holding, "sequences wait, but none can be scheduled"
        self._busy_since = None
        try:
            self._inbox.get(timeout=0.05)()  # the audit takes time, so it waits for a real pause
        except queue.Empty:
            self._scheduler.audit()
            self._runner.expert_load.read()
            self._inbox.get()()

    def _max_repeats(self, slots: list[Any]) -> int:
        most = 1 if self._speculator.alert else int(DECODE_SLICE / self._decode_time)
        return max(1, min(self._runner.max_repeats(slots), most))

    def _masks(self, step: JointStep) -> Masks | None:
        def masks() -> Any:
            while self._in_flight and self._in_flight[0].launched.drawn:  # those before this step
                self._record(*self._in_flight.popleft())
            return self._guidance.masks(guided, self._decode_time)

        return masks if (guided := step.guided()) else None

    def _add(self, generation: Generation) -> None:
        for sample in generation.samples:
            sample.sequence.finished = bool(sample.finish_reason)
        if unfinished := [sample.sequence for sample in generation.samples if not sample.finish_reason]:
            self._active.add(generation)
            self._scheduler.add(unfinished)
        for event in generation.already_finished():
            self.report(generation, event)

    def _drop(self, generation: Generation) -> None:
        self._active.discard(generation)
        for sample in generation.samples:
            self._scheduler.finish(sample.sequence)

    def _record(self, step: JointStep, launched: Launched, launched_at: float) -> None:
        results = launched.result()
        now = time.monotonic()
        if all(len(chunk.token_ids) == 1 + chunk.drafts for chunk in step.plan.chunks):
            elapsed = max(now - max(launched_at, self._last_result), 1e-6) / step.plan.repeats
            self._decode_time += (elapsed - self._decode_time) / 2
            self._speculator.timed(step.plan, elapsed)
        if self._tiers:
            self._tiers.costs.stepped(step.plan, now - max(launched_at, self._last_result))
        self._last_result = now
        self._steps += 1
        self._runner.expert_load.poll()
        for sequence, result in self._scheduler.record(step, results):
            generation: Generation = sequence.owner
            if sequence.finished:  # another of its request's samples has just failed
                continue
            if not result.finite:
                self.report(generation, GenerationFailed(NOT_FINITE_MESSAGE))
                continue
            if result.drafts:
                self._speculator.verified(sequence, result)
            if result.token_ids and not generation.begun:
                self._prompt_tokens += len(generation.request.prompt_token_ids)
            if event := generation.advance(sequence.index, result, launched_at):
                self.report(generation, event)
