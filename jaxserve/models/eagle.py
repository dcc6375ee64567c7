"""An EAGLE-3 head: one decoder layer that guesses a model's next tokens from its hidden states.

Its position `i` takes the model's hidden states at `i` and the embedding of token `i + 1`, and predicts token `i + 2`.
Past the model's last position, its own output stands in for the hidden states.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxserve.models.config import ModelConfig
from jaxserve.models.decoder import AttentionSpec
from jaxserve.models.layers import Attend, Attention, GatedMLP, Linear, Pass, RMSNorm
from jaxserve.models.quantization import quantized
from jaxserve.models.rotary import rotation_table
from jaxserve.models.weights import ONCE, Matrix, Source
from sharding import spans

LAYER = "midlayer"


@dataclass(frozen=True)
class EagleConfig:
    layer: ModelConfig  # with the model's vocabulary
    draft_vocab_size: int
    taps: tuple[int, ...]  # it reads the hidden state after each of these layers of the model
    tap_size: int  # the model's hidden size
    norm_before_residual: bool = False  # the layer adds to its normalized input
    norm_before_fc: bool = False  # the taps are normalized together
    fc_norm: bool = False  # or each alone
    norm_output: bool = False  # what it feeds itself has passed the last norm

    @property
    def weights_per_token(self) -> int:
        return self.layer.active_per_layer + self.draft_vocab_size * self.layer.hidden_size


def whole_matrix(name: str, outputs: int, inputs: int) -> Matrix:
    return Matrix((Source(name, spans.whole(outputs)),), spans.whole(inputs), ONCE, (None, None))


class EagleHead(nnx.Module):
    """It is never split over devices. Built from a config it holds recipes, under the published tensors' names."""

    def __init__(self, config: EagleConfig, positions: int) -> None:
        layer, hidden, tapped = config.layer, config.layer.hidden_size, len(config.taps) * config.tap_size
        names = [f"fc_norm.{i}" for i in range(len(config.taps))] * config.fc_norm
        names = ["input_norm"] if config.norm_before_fc else names
        self.tap_norms = nnx.List([RMSNorm(n, replace(layer, hidden_size=tapped // len(names)), ONCE) for n in names])
        self.fc = Linear(whole_matrix("fc.weight", hidden, tapped))
        self.token_norm = RMSNorm(f"{LAYER}.input_layernorm", layer, ONCE)
        self.hidden_norm = RMSNorm(f"{LAYER}.hidden_norm", layer, ONCE)
        self.attention = Attention(f"{LAYER}.self_attn", layer, ONCE, 1)
        qkv = self.attention.qkv.weight
        qkv.set_value(replace(qkv.get_value(), columns=spans.whole(2 * hidden)))
        self.mlp_norm = RMSNorm(f"{LAYER}.post_attention_layernorm", layer, ONCE)
        self.mlp = GatedMLP(f"{LAYER}.mlp", layer, layer.mlp_size, ONCE, 1)
        self.norm = RMSNorm("norm", layer, ONCE)
        head = whole_matrix("lm_head.weight", config.draft_vocab_size, hidden)
        self.head = Linear(quantized(head, layer.quantization, table=True))
        self.rotation_table = nnx.Variable(rotation_table(layer.rotaries[0], positions))
        self.norm_before_residual, self.norm_output = config.norm_before_residual, config.norm_output
        sizes = (layer.heads, layer.kv_heads, layer.head_dim)
        self.spec = AttentionSpec(1, *sizes, layer.head_dim**-0.5, 0.0, layer.norm_eps, layer.windows[0])

    def combine(self, run: Pass, taps: Array) -> Array:  # [tokens, taps * tap_size] -> [tokens, hidden]
        if norms := list(self.tap_norms):
            parts = zip(norms, jnp.split(taps, len(norms), axis=1), strict=True)
            taps = jnp.concatenate([norm(run, x, jnp.zeros_like(x), 0)[0] for norm, x in parts], axis=1)
        return self.fc(run, taps, 0)

    def __call__(
        self, run: Pass, hidden: Array, embedded: Array, positions: Array, cache: Any, attend: Attend
    ) -> tuple[Array, Array, Any]:
        """Returns the input of `logits`, the `hidden` of the next position, and the cache."""
        zeros, layer = jnp.zeros_like(hidden), np.int32(0)
        embedded, _ = self.token_norm(run, embedded.astype(hidden.dtype), zeros, 0)
        normalized, _ = self.hidden_norm(run, hidden, zeros, 0)
        x, rotation = jnp.concatenate([embedded, normalized], axis=1), self.rotation_table.get_value()[positions]
        x, cache = self.attention(run, x, cache, layer, attend, rotation, self.spec.window)  # type: ignore[arg-type]
        x, residual = self.mlp_norm(run, x, normalized if self.norm_before_residual else hidden, 0)
        x, residual = self.norm(run, self.mlp(run, x, layer), residual, 0)  # type: ignore[arg-type]
        return x, x if self.norm_output else residual, cache

    def logits(self, run: Pass, x: Array) -> Array:  # float32 [rows, draft_vocab_size]
        return self.head(run, x, 0, jnp.float32)
