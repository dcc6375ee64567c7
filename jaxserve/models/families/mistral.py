"""Mistral: Llama with a sliding window."""

from dataclasses import replace

from jaxserve.models.config import Fields, ModelConfig
from jaxserve.models.families import llama

LAYER_TYPES = ("full_attention", "sliding_attention")


def configure(fields: Fields) -> ModelConfig:
    config = llama.configure(fields)
    return replace(config, windows=windows(fields, config.layers), qkv_bias=False, output_bias=False)


def windows(fields: Fields, layers: int, first: int = 0, period: int = 0) -> tuple[int, ...]:
    """Layers from `first` on have the window, but for each `period`th, unless `layer_types` says which do."""
    # A null means no window, but a config without the key has the first Mistral's.
    window = fields.size("sliding_window", 0 if "sliding_window" in fields.values else 4096)
    kinds = fields.get(
        "layer_types",
        [LAYER_TYPES[layer >= first and (not period or (layer + 1) % period > 0)] for layer in range(layers)],
        lambda v: isinstance(v, list) and len(v) == layers and all(kind in LAYER_TYPES for kind in v),
        f"a list of {layers} of {' or '.join(LAYER_TYPES)}",
    )
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)
