"""Tile sizes of the Triton grouped matmul. They change its speed, never its bits."""

from typing import NamedTuple

from pallas_kernels.triton_support.target import Target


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
# The most assignments per expert that a row serves, then the tiles of the two products.
H100 = (
    (8, Tiles(16, 64, 128, 4, 5, transposed=True), Tiles(16, 64, 128, 4, 5, transposed=True)),
    (48, Tiles(64, 128, 64, 4, 4), Tiles(64, 128, 64, 4, 4)),
    (None, Tiles(128, 256, 64, 8, 4), Tiles(128, 256, 64, 8, 4)),
)
SMALL = Tiles(64, 64, 64, 4, 4, copy_engine=False)  # for GPUs with 99 KB of shared memory per program


def choose_tiles(target: Target, assignments: int, experts: int, itemsize: int) -> tuple[Tiles, Tiles]:
    if itemsize > 2:
        return FLOAT32, FLOAT32
    if target.capability != 90:
        return SMALL, SMALL
    return next((first, second) for most, first, second in H100 if most is None or assignments <= most * experts)
