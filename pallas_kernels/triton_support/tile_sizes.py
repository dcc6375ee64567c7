"""Tile sizes: measured ones from `tuned/<device kind>.json`, and defaults that are safe on any device.

`python -m benchmarks.gpu.tune` writes those files, and keeps only tiles that give the same bits as the default ones.
The defaults use one matrix instruction and one layout of sums at every row count.
"""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from pallas_kernels.triton_support.target import Target

FOLDER = Path(__file__).with_name("tuned")


class MatmulTiles(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    transposed: bool = False  # compute the transpose, so that few rows still fill the matrix instruction
    persistent: bool = False  # one program per processor, its tiles in one pipeline
    copy_engine: bool = True


class AttentionTiles(NamedTuple):
    rows: int  # query tokens times the heads of a group
    warps: int
    stages: int
    programs: int = 4  # per processor, at most
    copy_engine: bool = True


class AttentionSizes(NamedTuple):
    keys: int  # per block; this and `split` define the order of sums
    split: int
    narrow: AttentionTiles
    wide: AttentionTiles


def path_for(device_kind: str) -> Path:
    return FOLDER / f"{re.sub('[^a-z0-9]+', '-', device_kind.lower())}.json"


def read(device_kind: str) -> dict[str, Any]:
    path = path_for(device_kind)
    return json.loads(path.read_text()) if path.exists() else {}


def matmul_key(outputs: int, inputs: int) -> str:
    return f"{outputs}x{inputs}"


def matmul_tiles(target: Target, tokens: int, outputs: int, inputs: int, itemsize: int) -> MatmulTiles:
    if itemsize == 4:
        return MatmulTiles(16 if tokens <= 64 else 64, 32 if tokens <= 64 else 64, 32, 4, 3, copy_engine=False)
    if measured := target.tuned.get("matmul", {}).get(matmul_key(outputs, inputs)):
        counts = sorted(map(int, measured))
        return MatmulTiles(*measured[str(next((count for count in counts if count >= tokens), counts[-1]))])
    roomy = _roomy(target)
    for tiles in (
        MatmulTiles(128, 256, 64, 8, 3, persistent=True),
        MatmulTiles(128, 128, 64, 8, 4 if roomy else 3),
        MatmulTiles(64, 128, 64, 4, 4),
        MatmulTiles(64, 64, 64, 4, 8 if roomy else 4),
    )[0 if roomy else 1 :]:
        count = -(-tokens // tiles.rows) * -(-outputs // tiles.columns)
        if tiles.rows <= max(tokens, 64) and count >= 0.7 * target.processors:
            return tiles
    return MatmulTiles(64, 32, 128, 4, 6 if roomy else 3)


def xla_is_faster(target: Target, tokens: int, outputs: int, inputs: int) -> bool:
    """Whether XLA's own matmul was measured to be faster here, the slicing of the stack included."""
    return tokens in target.tuned.get("xla_is_faster", {}).get(matmul_key(outputs, inputs), ())


def attention_sizes(target: Target, head_dim: int, itemsize: int) -> AttentionSizes:
    if measured := target.tuned.get("attention", {}).get(str(head_dim)):
        narrow, wide = AttentionTiles(*measured["narrow"]), AttentionTiles(*measured["wide"])
        sizes = AttentionSizes(measured["keys"], measured["split"], narrow, wide)
    else:
        tiles = AttentionTiles(64, 4, 3 if _roomy(target) else 2)
        sizes = AttentionSizes(64 if head_dim <= 128 else 32, 512, tiles, tiles)
    if itemsize == 2:
        return sizes
    # A plan is made without knowing the dtype, so float32 keeps the split and the rows.
    narrow, wide = (AttentionTiles(tiles.rows, 8, 1, copy_engine=False) for tiles in (sizes.narrow, sizes.wide))
    return AttentionSizes(16, sizes.split, narrow, wide)


def _roomy(target: Target) -> bool:
    """Whether a program may use 227 KB of shared memory. Otherwise the defaults stay under 99 KB."""
    return target.capability in (90, 100, 103)
