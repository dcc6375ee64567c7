"""Turns a request's images into the embeddings that stand in for their tokens.

A tile goes through the tower alone, so its bits depend on nothing else.
"""

import asyncio
import hashlib
import json
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxserve.media.extras import require
from jaxserve.media.picture_worker import Cutter
from jaxserve.media.pictures import Tiling
from jaxserve.models.checkpoint import Checkpoint
from jaxserve.models.config import Fields, read_json
from jaxserve.models.towers import Flattened
from jaxserve.models.vision import VisionConfig, VisionModel
from jaxserve.protocol import ConfigError, InvalidRequest, Request, Unavailable
from jaxserve.protocol.images import Image
from jaxserve.protocol.step import Supplied
from jaxserve.runner.standalone import Standalone

PREPROCESSOR, PROCESSOR = "preprocessor_config.json", "processor_config.json"
KEPT_BYTES = 2**28  # of embeddings, so that a conversation's images are looked at once
AT_ONCE = 2  # images that are decoded, or wait for the tower as tiles


@dataclass(frozen=True)
class Vision:
    """As a model's files describe it."""

    model: VisionConfig
    tiling: Tiling
    token_id: int
    scale: float
    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    @property
    def identity(self) -> str:
        """Decoders and filters can differ between Pillow's releases."""
        return json.dumps([asdict(self), require("PIL", "images", "a model that sees images").__version__])

    @classmethod
    def read(cls, folder: Path, settings: dict[str, Any], width: int) -> "Vision":
        model = VisionConfig.read(Fields(settings), width)
        nested = read_json(folder / PROCESSOR).get("image_processor") if (folder / PROCESSOR).exists() else None
        own = Fields(nested if isinstance(nested, dict) else read_json(folder / PREPROCESSOR), file=PREPROCESSOR)
        own.section("max_image_size").choice("longest_edge", model.side, (model.side,))
        if not own.flag("do_resize", True):
            raise ConfigError(f"{PREPROCESSOR}: do_resize must be true, or an image could have any number of tiles")
        longest = own.section("size").size("longest_edge", 4 * model.side, high=min(6 * model.side, 4096))
        tiling = Tiling(
            model.side, longest, own.flag("do_image_splitting", True), own.size("resample", 1, 0, 5), model.tokens
        )

        def channels(name: str, neutral: float) -> tuple[float, ...]:
            def valid(v: Any) -> bool:
                return isinstance(v, list) and len(v) == 3 and all(type(x) in (int, float) for x in v)

            given = own.get(name, [0.5] * 3, valid, "three numbers")
            return tuple(given) if own.flag("do_normalize", True) else (neutral,) * 3

        scale = own.number("rescale_factor", 1 / 255) if own.flag("do_rescale", True) else 1.0
        token_id = Fields(settings).size("image_token_id", 128257, low=0)
        return cls(model, tiling, token_id, scale, channels("image_mean", 0.0), channels("image_std", 1.0))


class Sight:
    """For any event loop."""

    def __init__(self, vision: Vision, checkpoint: Checkpoint | None, dtype: np.dtype, kernels: str) -> None:
        self._vision, side = vision, vision.tiling.side
        see = (lambda model, run, pixels: model(run, pixels)), (np.zeros((side, side, 3), np.float32),)
        weights = checkpoint and Flattened(checkpoint)
        self._tower = Standalone(VisionModel(vision.model), weights, dtype, kernels, see=see)
        self._threads = ThreadPoolExecutor(AT_ONCE, "jaxserve-sight")
        self._cutter = Cutter(vision.tiling, AT_ONCE)
        self._kept: OrderedDict[bytes, np.ndarray] = OrderedDict()
        self._closed = False

    async def supply(self, request: Request) -> tuple[Supplied, ...]:
        vision, found = self._vision, []
        places = np.flatnonzero(np.array(request.prompt_token_ids) == vision.token_id)
        described = await asyncio.to_thread(lambda: [(_name(i), vision.tiling.count(i)) for i in request.images])
        if (needed := sum(tiles for _, tiles in described) * vision.tiling.tokens) != len(places):
            raise InvalidRequest(
                f"the images need {needed} image tokens, and the prompt has {len(places)}; do not truncate the prompt"
            )
        for image, (name, tiles) in zip(request.images, described, strict=True):
            own, places = np.split(places, [tiles * vision.tiling.tokens])
            found.append(Supplied(own, await self._rows(image, name), name))
        return tuple(found)

    def close(self) -> None:
        self._closed = True
        self._threads.shutdown()
        self._cutter.close()
        self._tower.close()

    async def _rows(self, image: Image, name: bytes) -> np.ndarray:
        if (rows := self._kept.pop(name, None)) is None:
            wanted = [True]
            try:
                self._check_open()
                rows = await asyncio.wrap_future(self._threads.submit(self._look, image, name, wanted))
            finally:
                wanted.clear()
        self._kept[name] = rows
        while len(self._kept) > 1 and sum(each.nbytes for each in list(self._kept.values())) > KEPT_BYTES:
            self._kept.popitem(last=False)
        return rows

    def _look(self, image: Image, name: bytes, wanted: list[bool]) -> np.ndarray:
        """It stops between tiles if its caller has left."""
        if (kept := self._kept.get(name)) is not None:  # another request had it first
            return kept
        vision, rows = self._vision, []
        mean, deviation = np.array(vision.mean, np.float32), np.array(vision.deviation, np.float32)
        for tile in self._cutter.tiles(image):
            self._check_open(bool(wanted))
            rows.append(np.asarray(self._tower("see", ((tile * vision.scale).astype(np.float32) - mean) / deviation)))
        return np.concatenate(rows)

    def _check_open(self, wanted: bool = True) -> None:
        if self._closed or not wanted:
            raise Unavailable("the engine was closed; create a new one to go on")


def _name(image: Image) -> bytes:
    return hashlib.sha256(bytes([image.low_detail]) + image.data).digest()
