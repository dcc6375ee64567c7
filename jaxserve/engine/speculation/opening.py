"""Starts the drafter that `speculate` names."""

from dataclasses import replace
from typing import Any

from jax.sharding import Mesh

from jaxserve.engine import layouts
from jaxserve.engine.config import EngineConfig
from jaxserve.engine.source import ModelSource, find, open_source
from jaxserve.engine.speculation.drafter import Drafter, NoDrafter
from jaxserve.engine.speculation.eagle import EagleDrafter
from jaxserve.engine.speculation.eagle_loading import load_head
from jaxserve.engine.speculation.model import ModelDrafter
from jaxserve.engine.speculation.ngram import NgramDrafter
from jaxserve.engine.startup import start
from jaxserve.models import eagle_files
from jaxserve.models.config import ModelConfig
from jaxserve.protocol import ConfigError
from jaxserve.runner import taps
from jaxserve.runner.programs import LOOP_ROWS
from jaxserve.runner.shapes import Shapes
from sharding import Layout

PAGE_SIZE, NUM_PAGES = 128, 256  # a draft model's KV cache. A sequence that finds no room there goes without drafts.
CHOICES = "speculate must be ngram or a draft model, or an EAGLE-3 head"
SHARED_SETTINGS = (
    "load_format",
    "dtype",
    "kernels",
    "gpu_memory_utilization",
    "max_num_batched_tokens",
    "restart_cache",
    "restart_cache_gb",
)


def open_drafter(config: EngineConfig, source: ModelSource | None, several_hosts: bool) -> Drafter:
    """Before the model itself, whose KV cache takes the memory that is left."""
    if config.speculate is None:
        return NoDrafter()
    if config.speculate == "ngram":
        return NgramDrafter()
    if several_hosts:
        raise ConfigError(
            f"a draft model or head needs an engine on one host; use speculate=ngram, not {config.speculate}"
        )
    target = source or open_source(config)
    layout = layouts.place(layouts.wanted_layout(config), config, target.config, target.dtype)
    settings = {name: getattr(config, name) for name in SHARED_SETTINGS}
    sequences = min(LOOP_ROWS, config.max_num_batched_tokens or LOOP_ROWS)
    # It is small, so it runs on one device, and stays there when the model is resharded.
    mesh = Mesh(layout.mesh.devices.flat[:1], ("tensor",))
    try:
        own = EngineConfig(
            config.speculate, mesh=mesh, block_size=PAGE_SIZE, num_pages=NUM_PAGES, max_num_seqs=sequences, **settings
        )
        found = find(own.model, None)
    except ConfigError as error:
        raise ConfigError(f"{CHOICES}: {error}") from None
    if eagle_files.is_head(found.settings):
        return _open_head(config, target, found.settings, layout, Layout(layouts.wanted_layout(own).mesh))
    try:
        draft = open_source(own, found)
        if (how := target.config.quantization) and not (draft.config.quantization or draft.config.encodings):
            draft = open_source(own := replace(own, quantization=how.layers.codes), found)
    except ConfigError as error:
        raise ConfigError(f"{CHOICES}: {error}") from None
    _check_vocabularies(config, target, draft)
    longest = min(draft.config.max_positions, PAGE_SIZE * NUM_PAGES)
    runner = start(replace(own, max_model_len=longest), draft).runner
    return ModelDrafter(runner, target.config.vocab_size, _size(draft.config) / _size(target.config))


def _open_head(
    config: EngineConfig, target: ModelSource, settings: dict[str, Any], layout: Layout, own: Layout
) -> EagleDrafter:
    model = target.config
    shapes = Shapes(
        max_sequences=LOOP_ROWS,
        max_tokens=0,  # it takes the model's buckets
        max_model_len=min(config.max_model_len or model.max_positions, model.max_positions, PAGE_SIZE * NUM_PAGES),
        max_repeats=1,
        page_size=PAGE_SIZE,
        num_pages=NUM_PAGES,
        vocab_size=model.vocab_size,
        eos_token_ids=(),
        coarse=True,
        max_draft=config.num_speculative_tokens,
    )
    taps.refuse_pipeline(layout)
    try:
        head = eagle_files.configure(settings, model)
        runner = load_head(config, target, head, own, shapes)
    except ConfigError as error:
        raise ConfigError(f"the EAGLE-3 head {config.speculate} cannot draft for {config.model}: {error}") from None
    return EagleDrafter(runner, head.taps, head.weights_per_token / _size(model))


def _check_vocabularies(config: EngineConfig, target: ModelSource, draft: ModelSource) -> None:
    ours, theirs = target.tokenizer.pieces, draft.tokenizer.pieces
    for token in range(min(target.config.vocab_size, draft.config.vocab_size)):
        added = token in ours.special_ids or token in theirs.special_ids  # relatives name a few of these differently
        if not added and ours[token] and theirs[token] and ours[token] != theirs[token]:
            raise ConfigError(
                f"the draft model {config.speculate} has another vocabulary than {config.model}: token {token} is "
                f"{theirs[token]!r} there and {ours[token]!r} here; use a smaller model of its family, or ngram"
            )


def _size(model: ModelConfig) -> int:
    """The weights that a token passes through."""
    return model.layers * model.active_per_layer + model.vocab_size * model.hidden_size
