"""Adapters, new weights and sleep, on a replica and through a gateway."""

import asyncio
import json
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxserve import AdminClient, Client, SamplingParams, evaluate, run_batch
from jaxserve.api.grpc.kserve import kserve_pb2 as kserve
from jaxserve.api.on_demand import Shelved
from jaxserve.batch.errors import JobChanged
from jaxserve.fleet.folders import Folders
from jaxserve.fleet.relay.outbox import Outbox
from jaxserve.fleet.relay.prefixes import marks_of
from jaxserve.protocol import ConfigError, InvalidRequest, NotFound, PermissionDenied, Request, Unauthenticated
from jaxserve.protocol.frontend import Frontend
from tests.api.test_kserve import call as kserve_call
from tests.api.test_websocket import completion, connect, send
from tests.fleet.cluster import bearer, hashed, tenants, text_of
from tests.fleet.drawn import Changing, Drawn, answer
from tests.fleet.test_engines import on_demand
from tests.scripted import ScriptedEncoder, wait_until

ADMIN = {"admin_keys": [hashed("admin")]}
GREEDY = SamplingParams(temperature=0, max_tokens=16)


@pytest.fixture
def shelf(tmp_path):
    """The allowed folder, with versions `v1` and `v2`."""
    for name in ("v1", "v2", "empty"):
        (tmp_path / "shelf" / name).mkdir(parents=True)
    for name in ("v1", "v2"):
        (tmp_path / "shelf" / name / "weights").write_text(name)
    return tmp_path / "shelf"


@pytest.fixture
def start(cluster, shelf):
    return lambda *backends, policy=ADMIN, **more: cluster.replica(
        *backends or [Changing()], policy=policy, weights_dirs=[str(shelf)], **more
    )


def admin(node, path, method="POST", /, key="admin", **body):
    body = {name: str(value) if isinstance(value, os.PathLike) else value for name, value in body.items()}
    return node.http.request(method, path if path[0] == "/" else f"/admin/{path}", json=body, headers=bearer(key))


def listed(node, key=None):
    cards = node.http.get("/v1/models", headers=bearer(key)).json()["data"]
    return {card["id"]: (card["parent"], card["system_fingerprint"]) for card in cards}


def said(fingerprint, seed=1):
    return answer("p", seed, 16, fingerprint=fingerprint)


def start_batch(node, model, count, key=None):
    body = {"model": model, "prompt": "p", "seed": 1}
    lines = "\n".join(json.dumps({"custom_id": str(i), "url": "/v1/completions", "body": body}) for i in range(count))
    file = node.http.post("/v1/files", data={"purpose": "batch"}, files={"file": lines.encode()}, headers=bearer(key))
    made = {"input_file_id": file.json()["id"], "endpoint": "/v1/completions"}
    return node.http.post("/v1/batches", json=made, headers=bearer(key)).json()["id"]


def end_of_batch(node, name, key=None):
    """Its replies, or else its error's code."""

    def get(path):
        return node.http.get(path, headers=bearer(key))

    wait_until(lambda: get(f"/v1/batches/{name}").json()["status"] in ("completed", "failed"))
    if (batch := get(f"/v1/batches/{name}").json())["errors"]:
        return batch["errors"]["data"][0]["code"]
    lines = get(f"/v1/files/{batch['output_file_id']}/content").text.splitlines()
    return [json.loads(line)["response"]["body"] for line in lines]


