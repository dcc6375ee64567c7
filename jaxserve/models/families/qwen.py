"""Qwen2 adds biases to Llama's queries, keys and values; Qwen3 normalizes each query and key head instead."""

from dataclasses import replace

from jaxserve.models.config import Fields, ModelConfig
from jaxserve.models.families import llama, mistral


def configure_qwen2(fields: Fields) -> ModelConfig:
    config = llama.configure(fields)
    return replace(config, windows=_windows(fields, config.layers), qkv_bias=True, output_bias=False)


def configure_qwen3(fields: Fields) -> ModelConfig:
    config = llama.configure(fields, default_head_dim=128)
    return replace(config, windows=_windows(fields, config.layers), head_norms=True)


def _windows(fields: Fields, layers: int) -> tuple[int, ...]:
    if not fields.flag("use_sliding_window"):
        return (0,) * layers
    return mistral.windows(fields, layers, first=fields.size("max_window_layers", 28, low=0))
