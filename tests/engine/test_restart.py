"""A second start traces, compiles, packs and hashes nothing, and gives the same bits."""

import contextlib
import hashlib
import json
import os
import pickle
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxserve import LLM, SamplingParams, save_checkpoint
from jaxserve.models.checkpoint import Safetensors
from jaxserve.runner import devices
from tests.encoders import tiny as tiny_encoders
from tests.engine.test_same_tokens import ENGINES, random_requests
from tests.engines import SMALL, ids, lazily, lazy_llm

ONE_STEP = {"max_decode_steps": 1}  # or timing would decide which programs a lazy engine asks for
PROMPT, PLAIN = ids(range(5, 25)), SamplingParams(seed=1, max_tokens=12, ignore_eos=True)
slow = pytest.mark.slow


@pytest.fixture
def work(monkeypatch):
    """A context whose value is the set of the slow things that were done in it."""
    done = set()

    def spy(owner, name, word):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: done.add(word) or function(*arguments))

    def on_event(event, *_, **__):
        if event.startswith("/jax/core/compile/"):  # tracing, lowering and compiling
            done.add("compile")

    @contextlib.contextmanager
    def watching():
        done.clear()
        yield done

    spy(Safetensors, "read", "read")
    spy(hashlib, "file_digest", "hash")
    jax.monitoring.register_event_duration_secs_listener(on_event)
    yield watching
    jax.monitoring.unregister_event_duration_listener(on_event)


def answers(folder, requests=(PROMPT, PLAIN), **settings):
    with lazy_llm(folder, **ONE_STEP | settings) as llm:
        return llm.generate(*requests)


@pytest.fixture(scope="module")
def started(checkpoint, tmp_path_factory):
    """A model, the cache that its first start left, and what that start answered."""
    folder, cache = checkpoint("llama3", dtype="bfloat16"), tmp_path_factory.mktemp("restart")
    return folder, cache, answers(folder, restart_cache=cache)


@pytest.fixture
def warm(started, tmp_path):
    folder, cache, expected = started
    return folder, shutil.copytree(cache, tmp_path / "cache"), expected


@pytest.mark.parametrize("engine", [pytest.param(name, marks=slow) for name in ENGINES])
def test_same_tokens_from_what_was_kept(checkpoint, tmp_path, work, engine):
    name, settings = ENGINES[engine]
    folder, requests = checkpoint(name, dtype="bfloat16"), random_requests(0, 8)
    expected = answers(folder, requests, **settings)
    with LLM(folder, restart_cache=tmp_path, **SMALL | settings) as first:
        assert first.generate(*requests) == expected
    with work() as done, LLM(folder, restart_cache=tmp_path, **SMALL | settings) as second:
        assert second.generate(*requests) == expected
        assert not done


def test_a_second_start_on_a_mesh_does_no_slow_work(checkpoint, tmp_path, work):
    folder, settings = checkpoint("qwen3-moe"), {"mesh": "data=2,tensor=2", "restart_cache": tmp_path}
    with work() as done:
        first = answers(folder, **settings)
        assert done == {"read", "hash", "compile"}
    with work() as done:
        assert answers(folder, **settings) == first
        assert not done


def test_damaged_entries_are_made_again(warm, work, caplog):
    folder, cache, expected = warm
    for path in (paths := list(cache.iterdir())):
        path.write_bytes(bytes([(whole := path.read_bytes())[0] ^ 1]) + whole[1:])
    assert answers(folder, restart_cache=cache) == expected
    assert caplog.text.count("is made again") == len(paths)
    with work() as done:
        assert answers(folder, restart_cache=cache) == expected
        assert not done


def test_new_weights_in_the_same_file_are_read_and_the_programs_stay(warm, tmp_path, work):
    folder, cache, expected = warm
    path = (copy := shutil.copytree(folder, tmp_path / "model")) / "model.safetensors"
    assert answers(copy, restart_cache=cache) == expected
    before, tensors = path.stat(), load_file(path)
    save_file(tensors | {"model.norm.weight": -tensors["model.norm.weight"]}, tmp_path / "new")
    path.write_bytes((tmp_path / "new").read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with work() as done:
        (changed,) = answers(copy, restart_cache=cache)
        assert done == {"read", "hash"}
    assert changed.fingerprint != expected[0].fingerprint
    assert changed.outputs[0].token_ids != expected[0].outputs[0].token_ids


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        ({"rms_norm_eps": 10.0}, {}),  # which changes no shape
        *(
            pytest.param(*case, marks=slow)
            for case in [
                ({"rope_theta": 77.0, "rope_parameters": None}, {}),
                ({"eos_token_id": list(range(200))}, {}),
                ({}, {"dtype": "float16"}),
                ({}, {"kernels": "reference"}),
                ({}, {"mesh": "tensor=2"}),
                ({}, {"num_pages": 48}),
                ({}, {"block_size": 32}),
            ]
        ),
    ],
)
def test_another_config_or_setting_gets_its_own_programs(warm, tmp_path, work, config, settings):
    folder, cache, _ = warm
    path = (copy := shutil.copytree(folder, tmp_path / "model")) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    with work() as done:
        found = answers(copy, restart_cache=cache, **settings)
        assert "compile" in done
    assert found == answers(copy, **settings)


