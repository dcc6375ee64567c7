"""Idempotency keys, resuming, stored responses and the response cache."""

import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

from jaxserve.api.grpc import inference_pb2 as pb
from jaxserve.protocol import GenerationFailed, Unavailable
from tests.fleet.cluster import bearer, tenants, text_of
from tests.fleet.drawn import Drawn, Shouting, answer
from tests.scripted import wait_until

KEY = {"idempotency-key": "k"}


def two_fronts(cluster, shared, replica, **settings):
    """Without Redis, one server stands for both."""
    first = cluster.gateway(replica, **shared, **settings)
    return first, cluster.gateway(replica, **shared, **settings) if shared else first


def test_a_caller_resumes_through_any_gateway_and_all_is_one_generation_and_one_record(cluster, shared):
    only = cluster.replica(Drawn())
    first, second = two_fronts(cluster, shared, only, usage=True)
    body = {"headers": KEY, "n": 2, "logprobs": 1, "stream_options": {"include_usage": True}}
    only.backend.hold_at = 4
    with first.stream(**body) as stream:
        head = list(itertools.islice(stream, 3))
    with second.stream(**body | {"headers": KEY | {"last-event-id": "2"}}) as stream:
        middle = list(itertools.islice(stream, 5))
        only.backend.release.set()
        tail = list(stream)
    with first.stream(**body) as stream:
        whole = list(stream)
    assert [chunk | {"created": 0} for chunk in head + middle + tail] == [chunk | {"created": 0} for chunk in whole]
    assert [chunk["event_id"] for chunk in whole] == list(range(16 + 13 + 1))
    assert text_of(whole, 1) == answer("p", whole[0]["seed"], 13, 1)
    assert second.text(headers=KEY, n=2, logprobs=1) == text_of(whole)
    assert first.ask(stream=True, last_event_id=28, **body).text.startswith("id: 29\ndata: ")
    assert len(only.backend.requests) == 1
    assert [(r["completion_tokens"], r["outcome"]) for r in cluster.usage(1)] == [(29, "finished")]


def test_callers_that_race_with_one_key_share_a_generation_and_another_request_is_refused(cluster, shared):
    only = cluster.replica(Drawn(delay=0.005))
    fronts = two_fronts(cluster, shared, only)
    with ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(lambda number: fronts[number % 2].text(headers=KEY), range(6)))) == 1
    assert len(only.backend.requests) == 1
    for other in ({"prompt": "q"}, {"seed": 1}, {"max_tokens": 3}):
        assert fronts[0].ask(headers=KEY, **other).json()["error"]["code"] == "idempotency_key_reused"
    assert (
        fronts[0].ask(stream=True, idempotency_key="new", last_event_id=0).json()["error"]["code"] == "stream_not_found"
    )
    assert fronts[0].ask(stream=True, last_event_id=0).status_code == 400
    several = [fronts[0].ask(["a", "b"], idempotency_key="two").json()["choices"] for _ in range(2)]
    assert (several[0], len(only.backend.requests)) == (several[1], 3)


def test_over_grpc_it_resumes_from_the_ids_so_far(cluster):
    server = cluster.replica(Drawn())
    request = pb.GenerateRequest(text="p", idempotency_key="k", sampling={"n": 2, "max_tokens": 5})
    whole = server.stub.Generate(request)
    request.sampling.seed = whole.seed
    request.output_token_ids.extend(pb.TokenIds(ids=output.token_ids[:3]) for output in whole.outputs)
    rest = server.stub.Generate(request)
    assert [(o.offset, o.text, o.finish_reason) for o in rest.outputs] == [
        (3, whole.outputs[0].text[3:], 2),
        (2, "", 2),
    ]
    request.output_token_ids[0].ids[0] = 1
    with pytest.raises(grpc.RpcError, match="are not what"):
        server.stub.Generate(request)
    assert len(server.backend.requests) == 1


def test_a_refusal_leaves_the_key_free_and_an_unread_request_ends_after_the_grace_time(cluster, shared):
    server = cluster.replica(Drawn(capacity=0), usage=True, resume_grace=1, **shared)
    assert server.ask(headers=KEY).status_code == 429
    server.backend.capacity, server.backend.hold_at = 1, 2
    with server.stream(headers=KEY) as stream:
        next(stream)
    assert server.backend.active == 1
    assert [(r["completion_tokens"], r["outcome"]) for r in cluster.usage(1)] == [(2, "abandoned")]
    wait_until(lambda: not server.backend.active)
    assert server.ask(headers=KEY).json()["error"]["code"] == "stream_expired"


