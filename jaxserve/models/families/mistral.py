"""Mistral: Llama with a sliding window in every layer."""

from dataclasses import replace

from jaxserve.models.config import Fields, ModelConfig
from jaxserve.models.families import llama


def configure(fields: Fields) -> ModelConfig:
    config = llama.configure(fields)
    # A null means no window, but a config without the key has the first Mistral's.
    window = fields.size("sliding_window", 0 if "sliding_window" in fields.values else 4096)
    return replace(config, windows=(window,) * config.layers, qkv_bias=False, output_bias=False)
