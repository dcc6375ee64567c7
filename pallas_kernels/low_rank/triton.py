"""Low-rank terms in Triton: two grouped matmuls over the tiles of `group_tokens`.

The first has a program per tile, part and split of the inputs, since one tile alone would leave the GPU idle. The
second has one per tile and block of columns. It adds up the splits, multiplies, adds `y` and activates.

Order of sums: splits have one size and are added in turn, and every tile has one shape, whatever the step.
"""

# Triton gives a meaning to the annotations of a kernel, so its tensors have none.
# ruff: noqa: ANN001, ANN202

import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from pallas_kernels.activation.triton import activate
from pallas_kernels.low_rank.reference import ROW_TILE, Bank, Groups, check_low_rank
from pallas_kernels.triton_support.target import Target, Write, check_float, scalar

SPLIT, DEPTH = 1024, 64  # inputs of a program, and of one turn of its loop
COLUMNS, RANKS = 128, 16


def add_low_rank(
    target: Target,
    y: Array,
    x: Array,
    bank: Bank,
    layer: Array | int,
    groups: Groups,
    rows: Array | int,
    *,
    widths: tuple[int, ...],
    activation: str = "",
) -> Array:
    """See `reference.add_low_rank`."""
    check_low_rank(y, x, bank, widths, activation)
    check_float("x", x.dtype)
    (_, adapters, parts, rank, inputs), runs = bank.down.shape, groups.runs
    tiles, splits, (first, second, third) = len(runs.experts), triton.cdiv(inputs, SPLIT), (*widths, 0, 0)[:3]
    plan = (bank.ranks, scalar(layer), runs.sources, runs.experts, runs.real)
    sizes = {"ADAPTERS": adapters, "PARTS": parts, "RANK": rank, "SPLITS": splits, "ROWS": ROW_TILE, "RANKS": RANKS}
    (low,) = target.launch(
        _shrink,
        x,
        bank.down,
        *plan,
        Write((tiles, parts, splits, ROW_TILE, rank), jnp.float32),
        grid=(tiles, splits, parts * triton.cdiv(rank, RANKS)),
        INPUTS=inputs,
        SPLIT=SPLIT,
        DEPTH=DEPTH,
        **sizes,
    )
    written = widths[:1] if activation else widths
    return target.launch(
        _expand,
        y,
        low,
        bank.up,
        runs.places,
        *plan,
        Write((len(x), sum(written)), x.dtype),
        grid=(tiles, sum(triton.cdiv(width, COLUMNS) for width in written)),
        FIRST=first,
        SECOND=second,
        THIRD=third,
        COLUMNS=COLUMNS,
        ACTIVATION=activation,
        **sizes,
    )[0]


@triton.jit
def _shrink(
    x,
    down,
    ranks,
    layer,
    sources,
    owners,
    real,
    low,
    INPUTS: tl.constexpr,
    SPLIT: tl.constexpr,
    DEPTH: tl.constexpr,
    ADAPTERS: tl.constexpr,
    PARTS: tl.constexpr,
    RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
):
    tile, split, part, first = (
        tl.program_id(0),
        tl.program_id(1),
        tl.program_id(2) % PARTS,
        tl.program_id(2) // PARTS * RANKS,
    )
    adapter = tl.load(owners + tile)
    matrix = (tl.load(layer) * ADAPTERS + adapter) * PARTS + part
    rank = tl.load(ranks + matrix, (tile < tl.load(real)) & (adapter < ADAPTERS), 0)
    if first >= rank:
        return
    row, own = tl.arange(0, ROWS), first + tl.arange(0, RANKS)
    x_rows = x + tl.load(sources + tile * ROWS + row).to(tl.int64)[:, None] * INPUTS
    down_rows = down + (matrix.to(tl.int64) * RANK + own)[:, None] * INPUTS
    total = tl.zeros((ROWS, RANKS), tl.float32)
    for at in range(split * SPLIT, tl.minimum((split + 1) * SPLIT, INPUTS), DEPTH):
        depth = at + tl.arange(0, DEPTH)[None, :]
        a = tl.load(x_rows + depth, depth < INPUTS, 0)
        b = tl.load(down_rows + depth, (depth < INPUTS) & (own < rank)[:, None], 0)
        total = tl.dot(a, b.to(a.dtype).T, total, input_precision="ieee")
    place = ((tile.to(tl.int64) * PARTS + part) * SPLITS + split) * ROWS + row[:, None]
    tl.store(low + place * RANK + own[None, :], total, (own < rank)[None, :])


