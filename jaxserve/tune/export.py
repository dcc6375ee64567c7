"""Writes a trained model as a Hugging Face folder."""

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from jaxserve.engine.given import with_dtype
from jaxserve.engine.source import CONFIG, GENERATION_CONFIG
from jaxserve.models import families, peft
from jaxserve.models.checkpoint import INDEX
from jaxserve.models.decoder import CausalLM
from jaxserve.text import TOKENIZER_FILES
from jaxserve.tune.blueprint import Blueprint
from jaxserve.tune.start import Start
from sharding import Layout

FILE_BYTES = 5 * 10**9


def base_name(start: Start) -> str:
    """By which PEFT finds an adapter's model from any working directory."""
    return os.path.abspath(folder) if os.path.isdir(folder := os.path.expanduser(start.name)) else start.name


def plain_settings(start: Start) -> dict[str, Any]:
    """config.json, for float32 weights. A vision tower is not loaded, so what is written is the text model alone."""
    settings = start.files.settings
    if "text_config" in settings:
        own = {key: settings[key] for key in ("eos_token_id", "tie_word_embeddings") if key in settings}
        names = [name.replace("ConditionalGeneration", "CausalLM") for name in settings.get("architectures") or ()]
        settings = settings["text_config"] | own | {"architectures": names}
    return with_dtype({key: value for key, value in settings.items() if key != "quantization_config"}, "float32")


def plain_blueprint(start: Start) -> Blueprint[CausalLM]:
    """The same weights, as they are stored when not quantized."""
    return Blueprint(CausalLM(families.configure(plain_settings(start)), Layout(), 1))


def write_model(start: Start, settings: Mapping[str, Any], tensors: Mapping[str, np.ndarray], folder: Path) -> None:
    _write_json(folder / CONFIG, settings)
    if start.files.generation:
        _write_json(folder / GENERATION_CONFIG, start.files.generation)
    write_tokenizer(start, folder)
    shards: list[dict[str, np.ndarray]] = [{}]
    size = 0
    for name, value in tensors.items():
        if (size := size + value.nbytes) > FILE_BYTES and shards[-1]:
            shards.append({})
            size = value.nbytes
        shards[-1][name] = value
    count = len(shards)
    names = (
        [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)] if count > 1 else ["model.safetensors"]
    )
    for name, shard in zip(names, shards, strict=True):
        write_tensors(shard, folder / name)
    if count > 1:
        homes = {key: name for name, shard in zip(names, shards, strict=True) for key in shard}
        total = sum(value.nbytes for value in tensors.values())
        _write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": homes})


def write_tensors(tensors: dict[str, np.ndarray], path: Path) -> None:
    """After the config beside it, whose mode it takes, since the library's file is for its owner alone."""
    save_file(tensors, path, {"format": "pt"})
    shutil.copymode(path.with_name(CONFIG), path)


def carry_over(earlier: Path, folder: Path) -> None:
    """Whatever the user has added to an export that is being replaced, such as a model card."""
    for path in earlier.iterdir() if earlier.is_dir() else ():
        ours = path.name in (CONFIG, GENERATION_CONFIG, INDEX, peft.CONFIG, *TOKENIZER_FILES)
        if not (ours or path.suffix == ".safetensors" or (folder / path.name).exists()):
            copy: Any = shutil.copytree if path.is_dir() else shutil.copy2
            copy(path, folder / path.name)


def write_tokenizer(start: Start, folder: Path) -> None:
    """With the chat template that it was trained under."""
    replaced = start.settings.chat_template is not None
    for name in TOKENIZER_FILES:
        if (start.files.tokenizer_folder / name).is_file() and not (replaced and "chat_template" in name):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(start.files.tokenizer_folder / name, folder / name)
    if replaced and (template := start.tokenizer.info().chat_template):
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")


def _write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
