"""A causal language model: embed, scanned segments, head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.sharding import Mesh

from jaxserve.models import shards
from jaxserve.models.config import ModelConfig
from jaxserve.models.experts import Experts
from jaxserve.models.layers import Attend, Attention, GatedMLP, Linear, Pass, RMSNorm, per_layer
from jaxserve.models.rotary import rotation_table
from jaxserve.models.weights import Matrix, Source
from sharding import RULES, shard_count


@dataclass(frozen=True)
class AttentionSpec:
    """What a segment asks of the attention and the cache that it is given. Head counts are per shard."""

    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    soft_cap: float
    norm_eps: float
    window: int  # no layer looks further back, so older pages can be freed; 0 keeps them all


class Segment(nnx.Module):
    """A run of layers of one shape, scanned so that compile time does not depend on depth."""

    def __init__(self, config: ModelConfig, mesh: Mesh, positions: int) -> None:
        prefix, layers = "model.layers.{}", config.layers
        self.attention_norm = RMSNorm(f"{prefix}.input_layernorm", config, layers)
        self.attention = Attention(f"{prefix}.self_attn", config, shard_count(mesh, "heads"))
        before_mlp = "pre_feedforward" if config.output_norms else "post_attention"
        self.mlp_norm = RMSNorm(f"{prefix}.{before_mlp}_layernorm", config, layers)
        split = shard_count(mesh, "mlp")
        self.mlp = (
            Experts(config, config.experts, split) if config.experts else GatedMLP(f"{prefix}.mlp", config, split)
        )
        after = ("post_attention", "post_feedforward") if config.output_norms else ()
        self.output_norms = nnx.List([RMSNorm(f"{prefix}.{name}_layernorm", config, layers) for name in after])
        self.residual_scale = config.residual_scale
        rotaries = list(dict.fromkeys(config.rotaries))
        self.rotation_tables = nnx.Variable(np.stack([rotation_table(rotary, positions) for rotary in rotaries]))
        self.table_of_layer = tuple(rotaries.index(rotary) for rotary in config.rotaries)
        self.spec = AttentionSpec(
            layers=layers,
            heads=self.attention.heads,
            kv_heads=self.attention.kv_heads,
            head_dim=config.head_dim,
            scale=config.attention_scale or config.head_dim**-0.5,
            soft_cap=config.soft_cap,
            norm_eps=config.norm_eps,
            window=max(config.windows) if all(config.windows) else 0,
        )

    def __call__(
        self, run: Pass, x: Array, residual: Array, positions: Array, cache: Any, attend: Attend, taps: Sequence[int]
    ) -> tuple[Array, Array, Any, list[Array]]:
        """The hidden state is `x + residual` throughout: each norm does the addition that precedes it."""
        rotations = self.rotation_tables.get_value()[:, positions]

        def finish(x: Array, which: int, layer: Array) -> Array:
            if len(self.output_norms):
                x, _ = self.output_norms[which](run, x, jnp.zeros_like(x), layer)
            return _times(x, self.residual_scale)

        def block(carry: Any, layer: Any) -> tuple[Any, None]:
            x, residual, cache, tapped = carry
            x, residual = self.attention_norm(run, x, residual, layer)
            x, cache = self.attention(run, x, cache, layer, attend, rotations[per_layer(self.table_of_layer, layer)])
            x, residual = self.mlp_norm(run, finish(x, 0, layer), residual, layer)
            x = finish(self.mlp(run, x, layer), 1, layer)
            tapped = [jnp.where(layer == tap, x + residual, old) for tap, old in zip(taps, tapped, strict=True)]
            return (x, residual, cache, tapped), None

        layers, unroll = np.arange(self.spec.layers, dtype=np.int32), len(x) <= run.kernels.unrolled_tokens
        return lax.scan(block, (x, residual, cache, [x] * len(taps)), layers, unroll=unroll)[0]


class CausalLM(nnx.Module):
    """Built from a config it holds recipes, which `load_weights` turns into arrays."""

    def __init__(self, config: ModelConfig, mesh: Mesh, positions: int) -> None:
        vocabulary = shards.split(config.vocab_size, shard_count(mesh, "vocabulary"))

        def table(name: str) -> Linear:
            columns = shards.whole(config.hidden_size)
            return Linear(Matrix((Source(name, vocabulary),), columns, 1, ("vocabulary", "hidden")))

        self.embedding = table("model.embed_tokens.weight")
        self.segments = nnx.List([Segment(config, mesh, positions)])
        self.norm = RMSNorm("model.norm", config, 1)
        self.head = None if config.tied_head else table("lm_head.weight")
        self.vocab_size, self.hidden_size = config.vocab_size, config.hidden_size
        self.embedding_scale, self.logits_scale = config.embedding_scale, config.logits_scale
        self.logits_cap = config.logits_cap

    def embed(self, run: Pass, ids: Array) -> Array:  # [tokens] -> [tokens, hidden]
        weight, per_shard = self.embedding.weight.get_value(), self.embedding.features
        local = ids - lax.axis_index(RULES["vocabulary"]) * per_shard
        x = run.kernels.take_rows(weight, jnp.clip(local, 0, per_shard - 1), features=self.hidden_size)
        x = jnp.where(((local >= 0) & (local < per_shard))[:, None], x, 0)
        x = run.total(x.astype(run.kernels.activation_dtype(weight.dtype)), "vocabulary")
        return _times(x, self.embedding_scale)

    def __call__(
        self,
        run: Pass,
        x: Array,  # [tokens, hidden], from `embed` or from elsewhere
        positions: Array,  # [tokens]
        caches: Sequence[Any],  # one per segment
        attention: Callable[[AttentionSpec, Any], Attend],  # makes a segment's attention, given its cache
        taps: Sequence[int] = (),
    ) -> tuple[Array, list[Any], list[Array]]:
        """Returns the normalized last hidden state, the caches, and the hidden state after each layer in `taps`."""
        residual, updated, tapped, first = jnp.zeros_like(x), [], [], 0
        for segment, cache in zip(self.segments, caches, strict=True):
            own = [tap - first for tap in taps if 0 <= tap - first < segment.spec.layers]
            x, residual, cache, states = segment(
                run, x, residual, positions, cache, attention(segment.spec, cache), own
            )
            updated.append(cache)
            tapped += states
            first += segment.spec.layers
        return self.norm(run, x, residual, 0)[0], updated, tapped

    def logits(self, run: Pass, hidden: Array) -> Array:  # [rows, hidden] -> float32 [rows, vocab_size]
        head = self.embedding if self.head is None else self.head
        logits = head(run, hidden, 0, jnp.float32)
        if lax.axis_size(RULES["vocabulary"]) > 1:
            logits = lax.all_gather(logits, RULES["vocabulary"], axis=1, tiled=True)
        logits = _times(logits[:, : self.vocab_size], self.logits_scale)
        return _times(jnp.tanh(logits / self.logits_cap), self.logits_cap) if self.logits_cap else logits


def _times(x: Array, factor: float) -> Array:
    """The select keeps XLA from fusing the product into a later sum, which it does in some buckets only."""
    return x if factor == 1 else jnp.where(x != 0, x.astype(jnp.float32) * factor, 0).astype(x.dtype)
