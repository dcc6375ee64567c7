"""Adapters' files."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxserve.models.peft import read_adapter
from jaxserve.protocol import ConfigError
from tests import adapters

Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture
def folder(tmp_path):
    return adapters.write("llama3", tmp_path / "lora")


def tensors_of(folder):
    return load_file(folder / "adapter_model.safetensors")


def test_pefts_patterns_and_rank_stabilized_scale_are_read():
    found = {name: (len(a), scale) for name, (a, _, scale) in read_adapter(adapters.FROM_PEFT).matrices.items()}
    assert len(found) == 14
    assert found["model.layers.0.self_attn.q_proj"] == (3, pytest.approx(2 / 3**0.5))
    assert found["model.layers.0.self_attn.v_proj"] == (7, pytest.approx(2 / 7**0.5))
    assert found["model.layers.1.self_attn.o_proj"] == (3, pytest.approx(1 / 3**0.5))
    assert found["model.layers.1.mlp.up_proj"] == (2, pytest.approx(2 / 2**0.5))


def test_the_identity_is_of_what_it_adds_whatever_the_names_and_types(folder):
    narrow = {name: value.astype(ml_dtypes.bfloat16) for name, value in tensors_of(folder).items()}
    identity = read_adapter(adapters.edit(folder, narrow)).identity()
    renamed = {name.replace(".weight", ".default.weight"): value.astype("f4") for name, value in narrow.items()}
    assert read_adapter(adapters.edit(folder, renamed)).identity() == identity
    assert read_adapter(adapters.edit(folder, lora_alpha=9)).identity() != identity


def test_whoever_can_read_its_config_can_read_its_weights(folder):
    assert len({path.stat().st_mode for path in folder.iterdir()}) == 1


def test_a_config_saved_with_a_byte_order_mark_and_nulls_is_read(folder):
    path, identity = folder / "adapter_config.json", read_adapter(folder).identity()
    values = json.loads(path.read_text()) | dict.fromkeys(["use_rslora", "modules_to_save", "layer_replication"])
    path.write_text(json.dumps(values, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert read_adapter(folder).identity() == identity


@pytest.mark.parametrize(
    ("config", "more", "cause"),
    [
        ({"peft_type": "IA3"}, {}, "peft_type"),
        ({"use_dora": True}, {}, "sets use_dora"),
        ({"bias": "all"}, {}, "bias"),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "pissa_niter_4"),
        ({"r": 5}, {}, "rank 5, but its matrices"),
        ({"lora_alpha": "big"}, {}, "lora_alpha"),
        ({"rank_pattern": {"(a+)+$": 2}}, {}, "too long to match"),
        ({"rank_pattern": {"[": 2}}, {}, "not a pattern"),
        ({}, {"base_model.model.lm_head.weight": np.ones((2, 2), "f4")}, "lm_head.weight.*merged into the model"),
        ({}, {f"{Q}.lora_B.weight": None}, "no lora_B for 'model.layers.0.self_attn.q_proj'"),
        ({}, {f"{Q}.lora_B.weight": np.ones((128, 4), "i4")}, "not a float matrix"),
    ],
)
def test_what_would_be_served_wrongly_is_refused(folder, config, more, cause):
    tensors = {name: value for name, value in (tensors_of(folder) | more).items() if value is not None}
    with pytest.raises(ConfigError, match=cause):
        read_adapter(adapters.edit(folder, tensors, **config))


def test_a_truncated_file_a_pickle_and_a_model_folder_are_each_named(folder, checkpoint):
    weights = folder / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(ConfigError, match="truncated or damaged"):
        read_adapter(folder)
    weights.rename(folder / "adapter_model.bin")
    with pytest.raises(ConfigError, match="is a pickle"):
        read_adapter(folder)
    with pytest.raises(ConfigError, match=r"has no adapter_config\.json"):
        read_adapter(checkpoint("llama3"))
