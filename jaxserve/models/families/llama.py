"""Llama 2 and 3, and SmolLM2. The other families start from this one."""

from jaxserve.models.config import MAX_LAYERS, Fields, ModelConfig
from jaxserve.models.rotary import read_rotary


def configure(fields: Fields, default_head_dim: int | None = None) -> ModelConfig:
    fields.choice("hidden_act", "silu", ("silu", "swish"))
    fields.choice("mlp_bias", False, (False,))
    hidden_size, heads = fields.size("hidden_size"), fields.size("num_attention_heads")
    head_dim = fields.size("head_dim", default_head_dim or hidden_size // heads)
    layers = fields.size("num_hidden_layers", high=MAX_LAYERS)
    return ModelConfig(
        vocab_size=fields.size("vocab_size"),
        hidden_size=hidden_size,
        mlp_size=fields.size("intermediate_size"),
        heads=heads,
        kv_heads=fields.size("num_key_value_heads", heads),
        head_dim=head_dim,
        norm_eps=fields.number("rms_norm_eps", 1e-6),
        tied_head=fields.flag("tie_word_embeddings"),
        rotaries=(read_rotary(fields, head_dim),) * layers,
        windows=(0,) * layers,
        qkv_bias=fields.flag("attention_bias"),
        output_bias=fields.flag("attention_bias"),
    )
