"""LoRA adapters: PEFT's results on any layout, and the same tokens in any company."""

import json
from dataclasses import replace

import numpy as np
import pytest

from jaxserve import SamplingParams
from jaxserve.models.peft import Adapter, LowRank
from jaxserve.protocol import ConfigError
from jaxserve.runner import kernels
from tests import adapters, tiny
from tests.engines import ids, lazily, lazy_llm, prompt_logprobs
from tests.pallas_kernels.back_ends import back_end

slow = pytest.mark.slow
GREEDY = SamplingParams(max_tokens=32, temperature=0, ignore_eos=True, logprobs=5, prompt_logprobs=0)


def error_from_peft(llm, name, steps=32):
    (case,) = adapters.cases(name)
    (output,) = llm.generate(ids(case["prompt_token_ids"]), replace(GREEDY, max_tokens=steps), lora_request="it")
    assert output.outputs[0].token_ids == case["token_ids"][:steps]
    top = [sorted((entry.logprob for entry in each.values()), reverse=True) for each in output.outputs[0].logprobs]
    errors = (
        np.subtract(top, case["top_logprobs"][:steps]),
        np.subtract(prompt_logprobs(output), case["prompt_logprobs"][1:]),
    )
    return max(np.abs(each).max() for each in errors)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("from_peft", {"mesh": "data=2,tensor=2"}),
        pytest.param("smollm", {"mesh": "data=2,pipeline=2,tensor=2"}, marks=slow),
        pytest.param("from_peft", {"mesh": "tensor=8"}, marks=slow),
        pytest.param("from_peft", {"kernels": "reference", "mesh": "tensor=3"}, marks=slow),
        pytest.param("gemma3", {"mesh": "pipeline=2"}, marks=slow),
        pytest.param("mixtral", {"mesh": "data=2,expert=2", "rules": "experts=data+expert"}, marks=slow),
        pytest.param("deepseek-v3", {"mesh": "pipeline=2,tensor=2"}, marks=slow),
        *(pytest.param(name, {}, marks=slow) for name in adapters.FAMILIES),
    ],
    ids=str,
)
def test_it_gives_the_logits_of_peft(checkpoint, tmp_path, name, settings):
    """PEFT made one of the adapters, and loaded the others from the files that we write."""
    family, folder = ("llama3", adapters.FROM_PEFT) if name == "from_peft" else (name, adapters.write(name, tmp_path))
    with lazy_llm(checkpoint(family), dtype="float32", lora_modules=[f"it={folder}"], **settings) as llm:
        assert error_from_peft(llm, name) < 2e-4


@slow
def test_it_gives_the_logits_of_peft_through_the_triton_kernels(checkpoint, monkeypatch):
    monkeypatch.setattr(kernels, "choose", lambda *_: back_end("triton"))
    settings = {"dtype": "float32", "max_decode_steps": 1, "num_pages": 4, "block_size": 64}
    with lazy_llm(checkpoint("llama3"), lora_modules={"it": adapters.FROM_PEFT}, **settings) as llm:
        assert llm.info().kernels == "triton"
        assert error_from_peft(llm, "from_peft", steps=2) < 1e-3


@slow
def test_adapters_outlast_a_new_layout(checkpoint):
    with lazy_llm(checkpoint("llama3"), dtype="float32", lora_modules={"it": adapters.FROM_PEFT}) as llm, lazily():
        before = llm.adapters()[0].fingerprint
        llm.reshard("pipeline=2,tensor=2")
        assert llm.adapters()[0].fingerprint != before
        assert error_from_peft(llm, "from_peft") < 2e-4


@slow
@pytest.mark.parametrize(("quantization", "share"), [("int8", 0.1), ("fp8", 0.3)])
def test_over_quantized_weights_it_is_far_nearer_to_peft_than_the_base_is(checkpoint, quantization, share):
    (case,), settings = adapters.cases("from_peft"), {"quantization": quantization, "mesh": "tensor=2"}
    with lazy_llm(checkpoint("llama3"), lora_modules={"it": adapters.FROM_PEFT}, **settings) as llm:
        outputs = llm.generate([ids(case["prompt_token_ids"])] * 2, GREEDY, lora_request=["it", None])
    adapted, base = (np.abs(np.subtract(prompt_logprobs(o), case["prompt_logprobs"][1:])).mean() for o in outputs)
    assert adapted < share * base


