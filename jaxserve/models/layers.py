"""The layers that every family shares. They run inside `shard_map` and see one shard of each array.

A module holds its weights for all layers of a segment and is called with a layer index, so that one `lax.scan`
body serves any depth and no weight is sliced.
"""

from dataclasses import dataclass, replace
from typing import Any, Protocol

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxserve.models.config import ModelConfig
from jaxserve.models.quantization import quantized, split_inner
from jaxserve.models.storage import Stored
from jaxserve.models.weights import Matrix, Source, Stack, Target, Vector, rows_of, target_of
from pallas_kernels import Kernels
from pallas_kernels.quantized.form import Quantized
from sharding import Layout, collectives, spans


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


class Adapters(Protocol):
    """LoRA, passed in by the caller: a choice per token for serving, and one that is being learnt for training."""

    def add(self, run: "Pass", linear: "Linear", y: Array, x: Array, layer: Array | int) -> Array:
        """Adds the low-rank terms to the float32 product `y` of `x`, and activates a gated one: `[gate | up]`."""
        ...


@dataclass(frozen=True)
class Pass:
    """What the layers need to know about one forward pass."""

    kernels: Kernels
    rows: Array | int  # the real tokens; the rest of the token axis is padding
    layout: Layout
    adapters: Adapters | None = None  # with them, the layers' gated weights must have been packed as plain ones

    def ops_for(self, weights: Array | Quantized) -> Any:
        """Whichever has the `matmul`, `take_rows` and `apply_experts` that read these weights."""
        return self.kernels.quantized if isinstance(weights, Quantized) else self.kernels


class Linear(nnx.Module):
    def __init__(self, weight: Matrix, bias: Vector | None = None, activation: str = "silu") -> None:
        self.weight: nnx.Param[Any] = nnx.Param(weight)
        self.bias = nnx.Param(bias) if bias else None
        self.features = rows_of(weight) // (2 if weight.gated else 1)
        self.gated, self.activation = weight.gated, activation
        self.target: Target | None = target_of(weight)

    @property
    def adaptable(self) -> bool:
        return self.target is not None

    @property
    def name(self) -> str:
        return self.parts[0][0]

    @property
    def parts(self) -> tuple[tuple[str, int], ...]:
        """The checkpoint's modules that it joins, and a shard's rows of each."""
        assert self.target is not None
        return tuple((name, rows[0].size) for name, rows in zip(self.target.modules, self.target.rows, strict=True))

    def __call__(self, run: Pass, x: Array, layer: Array | int, out_dtype: Any = None) -> Array:
        if run.adapters is None or self.target is None:
            return self._product(run, x, layer, self.features, self.gated, out_dtype)
        y = self._product(run, x, layer, sum(rows for _, rows in self.parts), False, jnp.float32)
        return run.adapters.add(run, self, y, x, layer).astype(out_dtype or x.dtype)

    def _product(self, run: Pass, x: Array, layer: Array | int, features: int, gated: bool, out_dtype: Any) -> Array:
        weights = self.weight.get_value()
        return run.ops_for(weights).matmul(
            x,
            weights,
            layer,
            run.rows,
            features=features,
            bias=None if self.bias is None else self.bias.get_value(),
            gated=gated,
            activation=self.activation,
            out_dtype=out_dtype,
        )

    def summed(self, run: Pass, x: Array, layer: Array, inputs: str) -> Array:
        """The whole product, where the logical axis `inputs` is split."""
        if run.adapters is not None:  # they know their tokens by row, so the rows stay in one piece
            return collectives.total(run.layout, self(run, x, layer), run.layout.axes(inputs))

        def multiply(x: Array, rows: Array | int) -> Array:
            return self(replace(run, rows=rows), x, layer)

        return collectives.total_of_product(run.layout, multiply, x, run.rows, run.layout.axes(inputs))


