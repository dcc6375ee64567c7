import pytest

from jaxserve.protocol.step import FROM_SLOT
from jaxserve.scheduler import PagePool
from tests.scheduler.bench import PAGE, Bench
from tests.simulated import POISON


def prompt(length, first=10):
    return [3 + (first + i) % 380 for i in range(length)]


def test_a_long_prompt_is_chunked_around_running_decodes():
    bench = Bench(tokens=8)
    bench.add(prompt(3), 10)
    bench.step()
    bench.add(prompt(17, 100), 2)
    shapes = [[(chunk.start, len(chunk.token_ids), chunk.samples) for chunk in bench.step().chunks] for _ in range(3)]
    decode = (FROM_SLOT, 1, True)
    assert shapes == [[decode, (0, 7, False)], [decode, (7, 7, False)], [decode, (14, 3, True)]]


def test_a_cached_prompt_recomputes_only_its_last_page():
    bench = Bench()
    first = bench.add(prompt(3 * PAGE))
    bench.drain()
    second = bench.add(prompt(3 * PAGE))
    bench.drain()
    assert (first.cached_tokens, second.cached_tokens) == (0, 2 * PAGE)
    assert second.output == first.output == bench.right_output(first)


def test_requests_that_arrive_together_compute_their_prefix_once():
    bench = Bench(tokens=64)
    sequences = [bench.add([*prompt(5 * PAGE), tail], 1) for tail in (5, 6, 7)]
    assert len(bench.step().chunks) == 3
    assert bench.tokens_computed() == 5 * PAGE + 3
    assert [s.output for s in sequences] == [bench.right_output(s) for s in sequences]


def test_generated_tokens_are_cached_for_the_next_turn():
    bench = Bench()
    first = bench.add(prompt(2), 2 * PAGE)
    bench.drain(max_repeats=4)
    second = bench.add([*prompt(2), *first.output, 9])
    bench.drain()
    assert second.cached_tokens == 2 * PAGE
    assert second.output == bench.right_output(second)


@pytest.mark.parametrize(("salt", "caching", "hits"), [(b"a", True, 2 * PAGE), (b"b", True, 0), (b"a", False, 0)])
def test_pages_are_shared_only_within_a_salt_and_with_caching_on(salt, caching, hits):
    bench = Bench(caching=caching)
    bench.add(prompt(9), salt=b"a")
    bench.drain()
    second = bench.add(prompt(9), salt=salt)
    bench.drain()
    assert second.cached_tokens == hits


def test_the_least_recently_used_prefix_is_evicted_first():
    bench = Bench(pages=6)

    def hits(first):
        sequence = bench.add(prompt(2 * PAGE + 1, first), 1)
        bench.drain()
        return sequence.cached_tokens

    assert [hits(first) for first in (0, 50, 0, 100, 0, 50)] == [0, 0, 2 * PAGE, 0, 2 * PAGE, PAGE]


def test_lower_priority_values_run_first_and_equal_ones_in_order_of_arrival():
    bench = Bench(sequences=1)
    sequences = [bench.add(prompt(3, i), priority=priority) for i, priority in enumerate([1, 0, 1, -1])]
    bench.drain()
    assert [sequences.index(s) for s in bench.completed] == [3, 1, 0, 2]


def test_an_urgent_request_takes_the_slot_of_a_running_one():
    bench = Bench(sequences=1)
    slow = bench.add(prompt(5), 20, priority=1)
    bench.step()
    urgent = bench.add(prompt(5, 99), 3)
    bench.drain()
    assert bench.completed == [urgent, slow]
    assert slow.output == bench.right_output(slow)


def test_an_urgent_request_does_not_wait_for_the_prefill_of_another():
    bench = Bench(tokens=8)
    slow = bench.add(prompt(100), priority=1)
    bench.step()
    urgent = bench.add(prompt(5, 200))
    assert [len(chunk.token_ids) for chunk in bench.step().chunks] == [5, 3]
    assert urgent.output == bench.right_output(urgent)[:1]
    bench.drain()
    assert slow.output == bench.right_output(slow)


def test_an_urgent_request_gets_into_steps_that_decodes_fill():
    bench = Bench(sequences=2, tokens=2)
    for first in (0, 50):
        bench.add(prompt(1, first), 20, priority=1)
    bench.step()
    urgent = bench.add(prompt(1, 200))
    assert urgent in bench.step().sequences


def test_a_sequence_that_borrowed_a_spoilt_page_starts_over_without_the_cache():
    bench = Bench()
    bench.add(prompt(2 * PAGE + 1), 1)
    bench.drain()
    bench.runner.pages[0, 1] = POISON
    innocent, later = bench.add(prompt(2 * PAGE + 2), 6), bench.add(prompt(2 * PAGE + 3), 6)
    bench.drain()
    assert [s.output for s in (innocent, later)] == [bench.right_output(s) for s in (innocent, later)]


def test_in_a_pool_too_small_the_oldest_advances_in_every_step():
    bench = Bench(pages=10)
    sequences = [bench.add(prompt(3, 20 * i), 36) for i in range(4)]
    for count in range(1, 37):
        bench.step()
        assert len(sequences[0].output) == count
    bench.drain()
    assert bench.scheduler.preemptions > 0
    assert [s.output for s in sequences] == [bench.right_output(s) for s in sequences]


def test_pages_are_freed_only_when_the_steps_in_flight_have_ended():
    bench = Bench(pages=8)
    sequence = bench.add(prompt(6), 10)
    bench.launch()
    bench.launch()
    bench.scheduler.finish(sequence)
    bench.record()
    assert bench.pool.available == 6
    bench.record()
    assert bench.pool.available == 8


def test_decode_steps_are_batched_only_while_nothing_waits():
    bench = Bench(sequences=1)
    bench.add(prompt(3), 12)
    assert [bench.step(max_repeats=4).repeats for _ in range(2)] == [1, 4]
    bench.add(prompt(3))
    assert bench.step(max_repeats=4).repeats == 1


def test_pages_behind_a_sliding_window_are_freed():
    bench = Bench(pages=256, tokens=64, window=20)
    sequence, most = bench.add(prompt(600), 100), 0
    while not sequence.finished:
        bench.step()
        most = max(most, 256 - bench.pool.available)
    assert most <= (256 + 20) // PAGE + 1 < 700 // PAGE
    assert sequence.output == bench.right_output(sequence)


@pytest.mark.parametrize(("filled", "hits"), [(True, PAGE), (False, 0)])
def test_a_request_waits_for_a_page_that_is_on_its_way(filled, hits):
    bench = Bench()
    sequence = bench.add(prompt(PAGE + 1))
    page = bench.pool.expect(name := sequence.page_name(0, PAGE))
    assert bench.launch() is None
    bench.runner.pages.update({(page, i): token for i, token in enumerate(prompt(PAGE)) if filled})
    bench.pool.arrive(name, filled=filled)
    bench.drain()
    assert (sequence.cached_tokens, sequence.output) == (hits, bench.right_output(sequence))


def test_the_audit_notices_a_lost_page():
    pool = PagePool(4, PAGE)
    pool.allocate(1)
    with pytest.raises(AssertionError, match="pages were lost"):
        pool.audit()
