"""Idefics3 and SmolVLM: a Llama that is handed the embeddings of a vision tower."""

from collections.abc import Mapping
from typing import Any

from jaxserve.models.config import Fields, ModelConfig
from jaxserve.models.families import llama
from jaxserve.protocol import ConfigError

TYPES = ("idefics3", "smolvlm")


def configure(fields: Fields) -> ModelConfig:
    """A saved config leaves out the values that are Llama's defaults."""
    text = fields.section("text_config").with_defaults(
        hidden_size=4096, intermediate_size=11008, num_attention_heads=32, num_hidden_layers=32
    )
    text.choice("model_type", "llama", ("llama",))
    return llama.configure(text.with_values(tie_word_embeddings=fields.flag("tie_word_embeddings")))


def sees(values: Mapping[str, Any]) -> bool:
    return values.get("model_type") in TYPES


def refuse(values: Mapping[str, Any], work: str) -> None:
    if sees(values):
        raise ConfigError(f"{work} would leave out this model's vision tower; it is served from its own files only")
