"""The tiny `smollm` model and the sampling rules in float64 NumPy, for whole rows of logits that no reference holds.

`tests/models/test_families.py` checks the model here against transformers.
"""

import functools

import numpy as np

from tests import tiny

NAME = "smollm"
CONFIG = tiny.FAMILIES[NAME]


@functools.cache
def weights():
    return {
        name.removeprefix("model.").removesuffix(".weight"): w.astype(float) for name, w in tiny.weights(NAME).items()
    }


def norm(x, weight):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + CONFIG["rms_norm_eps"]) * weight


def attention(x, w, prefix, heads, theta):
    count, dim = len(x), len(w[f"{prefix}self_attn.q_proj"]) // heads
    turn = np.exp(1j * np.arange(count)[:, None, None] * float(theta) ** (-np.arange(0, dim, 2) / dim))
    q, k, v = ((x @ w[f"{prefix}self_attn.{n}_proj"].T).reshape(count, -1, dim) for n in "qkv")
    k, v = (a.repeat(heads // a.shape[1], axis=1) for a in (k, v))
    q, k = ((a[..., : dim // 2] + 1j * a[..., dim // 2 :]) * turn for a in (q, k))
    scores = np.einsum("qhd,khd->hqk", q, k.conj()).real / dim**0.5
    shares = np.exp(log_softmax(np.where(np.tri(count) > 0, scores, -np.inf)))
    return np.einsum("hqk,khd->qhd", shares, v).reshape(count, -1) @ w[f"{prefix}self_attn.o_proj"].T


def mlp(x, w, prefix):
    gate, up = (x @ w[f"{prefix}mlp.{n}_proj"].T for n in ("gate", "up"))
    return (gate / (1 + np.exp(-gate)) * up) @ w[f"{prefix}mlp.down_proj"].T


def hidden_states(ids):
    """After each layer."""
    w, x, states = weights(), weights()["embed_tokens"][list(ids)], []
    for layer in (f"layers.{i}." for i in range(CONFIG["num_hidden_layers"])):
        h = norm(x, w[f"{layer}input_layernorm"])
        x = x + attention(h, w, layer, CONFIG["num_attention_heads"], CONFIG["rope_theta"])
        states.append(x := x + mlp(norm(x, w[f"{layer}post_attention_layernorm"]), w, layer))
    return states


def logits(ids):
    return norm(hidden_states(ids)[-1], weights()["norm"]) @ weights()["embed_tokens"].T


def log_softmax(x):
    return x - np.logaddexp.reduce(x, axis=-1, keepdims=True)


def next_logprobs(prompt, output, sampling):
    """The distribution that the next token is drawn from, by vLLM's rules."""
    x, counts = logits([*prompt, *output])[-1], np.bincount(np.array(output, int), minlength=tiny.VOCAB_SIZE)
    for token, bias in (sampling.logit_bias or {}).items():
        x[token] += bias
    for token in {*prompt, *output}:
        x[token] *= sampling.repetition_penalty ** (-1 if x[token] > 0 else 1)
    x -= sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0)
    if len(output) < sampling.min_tokens:
        x[[*sampling.stop_token_ids, *([] if sampling.ignore_eos else [tiny.EOS_TOKEN_ID])]] = -np.inf
    if sampling.temperature > 0:
        x /= sampling.temperature
        order = np.argsort(-x)
        x[np.exp(x - x.max()) < sampling.min_p] = -np.inf
        x[order[sampling.top_k or len(x) :]] = -np.inf
        mass = np.exp(log_softmax(x))[order]
        x[order[np.cumsum(mass) - mass >= sampling.top_p]] = -np.inf
    return log_softmax(x)