@pytest.mark.parametrize("through_gateway", [False, True])
def test_an_adapter_is_a_model_on_every_api(cluster, start, shelf, through_gateway):
    replica = start()
    node = cluster.gateway(replica) if through_gateway else replica
    assert admin(replica, "/v1/load_lora_adapter", lora_name="org/a", lora_path=shelf / "v1").text.startswith("Success")
    wait_until(lambda: listed(node) == {"m": (None, "f00d"), "org/a": ("m", "f00d+v1")})
    own = {"model": "org/a", "system_fingerprint": "f00d+v1"}
    assert (node.text(model="org/a", seed=1), node.text(seed=1)) == (said("f00d+v1"), said("f00d"))
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    for path, body in {"chat/completions": chat, "responses": {"input": "Hi", "max_output_tokens": 16}}.items():
        assert node.http.post(f"/v1/{path}", json=body | {"model": "org/a"}).json().items() >= own.items()
    with connect(node) as socket:
        send(socket, completion("1", model="org/a"))
        assert json.loads(socket.recv(10))["data"].items() >= own.items()
    (line,) = end_of_batch(node, start_batch(node, "org/a", 1))
    assert (line.items() >= own.items(), line["choices"][0]["text"]) == (True, said("f00d+v1"))
    text = {"name": "text_input", "datatype": "BYTES", "shape": [1], "contents": {"bytes_contents": [b"p"]}}
    reply = kserve_call(node, "ModelInfer", kserve.ModelInferRequest(model_name="org/a", inputs=[text]))
    assert (reply.model_name, reply.parameters["fingerprint"].string_param) == ("org/a", "f00d+v1")
    with Client(node.address) as plain, Client(node.address, model="org/a") as named:
        outputs = [*plain.generate(["p", "p"], GREEDY, lora_request=["org/a", None]), *named.generate("p", GREEDY)]
        assert [each.outputs[0].text for each in outputs] == [said(f, None) for f in ("f00d+v1", "f00d", "f00d+v1")]
        assert [(i.model, i.parent, i.lora_rank) for i in plain.models()] == [("m", "", 0), ("org/a", "m", 8)]
    assert admin(replica, "/v1/unload_lora_adapter", lora_name="org/a", lora_int_id=1).text.startswith("Success")
    wait_until(lambda: list(listed(node)) == ["m"])
    assert node.ask(model="org/a", seed=1).status_code == 404


@pytest.mark.parametrize("through_gateway", [False, True])
def test_another_tenants_adapter_is_like_none_at_all(cluster, start, shelf, through_gateway):
    policy = tenants(acme={"models": ["m"]}, other={})
    policy["routes"] = {"own": {"split": {"secret": 1}}, "mixed": {"split": {"m": 2, "secret": 1}}}
    replica = start(policy=policy, api_key="operator", usage=not through_gateway)
    node = replica
    if through_gateway:
        node = cluster.gateway(replica, policy=policy, usage=True, api_key="operator", replica_api_key="operator")

    def view(key):
        replies = [node.ask(key=key, model="secret"), node.ask(key=key, model="own")]
        replies += [node.http.get(path, headers=bearer(key)) for path in ("/v1/models", "/v1/models/secret")]
        replies += [node.http.post("/tokenize", json={"model": "secret", "prompt": "p"}, headers=bearer(key))]
        with Client(node.address, api_key=key) as client, pytest.raises(NotFound) as refusal:
            client.generate("p", lora_request="secret")
        return [(each.status_code, each.text) for each in replies], str(refusal.value)

    before = view("other"), view("operator")
    admin(replica, "adapters", name="secret", path=shelf / "v1", tenant="acme")
    admin(replica, "adapters", name="secret", path=shelf / "v2", replace=True)  # it keeps its owner
    wait_until(lambda: listed(node, "acme").get("secret") == ("m", "f00d+v2"))
    assert (view("other"), view("operator")) == before
    assert end_of_batch(node, start_batch(node, "secret", 1, "other"), "other") == "model_not_found"
    assert node.text(key="acme", model="secret", seed=1) == said("f00d+v2")
    assert [(record["tenant"], record["model"]) for record in cluster.usage(1)] == [("acme", "secret")]
    assert end_of_batch(node, start_batch(node, "secret", 1, "acme"), "acme")[0]["model"] == "secret"
    for each in {node, replica}:
        metrics = each.get("/metrics").text
        assert ("secret" in metrics, "acme" in metrics) == (False, False)
        assert re.search(r'request_success_total{finished_reason="length",model_name="m"} [12].0', metrics)
    if through_gateway:
        assert {node.ask(key="other", model="mixed", seed=seed).json()["model"] for seed in range(12)} == {"m"}
        assert node.ask(key="acme", model="own").status_code == 403  # a route is allowed by its own name
    admin(replica, "adapters", name="shared", path=shelf / "v1")
    wait_until(lambda: "shared" in listed(node, "other"))
    assert [node.ask(key=key, model="shared").status_code for key in ("other", "acme")] == [200, 403]


