"""A model as its files describe it, before any weight is read."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxserve.engine.config import EngineConfig
from jaxserve.media.pictures import PLACE
from jaxserve.media.sight import PREPROCESSOR, PROCESSOR, Sight, Vision
from jaxserve.models import families, hub, loading, peft, published, quantization
from jaxserve.models.checkpoint import WEIGHT_FILES, Checkpoint, Safetensors
from jaxserve.models.config import ModelConfig, read_json
from jaxserve.models.decoder import CausalLM, split_model
from jaxserve.models.families import idefics
from jaxserve.models.orbax_checkpoint import MANIFEST, WEIGHTS, OrbaxCheckpoint, refuse_if_foreign
from jaxserve.models.packed import Packed
from jaxserve.models.quantization import Quantization
from jaxserve.protocol import ConfigError
from jaxserve.text import TOKENIZER_FILES, Tokenizer, load_tokenizer
from jaxserve.text.tokenizer import ImagePlaces
from jaxserve.text.turns import Parsers
from sharding import Layout

logger = logging.getLogger("jaxserve")

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"


class Weights(NamedTuple):
    read: loading.Read | None  # None makes random ones
    identity: Callable[[], str]  # a hash of their content, which can take as long as loading


@dataclass(frozen=True)
class ModelSource:
    config: ModelConfig
    dtype: np.dtype
    tokenizer: Tokenizer
    eos_token_ids: tuple[int, ...]
    open_weights: Callable[[Sequence[loading.Recipe]], Weights]  # fetches them, and checks them against the recipes
    open_sight: Callable[[], Sight] | None = None  # loads its vision tower


@dataclass(frozen=True)
class Unloaded:
    """A model in any of its forms: what an engine starts from, and what a checkpoint is written from."""

    settings: dict[str, Any]  # config.json
    generation: dict[str, Any]  # generation_config.json
    tokenizer_folder: Path
    needs_tokenizer: bool
    open_checkpoint: Callable[[Sequence[loading.Recipe]], Checkpoint]  # checked against the recipes
    quantization: Quantization | None = None  # of the matrices that `convert` stored


def find(model: str, revision: str | None, edit: Callable[[dict[str, Any]], dict[str, Any]] = dict) -> Unloaded:
    """A hub id, a Hugging Face folder or one of our checkpoints. Only its small files are downloaded yet.

    `edit` changes what its config.json is taken to say.
    """
    folder = hub.fetch(
        model, revision, [CONFIG, GENERATION_CONFIG, MANIFEST, PREPROCESSOR, PROCESSOR, *TOKENIZER_FILES]
    )
    ours = OrbaxCheckpoint(folder) if os.path.lexists(folder / MANIFEST) else None
    if not ours and not (folder / CONFIG).exists():
        refuse_if_foreign(folder)
        if (folder / peft.CONFIG).exists():
            raise ConfigError(f"{model} is a LoRA adapter; load it as one over its model, or merge it into that")

    def open_checkpoint(recipes: Sequence[loading.Recipe]) -> Checkpoint:
        whole = hub.fetch(model, revision, [f"{WEIGHTS}/*"] if ours else WEIGHT_FILES)
        if ours:
            ours.check_sizes()
        else:
            refuse_if_foreign(whole)
        encodings = families.configure(settings).encodings
        checkpoint = published.view(ours or Safetensors(whole), encodings, loading.tensors(recipes))
        checkpoint = Packed(ours, recipes) if ours and ours.quantization else checkpoint
        loading.check_checkpoint(recipes, checkpoint)
        return checkpoint

    settings = edit(read_json(folder / CONFIG))
    generation = read_json(folder / GENERATION_CONFIG) if (folder / GENERATION_CONFIG).exists() else {}
    needs_tokenizer = not ours  # ours lists its files, and has them
    return Unloaded(settings, generation, folder, needs_tokenizer, open_checkpoint, ours.quantization if ours else None)


def open_source(config: EngineConfig, given: Unloaded | None = None) -> ModelSource:
    """Of `config.model`, unless the model is `given`."""
    dummy, found = config.load_format == "dummy", given or find(config.model, config.revision)
    model, required = as_held(config, found), found.needs_tokenizer and not dummy
    parsers = Parsers(config.tool_call_parser, config.reasoning_parser, config.enable_auto_tool_choice)
    folder, dtype = found.tokenizer_folder, _dtype(config.dtype, found.settings)
    vision = Vision.read(folder, found.settings, model.hidden_size) if idefics.sees(found.settings) else None
    places = ImagePlaces(PLACE, vision.tiling.prompt, vision.identity) if vision else None
    tokenizer = load_tokenizer(
        folder, chat_template=config.chat_template, required=required, parsers=parsers, images=places
    )

    def open_sight() -> Sight:
        assert vision
        recipes, _ = split_model(CausalLM(model, Layout(), 1))
        return Sight(vision, None if dummy else found.open_checkpoint(recipes), dtype, config.kernels)

    def open_weights(recipes: Sequence[loading.Recipe]) -> Weights:
        if dummy:
            return Weights(None, lambda: "dummy")
        checkpoint = found.open_checkpoint(recipes)
        return Weights(loading.reader(checkpoint), checkpoint.identity)

    eos_token_ids = eos_token_ids_of(found, tokenizer, model.vocab_size)
    return ModelSource(model, dtype, tokenizer, eos_token_ids, open_weights, open_sight if vision else None)


def configure(config: EngineConfig, settings: dict[str, Any]) -> ModelConfig:
    """The model that `config.json` describes, as this engine will hold it."""
    model = families.configure(settings)
    return replace(model, quantization=quantization.choose(config.quantization, published.expected(model.encodings)))


def as_held(config: EngineConfig, found: Unloaded) -> ModelConfig:
    """Only its tensors tell which matrices of a published quantized checkpoint stay packed, so it is fetched now."""
    model, stored = families.configure(found.settings), found.quantization
    if model.encodings and not stored:
        if config.load_format == "dummy":
            return configure(config, found.settings)
        recipes, _ = split_model(CausalLM(replace(model, quantization=quantization.AT_LOAD["int8"]), Layout(), 1))
        if isinstance(checkpoint := found.open_checkpoint(recipes), published.Published) and checkpoint.encodings:
            stored = checkpoint.quantization(recipes)
            if not stored and config.quantization:
                raise ConfigError(
                    f"quantization={config.quantization} would round this checkpoint's weights a second time; "
                    "leave the setting out, or use the unquantized checkpoint"
                )
            if not stored:
                logger.warning("The kernels cannot read this checkpoint's groups, so its weights are widened")
    return replace(model, quantization=quantization.choose(config.quantization, stored))


def _dtype(name: str, settings: dict[str, Any]) -> np.dtype:
    if name == "auto":
        name = "float16" if (settings.get("dtype") or settings.get("torch_dtype")) == "float16" else "bfloat16"
    return jnp.dtype(name)


def eos_token_ids_of(found: Unloaded, tokenizer: Tokenizer, vocab_size: int) -> tuple[int, ...]:
    """Checkpoints often disagree with themselves about EOS, so any that one of their files names ends a sample."""
    ids = set(tokenizer.eos_token_ids)
    for name, values in ((CONFIG, found.settings), (GENERATION_CONFIG, found.generation)):
        named = values.get("eos_token_id")
        listed = [] if named is None else named if isinstance(named, list) else [named]
        if not all(type(token) is int for token in listed):
            raise ConfigError(f"{name}: eos_token_id must be a token id or a list of them, got {named!r:.80}")
        ids.update(listed)
    return tuple(sorted(token for token in ids if 0 <= token < vocab_size))