def test_what_a_closed_gateway_left_is_taken_over_or_else_recorded_by_another(cluster, redis_server):
    only, policy = cluster.replica(Drawn()), tenants(a={"concurrency": 2})
    first, second = two_fronts(cluster, {"redis": redis_server.url}, only, usage=True, resume_grace=1.5, policy=policy)
    only.backend.hold_at = 2
    with first.stream(key="a", headers=KEY) as one, first.stream(key="a", idempotency_key="left") as other:
        head = [next(one), next(one)]
        next(other), next(other)
        first.run(first.parts.journal.close())
        assert "send it again to resume" in next(one)["error"]["message"]
    wait_until(lambda: not only.backend.active)
    only.backend.release.set()
    with second.stream(key="a", headers=KEY, last_event_id=1) as stream:
        assert text_of([*head, *stream]) == answer("p", head[0]["seed"], 16)
    assert sorted((r["completion_tokens"], r["outcome"]) for r in cluster.usage(2)) == [
        (2, "abandoned"),
        (16, "finished"),
    ]


def test_a_tenants_streams_have_a_quota(cluster, shared):
    server = cluster.replica(Drawn(), policy=tenants(a={}, b={}), tenant_storage_mb=0.01, **shared)
    statuses = [server.ask(key="a", idempotency_key=f"{number}").status_code for number in range(8)]
    assert statuses == sorted(statuses)
    assert set(statuses) == {200, 429}
    assert [server.ask(key=key, idempotency_key=name).status_code for key, name in ("a0", "b7")] == [200, 200]


def test_a_response_is_followed_continued_and_cancelled_through_another_gateway(cluster, redis_server):
    only = cluster.replica(Drawn())
    first, second = two_fronts(cluster, {"redis": redis_server.url}, only)
    with first.openai() as one, second.openai() as other:
        made = one.responses.create(model="m", input="a", max_output_tokens=16, background=True)
        events = list(other.responses.retrieve(made.id, stream=True, starting_after=1))
        assert [event.sequence_number for event in events] == list(range(2, len(events) + 2))
        text = events[-1].response.output_text
        other.responses.create(model="m", input="b", max_output_tokens=16, previous_response_id=made.id)
        assert [message["content"] for message in only.backend.chats[-1].messages] == ["a", text, "b"]
        only.backend.hold_at = 1
        assert (
            other.responses.cancel(one.responses.create(model="m", input="a", background=True).id).status == "cancelled"
        )
        wait_until(lambda: not only.backend.active)
        other.responses.delete(made.id)
    assert first.get(f"/v1/responses/{made.id}").status_code == 404


def test_what_version_1_left_in_redis_is_resumed(cluster, redis_server):
    for key, value in json.loads(Path(__file__).with_name("version-1.json").read_text()).items():
        if isinstance(value, dict):
            redis_server.client.hset(key, mapping=value)
        else:
            redis_server.client.rpush(key, *map(bytes.fromhex, value))
    server = cluster.replica(Drawn(), redis=redis_server.url, policy=tenants(a={}))
    assert server.text(key="a", headers=KEY, seed=1, max_tokens=6) == answer("p", 1, 6)
    assert list(map(len, server.backend.requests[0].output_token_ids)) == [3]
    stored = server.http.get(f"/v1/responses/resp_{'0' * 32}/input_items", headers=bearer("a")).json()
    assert stored["data"][0]["content"][0]["text"] == "Hi"


