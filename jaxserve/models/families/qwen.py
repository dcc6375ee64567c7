"""Qwen2 adds biases to Llama's queries, keys and values; Qwen3 normalizes each query and key head instead."""

from dataclasses import replace

from jaxserve.models.config import ExpertsConfig, Fields, ModelConfig
from jaxserve.models.families import llama, mistral
from jaxserve.models.storage import Stored

BLOCK = "model.layers.{}.mlp"


def configure_qwen2(fields: Fields) -> ModelConfig:
    config = llama.configure(fields)
    return replace(config, windows=_windows(fields, config.layers), qkv_bias=True, output_bias=False)


def configure_qwen3(fields: Fields) -> ModelConfig:
    config = llama.configure(fields, default_head_dim=128)
    return replace(config, windows=_windows(fields, config.layers), head_norms=True)


def configure_qwen3_moe(fields: Fields) -> ModelConfig:
    fields.choice("decoder_sparse_step", 1, (1,))
    fields.choice("mlp_only_layers", [], ([],))
    weights = tuple(Stored(f"{BLOCK}.experts.{{expert}}.{name}_proj.weight") for name in ("gate", "up", "down"))
    experts = replace(ExpertsConfig.read(fields, f"{BLOCK}.gate", weights), renormalize=fields.flag("norm_topk_prob"))
    config = llama.configure(fields.with_values(intermediate_size=fields.size("moe_intermediate_size")))
    windows = _windows(fields.with_values(max_window_layers=0), config.layers)
    return replace(config, windows=windows, head_norms=True, experts=experts)


def _windows(fields: Fields, layers: int) -> tuple[int, ...]:
    if not fields.flag("use_sliding_window"):
        return (0,) * layers
    return mistral.windows(fields, layers, first=fields.size("max_window_layers", 28, low=0))
