"""Tiny seeded checkpoints, one per model family, in Hugging Face's format.

`tests/references/` holds what transformers computes from them: record it again after any change here.
"""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

TOKENIZER = Path(__file__).parent / "text" / "fixtures" / "byte_level"  # 380 tokens, with a ChatML template
VOCAB_SIZE = 389
EOS_TOKEN_ID = 2

_SHARED = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "hidden_act": "silu",
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": EOS_TOKEN_ID,
}
_LLAMA = _SHARED | {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}

# Each family's config.json, by name.
FAMILIES = {
    "llama2": _LLAMA | {"num_key_value_heads": 4, "rope_scaling": {"type": "linear", "factor": 2.0}},
    "llama3": _LLAMA
    | {
        "head_dim": 32,
        "rope_theta": 50000.0,
        # Of the 16 frequencies, four are kept, two are blended and ten are divided.
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 4.0,
            "low_freq_factor": 0.5,
            "high_freq_factor": 2.0,
            "original_max_position_embeddings": 128,
        },
    },
    "smollm": _LLAMA
    | {
        "hidden_size": 144,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "rope_theta": 100000,
        "rope_scaling": None,
        "tie_word_embeddings": True,
    },
    "llama-bias": _LLAMA | {"attention_bias": True, "mlp_bias": False},
    "mistral": _SHARED
    | {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "head_dim": 32, "sliding_window": 24},
    "qwen2": _SHARED
    | {
        "architectures": ["Qwen2ForCausalLM"],
        "model_type": "qwen2",
        "hidden_size": 96,
        "num_hidden_layers": 3,
        "num_attention_heads": 6,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1000000.0,
        "use_sliding_window": True,
        "sliding_window": 40,
        "max_window_layers": 1,  # the first layer sees everything, and the others a window
    },
    "qwen3": _SHARED
    | {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "head_dim": 32,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": True,
        "attention_bias": False,
        "use_sliding_window": False,
        "sliding_window": None,
        "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
    },
}


def weights(name):
    """The family's float32 tensors by name. Every value is exact in bfloat16 and in float16."""
    config = FAMILIES[name]
    random = np.random.RandomState(zlib.crc32(name.encode()))
    hidden, inner, family = config["hidden_size"], config["intermediate_size"], config["model_type"]
    head_dim = config.get("head_dim", hidden // config["num_attention_heads"])
    queries, keys = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    tensors = {}

    def draw(key, shape, scale, mean=0.0):
        values = (np.round(random.normal(mean, scale, shape) * 4096) / 4096).astype(np.float32)
        tensors[key] = (values.view(np.uint32) & np.uint32(0xFFFF0000)).view(np.float32)

    def linear(key, outputs, inputs, gain=1.0, bias=False):
        draw(f"{key}.weight", (outputs, inputs), gain / inputs**0.5)
        if bias:
            draw(f"{key}.bias", outputs, 0.2)

    def norm(key, size, mean=1.0):
        draw(f"{key}.weight", size, 0.2, mean)

    linear("model.embed_tokens", VOCAB_SIZE, hidden, 2.5)  # as a head, it spreads logits by about 2.5
    all_biases = config.get("attention_bias", False)
    qkv_bias = all_biases or family == "qwen2"
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        norm(f"{layer}.input_layernorm", hidden)
        # Scores spread by about 2: attention picks out a few keys, so positions and windows matter.
        linear(f"{layer}.self_attn.q_proj", queries, hidden, 1.4, qkv_bias)
        linear(f"{layer}.self_attn.k_proj", keys, hidden, 1.4, qkv_bias)
        linear(f"{layer}.self_attn.v_proj", keys, hidden, 1.0, qkv_bias)
        linear(f"{layer}.self_attn.o_proj", hidden, queries, 0.7, all_biases)
        if family == "qwen3":
            norm(f"{layer}.self_attn.q_norm", head_dim, 1.25)
            norm(f"{layer}.self_attn.k_norm", head_dim, 1.25)
        norm(f"{layer}.post_attention_layernorm", hidden)
        linear(f"{layer}.mlp.gate_proj", inner, hidden)
        linear(f"{layer}.mlp.up_proj", inner, hidden)
        linear(f"{layer}.mlp.down_proj", hidden, inner, 1.5)
    norm("model.norm", hidden)
    if config["tie_word_embeddings"]:
        tensors["model.norm.weight"][::2] *= -1  # or the head would favour repeating its input
    else:
        linear("lm_head", VOCAB_SIZE, hidden, 2.5)
    return tensors


def write_checkpoint(name, folder, *, dtype="float32", shards=1) -> Path:
    """Writes the family's config, weights and tokenizer into `folder`, and returns it."""
    if dtype == "bfloat16":
        import ml_dtypes  # noqa: F401  (teaches NumPy the name)

    folder = Path(folder)
    shutil.copytree(TOKENIZER, folder, dirs_exist_ok=True)
    (folder / "config.json").write_text(json.dumps(FAMILIES[name] | {"torch_dtype": dtype}, indent=1))
    tensors = {key: value.astype(dtype) for key, value in weights(name).items()}
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder
    # Dealt out in turn, so that every layer is spread over the files.
    homes = {key: f"model-{index % shards + 1:05}-of-{shards:05}.safetensors" for index, key in enumerate(tensors)}
    for file in set(homes.values()):
        save_file({key: tensors[key] for key in tensors if homes[key] == file}, folder / file, {"format": "pt"})
    index = {"metadata": {"total_size": sum(value.nbytes for value in tensors.values())}, "weight_map": homes}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1))
    return folder


def edited(source, folder, tensors=None, **config) -> Path:
    """A copy of a checkpoint with other tensors, or other values in its config. `...` removes a key."""
    folder = Path(shutil.copytree(source, folder, dirs_exist_ok=True))
    values = json.loads((folder / "config.json").read_text()) | config
    (folder / "config.json").write_text(json.dumps({key: value for key, value in values.items() if value is not ...}))
    if tensors is not None:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
