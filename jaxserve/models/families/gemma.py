"""Gemma normalizes on both sides of a block. Gemma 2 caps its scores; Gemma 3 has head norms and two rotaries."""

from dataclasses import replace

from jaxserve.models.config import Fields, ModelConfig
from jaxserve.models.families import llama, mistral
from jaxserve.models.rotary import read_rotary


def configure_gemma2(fields: Fields) -> ModelConfig:
    fields = fields.with_defaults(attn_logit_softcapping=50.0, final_logit_softcapping=30.0)
    return replace(_configure(fields, period=2), soft_cap=fields.number("attn_logit_softcapping", 0.0))


def configure_gemma3(fields: Fields) -> ModelConfig:
    """A checkpoint with a vision tower gives its text model, whose config leaves out the values below."""
    fields = fields.section("text_config") if fields.values.get("text_config") else fields
    fields = fields.with_defaults(
        vocab_size=262_208, num_attention_heads=8, num_key_value_heads=4, max_position_embeddings=131_072
    )
    fields.choice("attn_logit_softcapping", None, (None,))
    config = _configure(fields, period=fields.size("sliding_window_pattern", 6))
    own = fields.section("rope_parameters").values
    full = {"rope_theta": fields.number("rope_theta", 1e6), "rope_parameters": own.get("full_attention")}
    local = {"rope_theta": fields.number("rope_local_base_freq", 1e4), "rope_parameters": own.get("sliding_attention")}
    rotaries = [read_rotary(fields.with_values(**v), config.head_dim) for v in (full, local | {"rope_scaling": None})]
    return replace(config, head_norms=True, rotaries=tuple(rotaries[bool(window)] for window in config.windows))


def _configure(fields: Fields, period: int) -> ModelConfig:
    fields.choice("hidden_activation", None, ("gelu_pytorch_tanh",))
    fields.choice("use_bidirectional_attention", False, (False,))
    config = llama.configure(fields.with_defaults(head_dim=256, tie_word_embeddings=True).with_values(hidden_act=None))
    return replace(
        config,
        windows=mistral.windows(fields, config.layers, period=period),
        activation="gelu",
        norm_offset=1.0,
        output_norms=True,
        embedding_scale=config.hidden_size**0.5,
        attention_scale=fields.number("query_pre_attn_scalar", 256) ** -0.5,
        logits_cap=fields.number("final_logit_softcapping", 0.0),
    )
