"""A stream goes on when its replica does not."""

import asyncio
import contextlib
import json
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from jaxserve import Client, SamplingParams
from jaxserve.fleet.routing.attempts import Attempts
from jaxserve.protocol import GenerationFailed, Unavailable
from jaxserve.protocol.backend import Wrapper
from tests.engines import lazy_llm
from tests.fleet.cluster import chunks, text_of
from tests.fleet.drawn import Drawn, Shouting, answer
from tests.scripted import wait_until

TOOL = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"enum": [1, 22]}}, "required": ["a"]}}


class Leaving(Wrapper):
    """Lets go of each request after a few events, as a replica that drains does at the end of its grace period."""

    def __init__(self, engine):
        super().__init__(engine)
        self.stats, self.draw, self.left = engine.stats, random.Random(0), 0

    async def generate(self, request):
        events_left = self.draw.randint(1, 6) + sum(map(len, request.output_token_ids)) // 4
        async with contextlib.aclosing(self.inner.generate(request)) as events:
            async for event in events:
                if (events_left := events_left - bool(event.token_ids)) < 0:
                    self.left += 1
                    raise Unavailable("leaving")
                yield event


@pytest.mark.hub
def test_a_real_engines_streams_are_the_same_across_many_replicas(cluster, monkeypatch):
    monkeypatch.setattr("jaxserve.fleet.relay.link.Lost", Unavailable)
    failed = Attempts.failed  # one replica stands for many
    monkeypatch.setattr(Attempts, "failed", lambda self, *failure: (failed(self, *failure), self._tried.clear()))
    question = [{"role": "user", "content": "Add 1, then name a river in 東京."}]
    cases = [
        ({"n": 3, "presence_penalty": 1, "repetition_penalty": 1.3, "min_tokens": 6, "stop": ["the r", "."]}, {}),
        ({"logprobs": 2, "prompt_logprobs": 1, "top_p": 0.9, "temperature": 1.5}, {}),
        ({"n": 2, "structured_outputs": {"regex": "(東京|川)+ is [a-z]{9}, for (sure|certain)"}}, {}),
        ({"n": 2}, {"tools": [{"type": "function", "function": TOOL}], "tool_choice": "required"}),
    ]
    with lazy_llm("HuggingFaceTB/SmolLM2-135M-Instruct", max_decode_steps=1, tool_call_parser="hermes") as llm:
        leaving = Leaving(llm.backend)
        with Client(cluster.gateway(cluster.replica(leaving), cache_ttl=0).address) as client:
            for seed, (settings, options) in enumerate(cases):
                params, before = SamplingParams(max_tokens=24, seed=seed, **settings), leaving.left
                (moved,) = client.chat(question, params, **options)
                assert [moved] == llm.chat(question, params, **options)
                assert leaving.left > before
                assert not moved.origin.inexact_failover
            assert moved.outputs[0].message.tool_calls


@pytest.mark.parametrize("stream", [True, False])
def test_samples_go_on_from_where_each_was_with_the_seed_that_the_gateway_drew(cluster, stream):
    first = cluster.replica(Drawn())
    gateway = cluster.gateway(first, policy={"routes": {}})
    first.backend.hold_at = 5  # by then the third sample has ended
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(gateway.ask, n=3, max_tokens=10, stream=stream)
        wait_until(lambda: gateway.parts.fleet.pools["m"].generation_tokens == 14)
        first.kill()
        second = cluster.replica(Drawn(), grpc_port=int(first.address.rpartition(":")[2]))
        got = list(chunks(asked.result())) if stream else [asked.result().json()]
    (seed,) = {chunk["seed"] for chunk in got}
    assert [text_of(got, index) for index in range(3)] == [
        answer("p", seed, 10 - 3 * index, index) for index in range(3)
    ]
    assert sum(choice["finish_reason"] is not None for chunk in got for choice in chunk["choices"]) == 3
    assert list(map(len, second.backend.requests[0].output_token_ids)) == [5, 5, 4]
    assert not any("inexact_failover" in chunk for chunk in got)


