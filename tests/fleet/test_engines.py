"""What a fleet needs of real engines: private prefix caches, pages that are handed over, and loading on demand."""

import asyncio
import contextlib
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.numpy import save_file

from jaxserve import AdminClient, Client, SamplingParams
from jaxserve.api.on_demand import OnDemand, Shelved
from jaxserve.engine.several import shelve
from jaxserve.engine.tiers import costs, handover
from jaxserve.protocol import ConfigError, InvalidRequest, Unavailable
from tests import adapters, tiny
from tests.engines import SMALL, ids, lazily, lazy_llm
from tests.fleet.cluster import hashed, tenants
from tests.fleet.drawn import Drawn, answer
from tests.scripted import wait_until

SAMPLED = SamplingParams(max_tokens=8, seed=1, logprobs=1, ignore_eos=True)


def prompt(number):
    return ids([5 + (number + position * position) % 90 for position in range(100)])


def test_a_decode_replica_takes_its_pages_from_a_prefill_replica_or_else_computes_them(
    cluster, checkpoint, monkeypatch
):
    monkeypatch.setattr(costs.Costs, "saving", lambda _: 1.0)  # a tiny model computes faster than anything loads
    with contextlib.ExitStack() as stack:
        llms = [stack.enter_context(lazy_llm(checkpoint("llama2"), kv_role=role)) for role in ("prefill", "decode")]
        expected = [llms[0].generate(prompt(number), SAMPLED, cache_salt="apart")[0] for number in range(4)]
        prefill, decode = (cluster.replica(llm.backend, api_key="k") for llm in llms)
        gateway = cluster.gateway(
            prefill, decode, replica_api_key="k", prefill_threshold=32, cache_ttl=0, policy=tenants(a={}, b={})
        )
        first, second = (stack.enter_context(Client(gateway.address, api_key=key)) for key in "ab")
        handovers, before = decode.parts._service.handovers, llms[0].backend.stats()

        def cached(client, number):
            (output,) = client.generate(prompt(number), SAMPLED)
            assert output == expected[number]
            return output.num_cached_tokens

        assert (cached(first, 0), cached(first, 0), handovers.pages) == (96, 96, 6)
        after = llms[0].backend.stats()
        assert (after.prompt_tokens - before.prompt_tokens, after.generation_tokens - before.generation_tokens) == (
            100,
            1,
        )
        assert (cached(second, 0), handovers.pages, llms[0].backend.stats().prefix_cache_hits) == (
            96,
            12,
            after.prefix_cache_hits,
        )

        encode = handover.Handover._encode
        damage = lambda *arguments: [e[:-1] + bytes([e[-1] ^ (i == 2)]) for i, e in enumerate(encode(*arguments))]  # noqa: E731
        monkeypatch.setattr(handover.Handover, "_encode", damage)
        assert cached(first, 1) == 32
        monkeypatch.setattr(handover.Handover, "_encode", lambda *_: 1 / 0)
        assert (cached(first, 2), handovers.failures) == (0, 1)
        prefill.kill()
        assert (cached(first, 3), cached(second, 3), cached(second, 3)) == (0, 0, 96)


def shelved(name, log):
    def load():
        log.append(engine := Drawn(name, fingerprint=name))
        if name == "broken":
            raise ConfigError("no weights")
        return engine

    return Shelved(light := Drawn(name, fingerprint=""), light.model_info, load)


def on_demand(cluster, models, most):
    node = cluster.replica(Drawn())
    node.server.gate.serve(OnDemand(models, most))
    return node


def test_models_load_on_demand_where_they_are_not_and_running_requests_finish_first(cluster):
    logs = [[], []]
    replicas = [on_demand(cluster, [shelved(name, log) for name in ("a", "b", "broken")], 1) for log in logs]
    gateway = cluster.gateway(replicas[0], policy={"routes": {}})
    assert ([card["id"] for card in gateway.get("/v1/models").json()["data"]], logs) == (["a", "b", "broken"], [[], []])
    assert gateway.ask(model="a").json()["system_fingerprint"] == "a"
    logs[0][0].hold_at = 1
    with gateway.stream(model="a", seed=1) as stream, ThreadPoolExecutor() as pool:
        next(stream)
        waiting = pool.submit(gateway.text, model="b", seed=1)
        wait_until(lambda: not replicas[0].server.gate.catalog._loaded)
        assert not logs[0][0].closed
        logs[0][0].release.set()
        assert (len(list(stream)), waiting.result(), logs[0][0].closed) == (
            15,
            answer("p", 1, 16, fingerprint="b"),
            True,
        )
    both = cluster.gateway(*replicas)
    for _ in range(3):
        both.text(model="b"), both.text(model="a")
    assert [[engine.model_info.model for engine in log] for log in logs] == [["a", "b"], ["a"]]
    assert "cannot load 'broken'" in replicas[0].ask(model="broken").text
    assert replicas[0].text(model="a")


