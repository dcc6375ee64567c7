"""The ops of `Kernels` in a form that JAX can differentiate and shard: plain weights, and no loop over rows.

Each has the signature of its namesake in `pallas_kernels`. A stack is only ever indexed by its layer, so it can be
a `OneLayer`.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels import Kernels
from pallas_kernels.activation.reference import CLAMP, CLAMPED_SLOPE
from pallas_kernels.backends import reference
from pallas_kernels.moe.reference import TINY_MASS
from pallas_kernels.norm.reference import normalize


@dataclass(frozen=True)
class OneLayer:
    """Stands in for a stack inside a scan over its slices. Indexing the stack itself would give every layer a gradient
    of the whole stack's size.
    """

    value: Array

    def __getitem__(self, layer: Any) -> Array:
        return self.value


def differentiable_kernels(dtype: np.dtype) -> Kernels:
    """They compute in `dtype`, with float32 sums. Attention is not among them: see `attention.py`."""
    ops = (matmul, matmul_per_head, rms_norm, route, route_by_group, apply_experts)
    own: dict[str, Any] = {op.__name__: op for op in ops}
    return replace(reference.load(), name="differentiable", activation_dtype=lambda weights: dtype, **own)


def einsum(subscripts: str, x: Array, other: Array) -> Array:  # float32
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, x, other.astype(x.dtype), precision=precision, preferred_element_type=jnp.float32)


# The backward pass converts a weight again, or a converted copy of the whole model would be kept for it.
_product = jax.checkpoint(einsum, static_argnums=(0,), prevent_cse=False)


@functools.partial(jax.checkpoint, static_argnums=(1,), prevent_cse=False)
def activate(both: Array, activation: str) -> Array:  # [..., gate | up]
    """The kernels' own form divides by an exponential, whose derivative overflows."""
    gate, up = jnp.split(both, 2, axis=-1)
    if activation == "clamped":
        gate = jnp.minimum(gate, CLAMP)
        return gate * jax.nn.sigmoid(gate * CLAMPED_SLOPE) * (jnp.clip(up, -CLAMP, CLAMP) + 1)
    return (jax.nn.gelu(gate) if activation == "gelu" else jax.nn.silu(gate)) * up


def matmul(
    x: Array,
    weights: Any,
    layer: Array | int,
    rows: Array | int,
    *,
    features: int,
    bias: Array | None = None,
    gated: bool = False,
    activation: str = "silu",
    out_dtype: Any = None,
) -> Array:
    out = _product("tk,nk->tn", x, weights[layer])
    out = out if bias is None else out + bias[layer]
    return (activate(out, activation) if gated else out).astype(out_dtype or x.dtype)


def matmul_per_head(x: Array, weights: Any, layer: Array | int, rows: Array | int, *, features: int) -> Array:
    return _product("thk,hnk->thn", x, weights[layer]).astype(x.dtype)


def rms_norm(
    x: Array, residual: Array, weights: Array, layer: Array | int, rows: Array | int, *, eps: float
) -> tuple[Array, Array]:
    total = x + residual
    return normalize(total.astype(jnp.float32), weights[layer], eps).astype(x.dtype), total


def route(logits: Array, rows: Array | int, *, top_k: int, renormalize: bool = True) -> tuple[Array, Array]:
    best, choices = lax.top_k(logits, top_k)
    return choices, jnp.exp(best - jax.nn.logsumexp(best if renormalize else logits, axis=1, keepdims=True))


def route_by_group(
    logits: Array,
    biases: Array,
    layer: Array | int,
    rows: Array | int,
    *,
    top_k: int,
    groups: int,
    top_groups: int,
    renormalize: bool = True,
    scale: float = 1.0,
) -> tuple[Array, Array]:
    scores = jax.nn.sigmoid(logits)
    ranks = lax.stop_gradient(scores + biases[layer]).reshape(len(scores), groups, -1)
    _, best = lax.top_k(lax.top_k(ranks, 2)[0].sum(axis=2), top_groups)
    allowed = (best[:, :, None] == jnp.arange(groups)).any(axis=1)
    _, choices = lax.top_k(jnp.where(allowed[:, :, None], ranks, -jnp.inf).reshape(scores.shape), top_k)
    gates = jnp.take_along_axis(scores, choices, axis=1)
    return choices, scale * (gates / (gates.sum(axis=1, keepdims=True) + TINY_MASS) if renormalize else gates)


def apply_experts(
    x: Array,
    choices: Array,
    gates: Array,
    gate_up: Any,
    down: Any,
    layer: Array | int,
    rows: Array | int,
    *,
    biases: tuple[Array, Array] | None = None,
    activation: str = "silu",
) -> Array:
    """Each expert's tokens are padded to whole tiles, so none is dropped. With tiles of an expert's mean load there are
    at most two for each expert. `lax.ragged_dot` multiplies every token by every expert on most devices.
    """
    (tokens, top_k), experts = choices.shape, len(down[layer])
    tile, flat = -(-tokens * top_k // experts), choices.ravel()
    chosen = flat[:, None] == jnp.arange(experts)
    tiles = -(-chosen.sum(axis=0) // tile)
    ends = jnp.cumsum(tiles)
    places = (ends - tiles)[flat] * tile + jnp.where(chosen, jnp.cumsum(chosen, axis=0) - 1, 0).sum(axis=1)
    owners = jnp.minimum((ends <= jnp.arange(2 * experts)[:, None]).sum(axis=1), experts - 1)
    sources = jnp.zeros(2 * experts * tile, jnp.int32).at[places].set(jnp.arange(len(flat)) // top_k)

    @jax.checkpoint  # or the tiles' copies of the weights would be kept
    def product(inputs: Array, weights: Array, bias: Array | None) -> Array:
        out = einsum("ctk,cnk->ctn", inputs, weights.astype(inputs.dtype)[owners])
        return out if bias is None else out + bias[owners, None]

    first, second = (None, None) if biases is None else (bias[layer] for bias in biases)
    inner = activate(product(x[sources].reshape(-1, tile, x.shape[1]), gate_up[layer], first), activation)
    results = product(inner.astype(x.dtype), down[layer], second).reshape(-1, x.shape[1])[places]
    return (results.reshape(tokens, top_k, -1) * gates[..., None]).sum(axis=1).astype(x.dtype)
