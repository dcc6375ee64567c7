"""Shared state, its twin in the process, and Redis when it is down, slow or full."""

import asyncio
import signal
import time

import pytest

from jaxserve.fleet.policy import Tier
from jaxserve.fleet.state import limits
from jaxserve.fleet.state.cache import MemoryCache, RedisCache
from jaxserve.fleet.state.limits import Limits, Ticket
from jaxserve.fleet.state.logs import MemoryLogs, Name
from jaxserve.fleet.state.redis import Redis
from jaxserve.fleet.state.redis_logs import RedisLogs
from jaxserve.protocol import Overloaded
from tests.fleet.cluster import bearer, tenants
from tests.fleet.drawn import Drawn
from tests.scripted import wait_until


def with_redis(shared, check):
    async def main():
        redis = Redis(shared["redis"]) if shared else None
        try:
            await check(redis)
        finally:
            if redis:
                await redis.close()

    asyncio.run(main())


def test_no_60_seconds_hold_more_than_the_limit_and_the_wait_that_is_told_suffices():
    now, admitted = [0.0], []
    own, tier = Limits(None, lambda: now[0]), Tier(requests_per_minute=7)

    async def main():
        while now[0] < 400:
            if (verdict := await own.admit(Ticket("a", (1, 0)), tier)).refused:
                now[0] += verdict.wait_ms / 1000 + 0.001
                assert not (await own.admit(Ticket("a", (1, 0)), tier)).refused
            admitted.append(now[0])
            now[0] += 3.7
            await own.beat()

    asyncio.run(main())
    assert all(60 < later - earlier < 62 for earlier, later in zip(admitted, admitted[7:], strict=False))


def test_tokens_are_reserved_and_then_corrected(shared):
    async def check(redis):
        own, tier = Limits(redis), Tier(tokens_per_minute=100)
        first, second = Ticket("a", (1, 80)), Ticket("a", (1, 60))
        assert [(await own.admit(each, tier)).refused for each in (first, second, Ticket("b", (1, 100)))] == [0, 2, 0]
        await (own.settle(first, (1, 40)) or asyncio.sleep(0))
        assert (await own.admit(second, tier)).tokens == 100
        await (own.settle(second, (1, 90)) or asyncio.sleep(0))
        assert (await own.admit(Ticket("a", (1, 1)), tier))[::4] == (2, 130)

    with_redis(shared, check)


def test_a_dead_gateways_slots_expire_and_a_live_ones_do_not(redis_server, monkeypatch):
    monkeypatch.setattr(limits, "SLOT_SECONDS", 1)

    async def check(redis):
        dead, live, tier = Limits(redis), Limits(redis), Tier(concurrency=2)
        assert [(await each.admit(Ticket("a", (1, 0)), tier)).refused for each in (dead, live, live)] == [0, 0, 3]
        for _ in range(12):
            await asyncio.sleep(0.1)
            await live.beat()
        assert [(await live.admit(Ticket("a", (1, 0)), tier)).refused for _ in range(2)] == [0, 3]

    with_redis({"redis": redis_server.url}, check)


def test_only_the_holder_writes_a_log_and_the_oldest_finished_make_room(shared):
    async def check(redis):
        logs, name = RedisLogs(redis, "test", 5000, 0) if redis else MemoryLogs(5000, 0), Name("a", "one")
        assert [await logs.create(name, writer, {"usage": b"x"}) for writer in "12"] == [True, False]
        assert await logs.write(name, "2", [b"stolen"], {}, "keep") is None
        assert (await logs.read(name, (), taker="2")).state == "busy"
        await logs.write(name, "1", [b"a", b"b"], {"f": b"v", "outcome": b"o"}, "release")
        assert await logs.read(name, ["f", "g"], 1, taker="2") == ({"f": b"v"}, [b"b"], "yours")
        assert (await logs.write(name, "1", [b"late"], {}, "keep"), await logs.delete(name, "1")) == (None, False)
        await logs.write(name, "2", [], {}, "release")
        assert [await logs.reap(seconds) for seconds in (10, 0, 0)] == [[], [[b"o", b"x"]], []]
        for number in range(4):
            assert await logs.create(Name("a", f"{number}"), "1", {"f": b""})
        assert await logs.read(name, ()) is None
        with pytest.raises(Overloaded, match="quota of 5000"):
            await logs.create(Name("a", "more"), "1", {"f": b""})
        with pytest.raises(Overloaded, match="quota of 5000"):
            await logs.write(Name("a", "0"), "1", [bytes(6000)], {}, "keep")
        assert await logs.create(Name("b", "one"), "1", {"f": b""})

    with_redis(shared, check)


