"""What the compiled step guarantees: no late compile, no copy of the cache, and the seams that features plug into."""

import asyncio
import gc
import math
import os
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import pytest

from jaxserve import SamplingParams
from jaxserve.engine.config import EngineConfig
from jaxserve.engine.startup import start
from jaxserve.protocol import GenerationFailed, Request
from jaxserve.protocol.step import FROM_SLOT, Admission, Chunk, StepPlan
from jaxserve.runner import memory
from jaxserve.runner.programs import Programs
from tests import oracle, tiny
from tests.engines import borrow, ids, lazy_llm, lazy_parts

PROMPT = list(range(20, 36))  # one page
GREEDY = SamplingParams(temperature=0, ignore_eos=True)


@pytest.fixture(scope="module")
def parts(checkpoint):
    parts = lazy_parts(checkpoint(oracle.NAME), dtype="float32", num_pages=4096)
    yield parts
    parts.runner.close()


def prefill(slot, tokens, pages, start=0):
    prompt = [*PROMPT[:start], *tokens]
    return StepPlan([Admission(slot, GREEDY, 0, 0, prompt, (), 8)], [Chunk(slot, start, tokens, 0, pages, True)])


def greedy(prompt, count):
    output = []
    for _ in range(count):
        output.append(int(oracle.logits([*prompt, *output])[-1].argmax()))
    return output