class RMSNorm(nnx.Module):
    def __init__(self, name: str, config: ModelConfig, layers: Stack) -> None:
        source = Source(f"{name}.weight", spans.whole(config.hidden_size))
        self.weight = nnx.Param(Vector((source,), layers, None, 1.0, config.norm_offset))
        self.eps = config.norm_eps

    def __call__(self, run: Pass, x: Array, residual: Array, layer: Array | int) -> tuple[Array, Array]:
        return run.kernels.rms_norm(x, residual, self.weight.get_value(), layer, run.rows, eps=self.eps)


class Attention(nnx.Module):
    def __init__(self, prefix: str, config: ModelConfig, layers: Stack, shard_count: int) -> None:
        heads, kv_heads = spans.split_heads(config.heads, config.kv_heads, shard_count)
        self.heads, self.kv_heads, self.head_dim = heads[0].size, kv_heads[0].size, config.head_dim
        queries, keys = spans.scaled(heads, config.head_dim), spans.scaled(kv_heads, config.head_dim)
        hidden = spans.whole(config.hidden_size)

        def qkv(kind: str) -> tuple[Source, ...]:
            return tuple(Source(f"{prefix}.{x}_proj.{kind}", queries if x == "q" else keys) for x in "qkv")

        self.qkv = Linear(
            quantized(Matrix(qkv("weight"), hidden, layers, ("heads", None)), config.quantization),
            Vector(qkv("bias"), layers, "heads", 0.0) if config.qkv_bias else None,
        )
        self.scratch_per_token = self.qkv.features
        output_bias = Source(f"{prefix}.o_proj.bias", spans.first_only(config.hidden_size, shard_count))
        output = Matrix((Source(f"{prefix}.o_proj.weight", hidden),), queries, layers, (None, "heads"))
        self.output = Linear(
            quantized(output, config.quantization),
            Vector((output_bias,), layers, "heads", 0.0) if config.output_bias else None,
        )
        norms = tuple(Source(f"{prefix}.{x}_norm.weight", spans.whole(config.head_dim)) for x in "qk")
        self.head_norms: Any = (
            None if not config.head_norms else nnx.Param(Vector(norms, layers, None, 1.0, config.norm_offset))
        )
        sinks = Vector((Source(f"{prefix}.sinks", heads),), layers, "heads", 0.0)
        self.sinks: Any = nnx.Param(sinks) if config.sinks else None

    def __call__(
        self, run: Pass, x: Array, cache: Any, layer: Array, attend: Attend, rotation: Array, window: Array
    ) -> tuple[Array, Any]:
        norms = None if self.head_norms is None else self.head_norms.get_value().reshape(-1, 2, self.head_dim)
        sinks = None if self.sinks is None else self.sinks.get_value()
        qkv = self.qkv(run, x, layer)
        x, cache = attend(qkv, cache, layer, rotation=rotation, window=window, head_norms=norms, sinks=sinks)
        return self.output.summed(run, x, layer, "heads"), cache


class GatedMLP(nnx.Module):
    def __init__(self, prefix: str, config: ModelConfig, size: int, layers: Stack, shard_count: int) -> None:
        how = config.quantization
        hidden, mlp = spans.whole(config.hidden_size), split_inner(size, shard_count, how)
        gate, up, down = (Stored(f"{prefix}.{x}_proj.weight") for x in ("gate", "up", "down"))
        gate_and_up = Matrix((Source(gate, mlp), Source(up, mlp)), hidden, layers, ("mlp", None), gated=True)
        self.up = Linear(quantized(gate_and_up, how), None, config.activation)
        self.scratch_per_token = mlp[0].size
        self.down = Linear(quantized(Matrix((Source(down, hidden),), mlp, layers, (None, "mlp")), how))

    def __call__(self, run: Pass, x: Array, layer: Array) -> Array:
        return self.down.summed(run, self.up(run, x, layer), layer, "mlp")

    def term(self, run: Pass, x: Array, layer: Array) -> Array:
        """This shard's term of the result, for a caller that has a sum over the shards to make anyway."""
        return self.down(run, self.up(run, x, layer), layer)
