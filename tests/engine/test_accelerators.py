"""The whole engine through each accelerator's kernels, interpreted unless the device is here; and its fallback."""

import dataclasses
import functools
import logging

import numpy as np
import pytest

import pallas_kernels
from jaxserve import SamplingParams
from jaxserve.protocol import ConfigError
from jaxserve.runner import kernels
from jaxserve.runner.programs import Programs
from pallas_kernels import selftest
from tests import references
from tests.engines import ids, lazy_llm
from tests.pallas_kernels.back_ends import IN_PALLAS, back_end, running

GREEDY = SamplingParams(max_tokens=3, temperature=0, logprobs=0)


@pytest.mark.parametrize("name", ["triton", *IN_PALLAS])
def test_it_generates_the_ids_of_transformers(checkpoint, monkeypatch, name):
    """GPT-OSS has sinks, windows, experts and biases. Mosaic GPU takes no float32."""
    monkeypatch.setattr(kernels, "choose", lambda *_: back_end(name))
    monkeypatch.setattr(kernels, "first_failure", lambda *_: "")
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


def refusing_matmul(x, weights, *arguments, **settings):
    if settings.get("out_dtype"):  # as for the router, which the comparison does not try
        raise RuntimeError("out of registers")
    return pallas_kernels.load("reference").matmul(x, weights, *arguments, **settings)


@pytest.mark.parametrize(
    ("ops", "cause"),
    [({"apply_experts": wrong_experts}, "experts, 16 x 64"), ({"matmul": refusing_matmul}, "out of registers")],
    ids=["a mismatch", "a compile failure"],
)
def test_kernels_that_fail_are_replaced_loudly(checkpoint, monkeypatch, caplog, ops, cause):
    def compile_early(model, shapes):
        programs = Programs(model, shapes)
        programs._trace("forward", 16)
        return programs

    monkeypatch.setattr(selftest, "check", functools.partial(selftest.check, ops=["matmul", "experts"]))
    monkeypatch.setattr(kernels, "choose", lambda *_: posing_as_tpu(**ops))
    monkeypatch.setattr("jaxserve.engine.startup.Programs", compile_early)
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