@pytest.mark.parametrize(
    ("others", "taker", "flagged"),
    [
        ([{"fingerprint": "beef"}, {}], 1, False),
        ([{"fingerprint": "beef"}], 0, True),
        ([{"info": {"determinism": "fast"}}], 0, True),
    ],
)
def test_the_same_fingerprint_is_preferred_and_any_other_is_flagged(cluster, others, taker, flagged):
    first, rest = cluster.replica(Drawn()), [cluster.replica(Drawn(**each)) for each in others]
    foreign = cluster.replica(Shouting(fingerprint="0the"))
    gateway = cluster.gateway(first, policy={"routes": {}})
    first.backend.hold_at = 1
    with gateway.stream(seed=1) as stream:
        head = next(stream)
        cluster.write_policy({"replicas": [each.address for each in (foreign, *rest)]})
        gateway.run(gateway.parts.policies.reload())
        wait_until(lambda: all(gateway.state_of(each) == "serving" for each in (foreign, *rest)))
        first.kill()
        tail = list(stream)
    fingerprint = rest[taker].backend.model_info.fingerprint
    assert text_of([head, *tail]) == answer("p", 1, 1) + answer("p", 1, 16, fingerprint=fingerprint)[1:]
    assert {(chunk.get("inexact_failover", False), chunk["system_fingerprint"]) for chunk in tail} == {
        (flagged, fingerprint)
    }
    assert gateway.ask(seed=1).json().get("cached_response", False) is not flagged


def test_a_replica_that_answers_but_makes_no_step_loses_its_requests(cluster):
    replicas = [cluster.replica(Drawn()) for _ in range(2)]
    gateway = cluster.gateway(*replicas, stall_timeout=0.3, replica_timeout=2, cache_ttl=0)
    replicas[0].backend.hold_at = 3
    assert [gateway.text([seed], seed=seed) for seed in range(4)] == [answer([seed], seed, 16) for seed in range(4)]
    assert (len(replicas[0].backend.requests), replicas[0].backend.cancelled) == (1, 1)


def test_a_caller_that_leaves_or_runs_out_of_time_stops_the_work(cluster):
    only = cluster.replica(Drawn())
    gateway = cluster.gateway(only)
    only.backend.hold_at = 1
    for body in ({}, {"seed": 1}):
        with gateway.stream(**body) as stream:
            next(stream)
        assert gateway.ask(timeout=0.05, **body).status_code == 504
        wait_until(lambda: not only.backend.active)
    (hosted,) = gateway.parts.fleet.pools["m"].hosted
    assert (hosted.engine.own, hosted.link.unread, hosted.link.idle) == (0, {}, True)


class Processes:
    """Replicas that keep their ports across restarts."""

    def __init__(self, spawn, delay, count=3):
        self._spawn, self._delay = spawn, delay
        self.replicas = [each.ready() for each in [self._start() for _ in range(count)]]

    def gateway(self, *flags):
        listed = [f"--replica={each.address}" for each in self.replicas]
        process = self._spawn(
            "gateway", "--port=0", "--grpc-port=0", *listed, *flags, module="tests.fleet.drawn"
        ).ready()
        threading.Thread(target=process.stdout.read, daemon=True).start()
        return process

    def restart(self, index):
        self.replicas[index].wait()
        self.replicas[index] = self._start(f"--grpc-port={self.replicas[index].address.rpartition(':')[2]}").ready()

    def _start(self, *flags):
        return self._spawn("serve", self._delay, "--grace-period=0.3", *flags, module="tests.fleet.drawn")


