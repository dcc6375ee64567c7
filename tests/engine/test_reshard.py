"""`llm.reshard`."""

import asyncio
import gc
import shutil
import threading
from unittest import mock

import jax
import pytest

from jaxserve import AsyncLLM, SamplingParams
from jaxserve.models import loading
from jaxserve.models.decoder import CausalLM
from jaxserve.protocol import ConfigError
from jaxserve.runner.programs import Programs
from sharding import Layout
from tests import references, tiny
from tests.engines import SMALL, ids, lazily, lazy_llm

SAMPLED = SamplingParams(seed=1, max_tokens=8, logprobs=2, ignore_eos=True)
PROMPT = ids(range(20, 60))


def weights_of(llm):
    return [
        shard.data.tobytes()
        for a in llm.backend.parts.runner.executor.programs.model.weights
        for shard in a.addressable_shards
    ]


@pytest.mark.parametrize(
    ("name", "meshes", "settings"),
    [
        ("gpt-oss", ["tensor=3", "pipeline=2,expert=4", "data=2,expert=2,tensor=2", "tensor=1"], {}),
        ("gemma3", ["tensor=8", "pipeline=2,tensor=2", "pipeline=3"], {"kernels": "reference", "dtype": "float32"}),
    ],
)
def test_it_gives_the_arrays_and_fingerprint_of_a_fresh_load_and_reads_no_file(
    checkpoint, tmp_path, name, meshes, settings
):
    folder = tiny.edited(checkpoint(name), tmp_path / "model")
    with lazy_llm(folder, mesh=meshes[0], **settings) as llm, lazily():
        shutil.rmtree(folder)
        for mesh in meshes[1:]:
            llm.reshard(mesh)
            with lazy_llm(checkpoint(name), mesh=mesh, **settings) as fresh:
                assert (llm.info().mesh, llm.info().fingerprint) == (mesh, fresh.info().fingerprint)
                assert weights_of(llm) == weights_of(fresh)


def test_running_requests_end_on_the_old_layout_and_waiting_ones_run_on_the_new(checkpoint):
    case, results = references.load("llama2")["cases"][0], []
    prompt, greedy = ids(case["prompt_token_ids"]), SamplingParams(temperature=0, max_tokens=32, ignore_eos=True)
    load = loading.load_weights

    def load_while_a_request_arrives(*arguments):
        waiting.start()
        return load(*arguments)

    with lazy_llm(checkpoint("llama2"), dtype="float32") as llm, lazily():
        waiting = threading.Thread(target=lambda: results.extend(llm.generate(prompt, greedy)))
        before, stream = llm.info().fingerprint, llm.stream(prompt, greedy)
        events = [next(stream)]
        with mock.patch.object(loading, "load_weights", load_while_a_request_arrives):
            llm.reshard("data=2,pipeline=2")
        events += stream
        waiting.join()
        assert [token for event in events for token in event.token_ids] == case["token_ids"]
        assert {event.fingerprint for event in events} == {before}
        assert results[0].outputs[0].token_ids == case["token_ids"]
        assert results[0].fingerprint == llm.info().fingerprint != before
        assert llm.backend.stats().generation_tokens == 64


@pytest.mark.slow
def test_if_it_is_interrupted_or_refused_the_old_layout_stays_and_nothing_leaks(checkpoint):
    def live_bytes():
        gc.collect()
        shards = (shard.data for array in jax.live_arrays() for shard in array.addressable_shards)
        return sum({data.unsafe_buffer_pointer(): data.nbytes for data in shards}.values())

    compile_at_once = Programs.compile
    read, calls = loading._read, iter(range(100))

    def read_until_interrupted(*arguments):
        if next(calls) == 4:
            raise KeyboardInterrupt
        return read(*arguments)

    with lazy_llm(checkpoint("llama2"), tensor_parallel_size=2) as llm, lazily():
        expected, held = llm.generate(PROMPT, SAMPLED), live_bytes()
        with mock.patch.object(loading, "_read", read_until_interrupted), pytest.raises(KeyboardInterrupt) as kept:
            llm.reshard("tensor=4")
        with (
            mock.patch.object(Programs, "compile", compile_at_once),
            mock.patch.object(CausalLM, "embed", side_effect=KeyboardInterrupt),
            pytest.raises(KeyboardInterrupt) as kept_while_tracing,
        ):
            llm.reshard("tensor=4")
        with pytest.raises(ConfigError, match="2 layers"):
            llm.reshard("pipeline=4")
        with (
            mock.patch("jaxserve.runner.devices.free_bytes", return_value=10),
            pytest.raises(ConfigError, match="free"),
        ):
            llm.reshard("data=2")
        assert (str(llm.layout), llm.generate(PROMPT, SAMPLED)) == ("tensor=2", expected)
        assert kept.traceback
        assert kept_while_tracing.traceback
        assert live_bytes() <= held


def test_an_earlier_layout_can_be_gone_back_to(checkpoint):
    with lazy_llm(checkpoint("mixtral"), mesh="expert=2,tensor=2", rules="vocabulary=tensor") as llm, lazily():
        layout, fingerprint = llm.layout, llm.info().fingerprint
        llm.reshard("expert=2,tensor=2")
        assert llm.info().fingerprint != fingerprint
        with pytest.raises(ConfigError, match="give it alone"):
            llm.reshard(layout, overlap_collectives=True)
        with pytest.raises(ConfigError, match=r"keeps determinism=exact, so the layout expert=2 \(fast\)"):
            llm.reshard(Layout("expert=2", exact=False))
        llm.reshard(layout)
        assert llm.info().fingerprint == fingerprint


def test_cancelling_it_in_asyncio_keeps_the_old_layout(checkpoint):
    loading_began, was_cancelled, load = threading.Event(), threading.Event(), loading.load_weights

    def load_once_cancelled(*arguments):
        loading_began.set()
        was_cancelled.wait()
        return load(*arguments)

    async def cancel():
        task = asyncio.create_task(llm.reshard("tensor=2"))
        await asyncio.to_thread(loading_began.wait)
        task.cancel()
        await asyncio.wait([task])
        was_cancelled.set()

    with lazily():
        llm = AsyncLLM(checkpoint("llama2"), **SMALL)
        with mock.patch.object(loading, "load_weights", load_once_cancelled):
            asyncio.run(cancel())  # which waits for the thread
        assert str(llm.layout) == "tensor=1"
        asyncio.run(llm.reshard("data=2"))
        assert str(llm.layout) == "data=2"
    asyncio.run(llm.close())
