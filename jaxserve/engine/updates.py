"""Checks new weights for a running engine, and packs them in host memory. It changes nothing that serves."""

import logging
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np

from jaxserve.engine.config import EngineConfig
from jaxserve.engine.source import ModelSource, as_held, eos_token_ids_of, find
from jaxserve.engine.startup import Parts
from jaxserve.engine.tiers.entry import finite
from jaxserve.models import loading, published
from jaxserve.models.checkpoint import Checkpoint
from jaxserve.models.in_memory import InMemory, Rename, leaves_of
from jaxserve.models.weights import Matrix, Source, Vector
from jaxserve.protocol import ConfigError
from jaxserve.text import Tokenizer, load_tokenizer
from pallas_kernels.quantized.form import Quantized

logger = logging.getLogger("jaxserve")


class Stowed(NamedTuple):
    """A version of the weights that is off the devices."""

    weights: list[Any]  # as a `LoadedModel`'s, with a `Staged` for each array
    identity: str


def stage(weights: Any, rename: Rename, config: EngineConfig, parts: Parts) -> Stowed:
    """`weights` is a folder, a hub id, or arrays as `LLM.from_weights` takes them."""
    assert parts.resident is not None
    served, model = parts.resident, parts.runner.executor.programs.model
    if served.open_sight:
        raise ConfigError(
            "update_weights would leave the vision tower as it is; start a new engine for the new weights"
        )
    if not isinstance(weights, str | os.PathLike):
        arrays = InMemory(leaves_of(weights, rename), parts.recipes, served.config)
        checkpoint = published.view(arrays, served.config.encodings, loading.tensors(parts.recipes))
    elif rename is not None:
        raise ConfigError("rename is for arrays; a checkpoint has Hugging Face's names")
    else:
        checkpoint = _open(replace(config, model=weights, load_format="auto"), served, parts)  # type: ignore[arg-type]
    read = _only_finite(loading.reader(checkpoint), model.dtype)
    with ThreadPoolExecutor(1) as pool:
        identity = pool.submit(checkpoint.identity)
        staged = loading.stage_weights(parts.recipes, read, model.layout, model.kernels, model.dtype)
        return Stowed(staged, identity.result())


def _open(config: EngineConfig, served: ModelSource, parts: Parts) -> Checkpoint:
    """The programs were compiled for one config, so the new weights must have it."""
    found = find(config.model, None)
    new = as_held(config, found)
    for name in (spec.name for spec in fields(new)):
        if (theirs := getattr(new, name)) != (ours := getattr(served.config, name)):
            raise ConfigError(
                f"{config.model} is another model: its {name} is {theirs!r:.120}, and the served one's {ours!r:.120}; "
                "start a new engine for it"
            )
    tokenizer = load_tokenizer(found.tokenizer_folder, chat_template=config.chat_template, required=False)
    _compare_tokenizers(config.model, tokenizer, served.tokenizer, new.vocab_size)
    # Fewer are no harm, and a trainer's checkpoint often lacks the generation_config.json that lists the rest.
    if not set(ends := eos_token_ids_of(found, served.tokenizer, new.vocab_size)) <= set(served.eos_token_ids):
        raise ConfigError(
            f"{config.model} ends a reply with the tokens {sorted(ends)}, and the served model with "
            f"{sorted(served.eos_token_ids)}; start a new engine for it"
        )
    return found.open_checkpoint(parts.recipes)


def _compare_tokenizers(name: str, theirs: Tokenizer, ours: Tokenizer, size: int) -> None:
    if theirs.identity == ours.identity or not all(any(each.pieces[i] for i in range(size)) for each in (theirs, ours)):
        return
    if differing := [token for token in range(size) if theirs.pieces[token] != ours.pieces[token]]:
        raise ConfigError(
            f"{name} has another vocabulary: its token {differing[0]} is {theirs.token_text(differing[0])!r}, and the "
            f"served one's {ours.token_text(differing[0])!r}; start a new engine for it"
        )
    logger.warning("The tokenizer or chat template of %s differs from the served one, which stays in use", name)


def _only_finite(read: loading.Read, dtype: np.dtype) -> loading.Read:
    def checked(recipe: Matrix | Vector, source: Source, place: tuple[int, ...], index: tuple[slice, ...]) -> Any:
        value = read(recipe, source, place, index)
        if isinstance(recipe, Matrix) and not recipe.scheme and not isinstance(value, Quantized):
            with np.errstate(over="ignore"):
                value = value.astype(dtype, copy=False)
        if not finite((value.codes, value.scales) if isinstance(value, Quantized) else (value,)):
            name = source.stored.name.format(place[0], expert=place[-1])
            raise ConfigError(f"{name} holds NaN, infinity, or values that {dtype} cannot hold; nothing was changed")
        return value

    return checked
