"""Whisper: an encoder over 30 s of a spectrogram, and a decoder that attends to it a token at a time.

Both of the decoder's attentions are the paged kernel. The encoder's keys are stored as one sequence, whose last token
every query pretends to be, so that it sees them all.
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jaxserve.models.config import MAX_LAYERS, Fields
from jaxserve.models.encoders.families import ACTIVATIONS
from jaxserve.models.encoders.model import LayerNorm, Table, linear
from jaxserve.models.layers import Pass
from jaxserve.models.towers import Names, Tower, TowerConfig
from jaxserve.models.weights import ONCE, Axis
from pallas_kernels import RaggedBatch
from sharding.spans import whole

ROWS = 16  # of a decoder's step, of which one is real: the least that every back end takes


@dataclass(frozen=True)
class WhisperConfig:
    encoder: TowerConfig
    decoder: TowerConfig
    vocab_size: int
    mels: int
    heard: int  # the encoder's positions, each of two frames
    written: int  # the decoder's

    @classmethod
    def read(cls, fields: Fields) -> "WhisperConfig":
        fields.choice("model_type", "whisper", ("whisper",))
        fields.choice("scale_embedding", False, (False,))
        activation = ACTIVATIONS[fields.choice("activation_function", "gelu", tuple(ACTIVATIONS))]

        def tower(side: str) -> TowerConfig:
            sizes = fields.size("d_model"), fields.size(f"{side}_ffn_dim"), fields.size(f"{side}_attention_heads")
            return TowerConfig(*sizes, fields.size(f"{side}_layers", high=MAX_LAYERS), 1e-5, activation)

        heard, written = fields.choice("max_source_positions", 1500, (1500,)), fields.size("max_target_positions", 448)
        return cls(
            tower("encoder"), tower("decoder"), fields.size("vocab_size"), fields.size("num_mel_bins"), heard, written
        )


def _names(side: str) -> Names:
    return Names(
        f"model.{side}.layers.{{}}",
        f"model.{side}.layer_norm",
        "self_attn_layer_norm",
        "final_layer_norm",
        "fc1",
        "fc2",
    )


class Whisper(nnx.Module):
    """Built from a config it holds recipes, which `load_weights` turns into arrays."""

    def __init__(self, config: WhisperConfig) -> None:
        self.config, hidden, layers = config, config.decoder.hidden_size, (Axis(None, whole(config.decoder.layers)),)
        self.first_convolution = linear(["model.encoder.conv1"], 3 * config.mels, hidden, ONCE)
        self.second_convolution = linear(["model.encoder.conv2"], 3 * hidden, hidden, ONCE)
        self.times = Table("model.encoder.embed_positions", config.heard, hidden)
        self.encoder, self.decoder = Tower(config.encoder, _names("encoder")), Tower(config.decoder, _names("decoder"))
        self.words = linear(["model.decoder.embed_tokens"], hidden, config.vocab_size, ONCE, bias=False)  # and the head
        self.positions = Table("model.decoder.embed_positions", config.written, hidden)
        cross = "model.decoder.layers.{}.encoder_attn"
        self.cross_norm = LayerNorm(f"{cross}_layer_norm", config.decoder, layers)
        self.cross_query = linear([f"{cross}.q_proj"], hidden, hidden, layers)
        self.cross_kv = linear([f"{cross}.k_proj", f"{cross}.v_proj"], hidden, hidden, layers)
        self.cross_output = linear([f"{cross}.out_proj"], hidden, hidden, layers)

    def listen(self, run: Pass, frames: Array) -> Array:  # float32 [2 * heard, mels] -> a cache of keys and values
        count, dtype = self.config.heard, self._activations(run)
        x = frames.astype(dtype)
        for convolution, stride in ((self.first_convolution, 1), (self.second_convolution, 2)):
            padded, run = jnp.pad(x, ((1, 1), (0, 0))), Pass(run.kernels, len(x) // stride, run.layout)
            windows = jnp.stack([padded[tap : tap + len(x) : stride] for tap in range(3)], axis=2)
            x = run.kernels.pointwise(convolution(run, windows.reshape(run.rows, -1), 0), run.rows, function="gelu")
        x = self.encoder(run, x, self.times(jnp.arange(count)).astype(dtype))

        def store(layer: Array, cache: Array) -> Array:
            qkv = jnp.concatenate([jnp.zeros_like(x), self.cross_kv(run, x, layer)], axis=1)
            return self._store(run, qkv, cache, layer, jnp.arange(count))[1]

        return lax.fori_loop(0, self.decoder.depth, store, self.new_cache(run, count))

    def new_cache(self, run: Pass, tokens: int) -> Array:
        size, width = run.kernels.page_size, self._head_dim + -self._head_dim % run.kernels.head_alignment
        shape = (self.decoder.depth, -(-tokens // size), self.decoder.heads, 2, size, width)
        return run.kernels.allocate(shape, self.positions.weight.get_value().dtype)

    def step(self, run: Pass, token: Array, position: Array, cache: Array, heard: Array) -> tuple[Array, Array]:
        """The head's input `[ROWS, hidden]`, and the cache with this token."""
        run, decoder, dtype = Pass(run.kernels, 1, run.layout), self.decoder, self._activations(run)
        positions = jnp.full(ROWS, position)
        own, cross = self._attention(run, cache, position + 1), self._attention(run, heard, self.config.heard)

        def block(layer: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            x, residual, cache = carry
            qkv, residual = decoder.qkv(run, decoder.attention_norm(run, x, residual, layer), layer), x + residual
            queries, cache = self._store(run, qkv, cache, layer, positions)
            x = decoder.output(run, own(queries, cache, layer), layer)
            queries, residual = self.cross_query(run, self.cross_norm(run, x, residual, layer), layer), x + residual
            x = self.cross_output(run, cross(queries, heard, layer), layer)
            return *decoder.mlp(run, x, residual, layer), cache

        table, hidden = self.words.weight.get_value(), self.config.decoder.hidden_size
        x = run.kernels.take_rows(table, jnp.full(ROWS, token), features=hidden).astype(dtype)
        x, residual, cache = lax.fori_loop(0, decoder.depth, block, (x, self.positions(positions).astype(dtype), cache))
        return decoder.norm(run, x, residual, 0), cache

    def logits(self, run: Pass, hidden: Array) -> Array:  # float32 [vocab_size]
        return self.words(Pass(run.kernels, 1, run.layout), hidden, 0, jnp.float32)[0]

    @property
    def _head_dim(self) -> int:
        return self.config.decoder.hidden_size // self.decoder.heads

    def _activations(self, run: Pass) -> np.dtype:
        return run.kernels.activation_dtype(self.positions.weight.get_value().dtype)

    def _store(self, run: Pass, qkv: Array, cache: Array, layer: Array, places: Array) -> tuple[Array, Array]:
        halves = np.repeat(np.array([1, 0], np.float32), self._head_dim // 2)
        unturned = jnp.broadcast_to(halves, (len(qkv), self._head_dim))
        return run.kernels.rotate_and_store(qkv, unturned, cache, layer, places, run.rows)

    def _attention(self, run: Pass, cache: Array, length: Array | int) -> Any:
        heads, pages = self.decoder.heads, jnp.arange(cache.shape[1])[None]
        batch = RaggedBatch(jnp.arange(2), jnp.full(1, length, jnp.int32), pages)
        plan = run.kernels.plan_attention(batch, tokens=ROWS, heads=heads, cache_shape=cache.shape)

        def attend(queries: Array, cache: Array, layer: Array) -> Array:
            queries = queries.reshape(ROWS, heads, -1)
            return run.kernels.attention(queries, cache, layer, plan, scale=self.decoder.scale).reshape(ROWS, -1)

        return attend
