"""Any order of arrivals, cancellations, launches and results loses no page, starves no request and changes no token."""

from unittest import mock

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from jaxserve.protocol.limits import BACKGROUND
from jaxserve.scheduler import scheduler
from tests.scheduler.bench import PAGE, Bench

STEMS = [list(range(first, first + 30)) for first in (10, 100)]  # so that prompts often share pages


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.alignment = mock.patch.object(scheduler, "WINDOW_ALIGNMENT", PAGE)  # or no window here would slide
        self.alignment.start()
        self.bench, self.sequences, self.cancelled = Bench(), [], set()
        self.scored, self.tenants = {}, False

    @initialize(
        pages=st.integers(3, 16),
        slots=st.integers(1, 5),
        extra=st.integers(0, 20),
        window=st.sampled_from([0, 0, 6]),
        caching=st.booleans(),
        stages=st.sampled_from([1, 1, 2, 4]),
        tenants=st.booleans(),
    )
    def start(self, pages, slots, extra, window, caching, stages, tenants):
        self.tenants = tenants
        self.bench, self.tokens = Bench(pages, slots, slots + extra, window, caching, stages, 3), slots + extra

    @rule(
        stem=st.sampled_from(STEMS),
        length=st.integers(1, 30),
        budget=st.integers(1, 30),
        priority=st.sampled_from([-1, 0, 1, BACKGROUND]),
        seed=st.integers(0, 2),
        ignore_eos=st.booleans(),
        copies=st.integers(1, 3),
        scored=st.booleans(),
        tenant=st.integers(1, 3),
    )
    def add(self, stem, length, budget, priority, seed, ignore_eos, copies, scored, tenant):
        room = self.bench.pool.num_pages * PAGE
        prompt = stem[: min(length, room)]
        for copy in range(copies):
            options = {
                "priority": priority,
                "seed": seed + copy,
                "ignore_eos": ignore_eos,
                "scored": scored and copy == 0,
            } | ({"tenant": f"{tenant}", "weight": tenant**2} if self.tenants else {})
            self.sequences.append(self.bench.add(prompt, min(budget, room + 1 - len(prompt)), **options))
            self.scored[self.sequences[-1]] = prompt[1:] if options["scored"] else []

    @precondition(lambda self: self.sequences)
    @rule(which=st.integers(0, 100))
    def cancel(self, which):
        self.cancelled.add(sequence := self.sequences[which % len(self.sequences)])
        self.bench.scheduler.finish(sequence)

    @rule(repeats=st.sampled_from([1, 4]), depth=st.integers(1, 3), turns=st.integers(1, 12))
    def run(self, repeats, depth, turns):
        bench = self.bench
        for _ in range(turns):
            if len(bench.in_flight) < depth and (step := bench.launch(repeats)):
                assert sum(len(chunk.token_ids) for chunk in step.chunks) <= self.tokens
                pairs = zip(step.sequences, step.chunks, strict=True)
                assert sum(len(c.token_ids) * step.repeats for s, c in pairs if s.rank[0] == BACKGROUND) <= 3
            elif bench.in_flight:
                bench.record()
            else:
                assert bench.scheduler.idle, "requests wait, and nothing runs"
            bench.scheduler.audit()

    @precondition(
        lambda self: not self.tenants and any(not s.finished and s.rank[0] < BACKGROUND for s in self.sequences)
    )
    @rule()
    def the_first_in_rank_gains_a_token_whatever_else_arrives(self):
        bench, first = self.bench, min((s for s in self.sequences if not s.finished), key=lambda s: s.rank)
        before = len(first.output)
        # Its prefill, a token at a time, and a few preemptions.
        for _ in range(first.length + 12 * bench.scheduler.stages):
            self.cancelled.add(bench.add([5], 1, priority=BACKGROUND))  # behind all others, as some are left waiting
            bench.launch()
            bench.record()
            if len(first.output) > before:
                return
        raise AssertionError("it starves")

    @invariant()
    def outputs_are_right_so_far(self):
        for sequence in self.bench.scheduler.running:
            assert sequence.output == self.bench.right_output(sequence)[: len(sequence.output)]

    def teardown(self):
        try:
            self.bench.drain(max_repeats=3)
        finally:
            self.alignment.stop()
        assert self.bench.pool.available == self.bench.pool.num_pages
        for sequence in set(self.sequences) - self.cancelled:
            assert sequence.output == self.bench.right_output(sequence)
            assert sequence.owner == self.scored[sequence]


TestScheduler = Machine.TestCase
TestScheduler.settings = settings(
    max_examples=300,
    stateful_step_count=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
