"""A mixture-of-experts layer. Every shard holds its slice of each expert's inner axis, and the whole router."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxserve.models import shards
from jaxserve.models.config import ExpertsConfig, ModelConfig
from jaxserve.models.layers import Linear, Pass
from jaxserve.models.weights import Matrix, Source, Vector


class Experts(nnx.Module):
    def __init__(self, config: ModelConfig, experts: ExpertsConfig, shard_count: int) -> None:
        hidden, mlp = shards.whole(config.hidden_size), shards.split(config.mlp_size, shard_count)
        layers, count, each = config.layers, experts.count, shards.whole(experts.count)
        self.router = Linear(
            Matrix((Source(f"{experts.router}.weight", each),), hidden, layers, ("choices", "hidden")),
            Vector((Source(f"{experts.router}.bias", each),), layers, "choices", 0.0) if experts.biases else None,
        )
        gate, up, down = experts.weights
        both = (Source(gate, mlp), Source(up, mlp))
        self.gate_up: Any = nnx.Param(Matrix(both, hidden, layers, ("mlp", "hidden"), gated=True, experts=count))
        self.down: Any = nnx.Param(Matrix((Source(down, hidden),), mlp, layers, ("hidden", "mlp"), experts=count))
        biases = []
        if experts.biases:
            gate, up, down = experts.biases
            once = shards.first_only(config.hidden_size, shard_count)
            for sources in ((Source(gate, mlp), Source(up, mlp)), (Source(down, once),)):
                biases.append(nnx.Param(Vector(sources, layers, "mlp", 0.0, experts=count)))
        self.biases: Any = nnx.List(biases)
        self.top_k, self.renormalize, self.activation = experts.top_k, experts.renormalize, config.activation
        self.scratch_per_token = experts.top_k * (mlp[0].size + config.hidden_size)

    def __call__(self, run: Pass, x: Array, layer: Array) -> Array:
        logits = self.router(run, x, layer, jnp.float32)
        routing = run.kernels.route(logits, run.rows, top_k=self.top_k, renormalize=self.renormalize)
        weights = self.gate_up.get_value(), self.down.get_value()
        biases = tuple(bias.get_value() for bias in self.biases) or None
        x = run.kernels.apply_experts(x, *routing, *weights, layer, run.rows, biases=biases, activation=self.activation)
        return run.total(x, "mlp")
