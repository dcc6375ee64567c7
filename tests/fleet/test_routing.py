"""Which replica and which model a request goes to."""

import contextlib
import random
import re
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxserve import Client, SamplingParams
from jaxserve.api.grpc import inference_pb2 as pb
from jaxserve.fleet.policy import Route
from jaxserve.fleet.relay.prefixes import Prefixes, marks_of
from jaxserve.fleet.routing import fleet, replica, routes
from jaxserve.protocol import JaxserveError, Request
from tests.fleet.cluster import tenants, text_of
from tests.fleet.drawn import Drawn, Shouting, answer
from tests.scripted import ScriptedEncoder, wait_until


@contextlib.contextmanager
def held(gateway, backends, count, **body):
    """Requests that stay in flight."""
    for backend in backends:
        backend.hold_at = 1
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            next(stack.enter_context(gateway.stream(**body)))
        yield
    wait_until(lambda: not any(backend.active for backend in backends))


@pytest.mark.parametrize("relay", ["websocket", "grpc"])
def test_every_api_gives_through_a_gateway_what_it_gives_directly(cluster, relay):
    direct = cluster.replica(Drawn(), ScriptedEncoder())
    if relay == "grpc":  # its HTTP port is mapped, and another server has that number
        direct.parts.invitations.port = cluster.replica(Drawn("other")).parts.invitations.port
    gateway, chat = cluster.gateway(direct), [{"role": "user", "content": "Hi"}]
    assert gateway.parts.status()["replicas"][0]["relay"] == relay
    calls = {
        "/v1/completions": {
            "prompt": ["a", "b"],
            "seed": 1,
            "n": 2,
            "logprobs": 1,
            "echo": True,
            "return_token_ids": True,
        },
        "/v1/chat/completions": {"messages": chat, "seed": 2, "max_tokens": 9, "logprobs": True},
        "/v1/embeddings": {"input": ["a", "bc"]},
        "/v1/rerank": {"query": "a b", "documents": ["c", "a"]},
        "/tokenize": {"messages": chat},
        "/detokenize": {"tokens": [104, 105]},
    }
    for path, body in calls.items():
        ours, theirs = (each.http.post(path, json=body).json() | {"id": 0, "created": 0} for each in (gateway, direct))
        assert ours == theirs
        assert "error" not in ours
    for path in ("/v1/models", "/tokenizer_info"):
        assert gateway.get(path).json() == direct.get(path).json()
    params = SamplingParams(seed=3, n=3, max_tokens=12, logprobs=1, prompt_logprobs=0)
    with Client(gateway.address) as through, Client(direct.address) as plain:
        assert through.generate("x", params) == plain.generate("x", params)
        assert through.generate("x", params)[0].origin.cached_response
    assert gateway.ask(model="other").status_code == 404
    assert gateway.ask(logit_bias={"999": 1}).json() == direct.ask(logit_bias={"999": 1}).json()


def test_load_is_spread_and_a_conversation_returns_to_its_replica_through_any_gateway(cluster):
    replicas = [cluster.replica(Drawn()) for _ in range(3)]
    backends, first, second = (
        [each.backend for each in replicas],
        cluster.gateway(*replicas),
        cluster.gateway(*replicas),
    )
    with held(first, backends, 6):
        assert [backend.active for backend in backends] == [2, 2, 2]
    talks = [f"{number} " * 100 for number in range(6)]
    for talk in talks:
        first.text(talk, max_tokens=1)
    late = cluster.gateway(*replicas)
    marks, hosted = [marks_of(Request([256, *talk.encode()])) for talk in talks], second.parts.fleet.pools["m"].hosted
    wait_until(lambda: all(any(each.prefixes.cached_tokens(own) for each in hosted) for own in marks))
    for number, gateway in enumerate((first, second, late)):
        for talk in talks[::-1]:
            gateway.text(talk + "more " * (number + 1), max_tokens=1)
    homes = [Counter(r.prompt_token_ids[1] for r in b.requests if len(r.prompt_token_ids) > 9) for b in backends]
    assert sorted(count for home in homes for count in home.values()) == [4] * 6


def test_a_popular_prefix_spills_over_once_its_replica_is_busier(cluster):
    replicas = [cluster.replica(Drawn(slots=16)) for _ in range(2)]
    with held(cluster.gateway(*replicas), [each.backend for each in replicas], 12, prompt="shared " * 50):
        assert [each.backend.active for each in replicas] == [6, 6]


def test_marks_match_only_a_prefix_of_the_same_tenant_and_are_forgotten_tail_first():
    prompt, known = list(range(1000)), Prefixes(1500)
    known.add(marks_of(Request(prompt)))
    assert 600 * 7 / 8 <= known.cached_tokens(marks_of(Request([*prompt[:600], *[0] * 400]))) <= 600
    assert known.cached_tokens(marks_of(Request(prompt, tenant="other"))) == 0
    known.add(marks_of(Request(prompt[::-1])))
    assert 400 < known.cached_tokens(marks_of(Request(prompt))) < 650