@triton.jit
def _term(
    low,
    up,
    rank,
    inside,
    dtype: tl.constexpr,
    OUTPUTS: tl.constexpr,
    RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
):
    """`low` points at a tile's part, and `up` at a row of columns."""
    total = tl.zeros((ROWS, inside.shape[1]), tl.float32)
    for first in range(0, rank, RANKS):
        own = first + tl.arange(0, RANKS)
        summed = tl.zeros((ROWS, RANKS), tl.float32)
        for split in range(SPLITS):
            place = split * ROWS + tl.arange(0, ROWS)[:, None]
            summed += tl.load(low + place * RANK + own[None, :], (own < rank)[None, :], 0)
        b = tl.load(up + own[:, None] * OUTPUTS, (own < rank)[:, None] & inside, 0)
        total = tl.dot(summed.to(dtype), b.to(dtype), total, input_precision="ieee")
    return total


@triton.jit
def _expand(
    y,
    low,
    up,
    places,
    ranks,
    layer,
    sources,
    owners,
    real,
    out,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
    COLUMNS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ADAPTERS: tl.constexpr,
    PARTS: tl.constexpr,
    RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
):
    OUTPUTS: tl.constexpr = FIRST + SECOND + THIRD
    WIDTH: tl.constexpr = OUTPUTS if ACTIVATION == "" else FIRST
    ONE: tl.constexpr = (FIRST + COLUMNS - 1) // COLUMNS  # blocks of columns, in one part and in two
    TWO: tl.constexpr = ONE + (SECOND + COLUMNS - 1) // COLUMNS
    PART: tl.constexpr = SPLITS * ROWS * RANK
    tile, block = tl.program_id(0), tl.program_id(1)
    if tile >= tl.load(real):
        return
    part = (block >= ONE).to(tl.int32) + (block >= TWO).to(tl.int32)
    start = tl.where(part == 0, 0, tl.where(part == 1, FIRST - ONE * COLUMNS, FIRST + SECOND - TWO * COLUMNS))
    column = start + block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = column < tl.where(part == 0, FIRST, tl.where(part == 1, FIRST + SECOND, OUTPUTS))
    row = tile * ROWS + tl.arange(0, ROWS)[:, None]
    token, adapter = tl.load(sources + row).to(tl.int64), tl.load(owners + tile)
    kept = (tl.load(places + token) == row) & inside
    matrix = tl.load(layer) * ADAPTERS + adapter
    own_low = low + (tile.to(tl.int64) * PARTS + part) * PART
    own_up = up + matrix.to(tl.int64) * RANK * OUTPUTS + column
    own_y, own_rank = y + token * OUTPUTS + column, ranks + matrix * PARTS + part
    dtype: tl.constexpr = out.dtype.element_ty

    rank = tl.load(own_rank, adapter < ADAPTERS, 0)
    total = tl.load(own_y, kept, 0) + _term(own_low, own_up, rank, inside, dtype, OUTPUTS, RANK, SPLITS, ROWS, RANKS)
    if ACTIVATION != "":
        rank = tl.load(own_rank + 1, adapter < ADAPTERS, 0)
        term = _term(own_low + PART, own_up + FIRST, rank, inside, dtype, OUTPUTS, RANK, SPLITS, ROWS, RANKS)
        total = activate(tl.interleave(total, tl.load(own_y + FIRST, kept, 0) + term), ACTIVATION)
    tl.store(out + token * WIDTH + column, total.to(dtype), kept)