def test_only_a_decided_request_is_cached_whole_and_only_for_its_time(cluster, shared):
    only = cluster.replica(Drawn(), Drawn("fast", fingerprint="fa57", info={"determinism": "fast"}))
    first, second = two_fronts(cluster, shared, only, cache_ttl=1.5, policy=tenants(a={}), usage=True)
    body = {"key": "a", "seed": 1, "n": 2, "logprobs": 1, "echo": True}
    made = first.ask(**body).json()
    wait_until(lambda: not first.parts.redis or not first.parts.redis._later)
    found = second.ask(**body).json()
    assert (found["choices"], found["cached_response"], len(only.backend.requests)) == (made["choices"], True, 1)
    assert [record["cached_response"] for record in cluster.usage(2)] == [False, True]
    others = [{"seed": 2}, {"stop": "z"}, {"cache_salt": "s"}, {"headers": {"cache-control": "no-cache"}}]
    others += [{"seed": None}, {"model": "fast"}, {"seed": 3, "headers": {"cache-control": "no-store"}}] * 2 + [
        {"seed": 3}
    ]
    assert not any("cached_response" in second.ask(**body | other).json() for other in others)
    time.sleep(1.6)
    assert "cached_response" not in second.ask(**body).json()
    wait_until(lambda: "cached_response" in second.ask(key="a", temperature=0).json())
    assert second.http.delete("/admin/cache", headers=bearer("admin")).json() == {"cleared": True}
    assert "cached_response" not in first.ask(key="a", temperature=0).json()


def test_identical_requests_in_flight_share_a_generation_across_gateways_and_outlast_the_first(cluster):
    replicas = [cluster.replica(Drawn()) for _ in range(3)]
    first, second = cluster.gateway(*replicas), cluster.gateway(*replicas)
    for each in replicas:
        each.backend.hold_at = 2
    with first.stream(temperature=0) as leader:
        next(leader)
        with first.stream(temperature=0) as beside, second.stream(temperature=0) as elsewhere:
            leader.close()
            for each in replicas:
                each.backend.release.set()
            assert text_of(beside) == text_of(elsewhere) == answer("p", None, 16)
    assert sum(len(each.backend.requests) for each in replicas) == 1


def test_a_failure_that_would_repeat_is_kept_under_its_key(cluster, shared):
    server = cluster.replica(Drawn(), usage=True, **shared)
    server.backend.fail_at = (1, GenerationFailed("no finite logit"))
    assert {server.ask(headers=KEY).json()["error"]["message"] for _ in range(3)} == {"no finite logit"}
    assert (len(server.backend.requests), [record["outcome"] for record in cluster.usage(1)]) == (1, ["failed"])


@pytest.mark.parametrize(("call", "records"), [("create", []), ("write", [(1, "finished")])])
def test_a_call_to_the_store_that_fails_but_lands_neither_loses_nor_invents_a_record(cluster, shared, call, records):
    server = cluster.replica(Drawn(), usage=True, resume_grace=1, **shared)
    journal, real = server.parts.journal, getattr(server.parts.journal.logs, call)

    async def in_doubt(*arguments, **options):
        await real(*arguments, **options)
        raise Unavailable("too slow")

    setattr(journal.logs, call, in_doubt)
    assert server.ask(headers=KEY, max_tokens=1).status_code == 503
    journal.grace = -100
    server.run(journal.beat())
    server.text(max_tokens=2)
    assert [(r["completion_tokens"], r["outcome"]) for r in cluster.usage(len(records) + 1)] == [
        *records,
        (2, "finished"),
    ]


def test_a_request_that_began_on_a_fallback_is_known_again_and_goes_on_only_in_that_vocabulary(cluster, redis_server):
    large, small = cluster.replica(Drawn("large")), cluster.replica(Shouting("small", fingerprint="5ma1"))
    settings = {"policy": {"routes": {"large": {"fallback": "small"}}}, "redis": redis_server.url, "failover_wait": 0.1}
    first, second = cluster.gateway(small, **settings), cluster.gateway(large, small, **settings)
    body, small.backend.hold_at = {"model": "large", "headers": KEY, "seed": 1}, 1
    with first.stream(**body) as stream:
        next(stream)
        first.run(first.parts.journal.close())
    small.kill()
    wait_until(lambda: second.state_of(small) == "down")
    assert (second.ask(**body).status_code, large.backend.requests) == (503, [])
    cluster.replica(Shouting("small", fingerprint="5ma1"), grpc_port=int(small.address.rpartition(":")[2]))
    wait_until(lambda: second.state_of(small) == "serving")
    assert second.text(**body) == answer([256, *b"P"] * 2, 1, 16, fingerprint="5ma1")
