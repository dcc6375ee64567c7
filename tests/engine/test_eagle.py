"""EAGLE-3 heads as drafters: they draft what their authors' arithmetic gives, and change no token."""

import contextlib
import json
from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxserve import LLM, SamplingParams
from jaxserve.engine.config import EngineConfig
from jaxserve.engine.source import open_source
from jaxserve.engine.speculation import opening
from jaxserve.models import eagle_files
from jaxserve.protocol import ConfigError
from pallas_kernels.sampling.noise import gumbel, noise_keys
from tests import heads, oracle, tiny
from tests.drafters import Seer, always_draft
from tests.engine.test_same_tokens import random_requests
from tests.engines import SMALL, ids, lazily, lazy_llm

SETTINGS = {"dtype": "float32", "max_decode_steps": 2, "num_speculative_tokens": 3}
PROMPTS = [ids(range(3, 40)), ids([7]), ids([*range(3, 36), *range(200, 290)])]  # the last outgrows a head's page
GREEDY = SamplingParams(temperature=0, seed=3, max_tokens=22, ignore_eos=True)
SLOW = pytest.mark.slow


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint(oracle.NAME)


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    return heads.write(tmp_path_factory.mktemp("head"))


@pytest.fixture(scope="module")
def plain(model):
    with lazy_llm(model, **SETTINGS) as llm:
        yield llm


@pytest.fixture(scope="module")
def drafting(model, head):
    with lazy_llm(model, speculate=head, **SETTINGS) as llm:
        yield llm


@contextlib.contextmanager
def watching(llm, alone):
    """Yields the head's drafts. A random head is seldom right, so the engine is given ones that mostly are."""
    drafter, seer, seen = llm.backend._loop._speculator.drafter, Seer(alone, tiny.VOCAB_SIZE, wrong=0.3), []
    propose = drafter.propose

    def watched(lengths):
        for each, draft in propose(lengths).items():
            assert len(draft) == lengths[each]
            seen.append((each.tokens(0, each.length), len(each.output), each.index, draft))
        return seer.propose(lengths)

    with pytest.MonkeyPatch.context() as patch:
        always_draft(patch)
        patch.setattr(drafter, "propose", watched)
        yield seen


def check_drafts(llm, plain, sampling=GREEDY, tensors=None, **variant):
    alone, tensors = plain.generate(PROMPTS, sampling), tensors or heads.weights(**variant)
    with watching(llm, alone) as seen:
        assert [out.outputs for out in llm.generate(PROMPTS, sampling)] == [out.outputs for out in alone]
    assert len(seen) > 8
    for known, position, index, draft in seen:
        for step, token in enumerate(draft):
            scores = heads.logits(tensors, known, draft[:step], **variant)
            if sampling.temperature:
                keys = noise_keys(np.uint32([[sampling.seed, 0]]), np.int32([index]), np.int32([position + step]))
                scores[np.argsort(-scores)[sampling.top_k :]] = -np.inf
                scores = scores / sampling.temperature + np.asarray(gumbel(keys, tiny.VOCAB_SIZE))[0]
            assert scores[token] > scores.max() - 1e-3


def test_the_oracle_drafts_what_the_authors_code_does():
    for case in json.loads((heads.AUTHORS / "drafts.json").read_text()):
        each = [heads.logits(heads.weights(32), case["token_ids"], case["draft"][:n]) for n in range(4)]
        assert np.argmax(each, axis=1).tolist() == case["draft"]
        assert np.max(each, axis=1) == pytest.approx(case["logits"], abs=1e-4)


@pytest.mark.parametrize("sampling", [GREEDY, replace(GREEDY, temperature=1.3, top_k=20, n=2, max_tokens=9)])
def test_drafts_are_the_heads_own_with_the_requests_noise_from_a_cold_or_a_warm_cache(drafting, plain, sampling):
    check_drafts(drafting, plain, sampling)
    assert drafting.backend.stats().prefix_cache_hits > 0 < drafting.backend.stats().accepted_tokens


def test_a_head_that_the_authors_code_saved_drafts(model, plain):
    with lazy_llm(model, speculate=heads.AUTHORS, **SETTINGS) as llm:
        check_drafts(llm, plain, tensors=heads.weights(32))


@SLOW
@pytest.mark.parametrize("flags", ["norm_before_residual", "norm_before_fc", "fc_norm norm_output"])
def test_the_variants_of_the_speculators_format_draft(model, plain, tmp_path, flags):
    variant = dict.fromkeys(flags.split(), True)
    folder = heads.write(tmp_path, heads.settings(**variant), heads.weights(**variant))
    with lazy_llm(model, speculate=folder, **SETTINGS) as llm:
        check_drafts(llm, plain, **variant)


@SLOW
@pytest.mark.parametrize("settings", [{"mesh": "data=2,tensor=2"}, {"kernels": "reference"}, {"mesh": "tensor=5"}])
def test_drafts_are_the_same_on_a_mesh_and_with_other_kernels(model, head, settings):
    with lazy_llm(model, **SETTINGS | settings) as alone, lazy_llm(model, speculate=head, **SETTINGS | settings) as llm:
        check_drafts(llm, alone)


