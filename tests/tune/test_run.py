"""Whole runs: what they learn, export and keep, and how they end."""

import json
import shutil
import threading
from pathlib import Path

import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

from jaxserve import SamplingParams, train
from jaxserve.protocol import ConfigError
from jaxserve.tune.progress import Progress
from jaxserve.tune.run import Diverged, Stopped, open_method, run
from jaxserve.tune.settings import TuneSettings
from jaxserve.tune.stepper import Stepper
from tests import tiny
from tests.engines import lazy_llm, prompt_logprobs
from tests.scripted import wait_until
from tests.tune.rows import ADAPTER, CHATS, chat, flags, write

pytestmark = pytest.mark.xdist_group("tune")
slow = pytest.mark.slow
SAMPLE = Path(__file__).with_name("run-v1")  # of `SAMPLED`, with its export
SAMPLED = ADAPTER | {"lora_modules": "v_proj", "steps": 2}
SETTINGS = ADAPTER | {"steps": 12, "accumulation": 2, "save_every": 4}


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("llama3")


@pytest.fixture(scope="module")
def whole(model, tmp_path_factory):
    return train(model, CHATS, tmp_path_factory.mktemp("run"), **SETTINGS)


def exported(folder):
    [file] = folder.glob("*.safetensors")
    return load_file(file)


def steps_kept(folder):
    return sorted(int(path.name) for path in folder.glob("checkpoints/*") if path.name.isdigit())


def served_loss(llm, rows, **options):
    """The engine's own mean over the reply's tokens and its end, which a line break follows."""
    chats = [row["messages"] for row in rows]
    scored = llm.chat(chats, SamplingParams(max_tokens=1, prompt_logprobs=0), add_generation_prompt=False, **options)
    count = len(llm.tokenize("yes yes<|im_end|>"))
    return -np.mean([prompt_logprobs(output)[-count - 1 : -1] for output in scored])


