"""An encoder: embeddings, scanned layers that normalize after each residual sum, pooling, and dense layers."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jaxserve.models.encoders.families import EncoderConfig
from jaxserve.models.encoders.heads import Head
from jaxserve.models.layers import Linear, Pass
from jaxserve.models.weights import ONCE, Axis, Matrix, Source, Stack, Vector
from sharding.spans import whole

BIAS_BUCKETS, BIAS_REACH = 32, 128  # of MPNet's bias by distance


class Inputs(NamedTuple):
    """Sequences laid end to end on one token axis."""

    ids: Array  # int32 [tokens]
    types: Array  # the same
    positions: Array  # the same: rows of the table
    starts: Array  # int32 [sequences + 1], ascending from 0. Sequences without tokens come last.


class Table(nnx.Module):
    def __init__(self, name: str, rows: int, columns: int) -> None:
        recipe = Matrix((Source(f"{name}.weight", whole(rows)),), whole(columns), ONCE, (None, None), packed=False)
        self.weight: nnx.Param[Any] = nnx.Param(recipe)

    def __call__(self, ids: Array) -> Array:
        return self.weight.get_value().at[0, ids].get(mode="clip").astype(jnp.float32)


class LayerNorm(nnx.Module):
    def __init__(self, name: str, config: Any, layers: Stack) -> None:
        """`config` has a `hidden_size` and a `norm_eps`."""
        sources = tuple(Source(f"{name}.{kind}", whole(config.hidden_size)) for kind in ("weight", "bias"))
        self.weight: nnx.Param[Any] = nnx.Param(Vector(sources, layers, None, 1.0))
        self.eps = config.norm_eps

    def __call__(self, run: Pass, x: Array, residual: Array, layer: Array | int) -> Array:
        return run.kernels.layer_norm(x, residual, self.weight.get_value(), layer, run.rows, eps=self.eps)


def linear(names: list[str], inputs: int, outputs: int, layers: Stack, bias: bool = True) -> Linear:
    """Several names give their outputs side by side."""
    weights, biases = (tuple(Source(f"{n}.{kind}", whole(outputs)) for n in names) for kind in ("weight", "bias"))
    return Linear(
        Matrix(weights, whole(inputs), layers, (None, None)), Vector(biases, layers, None, 0) if bias else None
    )


class Layers(nnx.Module):
    def __init__(self, config: EncoderConfig) -> None:
        names, hidden, layers = config.family.names, config.hidden_size, (Axis(None, whole(config.layers)),)
        self.qkv = linear([f"{names.layer}.{name}" for name in names.qkv], hidden, hidden, layers)
        self.output = linear([f"{names.layer}.{names.output}"], hidden, hidden, layers)
        self.attention_norm = LayerNorm(f"{names.layer}.{names.attention_norm}", config, layers)
        self.up = linear([f"{names.layer}.{names.up}"], hidden, config.mlp_size, layers)
        self.down = linear([f"{names.layer}.{names.down}"], config.mlp_size, hidden, layers)
        self.mlp_norm = LayerNorm(f"{names.layer}.{names.mlp_norm}", config, layers)
        self.heads, self.scale, self.activation = config.heads, (hidden // config.heads) ** -0.5, config.activation

    @jax.named_scope("attention")
    def attend(self, run: Pass, x: Array, layer: Array | int, starts: Array, bias: Array | None) -> Array:
        qkv = self.qkv(run, x, layer)
        return run.kernels.bidirectional_attention(qkv, starts, heads=self.heads, scale=self.scale, bias=bias)

    @jax.named_scope("mlp")
    def finish(self, run: Pass, x: Array, attended: Array, layer: Array | int) -> Array:
        """The rest of a layer, in which no token reads another."""
        x = self.attention_norm(run, self.output(run, attended, layer), x, layer)
        inner = run.kernels.pointwise(self.up(run, x, layer), run.rows, function=self.activation)
        return self.mlp_norm(run, self.down(run, inner, layer), x, layer)


class Encoder(nnx.Module):
    """Built from a config it holds recipes, which `load_weights` turns into arrays."""

    def __init__(self, config: EncoderConfig, head: Head) -> None:
        hidden, types = config.hidden_size, config.token_types
        self.words = Table("embeddings.word_embeddings", config.vocab_size, hidden)
        self.positions = Table("embeddings.position_embeddings", config.positions, hidden)
        self.types = Table("embeddings.token_type_embeddings", types, hidden) if types else None
        self.norm = LayerNorm("embeddings.LayerNorm", config, ONCE)
        relative = config.family.relative_bias
        self.bias = Table("encoder.relative_attention_bias", BIAS_BUCKETS, config.heads) if relative else None
        self.layers, self.depth, self.pooling = Layers(config), config.layers, head.pooling
        self.dense = nnx.List([linear([d.name], d.inputs, d.outputs, ONCE, d.bias) for d in head.dense])
        self.activations = tuple(dense.activation for dense in head.dense)

    def __call__(self, run: Pass, inputs: Inputs) -> Array:  # float32 [sequences, the head's width]
        starts, dtype = inputs.starts, run.kernels.activation_dtype(self.words.weight.get_value().dtype)
        pooled = Pass(run.kernels, jnp.sum(jnp.diff(starts) > 0), run.layout)
        with jax.named_scope("embedding"):
            x = self.words(inputs.ids) if self.types is None else self.words(inputs.ids) + self.types(inputs.types)
            x = self.norm(run, x, self.positions(inputs.positions), 0).astype(dtype)
            bias = None if self.bias is None else self.bias(jnp.asarray(_buckets())).T

        def layer(index: Array, x: Array) -> Array:
            return self.layers.finish(run, x, self.layers.attend(run, x, index, starts, bias), index)

        def pool(x: Array, mode: str) -> Array:
            if mode in ("first", "last"):
                return x.at[starts[:-1] if mode == "first" else starts[1:] - 1].get(mode="clip")
            return run.kernels.pool(x, starts, mode=mode)

        if self.pooling == ("first",):  # so most of the last layer is needed for one token of each sequence
            last = self.depth - 1
            x = lax.fori_loop(0, last, layer, x)
            attended = self.layers.attend(run, x, last, starts, bias)
            x = self.layers.finish(pooled, pool(x, "first"), pool(attended, "first"), last)
        else:
            x = lax.fori_loop(0, self.depth, layer, x)
            x = jnp.concatenate([pool(x, mode).astype(jnp.float32) for mode in self.pooling], axis=1)
        with jax.named_scope("head"):
            for dense, activation in zip(self.dense, self.activations, strict=True):
                x = dense(pooled, x.astype(dtype), 0, jnp.float32)
                x = run.kernels.pointwise(x, pooled.rows, function=activation) if activation else x
        return x.astype(jnp.float32)


def _buckets() -> np.ndarray:
    """For each `key - query` within reach. A side has one for each of 8 distances, and 8 that widen geometrically."""
    apart, side = np.arange(-BIAS_REACH, BIAS_REACH + 1), BIAS_BUCKETS // 2
    distance, exact = np.abs(apart), side // 2
    edges = exact**2 * 2 ** np.arange(1, exact)  # of the squared distance, so that no rounding decides
    far = exact + np.searchsorted(edges, distance**2, side="right")
    return (np.where(distance < exact, distance, far) + side * (apart > 0)).astype(np.int32)
