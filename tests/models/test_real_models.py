"""Models from the hub, against what transformers computed in float32."""

from types import SimpleNamespace

import numpy as np
import pytest

from jaxserve import SamplingParams
from tests import references
from tests.engines import compare_with_reference, ids, lazy_llm, prompt_logprobs

SMALLER, LARGER, EXPERTS = references.REAL_MODELS
SETTINGS = {"max_num_batched_tokens": 128}

pytestmark = pytest.mark.hub


MESHES = ["tensor=1", "tensor=2", "pipeline=2", "data=2", "expert=2", "data=2,pipeline=2,expert=2"]
QUICK = {SMALLER: MESHES[:1], LARGER: [], EXPERTS: []}


@pytest.mark.parametrize(
    ("model", "mesh"),
    [
        pytest.param(model, mesh, marks=[pytest.mark.slow] * (mesh not in quick))
        for model, quick in QUICK.items()
        for mesh in MESHES[: 2 if model == LARGER else None]
    ],
)
def test_float32_gives_the_ids_and_log_probabilities_of_transformers(model, mesh, monkeypatch):
    monkeypatch.setattr("jaxserve.text.template.datetime", SimpleNamespace(now=lambda: references.TODAY))
    cases = references.load(model)["cases"]
    with lazy_llm(model, dtype="float32", mesh=mesh, **SETTINGS) as llm:
        assert llm.info().kernels == "cpu"
        assert [llm.tokenize(c.get("prompt") or c["messages"]) for c in cases] == [c["prompt_token_ids"] for c in cases]
        error = compare_with_reference(llm, cases)
    print(f"largest error {error:.1e}")
    assert error < 1e-3


@pytest.mark.parametrize(
    ("model", "dtype", "largest", "mean"),
    [
        (SMALLER, "auto", 0.2, 0.01),
        pytest.param(LARGER, "auto", 0.2, 0.01, marks=pytest.mark.slow),
        # Rounding this model's keys moves some tokens far. These are the errors of transformers' own bfloat16.
        pytest.param(EXPERTS, "auto", 5.2, 0.17, marks=pytest.mark.slow),
        pytest.param(EXPERTS, "float16", 1.0, 0.02, marks=pytest.mark.slow),
    ],
)
def test_16_bits_score_the_same_tokens_nearly_alike(model, dtype, largest, mean):
    cases = references.load(model)["cases"]
    with lazy_llm(model, dtype=dtype, **SETTINGS) as llm:
        assert llm.info().dtype == dtype.replace("auto", "bfloat16")
        whole = [ids(case["prompt_token_ids"] + case["token_ids"]) for case in cases]
        outputs = llm.generate(whole, SamplingParams(max_tokens=1, prompt_logprobs=0))
    ours = np.concatenate([prompt_logprobs(output) for output in outputs])
    errors = np.abs(ours - np.concatenate([case["prompt_logprobs"][1:] + case["logprobs"] for case in cases]))
    print(f"largest error {errors.max():.3f}, mean {errors.mean():.4f}")
    assert errors.max() < largest
    assert errors.mean() < mean
