"""The tile sizes that `tune` tries. Those that do not fit a device fail there and are left out."""

from pallas_kernels.moe.tiles import Tiles
from pallas_kernels.triton_support.tile_sizes import AttentionTiles, MatmulTiles

ROW_COUNTS = (16, 32, 64, 128, 256, 512, 1024, 2048, 8192)
MATMUL = (
    MatmulTiles(16, 16, 256, 2, 6),
    MatmulTiles(16, 32, 256, 2, 4),
    MatmulTiles(16, 32, 256, 2, 8),
    MatmulTiles(16, 32, 256, 4, 5, copy_engine=False),
    MatmulTiles(16, 64, 128, 4, 5, transposed=True, copy_engine=False),
    MatmulTiles(16, 64, 128, 4, 5, transposed=True),
    MatmulTiles(16, 64, 256, 4, 5, transposed=True),
    MatmulTiles(16, 128, 128, 4, 6, transposed=True),
    MatmulTiles(32, 32, 256, 4, 6),
    MatmulTiles(32, 64, 128, 4, 4, transposed=True),
    MatmulTiles(32, 64, 256, 4, 4, transposed=True),
    MatmulTiles(64, 32, 128, 4, 8),
    MatmulTiles(64, 64, 128, 4, 6),
    MatmulTiles(64, 128, 64, 4, 4),
    MatmulTiles(64, 128, 128, 4, 4),
    MatmulTiles(128, 64, 128, 8, 4),
    MatmulTiles(128, 128, 64, 4, 3),
    MatmulTiles(128, 128, 64, 8, 6),
    MatmulTiles(128, 128, 64, 4, 5, persistent=True),
    MatmulTiles(128, 256, 64, 8, 4),
    MatmulTiles(128, 256, 64, 8, 3, persistent=True),
    MatmulTiles(128, 256, 64, 8, 4, persistent=True),
)
DECODE = (  # for `tune_decode`. The first leaves room for a neighbour on its processor.
    MatmulTiles(16, 32, 256, 2, 4),
    MatmulTiles(16, 16, 256, 2, 4),
    MatmulTiles(16, 32, 128, 2, 5),
    MatmulTiles(16, 32, 256, 2, 8),
    MatmulTiles(16, 32, 256, 4, 5, copy_engine=False),
    MatmulTiles(16, 64, 128, 4, 3, transposed=True),
    MatmulTiles(16, 64, 128, 4, 5, transposed=True),
    MatmulTiles(16, 64, 256, 4, 5, transposed=True),
)
PREFETCHES = (0, 256, 512, 1024, 2048)
EXPERT_TOKENS = (16, 64, 256, 512, 1024, 2048, 8192)
EXPERTS = (  # for the two products
    (Tiles(16, 32, 256, 2, 4), Tiles(16, 128, 128, 4, 4, transposed=True)),
    (Tiles(16, 64, 128, 4, 5, transposed=True),) * 2,
    (Tiles(16, 128, 128, 4, 4, transposed=True),) * 2,
    (Tiles(32, 128, 64, 4, 5, transposed=True),) * 2,
    (Tiles(64, 128, 64, 4, 4),) * 2,
    (Tiles(64, 256, 64, 8, 4),) * 2,
    (Tiles(128, 128, 64, 4, 3),) * 2,
    (Tiles(128, 256, 64, 8, 4),) * 2,
)
ORDERS = ((64, 256), (64, 512))  # keys per block and per split
ATTENTION = {
    "narrow": (AttentionTiles(64, 4, 3, 2), AttentionTiles(64, 4, 3, 32), AttentionTiles(64, 4, 2, 32)),
    "wide": (AttentionTiles(64, 4, 3, 32), AttentionTiles(128, 8, 3, 32)),
}


def suits_experts(tiles: Tiles, rows_per_expert: float) -> bool:
    return (tiles.rows == 16 or tiles.rows <= 4 * rows_per_expert) and (
        tiles.rows == 128 or tiles.rows >= rows_per_expert
    )


def suits(tiles: MatmulTiles, tokens: int, outputs: int) -> bool:
    """Whether a candidate stands a chance: it has no padding, and makes neither too few tiles nor too many."""
    down = -(-tokens // tiles.rows)
    count = down * -(-outputs // tiles.columns)
    if tiles.rows > tokens or (count > 1000 and tokens > 512 and tiles.columns < 256):
        return False
    if tiles.rows < 64:
        return down == 1 or (down == 2 and count <= 264)
    if tiles.rows * tiles.columns < 128 * 128:
        return down == 1 or count <= 400
    return count >= min(64, outputs // 64)