@SLOW
@pytest.mark.parametrize(
    ("name", "settings"),
    [("smollm", {"quantization": "int4", "num_pages": 24}), ("gemma2", {"dtype": "float16"}), ("deepseek-v3", {})],
)
def test_a_head_changes_no_token_of_any_kind_of_request(checkpoint, tmp_path, monkeypatch, name, settings):
    size, (prompts, samplings) = tiny.FAMILIES[name]["hidden_size"], random_requests(0)
    tensors = heads.weights(32) | {"fc.weight": heads.weights(32)["fc.weight"][:, : 3 * size].copy()}
    folder = heads.write(tmp_path, heads.settings(32) | {"target_hidden_size": size}, tensors)
    always_draft(monkeypatch)
    with (
        lazy_llm(checkpoint(name), **settings) as alone,
        lazy_llm(checkpoint(name), speculate=folder, **settings) as llm,
    ):
        for group in (slice(start, start + 3) for start in range(0, len(prompts), 3)):
            assert llm.generate(prompts[group], samplings[group]) == alone.generate(prompts[group], samplings[group])
        assert llm.backend.stats().draft_tokens > 100


@SLOW
def test_nothing_compiles_once_the_engine_is_ready(model, head, monkeypatch):
    compiles = []

    def listen(event, duration, **_):
        compiles.extend([event] * ("compile" in event))

    always_draft(monkeypatch)
    with LLM(model, speculate=head, **SMALL | SETTINGS | {"max_num_batched_tokens": 48}) as llm:
        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            llm.generate(PROMPTS, [GREEDY, replace(GREEDY, temperature=1), replace(GREEDY, logprobs=1)])
            assert llm.backend.stats().drafts > 0
            assert not compiles
            jax.jit(lambda: 1)()
            assert compiles
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)


@SLOW
def test_a_head_goes_on_after_resharding_sleep_and_new_weights(model, head, plain):
    with lazily(), lazy_llm(model, speculate=head, **SETTINGS) as llm:
        with pytest.raises(ConfigError, match="pipeline=2 is a pipeline"):
            llm.reshard("pipeline=2")
        check_drafts(llm, plain)
        llm.reshard("data=2")
        llm.sleep()
        llm.wake()
        llm.update_weights(model)
        check_drafts(llm, plain)


def test_hidden_states_that_were_never_computed_cost_only_drafts(drafting, plain, monkeypatch):
    """A page from a cache tier or another replica has whatever its place held before."""
    runner = drafting.backend.parts.runner
    read = runner.read_taps
    monkeypatch.setattr(runner, "read_taps", lambda *where: read(*where).at[::2].set(np.nan))
    alone = plain.generate(PROMPTS, GREEDY)
    with watching(drafting, alone) as seen:
        assert [out.outputs for out in drafting.generate(PROMPTS, GREEDY)] == [out.outputs for out in alone]
    assert seen


def test_without_a_list_of_layers_a_head_reads_those_that_the_authors_do(model):
    """They take the inputs of layers 2, 16 and 29 of 32."""
    target = open_source(EngineConfig(model)).config
    settings = heads.settings() | {"eagle_config": None}
    assert eagle_files.configure(settings, replace(target, windows=(0,) * 32)).taps == (1, 15, 28)


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"vocab_size": 400}, {}, "it is for a model with a hidden size of 144 and 400 tokens"),
        ({"num_hidden_layers": 2}, {}, "num_hidden_layers must be 1"),
        ({"speculators_model_type": "dflash"}, {}, 'must be "eagle3"'),
        ({"eagle_config": None}, {}, "a model of only 2 layers"),
        ({"eagle_config": {eagle_files.TAPS: [0, 1, 2]}}, {}, "this model's layers, 0 to 1"),
        ({"intermediate_size": 64}, {}, r"has shape \[144, 48\]"),
        ({}, {"d2t": None}, "lack d2t"),
        ({}, {"d2t": np.full(heads.DRAFT_VOCAB_SIZE, 300)}, "maps token 89 to 389"),
        ({}, {"input_norm.weight": np.ones(3, np.float32)}, "hold 'input_norm.weight'"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(model, tmp_path, config, tensors, message):
    tensors = {name: value for name, value in (heads.weights() | tensors).items() if value is not None}
    with pytest.raises(ConfigError, match=f"EAGLE-3 head .* cannot draft for .*{message}"):
        LLM(model, speculate=heads.write(tmp_path, heads.settings() | config, tensors))


def test_a_head_without_weights_on_a_pipeline_or_on_several_hosts_is_refused(model, head, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(heads.settings()))
    with pytest.raises(ConfigError, match=r"neither model\.safetensors nor pytorch_model\.bin"):
        LLM(model, speculate=tmp_path)
    with pytest.raises(ConfigError, match="pipeline=2 is a pipeline"):
        LLM(model, speculate=head, mesh="pipeline=2")
    with pytest.raises(ConfigError, match="needs an engine on one host"):
        opening.open_drafter(EngineConfig(model, speculate=head), None, several_hosts=True)
