"""Background work takes only what others leave."""

import pytest

from jaxserve.protocol.limits import BACKGROUND
from jaxserve.scheduler.fair_queue import FairQueue
from tests.scheduler.bench import Bench


def saturated(**sizes):
    """With two steps in flight, as in the engine."""
    bench = Bench(**{"pages": 256, "sequences": 8, "tokens": 64, "background": 12} | sizes)
    for index in range(40):
        bench.add([10 + index] * 9, 20, priority=BACKGROUND)
    bench.launch()
    for _ in range(12):
        bench.launch()
        bench.record()
    bench.launch()
    return bench


def tokens(step):
    return sum(len(chunk.token_ids) for chunk in step.chunks) * step.repeats


def test_background_work_fills_its_cap_and_no_more():
    bench = saturated()
    bench.drain(max_repeats=8)
    sizes = [sum(len(chunk.token_ids) for chunk in plan.chunks) * plan.repeats for plan in bench.runner.plans]
    assert max(sizes) == 12
    assert len(bench.completed) == 40
    assert all(sequence.output == bench.right_output(sequence) for sequence in bench.completed)


def test_a_newcomer_has_the_very_next_step_to_itself():
    bench = saturated()
    newcomer = bench.add([5] * 40)
    bench.record()
    step = bench.launch()
    assert step.sequences == [newcomer]
    assert tokens(step) == 40
    assert bench.scheduler.preemptions == 0
    bench.record()
    assert len(bench.launch().sequences) > 1  # and then the background goes on beside it


@pytest.mark.parametrize("sizes", [{"pages": 24}, {"sequences": 1}])
def test_a_newcomer_that_finds_no_room_waits_for_one_more_step(sizes):
    bench = saturated(**sizes)
    newcomer, before = bench.add([5] * 40), len(bench.runner.plans)
    while newcomer.slot is None:
        if len(bench.in_flight) == 2 or not bench.launch():
            bench.record()
    assert bench.scheduler.preemptions > 0
    assert len(bench.runner.plans) - before <= 2  # its own included


def test_an_encoders_background_inputs_have_small_steps_of_their_own():
    queue = FairQueue(10)
    queue.add("bulk", [4, 4, 4, 30, 4], BACKGROUND)
    queue.add("query", [3])
    steps = [queue.take(100, 100) for _ in range(5)]
    assert steps == [[("query", 0)], [("bulk", 0), ("bulk", 1)], [("bulk", 2)], [("bulk", 3)], [("bulk", 4)]]
