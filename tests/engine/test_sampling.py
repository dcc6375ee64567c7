"""Every sampling field, through the whole engine, against float64 NumPy."""

import json
from dataclasses import asdict

import numpy as np
import pytest
from scipy import stats

from jaxserve import SamplingParams
from tests import oracle, tiny
from tests.engines import ids, lazy_llm

PROMPT = [1, 40, 41, 42, 300, 17]

pytestmark = pytest.mark.xdist_group("sampling")


@pytest.fixture(scope="module", params=["auto", pytest.param("reference", marks=pytest.mark.slow)])
def llm(request, checkpoint):
    with lazy_llm(checkpoint(oracle.NAME), dtype="float32", kernels=request.param) as llm:
        yield llm


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 1.8},
        {"temperature": 1.5, "top_k": 6},
        {"top_p": 0.7},
        {"temperature": 2.0, "min_p": 0.1},
        {"temperature": 2.5, "min_p": 0.02, "top_k": 40, "top_p": 0.8, "logit_bias": {9: 6.0}},
    ],
    ids=str,
)
def test_frequencies_pass_a_chi_squared_test(llm, fields):
    samplings = [SamplingParams(n=100, max_tokens=1, seed=seed, **fields) for seed in range(20)]
    drawn = [s.token_ids[0] for output in llm.generate([ids(PROMPT[:2])] * 20, samplings) for s in output.outputs]
    counts = np.bincount(drawn, minlength=tiny.VOCAB_SIZE)
    expected = len(drawn) * np.exp(oracle.next_logprobs(PROMPT[:2], [], samplings[0]))
    assert counts[expected == 0].sum() == 0
    common, rare = expected >= 5, (expected > 0) & (expected < 5)
    bins = [np.append(x[common], [x[rare].sum()] * bool(rare.any())) for x in (counts, expected)]
    assert len(bins[0]) > 3
    assert stats.chisquare(*bins).pvalue > 0.001


def test_each_position_has_its_own_noise(llm):
    even = SamplingParams(max_tokens=500, temperature=100, top_k=2, logit_bias={8: 100, 9: 100}, seed=5)
    tokens = np.array(llm.generate(ids(PROMPT), even)[0].outputs[0].token_ids) - 8
    assert stats.chisquare(np.bincount(2 * tokens[::2] + tokens[1::2], minlength=4)).pvalue > 0.001


def test_requests_in_one_batch_each_get_their_own_settings(llm):
    settings = [
        {},
        {"repetition_penalty": 1.7},
        {"repetition_penalty": 0.5},
        {"presence_penalty": -2},
        {"frequency_penalty": -0.6},
        {"frequency_penalty": 1.9, "logit_bias": {7: 12.5, 40: -3}},
        {"min_tokens": 5, "logit_bias": {tiny.EOS_TOKEN_ID: 50, 33: 40}, "stop_token_ids": [33]},
        {"temperature": 0.6, "top_k": 3, "presence_penalty": 1},
        {"temperature": 1.4, "top_p": 0.6},
        {"temperature": 1.1, "min_p": 0.2},
    ]
    shared = {"temperature": 0, "max_tokens": 14, "seed": 3, "logprobs": 4, "logprobs_mode": "processed"}
    samplings = [SamplingParams(**shared | fields) for fields in settings]
    outputs = llm.generate([ids(PROMPT)] * len(settings), samplings)
    for sampling, output in zip(samplings, outputs, strict=True):
        sample = output.outputs[0]
        for position, (token, entries) in enumerate(zip(sample.token_ids, sample.logprobs, strict=True)):
            exact = oracle.next_logprobs(PROMPT, sample.token_ids[:position], sampling)
            order = [t for t in np.argsort(-exact).tolist() if exact[t] > -np.inf]
            assert token == order[0] or (sampling.temperature > 0 and token in order)
            assert {t: e.rank for t, e in entries.items()} == {t: order.index(t) + 1 for t in (token, *order[:4])}
            np.testing.assert_allclose([e.logprob for e in entries.values()], exact[list(entries)], atol=1e-3)
    assert outputs[6].outputs[0].token_ids[5:] == [tiny.EOS_TOKEN_ID]


def test_log_probabilities_are_the_models_own_by_default(llm):
    sampling = SamplingParams(temperature=0.5, top_k=2, logit_bias={9: 30}, logprobs=20, prompt_logprobs=20, seed=0)
    (output,) = llm.generate(ids(PROMPT), sampling)
    exact = oracle.log_softmax(oracle.logits(PROMPT + output.outputs[0].token_ids[:-1]))
    assert output.prompt_logprobs[0] is None
    for row, entries in zip(exact, output.prompt_logprobs[1:] + output.outputs[0].logprobs, strict=True):
        assert entries.keys() >= set(np.argsort(-row)[:20])
        np.testing.assert_allclose([entry.logprob for entry in entries.values()], row[list(entries)], atol=1e-3)


def test_masked_tokens_leave_the_result_valid_json(llm):
    sampling = SamplingParams(top_k=2, min_tokens=3, logprobs=20, logprobs_mode="processed", seed=0)
    (output,) = llm.generate(ids(PROMPT), sampling)
    assert all(len(entries) == 2 for entries in output.outputs[0].logprobs)
    json.dumps(asdict(output), allow_nan=False)


def test_four_samples_differ_and_are_the_same_four_every_time(llm):
    first, second = (llm.generate(ids(PROMPT), SamplingParams(n=4, seed=7))[0] for _ in range(2))
    assert first == second
    assert len({tuple(sample.token_ids) for sample in first.outputs}) == 4


def test_an_id_beyond_the_tokenizers_vocabulary_decodes_to_nothing(llm):
    sampling = SamplingParams(max_tokens=3, logit_bias={tiny.VOCAB_SIZE - 1: 100}, logprobs=1)
    sample = llm.generate(ids(PROMPT), sampling)[0].outputs[0]
    assert (sample.token_ids, sample.text) == ([tiny.VOCAB_SIZE - 1] * 3, "")
