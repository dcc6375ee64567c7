"""Decodes images and cuts them into tiles in confined processes, which run this module."""

import contextlib
import json
import queue
import weakref
from dataclasses import astuple

import numpy as np

from jaxserve.media import confined
from jaxserve.media.pictures import Tiling
from jaxserve.protocol.images import Image

READ_SECONDS = 30.0


class Cutter:
    """For any thread. A worker starts when it is first needed."""

    def __init__(self, tiling: Tiling, at_once: int) -> None:
        command = confined.python(__name__, json.dumps(astuple(tiling)), READ_SECONDS)
        self._side, closing = tiling.side, contextlib.ExitStack()
        self._idle: queue.LifoQueue[confined.Resident] = queue.LifoQueue()
        for _ in range(at_once):
            self._idle.put(closing.enter_context(contextlib.closing(confined.Resident(command))))
        self.close = weakref.finalize(self, closing.close)

    def tiles(self, image: Image) -> np.ndarray:
        """As `Tiling.tiles` gives them."""
        worker = self._idle.get()
        try:
            pixels = worker.ask(bytes([image.low_detail]) + image.data, "the image")
        finally:
            self._idle.put(worker)
        return np.frombuffer(pixels, np.uint8).reshape(-1, self._side, self._side, 3)


def main(settings: str, seconds: str) -> None:
    tiling = Tiling(*json.loads(settings))

    def cut(data: bytes) -> bytes:
        return np.stack(tiling.tiles(Image(data[1:], bool(data[0])))).tobytes()

    confined.answer(cut, "the image", float(seconds))


if __name__ == "__main__":
    confined.work(main)
