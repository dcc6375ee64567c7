"""The layers that every family shares. They run inside `shard_map` and see one shard of each array.

A module holds its weights for all layers of a segment and is called with a layer index, so that one `lax.scan`
body serves any depth and no weight is sliced.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxserve.models import shards
from jaxserve.models.config import ModelConfig
from jaxserve.models.weights import Matrix, Source, Vector
from pallas_kernels import Kernels


class Attend(Protocol):
    """Attention with its rotary embedding and cache, passed in by the caller: paged for serving, dense for training."""

    def __call__(
        self,
        qkv: Array,
        cache: Any,
        layer: Array,
        *,
        rotation: Array,
        window: Array,
        head_norms: Array | None,
        sinks: Array | None,
    ) -> tuple[Array, Any]:
        """Takes `rotate_and_store`'s and `attention`'s inputs; returns `[tokens, heads * head_dim]` and the cache."""
        ...


@dataclass(frozen=True)
class Pass:
    """What the layers need to know about one forward pass."""

    kernels: Kernels
    rows: Array | int  # the real tokens; the rest of the token axis is padding
    total: Callable[[Array, str], Array]  # sums partial results over the shards of a logical axis


class Linear(nnx.Module):
    def __init__(self, weight: Matrix, bias: Vector | None = None, activation: str = "silu") -> None:
        self.weight: nnx.Param[Any] = nnx.Param(weight)
        self.bias = nnx.Param(bias) if bias else None
        self.features = weight.rows // 2 if weight.gated else weight.rows
        self.gated, self.activation = weight.gated, activation

    def __call__(self, run: Pass, x: Array, layer: Array | int, out_dtype: Any = None) -> Array:
        return run.kernels.matmul(
            x,
            self.weight.get_value(),
            layer,
            run.rows,
            features=self.features,
            bias=None if self.bias is None else self.bias.get_value(),
            gated=self.gated,
            activation=self.activation,
            out_dtype=out_dtype,
        )


class RMSNorm(nnx.Module):
    def __init__(self, name: str, config: ModelConfig, layers: int) -> None:
        source = Source(f"{name}.weight", shards.whole(config.hidden_size))
        self.weight = nnx.Param(Vector((source,), layers, "hidden", 1.0, config.norm_offset))
        self.eps = config.norm_eps

    def __call__(self, run: Pass, x: Array, residual: Array, layer: Array | int) -> tuple[Array, Array]:
        return run.kernels.rms_norm(x, residual, self.weight.get_value(), layer, run.rows, eps=self.eps)


class Attention(nnx.Module):
    def __init__(self, prefix: str, config: ModelConfig, shard_count: int) -> None:
        heads, kv_heads = shards.split_heads(config.heads, config.kv_heads, shard_count)
        self.heads, self.kv_heads, self.head_dim = heads[0].size, kv_heads[0].size, config.head_dim
        queries, keys = shards.scaled(heads, config.head_dim), shards.scaled(kv_heads, config.head_dim)
        hidden, layers = shards.whole(config.hidden_size), config.layers

        def qkv(kind: str) -> tuple[Source, ...]:
            return tuple(Source(f"{prefix}.{x}_proj.{kind}", queries if x == "q" else keys) for x in "qkv")

        self.qkv = Linear(
            Matrix(qkv("weight"), hidden, layers, ("heads", "hidden")),
            Vector(qkv("bias"), layers, "heads", 0.0) if config.qkv_bias else None,
        )
        output_bias = Source(f"{prefix}.o_proj.bias", shards.first_only(config.hidden_size, shard_count))
        self.output = Linear(
            Matrix((Source(f"{prefix}.o_proj.weight", hidden),), queries, layers, ("hidden", "heads")),
            Vector((output_bias,), layers, "heads", 0.0) if config.output_bias else None,
        )
        norms = tuple(Source(f"{prefix}.{x}_norm.weight", shards.whole(config.head_dim)) for x in "qk")
        self.head_norms: Any = (
            None if not config.head_norms else nnx.Param(Vector(norms, layers, None, 1.0, config.norm_offset))
        )
        sinks = Vector((Source(f"{prefix}.sinks", heads),), layers, "heads", 0.0)
        self.sinks: Any = nnx.Param(sinks) if config.sinks else None
        self.windows = config.windows

    def __call__(
        self, run: Pass, x: Array, cache: Any, layer: Array, attend: Attend, rotation: Array
    ) -> tuple[Array, Any]:
        norms = None if self.head_norms is None else self.head_norms.get_value().reshape(-1, 2, self.head_dim)
        sinks = None if self.sinks is None else self.sinks.get_value()
        qkv, window = self.qkv(run, x, layer), per_layer(self.windows, layer)
        x, cache = attend(qkv, cache, layer, rotation=rotation, window=window, head_norms=norms, sinks=sinks)
        return run.total(self.output(run, x, layer), "heads"), cache


class GatedMLP(nnx.Module):
    def __init__(self, prefix: str, config: ModelConfig, shard_count: int) -> None:
        hidden, mlp = shards.whole(config.hidden_size), shards.split(config.mlp_size, shard_count)
        gate_and_up = (Source(f"{prefix}.gate_proj.weight", mlp), Source(f"{prefix}.up_proj.weight", mlp))
        self.up = Linear(
            Matrix(gate_and_up, hidden, config.layers, ("mlp", "hidden"), gated=True), None, config.activation
        )
        self.scratch_per_token = mlp[0].size
        self.down = Linear(
            Matrix((Source(f"{prefix}.down_proj.weight", hidden),), mlp, config.layers, ("hidden", "mlp"))
        )

    def __call__(self, run: Pass, x: Array, layer: Array) -> Array:
        return run.total(self.down(run, self.up(run, x, layer), layer), "mlp")


def per_layer(values: tuple[int, ...], layer: Array) -> Any:
    """`values[layer]`. When all layers agree it is a constant, and the loop needs no look-up."""
    return values[0] if len(set(values)) == 1 else jnp.asarray(np.array(values, np.int32))[layer]
