"""Qwen2 adds biases to Llama's queries, keys and values; Qwen3 normalizes each query and key head instead."""

from dataclasses import replace

from jaxserve.models.config import Fields, ModelConfig
from jaxserve.models.families import llama

LAYER_TYPES = ("full_attention", "sliding_attention")


def configure_qwen2(fields: Fields) -> ModelConfig:
    config = llama.configure(fields)
    return replace(config, windows=_windows(fields, config.layers), qkv_bias=True, output_bias=False)


def configure_qwen3(fields: Fields) -> ModelConfig:
    config = llama.configure(fields, default_head_dim=128)
    return replace(config, windows=_windows(fields, config.layers), head_norms=True)


def _windows(fields: Fields, layers: int) -> tuple[int, ...]:
    if not fields.flag("use_sliding_window"):
        return (0,) * layers
    window = fields.size("sliding_window", 0 if "sliding_window" in fields.values else 4096)
    first = fields.size("max_window_layers", 28, low=0)
    kinds = fields.get(
        "layer_types",
        [LAYER_TYPES[layer >= first] for layer in range(layers)],
        lambda v: isinstance(v, list) and len(v) == layers and all(kind in LAYER_TYPES for kind in v),
        f"a list of {layers} of {' or '.join(LAYER_TYPES)}",
    )
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)
