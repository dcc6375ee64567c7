"""Each family against what transformers computed from the same tiny checkpoint."""

import numpy as np
import pytest

from tests import oracle, references, tiny
from tests.engines import compare_with_reference, lazy_llm


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_a_family_gives_the_ids_and_log_probabilities_of_transformers(checkpoint, name):
    with lazy_llm(checkpoint(name), dtype="float32") as llm:
        assert compare_with_reference(llm, references.load(name)["cases"]) < 1e-3


@pytest.mark.parametrize(
    ("name", "mesh", "kernels"),
    [
        ("smollm", "tensor=2", "auto"),  # 9 heads over 3 KV heads are padded, as is the vocabulary of 389
        ("llama-bias", "tensor=8", "auto"),  # KV heads are replicated, shards are idle, and a bias is added once
        ("qwen3", "tensor=4", "reference"),
        pytest.param("smollm", "tensor=8", "auto", marks=pytest.mark.slow),
        pytest.param("qwen2", "tensor=3", "reference", marks=pytest.mark.slow),
        pytest.param("mistral", "tensor=2", "reference", marks=pytest.mark.slow),
    ],
)
def test_a_mesh_gives_them_too_from_16_bit_weights_in_several_files(checkpoint, name, mesh, kernels):
    with lazy_llm(checkpoint(name, dtype="bfloat16", shards=3), dtype="float32", mesh=mesh, kernels=kernels) as llm:
        assert compare_with_reference(llm, references.load(name)["cases"]) < 1e-3


def test_the_oracle_of_other_tests_agrees_with_transformers():
    for case in references.load(oracle.NAME)["cases"]:
        prompt = case["prompt_token_ids"]
        logprobs = oracle.log_softmax(oracle.logits(prompt))[np.arange(len(prompt) - 1), prompt[1:]]
        np.testing.assert_allclose(logprobs, case["prompt_logprobs"][1:], atol=1e-4)
