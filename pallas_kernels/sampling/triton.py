"""Sampling in Triton, without a sort.

Layout: a row of logits is cut into groups, and runs of groups into chunks.
Grid: `_summarize` and `_draw` have a program per chunk, so one row fills the device; `_cut` and `_choose` have one per
row. `_cut` bisects as the reference does, but reads only the groups whose maximum reaches the threshold on trial.
Sums: each depends on its row alone.
"""

# Triton gives a meaning to the annotations of a kernel, so its tensors have none.
# ruff: noqa: ANN001, ANN202

import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from pallas_kernels.triton_support.target import Target, Write, scalar

GROUP = tl.constexpr(64)
CHUNK = tl.constexpr(64)  # groups
INF = tl.constexpr(float("inf"))


def logsumexp(target: Target, logits: Array, rows: Array | int) -> Array:
    count, chunks, sizes = _sizes(logits)
    rows, per_chunk = scalar(rows), Write((count, chunks), jnp.float32)
    peaks, masses = target.launch(_weigh, logits, rows, per_chunk, per_chunk, grid=(count, chunks), **sizes)
    return target.launch(_total, peaks, masses, rows, Write((count,), jnp.float32), grid=(count,), warps=1, **sizes)[0]


def sample(
    target: Target,
    logits: Array,
    rows: Array | int,
    temperature: Array,
    top_k: Array,
    top_p: Array,
    min_p: Array,
    keys: Array,
) -> tuple[Array, Array]:
    count, chunks, sizes = _sizes(logits)
    rows = scalar(rows)

    def floats(*shape: int) -> Write:
        return Write((count, *shape), jnp.float32)

    def integers(*shape: int) -> Write:
        return Write((count, *shape), jnp.int32)

    groups, by_chunk, by_row = chunks * CHUNK.value, {"grid": (count, chunks), **sizes}, {"grid": (count,), **sizes}
    maxima, minima = target.launch(_summarize, logits, rows, floats(groups), floats(chunks), **by_chunk)
    settings = (temperature, top_k, top_p, min_p)
    bounds, _ = target.launch(
        _cut, logits, rows, maxima, minima, *settings, floats(2), integers(groups), warps=16, **by_row
    )
    drawn = target.launch(
        _draw,
        logits,
        rows,
        bounds,
        temperature,
        min_p,
        keys,
        floats(chunks),
        integers(chunks),
        floats(chunks),
        **by_chunk,
    )
    tokens, floors = target.launch(_choose, logits, rows, maxima, temperature, *drawn, integers(), floats(), **by_row)
    return tokens, floors


def _sizes(logits: Array) -> tuple[int, int, dict]:
    if logits.ndim != 2 or logits.dtype != jnp.float32:
        raise ValueError(f"logits are {logits.dtype} {logits.shape}; expected float32 [rows, vocabulary]")
    count, vocabulary = logits.shape
    chunks = triton.cdiv(vocabulary, GROUP.value * CHUNK.value)
    return count, chunks, {"VOCABULARY": vocabulary, "CHUNKS": chunks, "SPAN": triton.next_power_of_2(chunks)}


@triton.jit
def _groups(logits, groups, wanted, VOCABULARY: tl.constexpr):
    """This program's row at some groups: token ids, and logits that are -inf where there is none."""
    ids = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    return ids, tl.load(logits + tl.program_id(0).to(tl.int64) * VOCABULARY + ids, wanted & (ids < VOCABULARY), -INF)


@triton.jit
def _chunk(logits, VOCABULARY: tl.constexpr):
    return _groups(logits, tl.program_id(1) * CHUNK + tl.arange(0, CHUNK), True, VOCABULARY)


