"""Adapters, weights and sleep, under one engine that serves meanwhile and never compiles."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor, wait
from unittest import mock

import jax
import numpy as np
import pytest

from jaxserve import LLM, AsyncLLM, LoRARequest, SamplingParams, save_checkpoint
from jaxserve.models.staged import Staged
from jaxserve.protocol import ConfigError, DeadlineExceeded, NotFound, Request, Unavailable, blocking
from tests import adapters, references, tiny
from tests.engines import SMALL, held, ids, lazily, lazy_llm, no_compile

pytestmark = pytest.mark.xdist_group("changes")
GREEDY = SamplingParams(temperature=0, max_tokens=32, ignore_eos=True)
BASE, (TUNED,), (OTHER,) = references.load("llama3")["cases"][1], *map(adapters.cases, ("llama3", "from_peft"))
PROMPT = ids(BASE["prompt_token_ids"])
MERGED = adapters.merged("llama3", adapters.adapter("llama3"))  # what PEFT's `TUNED` tokens come from
PINNED = "Pinned text that is long enough to fill at least one page of the cache, and a little more."


@pytest.fixture(scope="module")
def engine(checkpoint):
    settings = {"enable_lora": True, "max_loras": 2, "kv_offloading_size": 0.01, "pinned_prefixes": {"p": PINNED}}
    with LLM(checkpoint("llama3"), dtype="float32", **SMALL, **settings, kv_role="prefill", max_model_len=256) as llm:
        yield llm


@pytest.fixture
def llm(engine, checkpoint):
    with no_compile():
        yield engine
        engine.wake()
        engine.update_weights(checkpoint("llama3"))
        for each in engine.adapters():
            engine.unload_adapter(each.name)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as threads:
        yield threads


def tokens(llm, adapter=None, **options):
    return llm.generate(PROMPT, GREEDY, lora_request=adapter, **options)[0].outputs[0].token_ids


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def queued(llm, pool, adapter=None):
    count = len(llm.backend._loop._active)
    future = pool.submit(llm.generate, PROMPT, GREEDY, lora_request=adapter)
    until(lambda: len(llm.backend._loop._active) > count)
    return future


def device_bytes():
    return sum(array.nbytes for array in jax.live_arrays() if not array.is_deleted())


def test_unloading_refuses_new_requests_and_waits_for_running_ones(llm, pool):
    llm.load_adapter("it", adapters.adapter("llama3"))
    with held(llm):
        running, unloading = queued(llm, pool, "it"), pool.submit(llm.unload_adapter, "it")
        until(lambda: not llm.adapters())
        with pytest.raises(NotFound, match="no adapter 'it'"):
            tokens(llm, "it")
        for name in "ab":  # neither may take its place
            llm.load_adapter(name, adapters.FROM_PEFT)
        assert not wait([unloading], 0.05).done
    unloading.result()
    assert running.result()[0].outputs[0].token_ids == TUNED["token_ids"]
    with pytest.raises(NotFound, match="no adapter 'it'"):
        llm.unload_adapter("it")
    with pytest.raises(ConfigError, match="max_loras=2 adapters are loaded"):
        llm.load_adapter("c", adapters.FROM_PEFT)


def test_a_request_ends_on_the_adapter_that_it_began_with_and_no_page_of_that_serves_the_next(llm, pool):
    first = llm.load_adapter("it", adapters.adapter("llama3"))
    assert llm.load_adapter("it", adapters.adapter("llama3")) == first
    with pytest.raises(ConfigError, match="another adapter is loaded as 'it'"):
        llm.load_adapter("it", adapters.FROM_PEFT)
    with held(llm):
        running = queued(llm, pool, "it")
        second = llm.load_adapter("it", adapters.FROM_PEFT, replace=True)
    ((old,), (new,)) = running.result(), llm.generate(PROMPT, GREEDY, lora_request="it")
    assert (old.outputs[0].token_ids, old.fingerprint) == (TUNED["token_ids"], first.fingerprint)
    assert (new.outputs[0].token_ids, new.fingerprint) == (OTHER["token_ids"], second.fingerprint)
    assert llm.generate(PROMPT, GREEDY, lora_request="it")[0].num_cached_tokens > 0


def test_nothing_of_a_places_last_adapter_stays(llm):
    llm.load_adapter("full", adapters.adapter("llama3", rank=16))
    llm.unload_adapter("full")
    part = adapters.adapter("llama3", only="layers.1.mlp.up_proj")
    llm.load_adapter("part", part)
    adapted = tokens(llm, "part")
    llm.update_weights(adapters.merged("llama3", part))
    assert adapted == tokens(llm) != BASE["token_ids"]


def test_a_tenants_adapter_is_unknown_to_others(llm):
    async def run(adapter, tenant):
        request = Request(BASE["prompt_token_ids"], GREEDY, adapter=adapter, tenant=tenant)
        return [token async for event in llm.backend.generate(request) for token in event.token_ids]

    llm.load_adapter("secret", adapters.FROM_PEFT, tenant="acme")
    assert blocking.run(run("secret", "acme")) == OTHER["token_ids"]
    for adapter, tenant in (("secret", ""), ("secret", "other"), ("nothing", "other")):
        with pytest.raises(NotFound, match=f"no adapter '{adapter}'; load it first"):
            blocking.run(run(adapter, tenant))


def test_vllms_lora_request_loads_its_path(llm):
    request = LoRARequest("it", 1, adapters.FROM_PEFT)
    outputs = llm.generate([PROMPT] * 3, GREEDY, lora_request=request)
    assert [output.outputs[0].token_ids for output in outputs] == [OTHER["token_ids"]] * 3
    (chat,) = llm.chat(BASE["messages"], GREEDY, lora_request="it")
    assert chat.outputs[0].token_ids == OTHER["token_ids"]


@pytest.mark.parametrize("form", ["arrays", "folder", "orbax"])
def test_new_weights_give_the_tokens_of_transformers_and_find_no_old_page(llm, checkpoint, tmp_path, form):
    weights = tiny.edited(checkpoint("llama3"), tmp_path / "tuned", MERGED)
    if form == "orbax":
        save_checkpoint(weights := tmp_path / "orbax", checkpoint("llama3"), MERGED)
    before = llm.generate(PROMPT, GREEDY)[0]
    fingerprint = llm.update_weights(MERGED if form == "arrays" else weights)
    after = llm.generate(PROMPT, GREEDY)[0]
    assert (before.outputs[0].token_ids, after.outputs[0].token_ids) == (BASE["token_ids"], TUNED["token_ids"])
    assert after.fingerprint == fingerprint == llm.info().fingerprint != before.fingerprint
    assert after.num_cached_tokens == 0 < llm.generate(PINNED, GREEDY)[0].num_cached_tokens


def test_running_requests_end_on_the_old_weights_and_those_that_come_meanwhile_run_on_the_new(llm, pool):
    old = llm.info().fingerprint
    with held(llm):
        running, updating = queued(llm, pool), pool.submit(llm.update_weights, MERGED)
        until(lambda: llm.backend._updating)
        waiting = pool.submit(llm.generate, PROMPT, GREEDY)
        with pytest.raises(DeadlineExceeded):  # and its giving up ends nobody else's wait
            tokens(llm, timeout=0.05)
        assert not wait([updating, waiting], 0).done
    ((first,), (second,)) = running.result(), waiting.result()
    assert (first.outputs[0].token_ids, first.fingerprint) == (BASE["token_ids"], old)
    assert (second.outputs[0].token_ids, second.fingerprint) == (TUNED["token_ids"], updating.result())


def test_under_load_every_reply_is_wholly_of_the_version_that_it_names(llm, pool, checkpoint):
    def ask():
        while not done:
            replies.extend(llm.generate([PROMPT] * 2, GREEDY, use_tqdm=False))

    replies, done, expected = [], False, {llm.info().fingerprint: BASE["token_ids"]}
    askers = [pool.submit(ask) for _ in range(3)]
    try:
        for weights, case in [(MERGED, TUNED), (checkpoint("llama3"), BASE)] * 2:
            expected[latest := llm.update_weights(weights)] = case["token_ids"]
            until(lambda: replies and replies[-1].fingerprint == latest)
    finally:
        done = True
    assert [each.result() for each in askers] == [None] * 3
    assert all(reply.outputs[0].token_ids == expected[reply.fingerprint] for reply in replies)


def test_bad_weights_leave_the_old_ones_serving(llm, checkpoint, tmp_path):
    def edited(name, *tensors, **config):
        return tiny.edited(checkpoint("llama3"), tmp_path / name, *tensors, **config)

    last, fingerprint = "model.layers.1.mlp.down_proj.weight", llm.info().fingerprint
    cut, respelt = edited("cut"), edited("respelt")
    (cut / "model.safetensors").write_bytes((cut / "model.safetensors").read_bytes()[:-100])
    (respelt / "tokenizer.json").write_text((respelt / "tokenizer.json").read_text().replace("<|im_end|>", "<|end|>"))
    bad = {
        "truncated or damaged": cut,
        "another vocabulary": respelt,
        r"ends a reply with the tokens \[2, 7\]": edited("ends", eos_token_id=[2, 7]),
        "is a LoRA adapter": adapters.FROM_PEFT,
        "is another model": edited("theta", rope_theta=7.0),
        f"{last} holds NaN": edited("nan", MERGED | {last: MERGED[last] * np.nan}),
        f"{last} is missing": {name: value for name, value in MERGED.items() if name != last},
        "has shape": MERGED | {last: MERGED[last].T},
        "old ones stay: a trial request": MERGED | {"lm_head.weight": np.full_like(MERGED["lm_head.weight"], 3e38)},
        "does not exist|no folder|not a folder": tmp_path / "absent",
        "mapping of arrays": 7,
    }
    llm.load_adapter("it", adapters.FROM_PEFT)
    for cause, weights in bad.items():
        with pytest.raises(ConfigError, match=cause):
            llm.update_weights(weights)
        assert (llm.info().fingerprint, tokens(llm)) == (fingerprint, BASE["token_ids"])
    assert tokens(llm, "it") == OTHER["token_ids"]


def test_asleep_it_holds_no_device_memory_and_wakes_with_the_changes_made_meanwhile(llm, pool, checkpoint):
    executor = llm.backend.parts.runner.executor
    own, awake = sum(array.nbytes for array in jax.tree.leaves((executor._state, executor._weights))), device_bytes()
    llm.load_adapter("old", adapters.FROM_PEFT)
    with held(llm):
        running, falling = queued(llm, pool), pool.submit(llm.sleep)
        until(lambda: llm.asleep)
        with pytest.raises(Unavailable, match="asleep"):
            tokens(llm)
    falling.result()
    llm.sleep()
    assert running.result()[0].outputs[0].token_ids == BASE["token_ids"]
    assert device_bytes() < awake - 0.9 * own  # on a CPU, the pages that the host tier took count too
    with pytest.raises(ConfigError, match="wake it before resharding"):
        llm.reshard("tensor=2")

    llm.load_adapter("new", adapters.adapter("llama3"))
    llm.wake_up()
    assert [tokens(llm, name) for name in (None, "old", "new")] == [c["token_ids"] for c in (BASE, OTHER, TUNED)]
    llm.sleep()
    fingerprint = llm.update_weights(MERGED)
    assert llm.asleep
    llm.wake()
    assert (llm.info().fingerprint, tokens(llm)) == (fingerprint, TUNED["token_ids"])


def test_weights_that_came_in_sleep_have_their_trial_on_waking(llm):
    fingerprint = llm.info().fingerprint
    llm.sleep()
    llm.update_weights(MERGED)
    llm.update_weights(MERGED | {"lm_head.weight": np.full_like(MERGED["lm_head.weight"], 3e38)})
    with pytest.raises(ConfigError, match="old ones stay: a trial request"):
        llm.wake()
    assert (llm.asleep, llm.info().fingerprint, tokens(llm)) == (False, fingerprint, BASE["token_ids"])


def test_a_replacement_keeps_its_tenant(llm):
    llm.load_adapter("it", adapters.FROM_PEFT, tenant="acme")
    assert llm.load_adapter("it", adapters.adapter("llama3"), replace=True).tenant == "acme"


def test_if_its_memory_is_taken_it_sleeps_on(llm):
    llm.sleep()
    full = RuntimeError("RESOURCE_EXHAUSTED: Out of memory")
    with mock.patch.object(Staged, "place", side_effect=full), pytest.raises(ConfigError, match="sleeps on"):
        llm.wake()
    assert llm.asleep
    llm.wake()
    assert tokens(llm) == BASE["token_ids"]


def test_a_handover_that_outlasts_its_pool_sends_no_page_of_the_next(llm):
    async def sent(handover):
        return [entry async for batch in handover.send(range(2)) for entry in batch]

    request = Request(list(range(50, 90)), GREEDY)
    llm.generate(ids(request.prompt_token_ids), GREEDY)
    handover = llm.backend.handover(request)
    assert len(blocking.run(sent(handover))) == 2
    llm.update_weights(MERGED)
    assert blocking.run(sent(handover)) == []


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gpt-oss", {"mesh": "data=2,expert=2,tensor=2"}),
        ("gemma3", {"mesh": "pipeline=2,tensor=2", "quantization": "int4"}),
        ("deepseek-v3", {"kernels": "reference", "speculate": "ngram"}),
    ],
)
@pytest.mark.slow
def test_on_any_layout_new_weights_become_the_arrays_of_a_fresh_load(checkpoint, tmp_path, name, settings):
    folder = tiny.edited(checkpoint(name), tmp_path, {key: value * 0.75 for key, value in tiny.weights(name).items()})
    sampled = SamplingParams(seed=1, max_tokens=8, logprobs=2)
    with lazy_llm(checkpoint(name), **settings) as llm, lazy_llm(folder, **settings) as fresh:
        llm.update_weights(folder)
        llm.sleep()
        llm.wake()
        assert llm.generate(PROMPT, sampled) == fresh.generate(PROMPT, sampled)


@pytest.mark.slow
def test_the_async_engine_takes_sharded_arrays_and_closes_asleep(checkpoint, tmp_path):
    async def main():
        with lazily():
            llm = AsyncLLM(checkpoint("llama3"), dtype="float32", kv_store=tmp_path, enable_lora=True, **SMALL)
        mesh = jax.sharding.Mesh(jax.devices()[:2], ("x",))
        specs = {name: jax.NamedSharding(mesh, jax.P(*[None] * (a.ndim - 1), "x")) for name, a in MERGED.items()}
        await llm.load_adapter("it", adapters.FROM_PEFT)
        await llm.unload_adapter("it")
        await llm.update_weights(jax.device_put(MERGED, specs))
        assert (await llm.generate(PROMPT, GREEDY))[0].outputs[0].token_ids == TUNED["token_ids"]
        await llm.sleep()
        llm.backend.close()
        assert llm.backend.failure() is None

    asyncio.run(main())
