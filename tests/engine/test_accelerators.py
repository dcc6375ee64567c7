"""The whole engine through each accelerator's kernels, interpreted unless the device is here; and its fallback."""

import dataclasses
import functools
import logging

import jax
import numpy as np
import pytest

import pallas_kernels
from jaxserve import SamplingParams
from jaxserve.protocol import ConfigError
from jaxserve.runner import kernels
from jaxserve.runner.programs import Programs
from pallas_kernels import selftest
from tests import references, tiny
from tests.engines import borrow, ids, lazy_llm, lazy_parts
from tests.pallas_kernels.back_ends import IN_PALLAS, back_end, running

GREEDY = SamplingParams(max_tokens=3, temperature=0, logprobs=0)


@pytest.mark.parametrize("name", ["triton", *IN_PALLAS])
def test_it_generates_the_ids_of_transformers(checkpoint, monkeypatch, name):
    """GPT-OSS has sinks, windows, experts and biases. Mosaic GPU takes no float32."""
    monkeypatch.setattr(kernels, "choose", lambda *_: back_end(name))
    if jax.default_backend() == "cpu":  # test_selftest.py interprets the comparison
        monkeypatch.setattr(kernels, "first_failure", lambda *_: "")
        monkeypatch.setattr(kernels, "try_a_request", lambda _: None)
    dtype, tolerance = ("float16", 0.05) if name == "mosaic" else ("float32", 1e-3)
    case = references.load("gpt-oss")["cases"][0]
    monkeypatch.setattr(Programs, "_on_mesh", running_on_mesh(name))
    settings = {"dtype": dtype, "max_decode_steps": 1, "num_pages": 4, "block_size": 64}
    with running(name), lazy_llm(checkpoint("gpt-oss"), **settings) as llm:
        assert llm.info().kernels == name
        sample = llm.generate(ids(case["prompt_token_ids"]), GREEDY)[0].outputs[0]
    assert sample.token_ids == case["token_ids"][:3]
    logprobs = [entries[token].logprob for token, entries in zip(sample.token_ids, sample.logprobs, strict=True)]
    np.testing.assert_allclose(logprobs, case["logprobs"][:3], atol=tolerance)


def running_on_mesh(name):
    """Lazy programs are traced in the engine's thread, which an interpreter's setting does not reach by itself."""
    on_mesh = Programs._on_mesh

    def wrapped(programs, function, *specs):
        def traced(*arguments):
            with running(name):
                return function(*arguments)

        return on_mesh(programs, traced, *specs)

    return wrapped


def posing_as_tpu(**ops):
    return dataclasses.replace(
        pallas_kernels.load("reference"), name="tpu", fallback=lambda: pallas_kernels.load("reference"), **ops
    )


def wrong_experts(*arguments, **settings):
    return pallas_kernels.load("reference").apply_experts(*arguments, **settings) * 1.01


def test_the_trial_request_passes_right_kernels_and_leaves_no_trace(checkpoint):
    parts, case = lazy_parts(checkpoint("mixtral"), dtype="float32"), references.load("mixtral")["cases"][0]
    kernels.try_a_request(parts.runner)
    with borrow(parts) as llm:
        assert llm.generate(ids(case["prompt_token_ids"]), GREEDY)[0].outputs[0].token_ids == case["token_ids"][:3]
    parts.runner.close()


def refusing_matmul(x, weights, *arguments, **settings):
    if settings.get("out_dtype"):  # as for the router, which the comparison does not try
        raise RuntimeError("out of registers")
    return pallas_kernels.load("reference").matmul(x, weights, *arguments, **settings)


def nan_in_the_head(x, weights, *arguments, **settings):
    out = pallas_kernels.load("reference").matmul(x, weights, *arguments, **settings)
    return out * np.nan if settings["features"] == tiny.VOCAB_SIZE else out


@pytest.mark.parametrize(
    ("ops", "compared", "cause"),
    [
        ({"apply_experts": wrong_experts}, ["experts"], "experts, 16 x 64"),
        ({"matmul": refusing_matmul}, [], "out of registers"),
        ({"matmul": nan_in_the_head}, [], "a trial request gave logits that are not finite"),
    ],
    ids=["a mismatch", "a compile failure", "NaN in a whole step"],
)
def test_kernels_that_fail_are_replaced_loudly(checkpoint, monkeypatch, caplog, ops, compared, cause):
    monkeypatch.setattr(selftest, "check", functools.partial(selftest.check, ops=compared))
    monkeypatch.setattr(kernels, "choose", lambda *_: posing_as_tpu(**ops))
    case = references.load("mixtral")["cases"][0]
    with lazy_llm(checkpoint("mixtral"), dtype="float32", max_decode_steps=1) as llm:
        assert llm.info().kernels == "reference"
        assert llm.generate(ids(case["prompt_token_ids"]), GREEDY)[0].outputs[0].token_ids == case["token_ids"][:3]
    (record,) = (r for r in caplog.records if r.levelno == logging.ERROR)
    assert "THE TPU KERNELS FAILED" in record.message
    assert cause in record.message


@pytest.mark.parametrize("error", [ConfigError("too large"), RuntimeError("RESOURCE_EXHAUSTED: Out of memory")])
def test_a_fault_that_other_kernels_would_share_is_not_hidden(error):
    def build(ops):
        if ops.name == "tpu":
            raise error

    with pytest.raises(type(error)):
        kernels.with_fallback(posing_as_tpu(), lambda _: "", build)
