"""Losses and gradients against those that transformers and PEFT gave."""

import json

import jax
import numpy as np
import pytest

from jaxserve.tune import attention, network, reward_model
from jaxserve.tune.batches import Branch, Example, pack
from jaxserve.tune.run import open_method
from jaxserve.tune.settings import TuneSettings
from jaxserve.tune.stepper import Stepper
from tests.tune import cases

slow = pytest.mark.slow
RECORDED = json.loads(cases.RECORDED.read_text())
SEQUENCES = [Example.of_sequence(tokens, [(start, len(tokens))]) for tokens, start in cases.SEQUENCES]
LORA = {"lora_rank": cases.RANK, "lora_alpha": cases.RANK * cases.SCALE}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that these short rows have two blocks of queries, and several chunks of logits of which some are skipped."""
    monkeypatch.setattr(attention, "MIN_BLOCK", 40)
    monkeypatch.setattr(network, "CPU_LOGITS", 9000)


def gradients_of(folder, family, examples, *, lora=False, **settings):
    if lora:
        modules = ",".join({name.rpartition(".")[2] for name in cases.adapter(family).matrices})
        settings |= LORA | {"lora_modules": modules}
    method = open_method(folder, TuneSettings(**{"dtype": "float32", "max_length": 64, "batch_size": 2} | settings))
    trained, frozen = method.parameters()
    if lora:
        matrices = cases.adapter(family).matrices
        for name, old in trained.items():
            stem, letter = name.split(".lora_")
            new = [getattr(matrices[f"model.layers.{layer}.{stem}"], letter.lower()) for layer in range(len(old))]
            trained[name] = jax.device_put(np.stack(new), old.sharding)
    if head := trained.keys() & {reward_model.HEAD}:
        trained[reward_model.HEAD] += cases.score_head(method.start.config.hidden_size)
    sums, count, measured = Stepper(method, trained, 1).gradient(trained, frozen, method.batches(pack(examples, 64)))
    means = {name: np.asarray(total) / count for name, total in sums.items()}
    if not lora:
        tensors = method.network.blueprint.tensors(means, offsets=False) | {name: means[name] for name in head}
        return measured["loss"], {name: value for name, value in tensors.items() if "correction_bias" not in name}
    pairs = method.lora.adapter(means).matrices.items()
    return measured["loss"], {f"{n}.lora_{x}.weight": getattr(each, x.lower()) for n, each in pairs for x in "AB"}


def assert_as_recorded(name, loss, gradients):
    found, expected = cases.sketch(gradients), RECORDED[name]["gradients"]
    assert loss == pytest.approx(RECORDED[name]["loss"], rel=1e-5)
    assert found.keys() == expected.keys()
    for key, values in expected.items():
        assert found[key] == pytest.approx(values, abs=2e-4 * values[0] + 1e-7), key


def pairs(branch):
    return [
        Example.of_branches([branch(prompt, reply, i) for i, reply in enumerate(two)]) for prompt, *two in cases.PAIRS
    ]


@pytest.mark.parametrize("family", [pytest.param(f, marks=() if f == "gpt-oss" else slow) for f in cases.FAMILIES])
def test_next_token_loss_and_gradients_equal_transformers(checkpoint, family):
    assert_as_recorded(family, *gradients_of(checkpoint(family), family, SEQUENCES))


@slow
@pytest.mark.parametrize("family", cases.ADAPTED)
def test_an_adapters_gradients_equal_pefts(checkpoint, family):
    assert_as_recorded(f"{family} lora", *gradients_of(checkpoint(family), family, SEQUENCES, lora=True))


@pytest.mark.slow
def test_dpo_with_an_adapter_equals_each_reply_scored_alone(checkpoint):
    examples = pairs(lambda prompt, reply, i: Branch(prompt + reply, len(prompt), (1, -1)[i]))
    settings = {"method": "dpo", "beta": cases.BETA, "lora": True, "remat": False}
    assert_as_recorded("dpo", *gradients_of(checkpoint(cases.USUAL), cases.USUAL, examples, **settings))


@slow
def test_grpo_with_a_temperature_and_a_penalty_equals_each_sample_scored_alone(checkpoint):
    examples = pairs(lambda prompt, reply, i: Branch(prompt + reply, len(prompt), cases.ADVANTAGES[i]))
    settings = {"method": "grpo", "beta": cases.BETA, "temperature": cases.TEMPERATURE, "reward": len, "max_tokens": 8}
    assert_as_recorded("grpo", *gradients_of(checkpoint(cases.USUAL), cases.USUAL, examples, lora=True, **settings))


@slow
def test_a_reward_model_equals_transformers_classifier(checkpoint):
    examples = pairs(lambda prompt, reply, i: reward_model.scored(prompt + reply, (1, -1)[i]))
    assert_as_recorded("reward", *gradients_of(checkpoint(cases.USUAL), cases.USUAL, examples, method="reward"))


@slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {"mesh": "data=2,tensor=2"}),
        ("qwen3-moe", {"mesh": "data=2,expert=2,tensor=2"}),
        ("deepseek-v3", {"mesh": "expert=2,tensor=2"}),
        ("smollm", {"mesh": "tensor=2", "remat": False, "batch_size": 1}),
    ],
)
def test_a_mesh_changes_no_gradient(checkpoint, family, settings):
    assert_as_recorded(family, *gradients_of(checkpoint(family), family, SEQUENCES, **settings))


@slow
def test_long_rows_recompute_their_scores_to_the_same_gradients(checkpoint, monkeypatch):
    monkeypatch.setattr(attention, "KEPT_LENGTH", 32)
    found = gradients_of(checkpoint("gemma2"), "gemma2", SEQUENCES, lora=True, mesh="data=2")
    assert_as_recorded("gemma2 lora", *found)
