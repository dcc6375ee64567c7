"""One short file per model family: how its `config.json` maps to the shared layers."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from jaxserve.models.config import Fields, ModelConfig
from jaxserve.models.encoders import families as encoders
from jaxserve.models.families import deepseek, gemma, gpt_oss, granite, idefics, llama, mistral, mixtral, qwen
from jaxserve.models.schemes import read_encodings
from jaxserve.protocol import ConfigError

FAMILIES: dict[str, Callable[[Fields], ModelConfig]] = {
    "LlamaForCausalLM": llama.configure,
    "MistralForCausalLM": mistral.configure,
    "Qwen2ForCausalLM": qwen.configure_qwen2,
    "Qwen3ForCausalLM": qwen.configure_qwen3,
    "Qwen3MoeForCausalLM": qwen.configure_qwen3_moe,
    "MixtralForCausalLM": mixtral.configure,
    "GraniteForCausalLM": granite.configure,
    "GraniteMoeForCausalLM": granite.configure_moe,
    "GptOssForCausalLM": gpt_oss.configure,
    "Gemma2ForCausalLM": gemma.configure_gemma2,
    "Gemma3ForCausalLM": gemma.configure_gemma3,
    "Gemma3ForConditionalGeneration": gemma.configure_gemma3,
    "DeepseekV3ForCausalLM": deepseek.configure,
    "Idefics3ForConditionalGeneration": idefics.configure,
    "SmolVLMForConditionalGeneration": idefics.configure,
}
ALIASES = {"kimi_k2": "deepseek_v3"}  # of `model_type`


def configure(values: Mapping[str, Any]) -> ModelConfig:
    """The model that a `config.json` describes."""
    fields = Fields(values)
    if encoders.is_encoder(values):
        raise ConfigError(
            f"{values['model_type']} is an encoder. LLM(...) and `jaxserve serve` load one, on one host, from a hub id "
            "or a Hugging Face folder; this needs a model that generates"
        )
    names = fields.get("architectures", [], lambda v: isinstance(v, list), "a list")
    kind = str(values.get("model_type"))
    guess = f"{ALIASES.get(kind, kind).removesuffix('_text').replace('_', '')}forcausallm"
    name = str(names[0]) if names else next((known for known in FAMILIES if known.lower() == guess), "")
    if name not in FAMILIES:
        found = names[0] if names else values.get("model_type")
        raise ConfigError(
            f"the architecture {found!r} is not supported; these are: {', '.join(FAMILIES)}; "
            f"and the encoders {', '.join(encoders.FAMILIES)}"
        )
    config = FAMILIES[name](fields)
    return config if name == "GptOssForCausalLM" else replace(config, encodings=read_encodings(fields))  # it has MXFP4