def test_a_run_lowers_the_held_out_loss_and_keeps_its_history_a_plot_and_two_checkpoints(whole):
    folder = whole.path.parent
    assert whole.after["loss"] < 0.8 * whole.before["loss"]
    assert [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()] == whole.history
    assert [row["step"] for row in whole.history if "held_out_loss" in row] == [0, 3, 6, 9, 12]
    assert (folder / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert steps_kept(folder) == [8, 12]


def test_the_engine_gives_the_exported_adapter_the_trainers_loss(model, whole):
    method = open_method(model, TuneSettings(**SETTINGS))
    method.read(CHATS)
    held = {each.tokens.tobytes() for row in method.held for each in row}
    rows = [row for row in CHATS if method.examples(row)[0].tokens.tobytes() in held]
    with lazy_llm(model, dtype="float32", lora_modules={"tuned": whole.path}) as llm:
        assert served_loss(llm, rows) == pytest.approx(whole.before["loss"], abs=1e-4)
        assert served_loss(llm, rows, lora_request="tuned") == pytest.approx(whole.after["loss"], abs=1e-4)


def test_a_run_resumes_from_its_last_checkpoint_to_the_same_bits(model, whole, tmp_path):
    folder = shutil.copytree(whole.path.parent, tmp_path / "run")
    for gone in ("model", "checkpoints/12"):
        shutil.rmtree(folder / gone)
    resumed = train(model, CHATS, folder, **SETTINGS)
    np.testing.assert_equal(exported(resumed.path), exported(whole.path))
    assert [row | {"seconds": 0} for row in resumed.history] == [row | {"seconds": 0} for row in whole.history]


@pytest.mark.slow
def test_another_run_does_not_take_up_a_folder(model, checkpoint, whole):
    for start, rows, changes, message in [
        (model, CHATS[1:], {}, "the data was .* or set allow_changes"),
        (model, CHATS, {"held_out": CHATS[:2]}, "the data was .* held out"),
        (model, CHATS, {"seed": 1}, "seed was 0, and is now 1"),
        (model, CHATS, {"lora_rank": 4, "allow_changes": True}, "lora_rank was 2, and is now 4"),
        (checkpoint("qwen2"), CHATS, {"allow_changes": True}, "the model's weights was"),
    ]:
        with pytest.raises(ConfigError, match=message):
            train(start, rows, whole.path.parent, **SETTINGS | changes)


def test_a_run_of_format_1_opens(model, tmp_path):
    folder = shutil.copytree(SAMPLE, tmp_path / "run", ignore=shutil.ignore_patterns("model"))
    result = train(model, CHATS, folder, **SAMPLED)
    np.testing.assert_equal(exported(result.path), exported(SAMPLE / "model"))
    assert result.history == [json.loads(line) for line in (SAMPLE / "metrics.jsonl").read_text().splitlines()]


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_last_good_checkpoint(model, tmp_path):
    def exploding(schedule):
        return optax.sgd(lambda step: optax.piecewise_constant_schedule(1e-3, {2: 1e38})(step))

    settings = ADAPTER | {"steps": 8, "save_every": 1, "optimizer": exploding, "held_out_share": 0}
    with pytest.raises(Diverged, match=r"after 3 steps the .* is (nan|inf).*last good checkpoint is .*/2;"):
        train(model, CHATS, tmp_path, **settings)
    assert steps_kept(tmp_path) == [1, 2]
    assert not (tmp_path / "model").exists()
    kept = train(model, CHATS, tmp_path, **settings | {"steps": 2, "allow_changes": True})
    assert 0 < max(np.abs(value).max() for value in exported(kept.path).values()) < 1


@slow
def test_a_run_that_is_asked_to_stop_saves_first(model, whole, tmp_path, monkeypatch):
    stop, trained = threading.Event(), Progress.trained
    monkeypatch.setattr(Progress, "trained", lambda *given: (trained(*given), given[1] == 5 and stop.set()))
    with pytest.raises(Stopped, match="after step 5 of 12"):
        run(model, CHATS, tmp_path, TuneSettings(**SETTINGS), stop.is_set)
    np.testing.assert_equal(exported(train(model, CHATS, tmp_path, **SETTINGS).path), exported(whole.path))


@slow
@pytest.mark.parametrize("more", [{"lora_rank": 2}, {"mesh": "data=2,tensor=2"}], ids=["adapter", "whole on a mesh"])
def test_a_run_that_is_killed_twice_ends_as_one_left_alone(model, spawn, tmp_path, more):
    settings = {"max_length": 64, "learning_rate": 1e-3, "steps": 300, "save_every": 7} | more
    data, folder = write(tmp_path / "data.jsonl", CHATS), tmp_path / "killed"
    for step in (20, 100):
        process = spawn("tune", model, data, folder, *flags(**settings), module="jaxserve")
        wait_until(lambda step=step: max(steps_kept(folder), default=0) > step, 120)
        process.kill()
        assert process.wait() == -9
    assert spawn("tune", model, data, folder, *flags(**settings), module="jaxserve").finish() == 0
    alone = train(model, data, tmp_path / "alone", **settings)
    np.testing.assert_equal(exported(folder / "model"), exported(alone.path))


@slow
def test_training_from_scratch_exports_a_model_that_a_live_engine_takes(model, tmp_path):
    texts = [{"text": "one two three four " * 30}] * 20
    settings = {"method": "pretrain", "from_scratch": True, "max_length": 64, "learning_rate": 0.01, "steps": 60}
    result = train(model, texts, tmp_path, **settings)
    assert result.before["loss"] == pytest.approx(np.log(tiny.VOCAB_SIZE), rel=0.03)
    with lazy_llm(model) as llm:
        llm.update_weights(result.path)
        [output] = llm.generate("one two three", SamplingParams(temperature=0, max_tokens=12))
    assert output.outputs[0].text.startswith(" four one two")


@slow
def test_a_merged_export_on_another_mesh_is_the_model_with_its_adapter(model, whole, tmp_path):
    folder = shutil.copytree(whole.path.parent, tmp_path / "run")
    merged = train(model, CHATS, folder, merge=True, mesh="tensor=2", **SETTINGS).path
    rows = [{"messages": chat("nine", "yes yes")}]
    with (
        lazy_llm(model, lora_modules={"a": whole.path}, dtype="float32") as llm,
        lazy_llm(merged, dtype="float32") as m,
    ):
        assert served_loss(m, rows) == pytest.approx(served_loss(llm, rows, lora_request="a"), abs=1e-4)


def test_a_float32_checkpoint_is_rounded_neither_as_a_reference_nor_in_a_merge(model, whole, tmp_path):
    trained, reference = open_method(model, TuneSettings(method="dpo", max_length=64)).parameters()
    np.testing.assert_equal(*({name: np.asarray(w) for name, w in each.items()} for each in (trained, reference)))
    folder = shutil.copytree(whole.path.parent, tmp_path / "run")
    (folder / "model" / "README.md").write_text("mine")
    merged = train(model, CHATS, folder, **SETTINGS | {"merge": True, "dtype": "auto", "allow_changes": True}).path
    np.testing.assert_equal(exported(merged)["lm_head.weight"], tiny.weights("llama3")["lm_head.weight"])
    assert (merged / "README.md").read_text() == "mine"
    assert not (merged / "adapter_config.json").exists()
    assert len({path.stat().st_mode for path in merged.iterdir()}) == 1


def test_weights_and_the_optimizers_state_are_split_over_the_whole_mesh(model):
    method = open_method(model, TuneSettings(mesh="data=2,tensor=2", max_length=64))
    weights, _ = method.parameters()
    adam = Stepper(method, weights, 1).like.optimizer[0]
    for name in ("segments.0.attention.qkv.weight", "segments.0.mlp.down.weight"):
        for leaf in (weights[name], adam.mu[name], adam.nu[name]):
            assert np.prod(leaf.sharding.shard_shape(leaf.shape)) * 4 == np.prod(leaf.shape)


def test_the_command_reads_a_config_file_and_has_a_status_for_each_ending(model, whole, jaxserve, tmp_path):
    data, config = write(tmp_path / "data.jsonl", CHATS), tmp_path / "tune.yaml"
    config.write_text(f"model: {model}\n" + "".join(f"{name}: {value}\n" for name, value in SETTINGS.items()))
    folder = shutil.copytree(whole.path.parent, tmp_path / "run")
    assert jaxserve("tune", data, folder, "--config", config)[:2] == (0, f"{folder}/model\n")
    config.write_text("steps: 3\nlora-rnk: 2\n")
    status, _, error = jaxserve("tune", model, data, folder, "--config", config)
    assert status == 1
    assert "line 2: unknown setting 'lora-rnk'; did you mean lora_rank?" in error