def test_a_gateway_sends_an_adapter_only_where_it_is_and_counts_it_against_its_parents_slots(cluster, start, shelf):
    has, lacks = start(Changing(adapters={"a": ""}, slots=1)), start(Changing(slots=1))
    gateway = cluster.gateway(has, lacks, max_queue=0, policy=ADMIN)
    assert {gateway.ask(model="a").json()["system_fingerprint"] for _ in range(4)} == {"f00d+a"}
    assert lacks.backend.requests == []
    (entry,) = admin(gateway, "adapters", "GET").json()["adapters"]
    assert (entry["name"], entry["replica"]) == ("a", has.address)
    for path, body in {"adapters": {"name": "b", "path": "v"}, "weights": {"path": "v"}, "sleep": {}}.items():
        assert "make this call on each replica" in admin(gateway, path, **body).json()["error"]["message"]
    has.backend.hold_at = lacks.backend.hold_at = 1
    with gateway.stream(model="a", seed=1) as stream, gateway.stream() as other, ThreadPoolExecutor() as pool:
        head, _ = next(stream), next(other)
        assert (len(lacks.backend.requests), gateway.ask().status_code) == (1, 429)
        unloading = pool.submit(admin, has, "adapters/a", "DELETE")
        wait_until(lambda: "a" not in listed(gateway))
        assert (gateway.ask(model="a").status_code, has.ask(model="a").status_code) == (404, 404)
        assert not unloading.done()
        has.backend.release.set()
        assert (text_of([head, *stream]), unloading.result().json()["name"]) == (said("f00d+a"), "a")
    admin(lacks, "adapters", name="b", path=shelf / "v1")
    wait_until(lambda: "b" in listed(gateway))
    lacks.kill()
    wait_until(lambda: gateway.state_of(lacks) == "down")
    assert "b" in listed(gateway)  # an outage is no unload


def test_no_cache_answers_for_weights_or_an_adapter_that_were_replaced(cluster, start, shelf):
    replica = start(Changing(adapters={"a": ""}))
    gateway, prompt = cluster.gateway(replica), "x" * 64
    marks, pools = marks_of(Request([256, *prompt.encode()])), gateway.parts.fleet.pools

    def ask():
        replies = [gateway.ask(model=name, seed=1).json() for name in ("m", "a")]
        return [(each["choices"][0]["text"], each.get("cached_response", False)) for each in replies]

    def seen():
        return [pools[name].main.prefixes.cached_tokens(marks) for name in ("m", "a")]

    gateway.ask(prompt, model="a")
    assert seen() == [0, 64]
    gateway.ask(prompt)
    assert [ask(), ask()] == [[(said("f00d"), cached), (said("f00d+a"), cached)] for cached in (False, True)]
    admin(replica, "/v1/load_lora_adapter", lora_name="a", lora_path=shelf / "v1", load_inplace=True)
    assert (ask(), seen()) == ([(said("f00d"), True), (said("f00d+v1"), False)], [64, 0])
    refused = admin(replica, "weights", path=shelf / "empty")
    assert (refused.status_code, "has no weights" in refused.text) == (400, True)
    assert ask() == [(said("f00d"), True), (said("f00d+v1"), True)]
    assert admin(replica, "weights", path=shelf / "v2").json() == {"model": "m", "fingerprint": "v2"}
    assert (ask(), seen()) == ([(said("v2"), False), (said("v2+v1"), False)], [0, 0])
    for node in (replica, gateway):
        assert listed(node) == {"m": (None, "v2"), "a": ("m", "v2+v1")}
        assert re.findall(r'model_info{.*fingerprint="(\w+)"', node.get("/metrics").text) == ["v2"]


def test_a_replica_that_takes_new_weights_is_avoided_and_not_taken_for_hung(cluster, start, shelf):
    slow, other = start(), start()
    both, alone = cluster.gateway(slow, other), cluster.gateway(slow, stall_timeout=0.2, replica_timeout=1)
    slow.backend.loaded.clear()
    with ThreadPoolExecutor() as pool:
        update = pool.submit(admin, slow, "weights", path=shelf / "v1")
        wait_until(lambda: slow.backend.updating)
        waiting = pool.submit(alone.ask, seed=1)
        assert [both.text(seed=seed) for seed in range(4)] == [said("f00d", seed) for seed in range(4)]
        with pytest.raises(TimeoutError):
            waiting.result(0.5)
        slow.backend.loaded.set()
        assert (update.result().status_code, waiting.result().json()["choices"][0]["text"]) == (200, said("v1"))
    assert alone.parts.fleet.counts["failover", "m"] == 0


