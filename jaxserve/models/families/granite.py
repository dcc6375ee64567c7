"""Granite: Llama with four multipliers. GraniteMoE keeps all of a layer's experts in two tensors."""

from dataclasses import replace

from jaxserve.models.config import ExpertsConfig, Fields, ModelConfig
from jaxserve.models.families import llama
from jaxserve.models.storage import Stored

BLOCK = "model.layers.{}.block_sparse_moe"


def configure(fields: Fields) -> ModelConfig:
    return replace(
        llama.configure(fields),
        embedding_scale=fields.number("embedding_multiplier", 1.0),
        attention_scale=fields.number("attention_multiplier", 1.0),
        residual_scale=fields.number("residual_multiplier", 1.0),
        logits_scale=1 / fields.number("logits_scaling", 1.0),
    )


def configure_moe(fields: Fields) -> ModelConfig:
    halves = (Stored(f"{BLOCK}.input_linear.weight", half) for half in (0, 1))
    experts = ExpertsConfig.read(fields, f"{BLOCK}.router.layer", (*halves, Stored(f"{BLOCK}.output_linear.weight")))
    return replace(configure(fields), experts=experts)
