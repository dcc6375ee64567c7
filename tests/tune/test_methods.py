"""Each method moves what it is meant to move, and its export is of use."""

import numpy as np
import pytest

from jaxserve import SamplingParams, train
from jaxserve.protocol import ConfigError
from jaxserve.tune.rewards import RewardFunction
from jaxserve.tune.run import Diverged
from tests.drafters import always_draft
from tests.engines import lazily, lazy_llm
from tests.tune.rows import ADAPTER, PAIRS, PROMPTS
from tests.tune.test_run import exported

slow = pytest.mark.slow
GRPO = ADAPTER | {"method": "grpo", "max_tokens": 6, "prompts_per_step": 2, "group_size": 8, "temperature": 0.9}


def low_ids(completion_ids, below, **others):
    return [np.mean(np.array(ids) < limit) for ids, limit in zip(completion_ids, below, strict=True)]


@slow
@pytest.mark.parametrize("lora_rank", [2, None])
def test_dpo_raises_the_held_out_margin_from_zero(checkpoint, tmp_path, lora_rank):
    settings = ADAPTER | {"method": "dpo", "steps": 8, "lora_rank": lora_rank, "learning_rate": 0.005}
    result = train(checkpoint("llama3"), PAIRS, tmp_path, **settings)
    assert (result.before["loss"], result.before["margin"]) == pytest.approx((np.log(2), 0), abs=1e-5)
    assert result.after["margin"] > 0.1
    assert result.after["accuracy"] == 1


@pytest.mark.parametrize(
    "more",
    [
        {},
        pytest.param({"lora_rank": None, "learning_rate": 0.003, "beta": 0.01}, marks=slow),
        pytest.param({"mesh": "data=2,tensor=2"}, marks=slow),
    ],
)
def test_grpo_raises_a_reward_and_its_sampler_agrees_with_its_trainer(checkpoint, tmp_path, more):
    with lazily():
        result = train(checkpoint("llama3"), PROMPTS, tmp_path, reward=low_ids, **GRPO | {"steps": 40} | more)
    assert result.after["reward"] > result.before["reward"] + 0.15
    assert 0 < max(row.get("max_sampler_gap", 0) for row in result.history) < 1e-4


@slow
@pytest.mark.parametrize("lora_rank", [2, None])
def test_grpo_with_spoilt_weights_ends_as_any_run_that_diverges(checkpoint, tmp_path, lora_rank):
    settings = GRPO | {"learning_rate": 1e30, "lora_rank": lora_rank, "reward": low_ids}
    with lazily(), pytest.raises(Diverged, match=r"after \d steps"):
        train(checkpoint("llama3"), PROMPTS, tmp_path, **settings)


@slow
def test_grpo_resumes_to_the_same_bits(checkpoint, tmp_path):
    calls = []

    def reward(**given):
        if len(calls.append(0) or calls) == 5:
            raise OSError("the judge is away")
        return low_ids(**given)

    settings = GRPO | {"steps": 6, "save_every": 2, "reward": reward}
    with lazily():
        with pytest.raises(ConfigError, match="raised OSError: the judge is away"):
            train(checkpoint("llama3"), PROMPTS, tmp_path / "cut", **settings)
        cut, alone = (train(checkpoint("llama3"), PROMPTS, tmp_path / name, **settings) for name in ("cut", "alone"))
    np.testing.assert_equal(exported(cut.path), exported(alone.path))


@slow
def test_a_reward_model_learns_the_pairs_and_then_steers_grpo(checkpoint, tmp_path):
    judge = train(checkpoint("llama3"), PAIRS, tmp_path / "judge", method="reward", steps=10, **ADAPTER)
    assert (judge.before["accuracy"], judge.after["accuracy"]) == (0.5, 1)
    with lazily():
        result = train(checkpoint("qwen2"), PROMPTS, tmp_path / "policy", reward_model=judge.path, steps=40, **GRPO)
    assert result.after["reward"] > result.before["reward"] + 0.5


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda completions: [1, 2], r"give it \*\*others"),
        (lambda **given: [1], "a list of 2 numbers"),
        (lambda **given: [1, np.nan], "gave nan for 'b'"),
        (lambda **given: [None, 1], "gave None for 'a'"),
    ],
)
def test_a_reward_that_is_not_a_number_for_each_sample_is_refused(function, message):
    with pytest.raises(ConfigError, match=message):
        RewardFunction(function)({"prompts": ["", ""], "completions": ["a", "b"]})


def test_a_reward_is_found_in_a_file(tmp_path):
    (tmp_path / "judge.py").write_text("def short(completions, **others):\n    return [c == 'a' for c in completions]")
    assert RewardFunction(f"{tmp_path}/judge.py:short")({"completions": ["a", "bb"]}) == [1, 0]


@slow
@pytest.mark.parametrize(("family", "mesh"), [("llama3", None), ("gemma2", "data=2"), ("deepseek-v3", None)])
def test_a_trained_head_drafts_what_the_model_goes_on_to_say(checkpoint, tmp_path, monkeypatch, family, mesh):
    settings = {"max_length": 64, "max_tokens": 24, "temperature": 0.01, "dtype": "float32", "mesh": mesh}
    with lazily():
        head = train(checkpoint(family), PROMPTS[:8], tmp_path, method="eagle", steps=150, held_out_share=0, **settings)
    always_draft(monkeypatch)
    texts, greedy = [row["prompt"] for row in PROMPTS[:4]], SamplingParams(temperature=0, max_tokens=20, seed=0)
    with lazy_llm(checkpoint(family), dtype="float32", speculate=head.path, num_speculative_tokens=3) as llm:
        for text in texts:
            llm.generate(text, greedy)
        stats = llm.backend.stats()
    assert stats.accepted_tokens > stats.drafts > 0