@pytest.mark.parametrize(
    ("model", "first", "second", "whole"),
    [("m", None, "v1", None), ("m", "v1", None, None), ("m", "v1", "v1", "v1"), ("a", "v1", "v2", None)],
)
def test_a_failover_never_joins_two_versions(cluster, start, shelf, model, first, second, whole):
    dying, spare = start(), start()
    for node, version in ((dying, first), (spare, second)):
        if version:
            admin(node, *(["weights"] if model == "m" else ["adapters"]), path=shelf / version, **named(model))
    admin(spare, "sleep")
    gateway = cluster.gateway(dying, replica=[dying.address, spare.address])
    dying.backend.hold_at = 1
    with gateway.stream(model=model, seed=1) as stream:
        head = next(stream)
        admin(spare, "wake")
        wait_until(lambda: gateway.state_of(spare) == "serving")
        dying.kill()
        tail = list(stream)
    if whole:
        assert (text_of([head, *tail]), "inexact_failover" in tail[0]) == (said(whole), False)
    else:
        assert ["other weights now" in chunk["error"]["message"] for chunk in tail] == [True]


def test_a_failover_that_meets_a_swap_on_its_new_replica_joins_nothing(cluster, start, shelf):
    dying, spare = start(), start()
    gateway = cluster.gateway(dying, spare)
    dying.backend.hold_at = 1
    spare.backend.loaded.clear()
    with ThreadPoolExecutor() as pool:
        update = pool.submit(admin, spare, "weights", path=shelf / "v1")
        wait_until(lambda: spare.backend.updating)
        with gateway.stream(seed=1) as stream:
            next(stream)
            dying.kill()
            wait_until(lambda: spare.backend.requests)  # it was sent there for the old fingerprint
            spare.backend.loaded.set()
            assert ["other weights now" in chunk["error"]["message"] for chunk in stream] == [True]
        assert update.result().status_code == 200


def test_a_change_replies_only_once_the_gateways_know_of_it(cluster, start, shelf, monkeypatch):
    held, tell = threading.Event(), Outbox.send

    async def late(outbox, write):
        async def delayed(message):
            await asyncio.sleep(0.1 * held.is_set())
            await write(message)

        await tell(outbox, delayed)

    monkeypatch.setattr(Outbox, "send", late)
    gateway = cluster.gateway(replica := start())
    assert gateway.ask([5], seed=1).json()["system_fingerprint"] == "f00d"
    held.set()
    admin(replica, "weights", path=shelf / "v1")
    assert gateway.ask([5], seed=1).json()["system_fingerprint"] == "v1"


def named(model):
    return {} if model == "m" else {"name": model}


@pytest.mark.parametrize("through_gateway", [False, True])
@pytest.mark.parametrize("updated", [0, 1])
def test_a_stored_stream_is_not_taken_over_by_other_weights(
    cluster, start, shelf, redis_server, updated, through_gateway
):
    nodes = [start(redis=redis_server.url) for _ in range(2)]
    admin(nodes[updated], "weights", path=shelf / "v1")
    nodes[0].backend.hold_at = 2
    first, second = (cluster.gateway(each, redis=redis_server.url) if through_gateway else each for each in nodes)
    with first.stream(idempotency_key="k", seed=1) as stream:
        head = [next(stream), next(stream)]
        first.run(first.parts.journal.close())
    refused = second.ask(idempotency_key="k", seed=1, stream=True, last_event_id=1)
    assert (refused.status_code, refused.json()["error"]["code"]) == (410, "weights_changed")
    nodes[0].backend.release.set()
    with first.stream(idempotency_key="k", seed=1, last_event_id=1) as stream:
        assert text_of([*head, *stream]) == said("f00d" if updated else "v1")


def test_a_sleeping_replica_is_alive_and_gets_nothing_and_its_batch_goes_on_after(cluster, start, shelf):
    sleeper, other = start(Changing(adapters={"a": ""}, slots=2), ScriptedEncoder()), start()
    gateway = cluster.gateway(sleeper, other)
    sleeper.backend.hold_at = 1
    batch = start_batch(sleeper, "a", 20)
    wait_until(lambda: sleeper.backend.active)
    with AdminClient(sleeper.address, api_key="admin") as client, ThreadPoolExecutor() as pool:
        sleeping = pool.submit(client.sleep)
        wait_until(lambda: sleeper.backend.asleep)
        sleeper.backend.release.set()
        assert sleeping.result() == client.sleep() == {"state": "asleep"}
        assert [sleeper.get(f"/health/{probe}").status_code for probe in ("live", "ready")] == [200, 503]
        assert (sleeper.ask().status_code, gateway.state_of(sleeper)) == (503, "asleep")
        assert 'jaxserve:server_state{state="asleep"} 1.0' in sleeper.get("/metrics").text
        assert [gateway.ask().status_code for _ in range(4)] == [200] * len(other.backend.requests) == [200] * 4
        assert "a" in listed(gateway)
        client.update_weights(shelf / "v1")
        assert client.wake() == {"state": "serving"}
        assert client.status()["models"][0] == {"model": "m", "fingerprint": "v1"}
    assert gateway.text(model="a", seed=1) == said("v1+a")
    lines = end_of_batch(sleeper, batch)
    assert (len(lines), {line["system_fingerprint"] for line in lines}) == (20, {"f00d+a", "v1+a"})
    assert all(line["choices"][0]["text"] == said(line["system_fingerprint"]) for line in lines)


