"""Tile sizes of the Triton grouped matmul. They change its speed, never its bits."""

from typing import NamedTuple

from pallas_kernels.triton_support.target import Target
from pallas_kernels.triton_support.tile_sizes import at_least


class Tiles(NamedTuple):
    rows: int
    columns: int  # of the weights' outputs; in the first product, half are the gate's
    depth: int
    warps: int
    stages: int
    transposed: bool = False  # compute the transpose, so that few rows still fill the matrix instruction
    copy_engine: bool = True
    band: int = 16  # row tiles that run together, to share weights in the L2 cache


FLOAT32 = Tiles(32, 64, 32, 4, 3, copy_engine=False)
# Hopper's defaults: the most assignments per expert that a row serves, then the tiles of the two products.
HOPPER = (
    (1, Tiles(16, 32, 256, 2, 4), Tiles(16, 64, 128, 4, 5, transposed=True)),
    (8, Tiles(16, 128, 128, 4, 4, transposed=True), Tiles(16, 128, 128, 4, 4, transposed=True)),
    (64, Tiles(64, 128, 64, 4, 4), Tiles(64, 128, 64, 4, 4)),
    (None, Tiles(128, 256, 64, 8, 4), Tiles(128, 256, 64, 8, 4)),
)
SMALL = Tiles(64, 64, 64, 4, 4, copy_engine=False)  # for GPUs with 99 KB of shared memory per program


def experts_key(experts: int, hidden: int, intermediate: int) -> str:
    return f"{experts}x{hidden}x{intermediate}"


def choose_tiles(target: Target, assignments: int, down_shape: tuple[int, ...], itemsize: int) -> tuple[Tiles, Tiles]:
    """Those in the device's tuned file, or the defaults."""
    if itemsize > 2:
        return FLOAT32, FLOAT32
    if measured := at_least(target.tuned.get("experts", {}).get(experts_key(*down_shape[1:]), {}), assignments):
        return Tiles(*measured[0]), Tiles(*measured[1])
    if target.capability != 90:
        return SMALL, SMALL
    return next((first, second) for most, first, second in HOPPER if not most or assignments <= most * down_shape[1])
