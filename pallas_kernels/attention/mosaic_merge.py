"""How the softmax sums of two key splits are merged, and the kernel that does so for split decode tokens.

Peaks are whole numbers in base 2, so every rescaling multiplies by a power of two and is exact. A merge therefore
rounds once, whether or not the compiler fuses its multiply and add, and gives the same bits in both kernels.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.mosaic_plan import SPLIT_KEYS, Geometry, Merge, Plan, multiprocessors
from pallas_kernels.attention.reference import MASKED

LOADS_IN_FLIGHT = 8
COMPILER_PARAMS = plgpu.CompilerParams(
    approx_math=True, reduction_scratch_bytes=0, lowering_semantics=plgpu.LoweringSemantics.Lane
)


class Sums(NamedTuple):
    """Softmax over some keys, not yet normalized: for one row, or for a leading axis of rows."""

    peak: Array  # the largest score in base 2, rounded to a whole number
    mass: Array  # the sum of 2 ** (score - peak)
    weighted: Array  # [..., head_dim]: the values, summed with those weights


def load(ref: Any, layout: Any) -> Array:
    """Reads `ref` into registers, even where Mosaic cannot rule out bank conflicts."""
    read: Any = plgpu.load  # JAX 0.10, which the type checker may see, has another signature
    return read(ref, layout=layout, optimized=False)


def store(ref: Any, value: Array) -> None:
    """Writes to global memory, two bytes per thread if need be: from JAX 0.12 that has to be asked for."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value


def spread(per_row: Array, like: Array) -> Array:
    return lax.broadcast_in_dim(per_row, like.shape, range(per_row.ndim))


def merge(earlier: Sums, later: Sums) -> Sums:
    peak = jnp.maximum(earlier.peak, later.peak)
    a, b = jnp.exp2(earlier.peak - peak), jnp.exp2(later.peak - peak)
    weighted = earlier.weighted * spread(a, later.weighted) + later.weighted * spread(b, later.weighted)
    return Sums(peak, earlier.mass * a + later.mass * b, weighted)


def normalize(sums: Sums, sink: Array | None) -> Array:
    mass = sums.mass if sink is None else sums.mass + jnp.exp2(sink - sums.peak)
    return sums.weighted * spread(1.0 / mass, sums.weighted)


def first_visible(position: Array, window: Array) -> Array:
    return jnp.where(window > 0, jnp.maximum(position - window + 1, 0), 0)


def merge_splits(
    out: Array,  # [tokens, heads, head_dim]; the rows of split tokens are filled in, in place
    weighted: Array,  # float32 [slots * kv_heads, at least group, head_dim]
    scalars: Array,  # float32 [slots * kv_heads, 2, at least group]: peaks, then masses
    plan: Plan,
    window: Array,  # int32 [1]
    sinks: Array | None,  # float32 [kv_heads, at least group], in base 2
    geometry: Geometry,
) -> Array:
    heads = out.shape[1]
    blocks = min(len(plan.merges) * heads, 4 * multiprocessors())
    vector = plgpu.Layout.WGMMA.reduce(1)  # unlike the default layout, it can hold as few as 64 elements

    def merge_attention_splits(
        weighted: Any, scalars: Any, counts: Any, merges: Any, window: Any, sink: Any, out: Any
    ) -> None:
        block = lax.axis_index("block")

        @pl.loop(0, lax.div(counts[1] * heads - block + blocks - 1, blocks))
        def _(turn: Array) -> None:
            item = turn * blocks + block
            token = Merge(*(merges[lax.div(item, heads), i] for i in range(len(Merge._fields))))
            head = lax.rem(item, heads)
            kv_head, member = lax.div(head, geometry.group), lax.rem(head, geometry.group)
            first = lax.div(first_visible(token.position, window[0]), SPLIT_KEYS)
            last = lax.div(token.position, SPLIT_KEYS)

            def read(split: Array) -> Sums:
                at = (token.first_slot + jnp.minimum(split, last)) * geometry.kv_heads + kv_head
                peak = jnp.where(split <= last, scalars[at, 0, member], MASKED)  # which weighs a repeat by 0
                return Sums(peak, scalars[at, 1, member], load(weighted.at[at, member], vector))

            def merge_several(step: Array, total: Sums) -> Sums:
                for sums in [read(first + 1 + step * LOADS_IN_FLIGHT + i) for i in range(LOADS_IN_FLIGHT)]:
                    total = merge(total, sums)
                return total

            steps = lax.div(last - first + LOADS_IN_FLIGHT - 1, LOADS_IN_FLIGHT)
            total = lax.fori_loop(0, steps, merge_several, read(first))
            store(
                out.at[token.row, head],
                normalize(total, None if sinks is None else sink[kv_head, member]).astype(out.dtype),
            )

    result = jax.new_ref(out)
    plgpu.kernel(merge_attention_splits, grid=(blocks,), grid_names=("block",), compiler_params=COMPILER_PARAMS)(
        weighted, scalars, plan.counts, plan.merges, window, window if sinks is None else sinks, result
    )
    return jax.freeze(result)