@triton.jit
def _row(array, other, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    index = tl.arange(0, PADDED)
    return tl.load(array + tl.program_id(0) * WIDTH + index, index < WIDTH, other)


@triton.jit
def _weigh(logits, rows_at, peaks, masses, VOCABULARY: tl.constexpr, CHUNKS: tl.constexpr, SPAN: tl.constexpr):
    if tl.program_id(0) < tl.load(rows_at):
        _, x = _chunk(logits, VOCABULARY)
        peak, at = tl.max(x), tl.program_id(0) * CHUNKS + tl.program_id(1)
        tl.store(peaks + at, peak)
        tl.store(masses + at, tl.sum(tl.sum(tl.exp(x - tl.where(peak == -INF, 0.0, peak)), 1), 0))


@triton.jit
def _total(peaks, masses, rows_at, out, VOCABULARY: tl.constexpr, CHUNKS: tl.constexpr, SPAN: tl.constexpr):
    if tl.program_id(0) < tl.load(rows_at):
        local = _row(peaks, -INF, CHUNKS, SPAN)
        peak = tl.max(local, 0)
        mass = tl.sum(_row(masses, 0.0, CHUNKS, SPAN) * tl.exp(local - peak), 0)
        tl.store(out + tl.program_id(0), peak + tl.log(mass))


@triton.jit
def _summarize(logits, rows_at, maxima, minima, VOCABULARY: tl.constexpr, CHUNKS: tl.constexpr, SPAN: tl.constexpr):
    """Each group's maximum, with NaN counted as +inf, and each chunk's lowest unmasked logit."""
    if tl.program_id(0) < tl.load(rows_at):
        _, x = _chunk(logits, VOCABULARY)
        at = tl.program_id(0) * CHUNKS + tl.program_id(1)
        tl.store(maxima + at * CHUNK + tl.arange(0, CHUNK), tl.max(tl.where(x == x, x, INF), 1))
        tl.store(minima + at, tl.min(tl.where(x > -INF, x, INF)))


@triton.jit
def _mass(x, peak, temperature):
    return tl.exp((x - peak) / temperature)


@triton.jit
def _measure(
    logits, maxima, listed, threshold, peak, temperature, min_p, BY_MASS: tl.constexpr, VOCABULARY: tl.constexpr
):
    """The number or mass of the tokens from `threshold` up that pass min-p, and the logits on either side of it."""
    live = maxima >= threshold
    live_count = tl.sum(live.to(tl.int32), 0)
    tl.store(listed + tl.cumsum(live.to(tl.int32), 0) - 1, tl.arange(0, maxima.shape[0]), live)
    tl.debug_barrier()
    STEP: tl.constexpr = min(2 * CHUNK, maxima.shape[0])
    amount = tl.zeros((STEP, GROUP), tl.float32)
    above, below = tl.full((STEP, GROUP), INF, tl.float32), tl.full((STEP, GROUP), -INF, tl.float32)
    for start in range(0, live_count, STEP):
        index = start + tl.arange(0, STEP)
        _, x = _groups(
            logits, tl.load(listed + index, index < live_count, 0), (index < live_count)[:, None], VOCABULARY
        )
        kept, mass = x >= threshold, _mass(x, peak, temperature)
        amount += tl.where(kept & (mass >= min_p), mass if BY_MASS else 1.0, 0.0)
        above, below = tl.minimum(above, tl.where(kept, x, INF)), tl.maximum(below, tl.where(kept, -INF, x))
    tl.debug_barrier()
    highest_dropped = tl.maximum(tl.max(below), tl.max(tl.where(live, -INF, maxima), 0))
    return tl.sum(tl.sum(amount, 1), 0), tl.min(above), highest_dropped


@triton.jit
def _raise_floor(
    logits, maxima, listed, low, wanted, peak, temperature, min_p, BY_MASS: tl.constexpr, VOCABULARY: tl.constexpr
):
    """The highest logit from `low` up that keeps the `wanted` number or mass; else `low`."""
    high = peak
    while low < high:
        middle = low * 0.5 + high * 0.5
        threshold = tl.where((middle > low) & (middle <= high), middle, high)
        amount, above, below = _measure(
            logits, maxima, listed, threshold, peak, temperature, min_p, BY_MASS, VOCABULARY
        )
        low, high = tl.where(amount >= wanted, above, low), tl.where(amount >= wanted, high, below)
    return low


@triton.jit
def _cut(
    logits,
    rows_at,
    all_maxima,
    minima,
    temperatures,
    top_ks,
    top_ps,
    min_ps,
    bounds,
    lists,
    VOCABULARY: tl.constexpr,
    CHUNKS: tl.constexpr,
    SPAN: tl.constexpr,
):
    """Each sampled row's peak, and the floor that top-k and top-p set."""
    row = tl.program_id(0)
    temperature = tl.load(temperatures + row)
    if (row < tl.load(rows_at)) & (temperature > 0):
        top_k, top_p, min_p = tl.load(top_ks + row), tl.load(top_ps + row), tl.load(min_ps + row)
        maxima, listed = _row(all_maxima, -INF, CHUNKS * CHUNK, SPAN * CHUNK), lists + row * CHUNKS * CHUNK
        peak, floor = tl.max(maxima, 0), tl.min(_row(minima, INF, CHUNKS, SPAN), 0)
        valid = tl.abs(peak) < INF
        if valid & (top_k > 0):
            wanted = top_k.to(tl.float32)
            floor = _raise_floor(logits, maxima, listed, floor, wanted, peak, temperature, min_p, False, VOCABULARY)
        if valid & (top_p < 1):
            mass, _, _ = _measure(logits, maxima, listed, floor, peak, temperature, min_p, True, VOCABULARY)
            floor = _raise_floor(
                logits, maxima, listed, floor, top_p * mass, peak, temperature, min_p, True, VOCABULARY
            )
        tl.store(bounds + row * 2, peak)
        tl.store(bounds + row * 2 + 1, floor)


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


@triton.jit
def _gumbel(ids, a, b):
    """The noise of `noise.py`."""
    bits = _mix(_mix(ids.to(tl.uint32) + a) ^ b)
    v = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    rest = 1 - v  # rounded, which the quotient below makes up for
    return -tl.log(tl.where(rest == 1, v, -tl.log(rest) * (v / (1 - rest))))


@triton.jit
def _draw(
    logits,
    rows_at,
    bounds,
    temperatures,
    min_ps,
    keys,
    best_scores,
    best_tokens,
    lowest_kept,
    VOCABULARY: tl.constexpr,
    CHUNKS: tl.constexpr,
    SPAN: tl.constexpr,
):
    row = tl.program_id(0)
    temperature = tl.load(temperatures + row)
    if (row < tl.load(rows_at)) & (temperature > 0):
        ids, x = _chunk(logits, VOCABULARY)
        peak = tl.load(bounds + row * 2)
        kept = (x >= tl.load(bounds + row * 2 + 1)) & (_mass(x, peak, temperature) >= tl.load(min_ps + row))
        noise = _gumbel(ids, tl.load(keys + row * 2), tl.load(keys + row * 2 + 1))
        scores = tl.where(kept, (x - peak) / temperature + noise, -INF)
        best, at = tl.max(scores), row * CHUNKS + tl.program_id(1)
        tl.store(best_scores + at, best)
        tl.store(best_tokens + at, tl.min(tl.where(scores == best, ids, VOCABULARY)))
        tl.store(lowest_kept + at, tl.min(tl.where(kept, x, INF)))


@triton.jit
def _choose(
    logits,
    rows_at,
    all_maxima,
    temperatures,
    best_scores,
    best_tokens,
    lowest_kept,
    tokens,
    floors,
    VOCABULARY: tl.constexpr,
    CHUNKS: tl.constexpr,
    SPAN: tl.constexpr,
):
    row = tl.program_id(0)
    temperature = tl.load(temperatures + row)
    if row < tl.load(rows_at):
        maxima = _row(all_maxima, -INF, CHUNKS * CHUNK, SPAN * CHUNK)
        peak = tl.max(maxima, 0)
        valid = tl.abs(peak) < INF
        if valid & (temperature > 0):
            scores = _row(best_scores, -INF, CHUNKS, SPAN)
            token = tl.min(
                tl.where(scores == tl.max(scores, 0), _row(best_tokens, VOCABULARY, CHUNKS, SPAN), VOCABULARY), 0
            )
            tl.store(tokens + row, token)
            tl.store(floors + row, tl.min(_row(lowest_kept, INF, CHUNKS, SPAN), 0))
        else:
            group = tl.min(tl.where(maxima == peak, tl.arange(0, SPAN * CHUNK), SPAN * CHUNK), 0)
            ids, x = _groups(logits, group + tl.arange(0, 1), True, VOCABULARY)
            tl.store(tokens + row, tl.where(valid, tl.min(tl.where(x == peak, ids, VOCABULARY)), -1))
            tl.store(floors + row, -INF)
