"""Tiny EAGLE-3 heads for the tiny `smollm` model, and their arithmetic in float64 NumPy.

`authors/` holds a head that the EAGLE authors' own class saved, and what that class drafts with it: see `record.py`.
"""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests import oracle, tiny

AUTHORS = Path(__file__).parent / "authors"
TAPS = (1, 0, 1)  # the outputs of these layers
TAP_SIZE, DRAFT_VOCAB_SIZE, MLP_SIZE, HEADS, KV_HEADS, THETA = oracle.CONFIG["hidden_size"], 150, 48, 2, 1, 500.0


def settings(hidden=TAP_SIZE, **variant):
    """A `config.json` in the authors' format, or with any of a variant's flags in that of `speculators`."""
    layer = {
        "model_type": "llama",
        "vocab_size": tiny.VOCAB_SIZE,
        "hidden_size": hidden,
        "intermediate_size": MLP_SIZE,
        "num_hidden_layers": 1,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "rms_norm_eps": 1e-5,
        "rope_theta": THETA,
    }
    own = {"draft_vocab_size": DRAFT_VOCAB_SIZE} | ({} if hidden == TAP_SIZE else {"target_hidden_size": TAP_SIZE})
    if not variant:
        taps = {"eagle_config": {"eagle_aux_hidden_state_layer_ids": list(TAPS)}}
        return layer | own | taps | {"architectures": ["LlamaForCausalLM"]}
    taps = {"eagle_aux_hidden_state_layer_ids": [tap + 1 for tap in TAPS]}
    return own | taps | variant | {"speculators_model_type": "eagle3", "transformer_layer_config": layer}


def weights(hidden=TAP_SIZE, **variant):
    """Under the authors' names, and exact in float16. Only a head of another size has an embedding."""
    random, keys = np.random.RandomState(hidden), hidden // HEADS * KV_HEADS
    matrices = {
        "fc": (hidden, len(TAPS) * TAP_SIZE),
        "lm_head": (DRAFT_VOCAB_SIZE, hidden),
        **({} if hidden == TAP_SIZE else {"embed_tokens": (tiny.VOCAB_SIZE, hidden)}),
        **{f"midlayer.self_attn.{x}_proj": (hidden if x == "q" else keys, 2 * hidden) for x in "qkv"},
        "midlayer.self_attn.o_proj": (hidden, hidden),
        **{f"midlayer.mlp.{x}_proj": (MLP_SIZE, hidden) for x in ("gate", "up")},
        "midlayer.mlp.down_proj": (hidden, MLP_SIZE),
    }
    inner = ("input_layernorm", "hidden_norm", "post_attention_layernorm")
    norms = dict.fromkeys(["norm", *(f"midlayer.{name}" for name in inner)], hidden)
    norms |= {"input_norm": len(TAPS) * TAP_SIZE} if variant.get("norm_before_fc") else {}
    norms |= {f"fc_norm.{i}": TAP_SIZE for i in range(len(TAPS)) if variant.get("fc_norm")}
    drawn = {name: random.normal(0, 1.5 / shape[1] ** 0.5, shape) for name, shape in matrices.items()}
    drawn |= {name: random.normal(1, 0.3, size) for name, size in norms.items()}
    ids = np.sort(random.choice(tiny.VOCAB_SIZE, DRAFT_VOCAB_SIZE, replace=False))
    maps = {"d2t": ids - np.arange(len(ids)), "t2d": np.isin(np.arange(tiny.VOCAB_SIZE), ids)}
    return {f"{name}.weight": value.astype(np.float16) for name, value in drawn.items()} | maps


def write(folder, config=None, tensors=None):
    config, tensors, folder = config or settings(), tensors or weights(), Path(folder)
    if "speculators_model_type" in config:
        tensors = {name.replace("midlayer", "layers.0"): value for name, value in tensors.items()}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


def logits(tensors, ids, guessed=(), taps=TAPS, theta=THETA, heads=HEADS, **variant):
    """Over the model's vocabulary, of the token that follows `ids` and the head's own guesses."""
    w = {name.removeprefix("midlayer.").removesuffix(".weight"): value.astype(float) for name, value in tensors.items()}
    states = oracle.hidden_states(ids[:-1])
    tapped = [states[tap] for tap in taps]
    if variant.get("fc_norm"):
        tapped = [oracle.norm(x, w[f"fc_norm.{i}"]) for i, x in enumerate(tapped)]
    x = np.concatenate(tapped, axis=1)
    hidden = (oracle.norm(x, w["input_norm"]) if variant.get("norm_before_fc") else x) @ w["fc"].T
    embedded = w.get("embed_tokens", oracle.weights()["embed_tokens"])[[*ids[1:], *guessed]]
    for _ in range(len(guessed) + 1):
        normalized = oracle.norm(hidden, w["hidden_norm"])
        x = np.concatenate([oracle.norm(embedded[: len(hidden)], w["input_layernorm"]), normalized], axis=1)
        x = (normalized if variant.get("norm_before_residual") else hidden) + oracle.attention(x, w, "", heads, theta)
        x = (x + oracle.mlp(oracle.norm(x, w["post_attention_layernorm"]), w, ""))[-1]
        output = oracle.norm(x, w["norm"])
        hidden = np.vstack([hidden, output if variant.get("norm_output") else x])
    result = np.full(tiny.VOCAB_SIZE, -np.inf)
    result[np.flatnonzero(tensors["t2d"])] = w["lm_head"] @ output
    return result
