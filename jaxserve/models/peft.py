"""A LoRA adapter, and its files in PEFT's format."""

import hashlib
import json
import math
import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import save_file

from jaxserve.models import hub
from jaxserve.models.checkpoint import TEXT_MODEL, Safetensors
from jaxserve.models.config import Fields, read_json
from jaxserve.models.storage import FLOAT_TYPES
from jaxserve.protocol import ConfigError

CONFIG, WEIGHTS, PICKLE = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
PREFIX = "base_model.model."
MAX_BYTES, MAX_PATTERN_CHARS = 16 * 2**30, 256
TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
# Each makes an adapter more than a sum of low-rank products on the published weights.
VARIANTS = ("use_dora", "use_qalora", "lora_bias", "layer_replication", "alora_invocation_tokens", "target_parameters")
CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


class LowRank(NamedTuple):
    """Adds `scale * b @ a` to a weight."""

    a: np.ndarray  # [rank, inputs]
    b: np.ndarray  # [outputs, rank]
    scale: float


@dataclass(frozen=True, eq=False)
class Adapter:
    matrices: Mapping[str, LowRank]  # by the module's Hugging Face name, such as `model.layers.0.self_attn.q_proj`

    @property
    def rank(self) -> int:
        return max(len(each.a) for each in self.matrices.values())

    def identity(self) -> str:
        """A hash of what it adds, whatever type its arrays have."""
        total = hashlib.sha256()
        for name, (a, b, scale) in sorted(self.matrices.items()):
            total.update(json.dumps([name, a.shape, b.shape, float(scale)]).encode())
            for array in (a, b):
                total.update(np.ascontiguousarray(array, np.float32).data)
        return total.hexdigest()


def read_adapter(source: str | os.PathLike[str]) -> Adapter:
    """From a folder or a hub id."""
    folder = hub.fetch(os.fspath(source), None, [CONFIG, WEIGHTS])
    if not (folder / CONFIG).is_file():
        raise ConfigError(f"{folder} has no {CONFIG}; give a folder that PEFT's save_pretrained wrote")
    fields = Fields(read_json(folder / CONFIG), file=CONFIG)
    _check_variant(fields)
    pairs: dict[str, dict[str, np.ndarray]] = {}
    for name, value in _tensors(folder).items():
        if not (match := TENSOR.fullmatch(name)):
            raise ConfigError(
                f"the adapter in {folder} holds {name!r:.200}, which is not a LoRA matrix of a layer; adapters that "
                "train embeddings, biases or whole modules must be merged into the model"
            )
        pairs.setdefault(TEXT_MODEL.sub("model.", match[1]), {})[match[2]] = value
    matrices = {}
    for module, pair in pairs.items():
        a, b = pair.get("A"), pair.get("B")
        if a is None or b is None:
            raise ConfigError(f"the adapter in {folder} has no lora_{'A' if a is None else 'B'} for {module!r:.200}")
        rank = _for_module(fields, "rank_pattern", module, fields.size("r"))
        if a.ndim != 2 or b.ndim != 2 or not len(a) == b.shape[1] == rank:
            raise ConfigError(
                f"{CONFIG} gives {module!r:.200} rank {rank}, but its matrices have shapes {a.shape} and {b.shape}"
            )
        alpha = _for_module(fields, "alpha_pattern", module, fields.number("lora_alpha", 8))
        matrices[module] = LowRank(a, b, alpha / (math.sqrt(rank) if fields.flag("use_rslora") else rank))
    return Adapter(matrices)


def write_adapter(adapter: Adapter, folder: str | os.PathLike[str], base_model: str) -> None:
    folder, first = Path(folder), next(iter(adapter.matrices.values()))
    ranks = {name: len(each.a) for name, each in adapter.matrices.items()}
    alphas = {name: float(each.scale) * len(each.a) for name, each in adapter.matrices.items()}
    rank, alpha = len(first.a), float(first.scale) * len(first.a)
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "target_modules": sorted(adapter.matrices),
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {name: each for name, each in ranks.items() if each != rank},
        "alpha_pattern": {name: each for name, each in alphas.items() if each != alpha},
        "lora_dropout": 0.0,
        "bias": "none",
    }
    tensors = {
        f"{PREFIX}{name}.lora_{letter}.weight": np.ascontiguousarray(array)
        for name, each in adapter.matrices.items()
        for letter, array in (("A", each.a), ("B", each.b))
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})
    (folder / CONFIG).write_text(json.dumps(settings, indent=2) + "\n")
    shutil.copymode(folder / CONFIG, folder / WEIGHTS)  # the library's file is for its owner alone


def _check_variant(fields: Fields) -> None:
    fields.choice("peft_type", "LORA", ("LORA",))
    fields.choice("bias", "none", ("none",))
    used = [name for name in VARIANTS if fields.values.get(name)]
    if str(fields.values.get("init_lora_weights")).lower().startswith(CHANGES_THE_BASE):
        used.append(f"init_lora_weights={fields.values['init_lora_weights']!r:.40}")
    if used:
        raise ConfigError(f"{CONFIG} sets {used[0]}, and only plain LoRA is served; merge this adapter into the model")


def _tensors(folder: Path) -> dict[str, np.ndarray]:
    if not (folder / WEIGHTS).is_file():
        hint = f"; {PICKLE} is a pickle, so save it again with safe_serialization=True"
        raise ConfigError(f"{folder} has no {WEIGHTS}{hint if (folder / PICKLE).exists() else ''}")
    if (size := (folder / WEIGHTS).stat().st_size) > MAX_BYTES:
        raise ConfigError(f"{folder / WEIGHTS} has {size:,} bytes; the limit is {MAX_BYTES:,}")
    file = Safetensors(folder, [folder / WEIGHTS])
    for name, entry in file.entries.items():
        if entry.type not in FLOAT_TYPES or 0 in entry.shape:
            raise ConfigError(f"{name!r:.200} in {entry.home} is {entry.type} {list(entry.shape)}, not a float matrix")
    return {name: file.read(name, ()) for name in file.names()}


def _for_module(fields: Fields, table: str, module: str, default: Any) -> Any:
    """The entry of the first pattern that the module's name ends with, from a dot on."""
    patterns = fields.section(table)
    for pattern in patterns.values:
        if len(pattern) > MAX_PATTERN_CHARS or re.search(r"\)[*+{]", pattern) or len(re.findall(r"[*+{]", pattern)) > 3:
            raise ConfigError(f"{CONFIG}: the pattern {pattern!r:.80} in {table} could take too long to match")
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module[:MAX_PATTERN_CHARS]):
                return patterns.number(pattern)
        except re.error as error:
            raise ConfigError(f"{CONFIG}: {pattern!r:.80} in {table} is not a pattern: {error}") from None
    return default
