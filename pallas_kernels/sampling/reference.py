"""The sampling signatures, in plain JAX.

Nothing is sorted. A cut-off is found by bisection that snaps its bounds to logits that occur, so it ends after about
log2(range / gap at the cut-off) passes.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.sampling.noise import gumbel
from pallas_kernels.tiles import map_row_tiles

ROW_TILE = 1


def logsumexp(logits: Array, rows: Array | int) -> Array:
    """The softmax normalizer of each row of float32 `[rows, vocabulary]`, in which -inf marks a masked token."""

    def normalizer(tile: Array) -> Array:
        peak = tile.max(axis=1)
        return peak + jnp.log(jnp.exp(tile - peak[:, None]).sum(axis=1))

    return map_row_tiles(normalizer, (logits,), rows, ROW_TILE)


def sample(
    logits: Array,  # float32 [rows, vocabulary]; -inf marks a masked token
    rows: Array | int,
    temperature: Array,  # float32 [rows]; 0 is greedy, which ignores the other settings
    top_k: Array,  # int32 [rows]; 0 is off
    top_p: Array,  # float32 [rows]; 1 is off
    min_p: Array,  # float32 [rows]; 0 is off
    keys: Array,  # uint32 [rows, 2], from `noise_keys`
) -> tuple[Array, Array]:  # tokens int32 [rows], floors float32 [rows]
    """Draws `argmax((logit - max) / temperature + noise)` among the kept tokens, ties to the lowest id.

    Min-p, top-k and top-p apply in that order, each to what the one before kept; logits tied at a cut-off are all kept.
    The kept tokens are those with `logit >= floor`. A row with NaN, +inf or no finite logit gives token -1.
    """
    settings = (logits, temperature, top_k, top_p, min_p, keys)
    return map_row_tiles(lambda *tile: tuple(x[None] for x in _sample_row(*(x[0] for x in tile))), settings, rows, 1)


def _sample_row(
    logits: Array, temperature: Array, top_k: Array, top_p: Array, min_p: Array, key: Array
) -> tuple[Array, Array]:
    peak = logits.max()
    valid = jnp.isfinite(peak) & ~jnp.isnan(logits).any()

    def draw() -> tuple[Array, Array]:
        scaled = (logits - peak) / temperature
        mass = jnp.exp(scaled)
        floor = jnp.where((mass >= min_p) & (logits > -jnp.inf), logits, peak).min()
        floor = _raise_floor(logits, floor, peak, top_k > 0, lambda kept: kept.sum() >= top_k)
        wanted = top_p * jnp.where(logits >= floor, mass, 0).sum()
        floor = _raise_floor(logits, floor, peak, top_p < 1, lambda kept: jnp.where(kept, mass, 0).sum() >= wanted)
        scores = jnp.where(logits >= floor, scaled + gumbel(key[None], len(logits))[0], -jnp.inf)
        return scores.argmax(), floor

    token, floor = lax.cond(valid & (temperature > 0), draw, lambda: (logits.argmax(), jnp.float32(-jnp.inf)))
    return jnp.where(valid, token, -1), floor


def _raise_floor(logits: Array, low: Array, high: Array, active: Array, suffices: Callable[[Array], Array]) -> Array:
    """The highest logit in `[low, high]` for which keeping all logits at or above it `suffices`; else `low`."""

    def narrow(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = low / 2 + high / 2
        kept = logits >= jnp.where((middle > low) & (middle <= high), middle, high)
        lowest_kept, highest_dropped = jnp.where(kept, logits, high).min(), jnp.where(kept, low, logits).max()
        enough = suffices(kept)
        return jnp.where(enough, lowest_kept, low), jnp.where(enough, high, highest_dropped)

    return lax.while_loop(lambda bounds: active & (bounds[0] < bounds[1]), narrow, (low, high))[0]