def test_replicas_come_and_go_with_dns_and_with_the_policy(cluster, monkeypatch):
    one = cluster.replica(Drawn())
    port, addresses, real = int(one.address.rpartition(":")[2]), ["127.0.0.1"], socket.getaddrinfo
    two, three = cluster.replica(Drawn(), host="127.0.0.2", grpc_port=port), cluster.replica(Drawn())

    def lookup(host, *arguments, **options):
        if host != "replicas.test":
            return real(host, *arguments, **options)
        if addresses == ["broken"]:
            raise socket.gaierror(socket.EAI_AGAIN, "try again")
        return [entry for each in addresses for entry in real(each, *arguments, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", lookup)
    monkeypatch.setattr(fleet, "LOOK_SECONDS", 0.02)
    gateway = cluster.gateway(one, replica=[f"dns:///replicas.test:{port}"], policy={"routes": {}})
    one.backend.hold_at = 2
    with gateway.stream(seed=1) as stream:
        begun = [next(stream)]
        addresses[:] = ["127.0.0.2"]
        wait_until(lambda: gateway.state_of(two) == "serving" and not gateway.state_of(one))
        assert (gateway.text(seed=2), len(two.backend.requests)) == (answer("p", 2, 16), 1)
        one.backend.release.set()
        assert text_of([*begun, *stream]) == answer("p", 1, 16)
    assert len(two.backend.requests) == 1  # the first finished where it was
    addresses[:] = ["broken"]
    cluster.write_policy({"replicas": [three.address]})
    wait_until(lambda: gateway.state_of(three) == "serving")
    assert gateway.state_of(two) == "serving"


def test_a_replica_that_keeps_failing_is_ejected_and_returns(cluster, monkeypatch):
    monkeypatch.setattr(replica, "FIRST_EJECTION", 1000)
    good, bad = cluster.replica(Drawn()), cluster.replica(Drawn())
    bad.backend.fail_at = (3, JaxserveError("broken"))
    gateway = cluster.gateway(good, bad)
    for seed in range(30):
        assert gateway.text(seed=seed) == answer("p", seed, 16)
    assert len(bad.backend.requests) == 5
    assert 'jaxserve:replicas{state="ejected"} 1.0' in gateway.get("/metrics").text
    bad.backend.fail_at = None
    gateway.parts.fleet.replicas[bad.address].ejected_until = 0
    for _ in range(4):
        gateway.text()
    assert len(bad.backend.requests) > 5


def test_retries_have_a_budget(cluster, monkeypatch):
    monkeypatch.setattr(fleet, "RETRIES_SAVED", 3)
    replicas = [cluster.replica(Drawn(capacity=0)) for _ in range(3)]
    gateway = cluster.gateway(*replicas)
    replies = [gateway.ask([1]) for _ in range(50)]
    assert {(reply.status_code, reply.headers["retry-after"]) for reply in replies} == {(429, "3")}
    assert 50 < sum(each.backend.refused for each in replicas) <= 50 * 1.2 + 3


def test_the_own_region_is_filled_first_and_the_nearest_takes_the_rest(cluster):
    home, near, far = (cluster.replica(Drawn(slots=2)) for _ in range(3))
    listed = [
        {"address": each.address, "region": name} for each, name in ((far, "far"), (near, "near"), (home, "home"))
    ]
    gateway = cluster.gateway(home, near, far, replica=[], policy={"replicas": listed}, region="home")
    gateway.parts.fleet.replicas[near.address].link.round_trip = 0
    backends = [each.backend for each in (home, near, far)]
    for count, expected in ((2, [2, 0, 0]), (4, [2, 2, 0]), (8, [4, 2, 2])):
        with held(gateway, backends, count):
            assert [backend.active for backend in backends] == expected
    home.kill()
    with held(gateway, backends, 1):
        assert near.backend.active == 1


def test_a_split_follows_its_weights_and_raising_one_moves_requests_only_there():
    contents = [random.Random(seed).randbytes(8) for seed in range(4000)]
    before, after = (
        [routes.drawn("m", Route(split={"old": 100 - new, "new": new, "off": 0}), each)[0] for each in contents]
        for new in (10, 50)
    )
    assert [picks.count("new") / 4000 for picks in (before, after)] == pytest.approx([0.1, 0.5], abs=0.025)
    assert ("new", "old") not in zip(before, after, strict=True)


def test_a_rollout_names_the_version_that_answered_and_moves_without_a_restart(cluster):
    old, new = cluster.replica(Drawn("v1")), cluster.replica(Drawn("v2", fingerprint="beef"))
    gateway = cluster.gateway(old, new, policy={"routes": {"chat": {"split": {"v1": 1, "v2": 1}}}})
    replies = [gateway.ask(model="chat", seed=seed).json() for seed in range(20)]
    assert {(reply["model"], reply["system_fingerprint"]) for reply in replies} == {("v1", "f00d"), ("v2", "beef")}
    for seed, reply in enumerate(replies):
        assert text_of([reply]) == answer("p", seed, 16, fingerprint=reply["system_fingerprint"])
    cluster.write_policy({"routes": {"chat": {"split": {"v1": 0, "v2": 1}}}})
    gateway.run(gateway.parts.policies.reload())
    assert {gateway.ask(seed=seed).json()["model"] for seed in range(20)} == {"v2"}


def test_a_smaller_model_with_its_own_tokenizer_takes_simple_requests_overload_and_outages(cluster):
    large, small = cluster.replica(Drawn("large", slots=1)), cluster.replica(Shouting("small", fingerprint="5ma1"))
    route = {"fallback": "small", "rules": [{"model": "small", "max_prompt_tokens": 3, "max_tokens": 4}]}
    gateway = cluster.gateway(large, small, policy={"routes": {"large": route}}, max_queue=0, cache_ttl=0)

    def answered(prompt="long", **body):
        reply = gateway.ask(prompt, **{"model": "large", "seed": 1} | body)
        return reply.json().get("model", reply.status_code)

    assert [answered(), answered("a"), answered(max_tokens=4), answered("a", max_tokens=4)] == [*["large"] * 3, "small"]
    assert answered("a", max_tokens=4, guided_regex="a+") == "large"
    with held(gateway, [large.backend], 1, model="large"):
        reply = gateway.ask("long", model="large", seed=1, return_token_ids=True).json()
        ids = [256, *b"LONG"] * 2
        assert (reply["model"], reply["usage"]["prompt_tokens"], reply["choices"][0]["prompt_token_ids"]) == (
            "small",
            10,
            ids,
        )
        assert text_of([reply]) == answer(ids, 1, 16, fingerprint="5ma1")
        over_grpc = gateway.stub.Generate(pb.GenerateRequest(model="large", text="long", sampling={"max_tokens": 9}))
        assert (over_grpc.model, over_grpc.usage.prompt_tokens) == ("small", 10)
        assert (
            gateway.http.post("/v1/responses", json={"input": "a", "max_output_tokens": 16}).json()["model"] == "small"
        )
        assert [answered([1, 2, 3, 4]), answered(logit_bias={"5": 1}), answered(priority=2**31 - 1)] == [429] * 3
    large.kill()
    assert answered() == "small"


def test_past_the_queues_limit_callers_get_a_quick_429_but_not_a_tenant_that_has_nothing_there(cluster):
    only = cluster.replica(Drawn(slots=2))
    gateway = cluster.gateway(only, policy=tenants(flood={}, quiet={}), max_queue=4)
    only.backend.hold_at = 1
    with ThreadPoolExecutor(20) as pool:
        flood = [pool.submit(gateway.ask, key="flood") for _ in range(20)]
        wait_until(lambda: sum(each.done() for each in flood) + only.backend.active == 20)
        refused = [each.result() for each in flood if each.done()]
        assert only.backend.active == 4
        assert {(reply.status_code, int(reply.headers["retry-after"]) >= 1) for reply in refused} == {(429, True)}
        assert gateway.ask(key="quiet", max_tokens=1).status_code == 200
        only.backend.release.set()


def test_a_gateway_is_not_ready_before_a_replica_is_and_says_when_all_are_gone(cluster, monkeypatch):
    monkeypatch.setattr("jaxserve.fleet.routing.attempts.OUTAGE_WAIT", 0.1)
    only = cluster.replica(Drawn(), api_key="right")
    locked_out = cluster.gateway(only, wait=False, replica_api_key="wrong")
    wait_until(lambda: locked_out.state_of(only) == "down")
    assert "UNAUTHENTICATED" in locked_out.parts.status()["replicas"][0]["cause"]
    assert locked_out.get("/health").status_code == 503
    gateway = cluster.gateway(only, replica_api_key="right")
    only.kill()
    wait_until(lambda: gateway.state_of(only) == "down")
    assert (gateway.ask().status_code, gateway.get("/health").status_code) == (503, 200)


def test_the_manual_lists_exactly_the_fleets_metrics(cluster, redis_server, pytestconfig):
    only = cluster.replica(Drawn())
    served = cluster.gateway(only, redis=redis_server.url).get("/metrics").text + only.get("/metrics").text
    manual = (pytestconfig.rootpath / "docs/observability.md").read_text()
    others, _, rest = manual.partition("### The fleet")
    names = set(re.findall(r"^# TYPE (jaxserve:\w+)(?<!_created) ", served, re.MULTILINE))
    assert {name for name in names if f"`{name}`" not in others} == set(
        re.findall(r"jaxserve:\w+", rest.partition("\n## ")[0])
    )
