"""Tiny seeded LoRA adapters. `tests/references/adapters/` holds what PEFT computes from them."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from jaxserve.models.peft import Adapter, LowRank, write_adapter
from tests import tiny

RECORDED = Path(__file__).parent / "references" / "adapters"
FROM_PEFT = RECORDED / "from_peft"  # for llama3, written by PEFT itself
FAMILIES = ("llama3", "smollm", "llama-bias", "qwen3", "gemma3", "mixtral", "gpt-oss", "deepseek-v3")


def adapter(family, seed=0, rank=4, only=""):
    """On every projection that can have one, or those whose name has `only`. Ranks differ from module to module."""
    random, matrices = np.random.RandomState(seed), {}
    for name, weight in tiny.weights(family).items():
        adaptable = ".self_attn." in name or name.split(".")[3:-2] == ["mlp"]
        if adaptable and name.endswith(("_proj.weight", "_mqa.weight")) and "kv_b" not in name and only in name:
            if family == "deepseek-v3" and ".mlp." in name:  # PEFT takes these names for the experts'
                continue
            own, (outputs, inputs) = max(1, rank - len(matrices) % 3), weight.shape
            a, b = random.normal(0, inputs**-0.5, (own, inputs)), random.normal(0, 0.15 / own**0.5, (outputs, own))
            matrices[name.removesuffix(".weight")] = LowRank(a.astype(np.float32), b.astype(np.float32), 2.0)
    return Adapter(matrices)


def write(family, folder, seed=0, rank=4, only="") -> Path:
    write_adapter(adapter(family, seed, rank, only), folder, family)
    return Path(folder)


def merged(family, lora):
    """The family's tensors with the adapter added in."""
    tensors = tiny.weights(family)
    return tensors | {f"{n}.weight": tensors[f"{n}.weight"] + s * b @ a for n, (a, b, s) in lora.matrices.items()}


def edit(folder, tensors=None, **config):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    if tensors is not None:
        save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def cases(name):
    return json.loads((RECORDED / "outputs.json").read_text())["cases"][name]