@pytest.mark.slow
def test_200_streams_outlast_kills_a_freeze_a_drain_and_a_gateway(spawn, redis_server, tmp_path):
    fleet, tokens, got = Processes(spawn, 0.1), 150, [[] for _ in range(200)]
    flags = ("--redis", redis_server.url, "--replica-timeout=1.5", "--usage-log", tmp_path / "usage")
    doomed, lasting = fleet.gateway(*flags), fleet.gateway(*flags)

    async def follow(http, number):
        body = {"prompt": f"p{number}", "seed": number, "max_tokens": tokens, "stream": True}
        keyed = {"idempotency-key": f"key {number}"} if number % 4 == 0 else {}
        for url in [doomed.url] * bool(keyed) + [lasting.url]:
            headers = keyed | ({"last-event-id": str(len(got[number]) - 1)} if got[number] else {})
            with contextlib.suppress(*[httpx.TransportError] * (url == doomed.url)):
                async with http.stream("POST", f"{url}/v1/completions", json=body, headers=headers) as reply:
                    assert reply.status_code == 200
                    async for line in reply.aiter_lines():
                        got[number] += [json.loads(line[6:])] if line.startswith("data: {") else []

    async def follow_all():
        async with httpx.AsyncClient(trust_env=False, timeout=100, limits=httpx.Limits(max_connections=None)) as http:
            await asyncio.gather(*(follow(http, number) for number in range(200)))

    def after(count):
        wait_until(lambda: streams.done() or min(map(len, got)) >= count, 100)

    with ThreadPoolExecutor() as pool:
        streams = pool.submit(asyncio.run, follow_all())
        after(2)
        fleet.replicas[0].kill()
        fleet.restart(0)
        fleet.replicas[1].send_signal(signal.SIGSTOP)
        after(min(map(len, got)) + 10)
        fleet.replicas[1].send_signal(signal.SIGCONT)
        fleet.replicas[2].terminate()
        doomed.kill()
        assert min(map(len, got)) < tokens
        fleet.restart(2)
        streams.result()
    assert [text_of(each) for each in got] == [answer(f"p{number}", number, tokens) for number in range(200)]
    wait_until(lambda: (tmp_path / "usage").read_text().count("\n") >= 200)
    records = [json.loads(line) for line in (tmp_path / "usage").read_text().splitlines()]
    assert [(record["outcome"], record["completion_tokens"]) for record in records] == [("finished", tokens)] * 200


@pytest.mark.slow
def test_a_request_that_kills_replicas_spares_the_last_and_is_then_refused(spawn):
    fleet = Processes(spawn, 0.01)
    with Client(fleet.gateway().address) as client, ThreadPoolExecutor() as pool:
        poison = pool.submit(client.generate, "POISON")
        wait_until(lambda: sum(each.poll() is not None for each in fleet.replicas) == 2)
        time.sleep(0.3)
        (spared,) = [each for each in fleet.replicas if each.poll() is None]
        assert client.generate("p", SamplingParams(seed=1))[0].outputs[0].text == answer("p", 1, 16)
        assert not poison.done()
        fleet.restart(next(index for index, each in enumerate(fleet.replicas) if each is not spared))
        with pytest.raises(GenerationFailed, match="replicas kept dying"):
            poison.result()
        with pytest.raises(GenerationFailed, match="replicas kept dying"):
            client.generate("POISON")
        assert spared.poll() is None


@pytest.mark.parametrize(("replicas", "killed"), [(3, 2), pytest.param(6, 3, marks=pytest.mark.slow)])
def test_neither_tokens_between_deaths_nor_a_retry_let_a_request_kill_the_rest(cluster, replicas, killed):
    nodes = [cluster.replica(Drawn()) for _ in range(replicas)]
    gateway, dead = cluster.gateway(*nodes, failover_wait=0.1, cache_ttl=0), []
    pool = gateway.parts.fleet.pools["m"]
    with ThreadPoolExecutor() as threads:
        for _ in range(3):
            for node in nodes:
                node.backend.hold_at = 2
            asked = threads.submit(gateway.ask, [6])
            while not asked.done():
                time.sleep(0.005)
                busy = [node for node in nodes if node.backend.active and node not in dead]
                if busy and pool.generation_tokens >= 2 * (len(dead) + 1):
                    dead += busy
                    for node in nodes:
                        node.backend.hold_at += 2 * (node not in dead)
                    busy[0].kill()
            assert asked.result().status_code == 503
    assert sum(bool(node.backend.requests) for node in nodes) == killed
