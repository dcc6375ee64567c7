"""The whole engine through the Triton kernels: on a GPU if there is one, and otherwise under their interpreter."""

import pytest

from jaxserve import SamplingParams
from jaxserve.runner import devices
from tests import references
from tests.engines import ids, lazy_llm
from tests.pallas_kernels import triton_interpreter


def test_it_generates_the_ids_of_transformers(checkpoint, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(devices, "choose_kernels", lambda *_, exact: triton_interpreter.load(exact=exact))
    cases = references.load("qwen3")["cases"][:2]
    with lazy_llm(checkpoint("qwen3"), dtype="float32", max_decode_steps=1, num_pages=4) as llm:
        assert llm.info().kernels == "triton"
        outputs = llm.generate([ids(c["prompt_token_ids"]) for c in cases], SamplingParams(max_tokens=4, temperature=0))
    assert [output.outputs[0].token_ids for output in outputs] == [case["token_ids"][:4] for case in cases]
