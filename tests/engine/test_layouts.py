"""Every mesh axis and their mixes give the tokens of transformers, which are also one device's."""

import dataclasses

import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from prometheus_client import generate_latest

from jaxserve import SamplingParams
from jaxserve.api import metrics
from jaxserve.api.gate import Gate
from jaxserve.engine.config import EngineConfig
from jaxserve.engine.layouts import wanted_layout
from jaxserve.protocol import ConfigError
from jaxserve.runner import devices
from sharding import Layout
from tests import references, tiny
from tests.engines import borrow, compare_with_reference, ids, lazy_llm, lazy_parts
from tests.layouts import LAYOUTS, WIDE

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)


@pytest.mark.parametrize(("name", "settings"), LAYOUTS, ids=lambda value: value if isinstance(value, str) else "")
def test_a_layout_gives_the_ids_and_log_probabilities_of_transformers(checkpoint, name, settings):
    with lazy_llm(checkpoint(name), dtype="float32", **settings) as llm:
        assert llm.info().kernels == "cpu"
        assert compare_with_reference(llm, references.load(name)["cases"]) < 1e-3


@pytest.mark.parametrize("dispatch", ["replicated", pytest.param("all_to_all", marks=pytest.mark.slow)])
def test_the_fast_mode_gives_them_too(checkpoint, dispatch):
    settings = {"mesh": "data=2,expert=2,tensor=2", **WIDE, "expert_dispatch": dispatch, "determinism": "fast"}
    with lazy_llm(checkpoint("qwen3-moe"), dtype="float32", **settings) as llm:
        assert compare_with_reference(llm, references.load("qwen3-moe")["cases"]) < 1e-3


def test_a_shard_whose_sequences_have_ended_still_serves_its_experts_in_a_run_of_decodes(checkpoint):
    case = references.load("mixtral")["cases"][0]
    with lazy_llm(checkpoint("mixtral"), dtype="float32", mesh="data=2", rules="experts=data") as llm:
        for _ in range(2):  # the first also compiles, and so seems too slow for runs
            (output,) = llm.generate(ids(case["prompt_token_ids"]), dataclasses.replace(GREEDY, max_tokens=32))
            assert output.outputs[0].token_ids == case["token_ids"]
        assert ("decode_loop", 16) in llm.backend.parts.runner.executor.compiled


def test_overlap_exchanges_pieces_and_changes_no_bit(checkpoint):
    prompts = [ids(3 + (i * step) % 380 for i in range(200)) for step in (1, 7)]
    sampling, outputs, gathers = SamplingParams(max_tokens=1, seed=0, prompt_logprobs=0), [], []
    for overlap in (False, True):
        settings = {"mesh": "tensor=2", "overlap_collectives": overlap, "max_num_batched_tokens": 512}
        with lazy_llm(checkpoint("llama-bias"), **settings) as llm:
            outputs.append(llm.generate([*prompts, ids(range(3, 380))], sampling))
            program = llm.backend.parts.runner.executor.compiled["forward", 512]
            gathers.append(program.as_text().count(" all-gather("))
    assert outputs[0] == outputs[1]
    assert gathers == [1 + 2, 1 + 2 * 2]  # the embedding's, then attention's and the MLP's


def test_each_experts_load_is_what_the_router_chose_and_reaches_the_metrics(checkpoint, tmp_path):
    """With a router of zeros and these biases, layer `i` sends every token to experts `i` and 4."""
    config, weights = tiny.FAMILIES["gpt-oss"], tiny.weights("gpt-oss")
    weights |= {name.replace("layers.1", "layers.2"): value for name, value in weights.items() if "layers.1" in name}
    for layer in range(3):
        weights[f"model.layers.{layer}.mlp.router.weight"] = np.zeros((5, config["hidden_size"]), np.float32)
        weights[f"model.layers.{layer}.mlp.router.bias"] = np.isin(np.arange(5), [layer, 4]).astype(np.float32)
    folder = tiny.edited(checkpoint("gpt-oss"), tmp_path, weights, num_hidden_layers=3)
    with lazy_llm(folder, mesh="data=2,pipeline=2,expert=2", **WIDE) as llm:
        llm.generate([ids(range(10, 40)), ids(range(50, 57))], GREEDY)
        tokens = 30 + 7 + 2 * 5  # a last token is never fed back
        np.testing.assert_array_equal(llm.expert_load(), tokens * np.c_[np.eye(3, 4), np.ones(3)])
        (gate := Gate()).open([(llm.backend, llm.info())])
        meter = metrics.Metrics(metrics.Targets(1, 1), lambda: gate)
    assert f'jaxserve:expert_tokens_total{{expert="4",model_name="{folder}"}} {3.0 * tokens}' in (
        generate_latest(meter.registry).decode()
    )


