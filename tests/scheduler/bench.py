"""A scheduler and a simulated runner, stepped by hand."""

from collections import deque

from jaxserve.protocol import Request, SamplingParams
from jaxserve.scheduler import DataShards, PagePool, Scheduler, Sequence
from tests.simulated import SimulatedRunner, expected
from tests.tiny import EOS_TOKEN_ID

PAGE = 4


class Bench:
    def __init__(self, pages=64, sequences=4, tokens=16, window=0, caching=True, stages=1, background=None):
        self.pool = PagePool(pages, PAGE, caching=caching)
        sizes = {"max_sequences": sequences, "max_tokens": tokens, "max_background_tokens": background}
        self.scheduler = Scheduler(self.pool, **sizes, window=window, stages=stages)
        self.runner, self.window = SimulatedRunner(PAGE, window=window), window
        self.in_flight, self.completed = deque(), []

    def add(self, prompt, budget=4, *, priority=0, salt=b"", seed=0, ignore_eos=True, scored=False, **owner):
        request = Request(prompt, SamplingParams(max_tokens=budget, ignore_eos=ignore_eos), priority=priority, **owner)
        sequence = Sequence(request, 0, seed, budget, salt, unscored=scored * (len(prompt) - 1), owner=[])
        self.scheduler.add(sequence)
        return sequence

    def launch(self, max_repeats=1):
        if not (joint := DataShards([self.scheduler]).schedule(lambda _: max_repeats)):
            return None
        ((_, step),) = joint.parts
        self.in_flight.append((step, self.runner.launch(step.plan)))
        return step

    def record(self):
        step, launched = self.in_flight.popleft()
        for sequence, result in self.scheduler.record(step, launched.result()):
            sequence.owner += [-score.logprob for score in result.prompt_scores]  # which are the scored tokens' ids
            at_eos = EOS_TOKEN_ID in sequence.output and not sequence.request.sampling.ignore_eos
            if at_eos or len(sequence.output) == sequence.budget or not result.finite:
                self.scheduler.finish(sequence)
                self.completed.append(sequence)

    def step(self, max_repeats=1):
        step = self.launch(max_repeats)
        self.record()
        return step

    def drain(self, max_repeats=1, limit=5000):
        """A step in each stage and one behind them, as in the engine."""
        for _ in range(limit):
            if len(self.in_flight) <= self.scheduler.stages and self.launch(max_repeats):
                continue
            if not self.in_flight:
                break
            self.record()
        assert self.scheduler.idle
        self.pool.audit()

    def right_output(self, sequence):
        request, options = sequence.request, {"ignore_eos": sequence.request.sampling.ignore_eos, "window": self.window}
        return expected(request.prompt_token_ids, sequence.seed, 0, sequence.budget, **options)

    def tokens_computed(self):
        return sum(len(chunk.token_ids) * plan.repeats for plan in self.runner.plans for chunk in plan.chunks)
