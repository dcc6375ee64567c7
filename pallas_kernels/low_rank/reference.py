"""The low-rank signatures, in plain JAX.

Tokens are sorted by adapter into runs of whole tiles, as they are by expert, so an adapter that no token has chosen is
never read. Tokens without one form a last run. Every back end reads the same unpacked layout.
"""

import itertools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.activation.reference import activate, check_activation
from pallas_kernels.moe.runs import Runs, lay_out

ROW_TILE = 16
RANK_MULTIPLE = 8


class Bank(NamedTuple):
    """Every adapter's matrices for one product, which may join several parts, such as queries, keys and values."""

    down: Array  # [layers, adapters, parts, rank, inputs]
    up: Array  # [layers, adapters, rank, outputs]: the parts' columns end to end
    ranks: Array  # int32 [layers, adapters, parts]. Past its own rank a part holds zeros, which need not be read.


class Groups(NamedTuple):
    choices: Array  # int32 [tokens]: the number of adapters stands for none
    runs: Runs


def group_tokens(choices: Array, rows: Array | int, adapters: int) -> Groups:
    """Once per step. A choice outside `range(adapters)` is none."""
    choices = jnp.where((choices >= 0) & (choices < adapters), choices, adapters)
    return Groups(choices, lay_out(choices[:, None], rows, adapters + 1, ROW_TILE))


def add_low_rank(
    y: Array,  # float32 [tokens, outputs]
    x: Array,  # [tokens, inputs]
    bank: Bank,
    layer: Array | int,
    groups: Groups,
    rows: Array | int,
    *,
    widths: tuple[int, ...],  # of the parts
    activation: str = "",
) -> Array:  # [tokens, outputs], in x's dtype
    """Per part, `y + (x @ down.T) @ up` of each token's adapter. Sums are in float32; the first is rounded as `x` is.

    With an activation there are two parts, and the result is `activate(first, second)`, half as wide.
    """
    check_low_rank(y, x, bank, widths, activation)
    (_, places, owners, real), adapters = groups.runs, bank.ranks.shape[1]
    sources, edges = groups.runs.sources.reshape(-1, ROW_TILE), [0, *itertools.accumulate(widths)]

    def product(left: Array, right: Array) -> Array:
        left, right = lax.optimization_barrier((left.astype(x.dtype), right.astype(x.dtype)))
        exactly = jnp.matmul(left, right, precision=lax.Precision.HIGHEST, preferred_element_type=jnp.float32)
        return lax.optimization_barrier(exactly)

    def apply_tile(tile: Array, out: Array) -> Array:
        tokens, adapter, parts = sources[tile], jnp.minimum(owners[tile], adapters - 1), []
        for part, (start, stop) in enumerate(itertools.pairwise(edges)):
            low = product(x[tokens], bank.down[layer, adapter, part].T)
            term, base = product(low, bank.up[layer, adapter, :, start:stop]), y[tokens, start:stop]
            parts.append(jnp.where(owners[tile] < adapters, base + term, base))
        result = activate(parts[0], parts[1], activation) if activation else jnp.concatenate(parts, axis=1)
        own = places[tokens, 0] == tile * ROW_TILE + jnp.arange(ROW_TILE)
        result = lax.optimization_barrier(result.astype(x.dtype))
        return out.at[jnp.where(own, tokens, len(out))].set(result, mode="drop")

    return lax.fori_loop(0, real[0], apply_tile, jnp.zeros((len(x), widths[0] if activation else edges[-1]), x.dtype))


def check_low_rank(y: Array, x: Array, bank: Bank, widths: tuple[int, ...], activation: str) -> None:
    (layers, adapters, rank, _), parts = bank.up.shape, len(widths)
    expected = [
        (len(x), sum(widths)),
        (layers, adapters, parts, rank, x.shape[1]),
        (layers, adapters, rank, sum(widths)),
        (layers, adapters, parts),
    ]
    if (found := [array.shape for array in (y, *bank)]) != expected or y.dtype != jnp.float32:
        raise ValueError(f"y, in float32, and the bank must have shapes {expected}, got {y.dtype} and {found}")
    if rank % RANK_MULTIPLE or not 1 <= parts <= 3:
        raise ValueError(f"a bank has a rank that {RANK_MULTIPLE} divides and 1 to 3 parts, got {rank} and {parts}")
    if activation and check_activation(activation) and widths != (widths[0],) * 2:
        raise ValueError(f"an activation joins two parts of one width, got {widths}")