@pytest.mark.parametrize("devices", [False, True])
def test_a_layout_stands_for_its_mesh_rules_and_options(devices):
    mesh = Mesh(np.array(jax.devices()[:3:-1]).reshape(2, 2), ("data", "expert")) if devices else "data=2,expert=2"
    layout = Layout(mesh, "experts=data", "replicated", exact=False)
    assert wanted_layout(EngineConfig.from_keywords("any", mesh=layout)) == layout
    assert wanted_layout(EngineConfig.from_keywords("any", mesh=layout.mesh)) == Layout(mesh)
    with pytest.raises(ConfigError, match="has its own rules"):
        EngineConfig.from_keywords("any", mesh=layout, rules="vocabulary=none")
    with pytest.raises(ConfigError, match=r"replicated; fast\) has its own determinism"):
        EngineConfig.from_keywords("any", mesh=layout, determinism="exact")


def test_asking_for_the_load_of_experts_that_are_not_split_says_what_to_do(checkpoint):
    with lazy_llm(checkpoint("mixtral")) as llm, pytest.raises(ConfigError, match="expert=2"):
        llm.expert_load()


def test_a_page_moves_between_data_shards_of_a_pipeline(checkpoint):
    runner = lazy_parts(checkpoint("llama2"), dtype="float32", mesh="data=2,pipeline=2,tensor=2").runner
    content = np.random.default_rng(0).standard_normal((2, *runner.read_pages([3])[0][0].shape), np.float32)
    for shard in (0, 1):
        runner.write_pages([3], [(content[shard],)], shard)
    np.testing.assert_array_equal([runner.read_pages([3], shard)[0][0] for shard in (0, 1)], content)
    runner.close()


def test_a_pipeline_has_a_micro_batch_in_every_stage(checkpoint):
    parts, occupied = lazy_parts(checkpoint("qwen2"), mesh="pipeline=3"), []

    def count(key, arguments):
        if key[0] == "forward":
            occupied.append(bool(arguments[0][0, :16].any()))

    parts.runner.executor.mirror = count
    with borrow(parts) as llm:
        llm.generate([ids([5 + i]) for i in range(6)], dataclasses.replace(GREEDY, max_tokens=40))
    parts.runner.close()
    assert len(occupied) < 6 * 40 / 2 + 20  # two sequences enter in each call, with hardly a gap
    assert np.mean(occupied) > 0.9


@pytest.mark.parametrize(
    ("name", "mesh", "advice"),
    [
        ("mixtral", "expert=8", "splits the experts 8 ways, but the model has 5; try expert=4"),
        ("llama2", "data=4,pipeline=4", "needs 16 devices, found 8; try data=4,pipeline=2"),
    ],
)
def test_a_mesh_that_cannot_work_is_refused_before_the_weights_are_opened(checkpoint, tmp_path, name, mesh, advice):
    folder = tiny.edited(checkpoint(name), tmp_path)
    (folder / "model.safetensors").unlink()
    with pytest.raises(ConfigError, match=advice):
        lazy_llm(folder, mesh=mesh)


def test_weights_that_do_not_fit_are_refused_with_the_nearest_meshes_that_hold_them(checkpoint, monkeypatch):
    whole = 4 * sum(value.size for value in tiny.weights("llama2").values())
    monkeypatch.setattr(devices, "free_bytes", lambda *_: 0.4 * whole)
    with pytest.raises(ConfigError, match=r"on each device as float32, .*; try tensor=4 or ") as refusal:
        lazy_llm(checkpoint("llama2"), dtype="float32", mesh="tensor=2")
    assert "expert=" not in str(refusal.value)  # it has none