@pytest.mark.parametrize(
    "settings",
    [
        {"quantization": "int4"},
        pytest.param({"mesh": "data=2,tensor=2", "speculate": "ngram"}, marks=slow),
        pytest.param({"mesh": "pipeline=2", "kernels": "reference"}, marks=slow),
    ],
    ids=str,
)
def test_eight_adapters_and_the_base_in_one_batch_each_give_the_tokens_that_they_give_alone(checkpoint, settings):
    """The pool is small, so that sequences are preempted and come back in other slots."""
    names = [None, *"abcdefgh"]
    sampling = SamplingParams(seed=3, n=2, max_tokens=40, logprobs=1, ignore_eos=True)
    plain, prompt = replace(sampling, n=1, logprobs=None), ids([*range(20, 30)] * 2)
    sizes = {"max_num_batched_tokens": 64, "num_pages": 16, "block_size": 16}
    with lazy_llm(checkpoint("smollm", dtype="bfloat16"), enable_lora=True, **sizes, **settings) as llm:
        for seed, name in enumerate(names[1:]):
            llm.load_adapter(name, adapters.adapter("smollm", seed, 2 + 2 * seed, "mlp" * (seed == 3)))
        for each in (sampling, plain):
            alone = [llm.generate(prompt, each, lora_request=name, cache_salt=f"{each.n}")[0] for name in names]
            assert [output.num_cached_tokens for output in alone] == [0] * 9
            assert len({tuple(output.outputs[0].token_ids) for output in alone}) == 9
            assert llm.generate([prompt] * 9, each, lora_request=names) == alone
        assert [output.fingerprint for output in alone[1:]] == [each.fingerprint for each in llm.adapters()]
        assert llm.backend.stats().preemptions


def test_an_adapter_that_does_not_fit_is_refused_whole(checkpoint):
    q, (a, b, _) = next(iter(adapters.adapter("llama3").matrices.items()))
    bad = {
        "which this model does not have": {q: LowRank(a, b, 1), "model.layers.2.self_attn.q_proj": LowRank(a, b, 1)},
        "changes 'lm_head'": {"lm_head": LowRank(a, np.ones((tiny.VOCAB_SIZE, 4)), 1)},
        "made for another model": adapters.adapter("smollm").matrices,
        "hold NaN": {q: LowRank(a * np.nan, b, 1)},
        "float16 cannot hold": {q: LowRank(a, b, 1e9)},
        "rank 6; raise max_lora_rank=5": adapters.adapter("llama3", rank=6).matrices,
        "holds no matrix": {},
    }
    with lazy_llm(checkpoint("llama3"), enable_lora=True, max_lora_rank=5, dtype="float16") as llm:
        for cause, matrices in bad.items():
            with pytest.raises(ConfigError, match=cause):
                llm.load_adapter("it", Adapter(matrices))
        for name in ("", "a\nb", 7, "x" * 10**4, llm.info().model):
            with pytest.raises(ConfigError, match="name"):
                llm.load_adapter(name, adapters.FROM_PEFT)
        assert llm.adapters() == ()


def test_lora_modules_take_vllms_forms_and_are_checked_before_the_model_loads(checkpoint, tmp_path):
    path = str(adapters.write("llama3", tmp_path / "a=b"))
    entries = [f"one={path}", json.dumps({"name": "two", "path": path, "tenant": "acme", "base_model_name": "m"})]
    with lazy_llm(checkpoint("llama3"), lora_modules=entries) as llm:
        assert [(each.name, each.tenant, each.rank) for each in llm.adapters()] == [("one", "", 4), ("two", "acme", 4)]
    headless = tiny.edited(checkpoint("llama3"), tmp_path / "model", tensors={"x": np.ones(1)})
    bad = {"is NAME=PATH": ["folder"], "or JSON": ["{one"], "twice": entries[:1] * 2, "raise max_loras=1": entries}
    for cause, modules in bad.items():
        with pytest.raises(ConfigError, match=cause):
            lazy_llm(headless, lora_modules=modules, max_loras=1)
    with lazy_llm(checkpoint("llama3")) as llm, pytest.raises(ConfigError, match="start it with enable_lora"):
        llm.load_adapter("one", path)