@pytest.mark.slow
def test_real_models_give_their_own_tokens_after_being_unloaded(cluster, checkpoint):
    entries = [{"model": str(checkpoint(name)), "served_model_name": name} for name in ("llama2", "qwen2")]
    models = [Shelved(light, asyncio.run(light.info()), load) for light, load in shelve(SMALL, entries, 1)]
    server = on_demand(cluster, models, 1)
    with lazily():
        texts = [server.ask([5, 6], model=name, seed=1).json() for name in ("llama2", "qwen2", "llama2")]
    assert texts[0]["choices"] == texts[2]["choices"] != texts[1]["choices"]
    for engine, _ in server.server.gate.catalog.engines():
        engine.close()


@pytest.mark.slow
def test_a_real_model_on_demand_has_its_adapter_after_each_load(cluster, checkpoint, tmp_path):
    modules = [f"a={adapters.write('llama3', tmp_path)}"]
    entries = [{"model": str(checkpoint(name)), "served_model_name": name} for name in ("llama3", "qwen2")]
    shelf = shelve(SMALL, [entries[0] | {"lora_modules": modules}, entries[1]], 1)
    server = on_demand(cluster, [Shelved(light, asyncio.run(light.info()), load) for light, load in shelf], 1)
    with lazily():
        texts = [server.text([5, 6], model=name, seed=1) for name in ("a", "llama3", "qwen2", "a")]
    assert texts[0] == texts[3] != texts[1]
    for engine, _ in server.server.gate.catalog.engines():
        engine.close()


@pytest.mark.slow
def test_real_replicas_hand_over_an_adapters_pages_and_take_new_weights(cluster, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(costs.Costs, "saving", lambda _: 1.0)
    lora, new = adapters.write("llama3", tmp_path / "lora"), shutil.copytree(checkpoint("llama3"), tmp_path / "new")
    save_file(adapters.merged("llama3", adapters.adapter("llama3", seed=1)), new / "model.safetensors")
    broken = shutil.copytree(new, tmp_path / "broken")
    save_file(dict(list(tiny.weights("llama3").items())[1:]), broken / "model.safetensors")
    settings = {"served_model_name": "m", "enable_lora": True}
    with contextlib.ExitStack() as stack:
        expected = []
        for folder in (checkpoint("llama3"), new):
            with lazy_llm(folder, lora_modules={"a": lora}, **settings) as fresh:
                expected.append(fresh.generate([prompt(0)] * 2, SAMPLED, lora_request=[None, "a"]))
        llms = [lazy_llm(checkpoint("llama3"), kv_role=role, **settings) for role in ("prefill", "decode")]
        ports = {"policy": {"admin_keys": [hashed("admin")]}, "weights_dirs": [str(tmp_path)]}
        nodes = [cluster.replica(stack.enter_context(llm).backend, **ports) for llm in llms]
        admins = [stack.enter_context(AdminClient(node.address, api_key="admin")) for node in nodes]
        client = stack.enter_context(Client(cluster.gateway(*nodes, prefill_threshold=32).address))

        def check(version, pages):
            got = client.generate([prompt(0)] * 2, SAMPLED, lora_request=[None, "a"])
            assert [(o.outputs, o.fingerprint) for o in got] == [(o.outputs, o.fingerprint) for o in expected[version]]
            assert nodes[1].parts._service.handovers.pages == pages

        for admin in admins:
            admin.load_adapter("a", lora)
        check(0, 12)
        with pytest.raises(InvalidRequest, match=r"lack model\.embed_tokens"):
            admins[1].update_weights(broken)
        check(0, 12)
        admins[0].update_weights(new)
        admins[1].sleep()
        with pytest.raises(Unavailable, match="asleep"), Client(nodes[1].address) as direct:
            direct.generate(prompt(0))
        admins[1].update_weights(new)
        admins[1].wake()
        check(1, 24)