def test_the_default_pool_stays_while_free_memory_drifts_but_not_when_it_falls_or_grows_far(warm, monkeypatch):
    folder, cache, _ = warm

    def pages(megabytes, cache):
        monkeypatch.setattr(devices, "free_bytes", lambda *_: megabytes * 10**6)
        with lazy_llm(folder, num_pages=None, max_num_seqs=4096, restart_cache=cache) as llm:
            return llm.backend.parts.info.num_pages

    monkeypatch.setattr("jaxserve.runner.memory.CPU_POOL_SHARE", 0.01)
    monkeypatch.setattr("jaxserve.runner.programs.Programs.allocator", lambda _: tuple)
    first = pages(200, cache)
    assert pages(190, "off") < pages(190, cache) == first
    assert pages(100, cache) < 0.55 * first
    assert pages(200, cache) == first


def test_an_encoder_starts_again_without_slow_work(tmp_path, work):
    (folder := tmp_path / "model").mkdir()
    tiny_encoders.write("bert-dense", folder)

    def embedding():
        with LLM(folder, max_model_len=64, max_num_batched_tokens=64, restart_cache=tmp_path / "cache") as llm:
            return llm.embed(tiny_encoders.TEXTS[0])[0].outputs.embedding

    first = embedding()
    with work() as done:
        assert embedding() == first
        assert not done


@slow
def test_weights_from_memory_stay_off_the_disk_and_a_saved_checkpoint_is_kept(warm, tmp_path):
    folder, cache, expected = warm
    before = set(cache.glob("weights-*"))
    weights = {name: np.asarray(each) for name, each in load_file(folder / "model.safetensors").items()}
    with lazily(), LLM.from_weights(folder, weights, restart_cache=cache, **SMALL) as llm:
        llm.reshard("tensor=2")
    assert set(cache.glob("weights-*")) == before
    for sign in (1, 1, -1):
        changed = weights | {"model.norm.weight": weights["model.norm.weight"] * sign}
        (output,) = answers(save_checkpoint(tmp_path / "saved", folder, changed, overwrite=True), restart_cache=cache)
        assert (output.outputs == expected[0].outputs) == (sign == 1)
    assert len(set(cache.glob("weights-*")) - before) == 2


@slow
@pytest.mark.parametrize("jax_cache", [False, True], ids=["alone", "beside JAX's cache"])
def test_two_processes_start_at_once_and_a_third_uses_what_they_left(started, tmp_path, jax_cache):
    folder, _, expected = started
    script = """
import pickle, sys
from tests.engine.test_restart import answers
pickle.dump(answers(sys.argv[1], restart_cache=sys.argv[2]), sys.stdout.buffer)
"""
    own = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}

    def run(cache, count):
        command, env = [sys.executable, "-c", script, folder, tmp_path / cache], os.environ | (own if jax_cache else {})
        processes = [subprocess.Popen(command, stdout=subprocess.PIPE, env=env) for _ in range(count)]
        assert [pickle.loads(each.communicate()[0]) for each in processes] == [expected] * count
        return {path.name: path.stat().st_ino for path in (tmp_path / cache).iterdir()}

    if jax_cache:
        run("other", 1)
    left = run("cache", 2)
    assert {name.partition("-")[0] for name in left} >= {"weights", "value", *["program"] * (not jax_cache)}
    assert run("cache", 1) == left


@pytest.mark.hub
def test_a_model_that_is_here_already_shows_no_progress_bar(capfd):
    from jaxserve.models import hub

    hub.fetch("HuggingFaceTB/SmolLM2-135M-Instruct", None, ["config.json"])
    capfd.readouterr()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hub, "QUIET_SECONDS", 600)
        hub.fetch("HuggingFaceTB/SmolLM2-135M-Instruct", None, ["config.json"])
    assert "Fetching" not in capfd.readouterr().err
