"""The served `CausalLM`, run so that it can be differentiated."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxserve.models.config import ModelConfig
from jaxserve.models.decoder import CausalLM
from jaxserve.models.layers import Pass
from jaxserve.models.weights import Matrix
from jaxserve.tune import ops
from jaxserve.tune.attention import dense_attention
from jaxserve.tune.batches import NO_TARGET, Batch
from jaxserve.tune.blueprint import Blueprint, layers_of
from jaxserve.tune.lora import Learning, Lora
from jaxserve.tune.placement import constrain
from sharding import Layout

CPU_LOGITS, ACCELERATOR_LOGITS = 2**23, 2**28  # that a device holds at a time


class States(NamedTuple):
    hidden: Array  # [rows, length, hidden], normalized for the head
    tapped: list[Array]  # the same shape: the state after each layer that was asked for


class Network:
    def __init__(self, config: ModelConfig, layout: Layout, length: int, dtype: str, remat: bool) -> None:
        self.config, self.layout, self.remat = config, layout, remat
        self.blueprint = Blueprint(CausalLM(config, Layout(), length))
        self.on_cpu = layout.mesh.devices.flat[0].platform == "cpu"
        self.dtype = np.dtype(jnp.float32 if self.on_cpu or dtype == "float32" else jnp.bfloat16)  # of activations
        self.run = Pass(ops.differentiable_kernels(self.dtype), 0, Layout())

    def states(
        self, weights: Mapping[str, Array], batch: Batch, lora: Lora | None = None, taps: Sequence[int] = ()
    ) -> States:
        """With `lora`, its arrays are among the weights."""
        model, shape = self.blueprint.assemble(weights), (*batch.tokens.shape, -1)
        [segment] = model.segments
        rotations = segment.rotation_tables.get_value()[:, batch.positions.ravel()]
        attend = dense_attention(segment.spec, batch, self.layout)

        def layer(dense: bool, carry: Any, step: tuple[Array, Array, dict[str, Array]]) -> tuple[Any, None]:
            """It hands on `x + residual` as one array, since what crosses layers is kept for the backward pass."""
            (x, tapped), (number, own, slices) = carry, step
            held = {name: ops.OneLayer(value) for name, value in slices.items()}
            [one] = self.blueprint.assemble({**weights, **held}).segments
            run = replace(self.run, adapters=Learning(held, lora.scale)) if lora else self.run
            carry = (constrain(x, self.layout, "batch"), jnp.zeros_like(x), None, tapped)
            mlp = one.dense_mlp if dense else one.mlp
            (x, residual, _, tapped), _ = one.block(run, mlp, carry, rotations, attend, taps, number, number, own)
            return (x + residual, tapped), None

        recipes = self.blueprint.recipes
        stacks = {name: layers_of(recipe) for name, recipe in recipes.items() if isinstance(recipe, Matrix)}
        stacks |= lora.layers if lora else {}
        x = model.embed(self.run, batch.tokens.ravel())
        carry, dense_layers = (x, [x] * len(taps)), self.config.dense_layers
        for dense, part in ((True, range(dense_layers)), (False, range(dense_layers, self.config.layers))):
            if not part:
                continue
            slices = {
                name: weights[name][part.start - layers.start : part.stop - layers.start]
                for name, layers in stacks.items()
                if layers and part.start in layers
            }
            once, numbers = functools.partial(layer, dense), np.array(part, np.int32)
            body = jax.checkpoint(once, prevent_cse=False) if self.remat else once
            carry, _ = lax.scan(body, carry, (numbers, numbers - part.start, slices))
        x, tapped = carry
        hidden, _ = model.norm(self.run, x, jnp.zeros_like(x), 0)
        return States(hidden.reshape(shape), [state.reshape(shape) for state in tapped])

    def logprobs(
        self, weights: Mapping[str, Array], batch: Batch, lora: Lora | None = None, temperature: float = 1.0
    ) -> Array:  # float32 [rows, length]
        """Of each target, and zero where there is none. With `lora` the head counts as frozen."""
        hidden = self.states(weights, batch, lora).hidden
        rows, length = batch.targets.shape
        name = "embedding.weight" if self.config.tied_head else "head.weight"
        head = weights[name].astype(self.dtype)

        def score(hidden: Array, targets: Array) -> Array:  # [rows, chunk, ...]
            logits = self.blueprint.assemble({name: head}).logits(self.run, hidden.reshape(-1, hidden.shape[2]))
            logits = constrain(logits / temperature, self.layout, "batch", "vocabulary")
            return target_logprobs(logits, targets.ravel()).reshape(targets.shape)

        def unless_idle(function: Callable[..., Any], hidden: Array, targets: Array) -> Any:
            zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, hidden, targets))
            return lax.cond((targets != NO_TARGET).any(), lambda: function(hidden, targets), lambda: zeros)

        def with_slope(hidden: Array, targets: Array) -> tuple[Array, Array]:
            values, backward = jax.vjp(lambda hidden: score(hidden, targets), hidden)
            return values, backward(jnp.ones_like(values))[0]

        def chunk(step: tuple[Array, Array]) -> Array:
            if not lora:
                return jax.checkpoint(functools.partial(unless_idle, score), prevent_cse=False)(*step)
            # A value depends on its own token's state alone, so its slope is one row, and no logit is computed twice.
            values, slopes = unless_idle(with_slope, lax.stop_gradient(step[0]), step[1])
            return _linearized(step[0], values, slopes)

        # Logits are made a chunk at a time. Tokens with targets go first, so that whole chunks can be skipped.
        budget = (CPU_LOGITS if self.on_cpu else ACCELERATOR_LOGITS) * self.layout.mesh.size
        count = math.ceil(length / max(budget // (rows * self.config.vocab_size), 1))
        size = -(-length // count)

        def chunks(x: Array, fill: int) -> Array:
            x = jnp.pad(x, [(0, 0), (0, count * size - length)] + [(0, 0)] * (x.ndim - 2), constant_values=fill)
            return x.reshape(rows, count, size, *x.shape[2:]).swapaxes(0, 1)

        order, pick = jnp.argsort(batch.targets == NO_TARGET, axis=1, stable=True), jax.vmap(lambda x, i: x[i])
        values = lax.map(chunk, (chunks(pick(hidden, order), 0), chunks(pick(batch.targets, order), NO_TARGET)))
        return pick(values.swapaxes(0, 1).reshape(rows, -1), jnp.argsort(order, axis=1))


@jax.custom_vjp
def target_logprobs(logits: Array, targets: Array) -> Array:  # [tokens, vocabulary] -> [tokens]
    return _target_logprobs(logits, targets)[0]


def _target_logprobs(logits: Array, targets: Array) -> tuple[Array, Any]:
    total, own = jax.nn.logsumexp(logits, axis=1), jnp.take_along_axis(logits, targets[:, None], axis=1)[:, 0]
    return jnp.where(targets == NO_TARGET, 0, own - total), (logits, total, targets)


def _target_slopes(kept: Any, cotangent: Array) -> tuple[Array, None]:
    """In one pass over the logits."""
    logits, total, targets = kept
    slopes = (jnp.arange(logits.shape[1]) == targets[:, None]) - jnp.exp(logits - total[:, None])
    return slopes * jnp.where(targets == NO_TARGET, 0, cotangent)[:, None], None


target_logprobs.defvjp(_target_logprobs, _target_slopes)


@jax.custom_vjp
def _linearized(x: Array, values: Array, slopes: Array) -> Array:
    """`values`, as a function of `x` with these derivatives along its last axis."""
    return values


_linearized.defvjp(
    lambda x, values, slopes: (values, slopes),
    lambda slopes, cotangent: ((slopes * cotangent[..., None]).astype(slopes.dtype), None, None),
)