def test_a_replica_whose_new_weights_fail_on_waking_serves_the_old_ones(start, shelf):
    replica = start()
    (shelf / "v1" / "weights").write_text("unfit")
    with AdminClient(replica.address, api_key="admin") as client:
        client.sleep()
        client.update_weights(shelf / "v1")
        with pytest.raises(InvalidRequest, match="the old ones stay"):
            client.wake()
        assert (client.status()["state"], client.status()["models"][0]["fingerprint"]) == ("serving", "old")


def test_only_an_admin_key_changes_anything_and_mistakes_are_named(cluster, start, shelf):
    node = start(Changing(), Changing("n"), ScriptedEncoder(), policy=tenants(a={}), api_key="operator")
    body = {"lora_name": "x", "lora_path": shelf / "v1", "model": "n"}
    for path in ("/v1/load_lora_adapter", "/v1/load_lora_adapter%0A", "/v1/unload_lora_adapter", "weights", "sleep"):
        assert [admin(node, path, key=key, **body).status_code for key in (None, "a", "operator")] == [401, 403, 403]
    assert admin(cluster.replica(Changing()), "/v1/load_lora_adapter", **body).status_code == 403
    assert "--allowed-weights-dir" in admin(cluster.replica(Changing(), policy=ADMIN), "weights", path=shelf).text
    cluster.write_policy(tenants(a={}))
    with AdminClient(node.address, api_key="wrong") as client, pytest.raises(Unauthenticated):
        client.sleep()
    with AdminClient(node.address, api_key="admin") as client:
        entry = {"name": "x", "parent": "n", "fingerprint": "f00d+v1", "rank": 8, "tenant": "a"}
        assert [client.load_adapter("x", shelf / "v1", model="n", tenant="a")] == client.adapters() == [entry]
        for name, more, error, message in [
            ("y", {}, InvalidRequest, "set model to one of 'm', 'n'"),
            ("y", {"model": "scripted/encoder"}, NotFound, "generates text here"),
            ("x", {"model": "n"}, InvalidRequest, "loaded already"),
            ("x", {"model": "m", "replace": True}, InvalidRequest, "adapts 'n'"),
            ("n", {"model": "m", "replace": True}, InvalidRequest, "the name of a model"),
            ("a\nb", {"model": "m"}, InvalidRequest, "printable text"),
            ("", {"model": "m"}, InvalidRequest, "printable text"),
        ]:
            with pytest.raises(error, match=message):
                client.load_adapter(name, shelf / "v2", **more)
        with pytest.raises(NotFound, match="no adapter 'm'"):
            client.unload_adapter("m")
        assert (client.unload_adapter("x"), client.adapters()) == (entry, [])
    with pytest.raises(ConfigError, match="'m' has the name of a model"):
        node.run(node.server.open(Drawn(), Changing("n", adapters={"m": ""})))


def test_a_model_on_demand_loads_for_its_adapter_and_takes_no_change(cluster):
    light, whole = (Changing(fingerprint=each, adapters={"a": ""}) for each in ("", "f00d"))
    node = on_demand(cluster, [Shelved(light, light.model_info, lambda: whole)], 1)
    gateway = cluster.gateway(node)
    assert gateway.text(model="a", seed=1) == said("f00d+a")
    wait_until(lambda: listed(gateway)["a"] == ("m", "f00d+a"))
    with pytest.raises(InvalidRequest, match="would lose the change"):
        node.run(node.parts.live().sleep())