def test_the_cache_keeps_to_its_size(shared):
    async def check(redis):
        cache = RedisCache(redis, 20_000, 100) if redis else MemoryCache(20_000, 100)
        for number in range(40):
            cache.put(f"{number}", bytes(744))
            await asyncio.sleep(0.003)
        await asyncio.sleep(0.1)
        assert sum([await cache.get(f"{number}") is not None for number in range(40)]) == 20
        assert (await cache.get("0"), await cache.get("39")) == (None, bytes(744))

    with_redis(shared, check)


@pytest.mark.parametrize("eviction", ["noeviction", "allkeys-lru", "volatile-ttl"])
def test_cache_entries_never_cost_a_stream_its_place(redis_server, eviction):
    redis_server.client.config_set("maxmemory", "8mb", "maxmemory-policy", eviction)

    async def check(redis):
        logs, cache = RedisLogs(redis, "streams", 10**9, 60), RedisCache(redis, 10**9, 10**6)
        for number in range(1000):
            cache.put(f"{number}", bytes(20_000))
            await asyncio.wait(redis._later)
            if number % 10 == 0:
                await logs.create(Name("a", f"{number}"), "1", {"f": bytes(10_000)})
        assert all([await logs.read(Name("a", f"{number}"), ()) for number in range(0, 1000, 10)])
        assert await cache.get("999")

    with_redis({"redis": redis_server.url}, check)
    assert redis_server.client.info("stats")["evicted_keys"] == 0


@pytest.mark.parametrize(("fault", "cause"), [("down", "cannot be reached"), ("slow", "too slow"), ("full", "is full")])
def test_without_redis_it_serves_under_its_share_of_the_limits_and_refuses_to_store(
    cluster, redis_server, fault, cause, monkeypatch
):
    monkeypatch.setattr("jaxserve.fleet.parts.BEAT_SECONDS", 0.05)
    monkeypatch.setitem(Redis.need.__kwdefaults__, "seconds", 0.5)
    only, policy = cluster.replica(Drawn()), tenants(a={"requests_per_minute": 8}, b={})
    gateways = [cluster.gateway(only, policy=policy, redis=redis_server.url) for _ in range(2)]
    wait_until(lambda: all(each.parts.redis.servers == 2 for each in gateways))
    if fault == "full":
        redis_server.client.config_set("maxmemory", 1)
    else:
        redis_server.process.send_signal(signal.SIGKILL if fault == "down" else signal.SIGSTOP)
    began = time.monotonic()
    statuses = [gateway.ask(key="a", seed=1).status_code for gateway in gateways for _ in range(12)]
    assert time.monotonic() - began < 8  # each would wait twice half a second, were Redis asked every time
    assert statuses == ([200] * 4 + [429] * 8) * 2
    assert [gateways[0].ask(key=key).status_code for key in (None, "wrong")] == [401, 401]
    stored = {"json": {"input": "a", "max_output_tokens": 16}, "headers": bearer("b")}
    for reply in (gateways[0].ask(key="b", idempotency_key="k"), gateways[0].http.post("/v1/responses", **stored)):
        assert (reply.status_code, cause in reply.text) == (503, True), reply.text
    assert (
        gateways[0].http.post("/v1/responses", **stored | {"json": stored["json"] | {"store": False}}).status_code
        == 200
    )
    redis_server.stop()
    redis_server.start()
    wait_until(
        lambda: gateways[0].parts.redis.up and gateways[0].ask(key="b", idempotency_key="again").status_code == 200
    )


def test_what_was_admitted_or_freed_during_an_outage_counts_once_redis_is_back(redis_server):
    async def check(redis):
        own, other, tier = Limits(redis), Limits(redis), Tier(requests_per_minute=2, concurrency=1)
        before, during = Ticket("a", (1, 0)), Ticket("a", (1, 0))
        assert not (await own.admit(before, tier)).refused
        redis.up = False
        await own.settle(before, (1, 0))
        assert not (await own.admit(during, tier)).refused
        await redis.beat()
        await own.beat()
        assert (await other.admit(Ticket("a", (1, 0)), tier)).refused == 3
        await own.settle(during, (1, 0))
        assert (await own.admit(Ticket("a", (1, 0)), tier)).refused == 1
        assert not (await other.admit(Ticket("a", (1, 0)), Tier(concurrency=1))).refused

    with_redis({"redis": redis_server.url}, check)
