"""Dispatch for the grouped matmuls that cannot gather: XLA copies tokens into runs of whole tiles, one per expert."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Runs(NamedTuple):
    sources: Array  # int32 [tiles * tile]: the token that each row is a copy of; padding copies token 0
    places: Array  # int32 [tokens, top_k]: the row of each assignment, or -1
    experts: Array  # int32 [tiles]
    real: Array  # int32 [1]: how many tiles are real


def lay_out(choices: Array, rows: Array | int, experts: int, tile: int) -> Runs:
    (tokens, top_k), total = choices.shape, choices.size
    real = (choices >= 0) & (choices < experts) & (jnp.arange(tokens) < rows)[:, None]
    keys = jnp.where(real, choices, experts).ravel()
    counts = (keys[:, None] == jnp.arange(experts)).sum(axis=0)
    tile_counts = -(-counts // tile)
    starts, tile_ends = jnp.cumsum(counts) - counts, jnp.cumsum(tile_counts)

    index = jnp.arange(min(total, (total + experts * (tile - 1)) // tile))  # enough for the worst routing
    owner = (tile_ends[:-1] <= index[:, None]).sum(axis=1)
    within = ((index - (tile_ends - tile_counts)[owner]) * tile)[:, None] + jnp.arange(tile)
    filled = within < counts[owner][:, None]
    assignment = jnp.where(filled, jnp.argsort(keys)[jnp.where(filled, starts[owner][:, None] + within, 0)], total)
    places = jnp.full(total, -1).at[assignment.ravel()].set(jnp.arange(assignment.size), mode="drop")
    return Runs(jnp.where(filled, assignment // top_k, 0).ravel(), places.reshape(tokens, top_k), owner, tile_ends[-1:])


def through_runs(
    grouped_matmul: Callable[..., Array],
    runs: Runs,
    x: Array,
    gates: Array,
    weights: tuple[Array, Array],
    layer: Array | int,
    biases: tuple[Array, Array] | None,
    activation: str,
) -> Array:
    """Both products, then a token's results added in the order of its choices."""
    first_bias, second_bias = biases or (None, None)
    layer = jnp.asarray(layer, jnp.int32).reshape(1)
    inner = grouped_matmul(x[runs.sources], weights[0], layer, runs, bias=first_bias, activation=activation)
    results = grouped_matmul(inner, weights[1], layer, runs, bias=second_bias)
    total = jnp.zeros(x.shape, jnp.float32)
    for places, gate in zip(runs.places.T, gates.T, strict=True):
        total += jnp.where(places[:, None] >= 0, gate[:, None] * results[places].astype(jnp.float32), 0)
    return total.astype(x.dtype)