def test_no_request_compiles_anything_after_start_up(checkpoint):
    parts = start(EngineConfig(checkpoint("qwen3"), max_num_seqs=20, max_num_batched_tokens=40, block_size=16))
    events = []

    def listen(name, *_, **__):
        events.append(name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        with borrow(parts) as llm:
            extras = {"logprobs": 3, "prompt_logprobs": 2, "presence_penalty": 1, "logit_bias": {5: 1}, "top_p": 0.5}
            for count in (1, 3, 25):
                for fields in ({}, extras):
                    llm.generate([ids(range(3, 4 + 15 * i)) for i in range(count)], SamplingParams(n=2, **fields))
        assert not [name for name in events if "compile" in name]
        jax.jit(lambda x: x + 1)(1)
        assert [name for name in events if "compile" in name]
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
        parts.runner.close()


@pytest.mark.xdist_group("step")
@pytest.mark.parametrize("program", ["forward", "decode_loop", "sample"])
def test_the_pool_is_written_in_place_and_no_weight_is_copied(parts, program):
    analysis = parts.runner.executor.compiled[program, 16].memory_analysis()
    pool = 4 * math.prod((2, 4096, 3, 2, 16, 16))
    assert analysis.alias_size_in_bytes >= pool
    assert analysis.output_size_in_bytes - analysis.alias_size_in_bytes < 10_000
    assert analysis.temp_size_in_bytes < 4 * 320 * 144  # one layer's largest matrix


@pytest.mark.xdist_group("step")
def test_several_decode_steps_run_in_one_call(parts):
    first = parts.runner.launch(prefill(0, PROMPT, [5]))
    rest = parts.runner.launch(StepPlan([], [Chunk(0, FROM_SLOT, (FROM_SLOT,), 1, [9], True)], repeats=10))
    assert [*first.result()[0].token_ids, *rest.result()[0].token_ids] == greedy(PROMPT, 8)  # its budget ends the loop


@pytest.mark.xdist_group("step")
def test_a_mask_that_arrives_after_the_forward_pass_limits_the_choice(parts):
    allowed = np.argsort(oracle.logits(PROMPT)[-1])[:100]
    words = np.packbits(np.isin(np.arange(416), allowed), bitorder="little").view(np.uint32)
    assert parts.runner.launch(prefill(3, PROMPT, [5]), lambda: {3: [words]}).result()[0].token_ids == [allowed[-1]]


@pytest.mark.xdist_group("step")
def test_a_page_can_be_exported_and_imported_elsewhere(parts):
    runner = parts.runner
    runner.launch(prefill(0, PROMPT, [5]))
    content = jax.device_get(runner.read_pages([5]))
    runner.launch(prefill(0, PROMPT[::-1], [5]))
    runner.write_pages([77], content)
    assert runner.launch(prefill(1, [50], [77, 78], start=16)).result()[0].token_ids == greedy([*PROMPT, 50], 1)


@pytest.mark.xdist_group("step")
def test_stale_pages_full_of_nan_change_nothing(parts):
    nan = tuple(np.full(c.shape, np.nan, c.dtype) for c in parts.runner.read_pages([0])[0])
    parts.runner.write_pages(range(4), [nan] * 4)
    with borrow(parts, pages=4) as llm:
        outputs = llm.generate([ids(PROMPT[:3]), ids(PROMPT[:7])], GREEDY)
    assert [output.outputs[0].token_ids for output in outputs] == [greedy(PROMPT[:3], 16), greedy(PROMPT[:7], 16)]


@pytest.mark.xdist_group("step")
@pytest.mark.parametrize("page", [-1, 4096])
def test_a_page_out_of_range_is_an_error_and_is_never_clamped(parts, page):
    with pytest.raises(IndexError, match=f"page {page} .* has 4096 pages"):
        parts.runner.launch(prefill(0, PROMPT, [page]))
    with pytest.raises(IndexError, match=f"page {page} .* has 4096 pages"):
        parts.runner.read_pages([page])


def test_a_cached_prefix_longer_than_a_step_can_describe_reaches_the_device(checkpoint, tmp_path):
    folder = tiny.edited(checkpoint(oracle.NAME), tmp_path, max_position_embeddings=2048)
    prompt = ids(3 + i * i % 380 for i in range(1500))
    with lazy_llm(folder, num_pages=256, max_decode_steps=1) as llm:
        (cold,), (_, warm) = llm.generate(prompt, GREEDY), llm.generate([ids([4]), prompt], GREEDY)
    assert (warm.num_cached_tokens, warm.outputs) == (1488, cold.outputs)


def test_nan_from_the_model_fails_that_request_alone(checkpoint, tmp_path):
    weights = tiny.weights("llama2")
    weights["model.embed_tokens.weight"][99] = np.nan
    with lazy_llm(tiny.edited(checkpoint("llama2"), tmp_path, weights), max_decode_steps=1) as llm:
        sampling = SamplingParams(temperature=0, max_tokens=200, ignore_eos=True, logit_bias={99: -100})
        (alone,) = llm.generate(ids(PROMPT), sampling)
        events = llm.stream(ids(PROMPT), sampling)
        tokens = list(next(events).token_ids)
        for bad in (sampling, SamplingParams(prompt_logprobs=1, logprobs=1)):
            with pytest.raises(GenerationFailed, match="NaN"):
                llm.generate(ids([5, 99, *PROMPT]), bad)
        assert tokens + [t for event in events for t in event.token_ids] == alone.outputs[0].token_ids


def test_nan_that_spreads_to_shared_pages_fails_only_its_own_request(checkpoint, tmp_path):
    weights, prefix = tiny.weights("llama2"), list(range(100, 132))
    weights["model.embed_tokens.weight"][99] = np.nan
    parts = lazy_parts(tiny.edited(checkpoint("llama2"), tmp_path, weights), max_num_batched_tokens=64)
    sampling = SamplingParams(temperature=0, max_tokens=1)

    async def together(backend):
        async def tokens(prompt):
            return [event.token_ids async for event in backend.generate(Request(prompt, sampling))]

        return await asyncio.gather(tokens([*prefix, 6, 99, 7]), tokens([*prefix, 5]), return_exceptions=True)

    with borrow(parts) as llm:
        (alone,) = llm.generate(ids([*prefix, 5]), sampling, cache_salt="alone")
        bad, good = asyncio.run(together(llm.backend))
    parts.runner.close()
    assert isinstance(bad, GenerationFailed)
    assert good == [tuple(alone.outputs[0].token_ids)]


@pytest.mark.xdist_group("step")
def test_the_memory_measured_for_a_step_covers_its_logits_and_the_slots(parts):
    programs = parts.runner.executor.programs
    rows = 4 * programs.shapes.max_sequences * tiny.VOCAB_SIZE
    with mock.patch.object(
        Programs, "compile", lambda _, keys: {key: parts.runner.executor.compiled[key] for key in keys}
    ):
        step = memory._measure_step(programs.model, programs.shapes) - 4 * math.prod((2, 4096, 3, 2, 16, 16))
    assert 3 * rows < step < 100 * rows


@pytest.mark.slow
def test_the_users_own_jax_settings_change_nothing(checkpoint):
    script = """
import sys
from jaxserve import LLM, SamplingParams
llm = LLM(sys.argv[1], dtype="float32", max_num_seqs=2, max_num_batched_tokens=16)
for fields in ({}, {"logprobs": 1, "min_tokens": 1}):
    sampling = SamplingParams(temperature=0, max_tokens=4, **fields)
    print(llm.generate({"prompt_token_ids": range(20, 36)}, sampling)[0].outputs[0].token_ids)
"""
    strict = {"JAX_ENABLE_X64": "1", "JAX_NUMPY_RANK_PROMOTION": "raise", "JAX_NUMPY_DTYPE_PROMOTION": "strict"}
    printed = subprocess.check_output([sys.executable, "-c", script, checkpoint(oracle.NAME)], env=os.environ | strict)
    assert printed.decode() == f"{greedy(PROMPT, 4)}\n" * 2


@pytest.mark.parametrize("closed", [True, False])
@pytest.mark.slow
def test_closing_or_dropping_an_engine_frees_its_memory(checkpoint, closed):
    def live_bytes():
        gc.collect()
        return sum(array.nbytes for array in jax.live_arrays())

    before = live_bytes()
    for _ in range(2):
        llm = lazy_llm(checkpoint(oracle.NAME), num_pages=4096)
        assert live_bytes() > before + 2 * math.prod((2, 4096, 3, 2, 16, 16))
        if closed:
            llm.close()
        else:
            del llm
        assert live_bytes() <= before
