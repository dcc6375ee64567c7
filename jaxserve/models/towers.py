"""Layers that normalize before each block and see all of their input: those of a vision tower, and of Whisper."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jaxserve.models.checkpoint import Checkpoint, Entry
from jaxserve.models.encoders.model import LayerNorm, linear
from jaxserve.models.layers import Pass
from jaxserve.models.weights import ONCE, Axis
from sharding.spans import whole


@dataclass(frozen=True)
class TowerConfig:
    hidden_size: int
    mlp_size: int
    heads: int
    layers: int
    norm_eps: float
    activation: str


class Names(NamedTuple):
    """Less `.weight` and `.bias`. All but the first two follow the first."""

    layer: str
    last_norm: str
    attention_norm: str
    mlp_norm: str
    up: str
    down: str


class Tower(nnx.Module):
    """The hidden state is `x + residual` throughout, as in a decoder."""

    def __init__(self, config: TowerConfig, names: Names) -> None:
        hidden, layers, layer = config.hidden_size, (Axis(None, whole(config.layers)),), names.layer
        self.attention_norm = LayerNorm(f"{layer}.{names.attention_norm}", config, layers)
        self.qkv = linear([f"{layer}.self_attn.{x}_proj" for x in "qkv"], hidden, hidden, layers)
        self.output = linear([f"{layer}.self_attn.out_proj"], hidden, hidden, layers)
        self.mlp_norm = LayerNorm(f"{layer}.{names.mlp_norm}", config, layers)
        self.up = linear([f"{layer}.{names.up}"], hidden, config.mlp_size, layers)
        self.down = linear([f"{layer}.{names.down}"], config.mlp_size, hidden, layers)
        self.norm = LayerNorm(names.last_norm, config, ONCE)
        self.heads, self.depth, self.activation = config.heads, config.layers, config.activation
        self.scale = (hidden // config.heads) ** -0.5

    def __call__(self, run: Pass, x: Array, residual: Array) -> Array:  # one sequence, of `run.rows` tokens
        starts = jnp.array([0, run.rows], jnp.int32)

        def block(layer: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            qkv = self.qkv(run, self.attention_norm(run, *carry, layer), layer)
            seen = run.kernels.bidirectional_attention(qkv, starts, heads=self.heads, scale=self.scale)
            return self.mlp(run, self.output(run, seen, layer), carry[0] + carry[1], layer)

        x, residual = lax.fori_loop(0, self.depth, block, (x, residual))
        return self.norm(run, x, residual, 0)

    def mlp(self, run: Pass, x: Array, residual: Array, layer: Array) -> tuple[Array, Array]:
        inner = self.up(run, self.mlp_norm(run, x, residual, layer), layer)
        return self.down(run, run.kernels.pointwise(inner, run.rows, function=self.activation), layer), x + residual


class Flattened(Checkpoint):
    """A view in which a convolution is a matrix, and a key's projection has a bias, of zeros if need be."""

    def __init__(self, inner: Checkpoint) -> None:
        super().__init__(inner.folder, {})
        self._inner = inner
        for name, (shape, kind, home) in inner.entries.items():
            self.entries[name] = Entry((shape[0], math.prod(shape[1:])) if len(shape) > 2 else shape, kind, home)
            if name.endswith("k_proj.weight"):
                self.entries.setdefault(name.removesuffix("weight") + "bias", Entry(shape[:1], kind, home))

    def names(self) -> list[str]:
        """None, since it is read for a part of a model, and the rest is not unused."""
        return []

    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        shape = self.entries[name].shape
        if name not in self._inner.entries:
            return np.zeros(shape, np.float32)[index]
        return self._inner.read(name, index[:1]).reshape(-1, *shape[1:])[(slice(None), *index[1:])]

    def identity(self) -> str:
        return self._inner.identity()
