"""Tenants share tokens by their weights."""

import random
from collections import Counter

import pytest

from jaxserve.engine.admission import QueueRoom
from jaxserve.protocol import Overloaded, Request
from jaxserve.scheduler.fair_queue import FairQueue
from tests.scheduler.bench import Bench


def prompt(draw, length):
    return [draw.randrange(5, 10**6) for _ in range(length)]


@pytest.mark.parametrize("pages", [2000, 90])
@pytest.mark.parametrize("shapes", [((8, 20), (8, 20), (8, 20)), ((100, 2), (4, 40), (30, 10))])
def test_saturated_shares_of_tokens_follow_the_weights_whatever_the_requests(shapes, pages):
    bench, draw, weights = Bench(pages, sequences=16, tokens=64), random.Random(0), {"a": 1, "b": 2, "c": 5}
    sent = {tenant: [] for tenant in weights}
    for _ in range(1500):
        for (tenant, weight), (length, budget), backlog in zip(weights.items(), shapes, (200, 20, 20), strict=True):
            for _ in range(backlog - sum(not each.finished for each in sent[tenant][-400:])):
                sent[tenant].append(bench.add(prompt(draw, length), budget, tenant=tenant, weight=weight))
        bench.step()
    served = Counter()
    for sequence in bench.completed:
        served[sequence.request.tenant] += sequence.length - 1
        assert sequence.output == bench.right_output(sequence)
    assert [served[tenant] / served.total() for tenant in weights] == pytest.approx([1 / 8, 2 / 8, 5 / 8], rel=0.1)


@pytest.mark.parametrize(("length", "pages", "steps"), [(4, 2000, 1), (3000, 4000, 1), (40, 60, 2)])
def test_a_quiet_tenant_is_not_kept_waiting_by_a_flood(length, pages, steps):
    bench, draw = Bench(pages, sequences=8, tokens=32), random.Random(0)
    for _ in range(100):
        bench.add(prompt(draw, length), 100, tenant="flood")
    for _ in range(20):
        for _ in range(draw.randint(30, 50)):
            bench.step()
        quiet = bench.add(prompt(draw, 20), 2, tenant="quiet")
        for _ in range(steps):
            bench.step()
        assert quiet.output


def test_a_backlog_gets_short_steps_only_once_another_tenant_has_been_seen():
    bench, draw = Bench(4000, sequences=8, tokens=256), random.Random(0)
    for _ in range(100):
        bench.add(prompt(draw, 100), 3, tenant="flood")

    def longest():
        return max(sum(len(chunk.token_ids) for chunk in bench.step().chunks) for _ in range(10))

    assert longest() == 256
    bench.add([5], 1, tenant="quiet")
    assert 32 <= longest() <= 32 + 8
    assert 32 <= longest() <= 32 + 8


def test_tenants_that_come_together_get_slots_by_preemption_and_the_same_tokens():
    bench, draw = Bench(2000, sequences=8, tokens=64), random.Random(0)
    first = [bench.add(prompt(draw, 4), 60, tenant="a") for _ in range(20)]
    for _ in range(5):
        bench.step()
    later = [bench.add(prompt(draw, 4), 60, tenant="b", weight=3) for _ in range(20)]
    for _ in range(15):
        bench.step()
    assert Counter(each.request.tenant for each in bench.scheduler.running)["b"] in (5, 6)
    assert bench.scheduler.preemptions <= 6
    bench.drain()
    assert all(each.output == bench.right_output(each) for each in first + later)


def test_an_encoder_shares_among_tenants_and_not_among_their_requests():
    queue = FairQueue()
    for number in range(30):
        queue.add(("a", number), [10] * 1000, tenant="a")
    queue.add(("b", 0), [10] * 1000, tenant="b", weight=2)
    taken = Counter(tenant for (tenant, _), _ in queue.take(12_000, 10**6))
    assert taken["b"] / taken["a"] == pytest.approx(2, rel=0.1)


def test_a_tenant_leaves_as_much_of_the_queue_as_it_takes():
    room, flood = QueueRoom(1000), Request([1], tenant="flood")
    for _ in range(5):
        room.reserve(flood, 100)
    with pytest.raises(Overloaded, match="their share"):
        room.reserve(flood, 100)
    assert room.reserve(Request([1], tenant="quiet"), 400) == 400
