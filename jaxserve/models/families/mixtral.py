"""Mixtral: Mistral with experts."""

from dataclasses import replace

from jaxserve.models.config import ExpertsConfig, Fields, ModelConfig
from jaxserve.models.families import mistral
from jaxserve.models.storage import Stored

BLOCK = "model.layers.{}.block_sparse_moe"


def configure(fields: Fields) -> ModelConfig:
    fields = fields.with_defaults(sliding_window=None, rope_theta=1e6, rms_norm_eps=1e-5)
    weights = tuple(Stored(f"{BLOCK}.experts.{{expert}}.{name}.weight") for name in ("w1", "w3", "w2"))
    return replace(mistral.configure(fields), experts=ExpertsConfig.read(fields, f"{BLOCK}.gate", weights))