def test_no_path_leaves_the_allowed_folders(shelf, tmp_path, monkeypatch):
    outside, folders = tmp_path / "shelf-2", Folders([str(shelf)])
    outside.mkdir()
    (outside / "weights").write_text("secret")
    for name in ("file", "deep/er", "index", "absolute", "broken", "pipe", "cache", "far"):
        (shelf / name).mkdir(parents=True)
    links = {"link": outside, "file/weights": outside / "weights", "deep/er/sub": outside, "far/x": shelf / "file"}
    links |= {"latest": "v2", "cache/weights": "../v1/weights", "cache/loop": ".", "cache/gone": "nothing"}
    for name, target in links.items():
        (shelf / name).symlink_to(target)
    for name, file in {"index": "../../shelf-2/weights", "absolute": str(outside / "weights"), "broken": 1}.items():
        (shelf / name / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": file}}))
    os.mkfifo(shelf / "pipe" / "weights")
    monkeypatch.chdir(tmp_path)
    inside = ("../shelf-2", "../nothing", "link", "file", "deep", "far", "index", "absolute")
    for path in (str(outside), "HuggingFaceTB/SmolLM2-135M", *(f"{shelf}/{name}" for name in inside)):
        with pytest.raises(PermissionDenied, match="--allowed-weights-dir"):
            folders.resolve(path)
    faults = {
        "org/name": "no folder",
        "v1/weights": "no folder",
        "broken": "weight_map",
        "pipe": "a pipe",
        "\0": "path",
    }
    for name, fault in faults.items():
        with pytest.raises(InvalidRequest, match=fault):
            folders.resolve(f"shelf/{name}")
    found = [folders.resolve(path) for path in ("shelf/latest", "shelf/v1/../cache")]
    assert found == [str(shelf / "v2"), str(shelf / "cache")]
    with pytest.raises(ConfigError, match="is not a folder"):
        Folders(["nothing"])


def test_commands_take_an_adapter_of_a_server_or_of_their_own_engine(start, jaxserve, monkeypatch, tmp_path):
    node, greedy = start(Changing(adapters={"a": ""})), ("--temperature", 0, "--max-tokens", 16)
    assert jaxserve("generate", "a", "p", "--server", node.address, *greedy).out == said("f00d+a", None) + "\n"
    (rows := tmp_path / "in.jsonl").write_text('{"prompt": "p"}\n')
    assert jaxserve("batch", "a", rows, tmp_path / "out.jsonl", "--server", node.address, *greedy).status == 0
    assert said("f00d+a", None) in (tmp_path / "out.jsonl").read_text()
    monkeypatch.setattr("jaxserve.cli.local.load", lambda *_: Changing(adapters={"a": ""}))
    assert jaxserve("generate", "m", "p", "--adapter", "a", *greedy).out == said("f00d+a", None) + "\n"
    assert "no adapter 'b'; it has 'a'" in jaxserve("generate", "m", "p", "--adapter", "b").err


def test_a_job_and_an_evaluation_run_on_the_adapter_that_they_name(start, jaxserve, monkeypatch, shelf, tmp_path):
    node = start(Changing(adapters={"a": "acme"}), policy=tenants(acme={}))
    local = Frontend(Changing(adapters={"a": ""}))
    (suite := tmp_path / "suite.jsonl").write_text(json.dumps({"prompt": "p", "answer": said("f00d+a", None)}))
    line = {"custom_id": "1", "url": "/v1/completions", "body": {"prompt": "p", "seed": 1}}
    (rows := tmp_path / "in.jsonl").write_text(json.dumps(line))
    with Client(node.address, api_key="acme") as client:
        for index, model in enumerate((client, local)):
            reports = [evaluate(model, suite, adapter=name, max_tokens=16) for name in ("a", None)]
            assert [(r.model, r.overall.metrics["exact_match"]) for r in reports] == [("a", 1), ("m", 0)]
            run_batch(model, rows, output := tmp_path / f"{index}.jsonl", adapter="a")
            assert said("f00d+a") in output.read_text()
            with pytest.raises(JobChanged, match="another engine"):
                run_batch(model, rows, output)
    configs = []
    monkeypatch.setattr("jaxserve.cli.local.load", lambda config, _: configs.append(config) or local.backend)
    for flags in (["m"], ["--server", node.address, "--api-key", "acme"], ["--server", node.url, "--api-key", "acme"]):
        report = json.loads(jaxserve("eval", *flags, suite, "--adapter", "a", "--max-tokens", 16, "--json").out)
        assert (report["fingerprints"], report["overall"]["metrics"]["exact_match"]) == (["f00d+a"], 1)
    assert [config.lora_modules for config in configs] == [{"a": "a"}]
