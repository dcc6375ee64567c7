"""Reads image files as people save them, and cuts them into the tiles that an Idefics3 model sees."""

import contextlib
import io
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxserve.media.extras import require
from jaxserve.protocol import InvalidRequest
from jaxserve.protocol.images import Image

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
MAX_PIXELS = 64_000_000  # a phone's largest photo has 50 million
ORIENTATION = 0x0112
TURNED = (5, 6, 7, 8)  # orientations that swap the sides
PLACE, EDGE, WHOLE = "<image>", "<fake_token_around_image>", "<global-img>"


@contextlib.contextmanager
def _opened(data: bytes, page: int = 0) -> Iterator[Any]:
    """Only its header has been read."""
    pillow = require("PIL.Image", "images", "reading images")
    too_large = f"an image may have at most {MAX_PIXELS:,} pixels; scale it down"
    try:
        with warnings.catch_warnings(action="ignore"), pillow.open(io.BytesIO(data), formats=FORMATS) as image:
            if page:
                image.seek(page)
            if image.width * image.height > MAX_PIXELS:
                raise InvalidRequest(f"the image is {image.width} by {image.height}, and {too_large}")
            yield image
    except (InvalidRequest, MemoryError):
        raise
    except pillow.DecompressionBombError:
        raise InvalidRequest(too_large) from None
    except pillow.UnidentifiedImageError:
        raise InvalidRequest(f"the image is damaged, or is none of {', '.join(FORMATS)}") from None
    except Exception as error:  # each format's decoder has errors of its own
        raise InvalidRequest(f"the image is damaged: {error!s:.200}") from None


def size_of(data: bytes) -> tuple[int, int]:
    """Width and height, once it is upright."""
    with _opened(data) as image:
        return image.size[::-1] if _orientation(image) in TURNED else image.size


def pages(data: bytes) -> int:
    """A scanner's TIFF can have several. Other formats' frames are an animation."""
    with _opened(data) as image:
        return image.n_frames if image.format == "TIFF" else 1


def upright(data: bytes, page: int = 0) -> Any:
    """In RGB. What is transparent is white."""
    from PIL import Image as Pillow

    with _opened(data, page) as image:
        how = Pillow.Transpose
        turns = [how.FLIP_LEFT_RIGHT, how.ROTATE_180, how.FLIP_TOP_BOTTOM, how.TRANSPOSE, how.ROTATE_270]
        turn = dict(enumerate([*turns, how.TRANSVERSE, how.ROTATE_90], 2)).get(_orientation(image))
        if image.mode.startswith("I;16"):  # converting would clip it to white
            image = Pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            layer, image = image.convert("RGBA"), Pillow.new("RGB", image.size, "white")
            image.paste(layer, mask=layer)
        image = image.convert("RGB")
        return image if turn is None else image.transpose(turn)


def _orientation(image: Any) -> int:
    """From the header alone: asking a PNG for all its EXIF would decode it. Pillow turns a TIFF itself."""
    from PIL import Image as Pillow

    with contextlib.suppress(Exception):  # a damaged note is no reason to refuse the picture
        (exif := Pillow.Exif()).load(image.info["exif"])
        return int(exif[ORIENTATION])
    return 1


@dataclass(frozen=True)
class Tiling:
    side: int  # of a tile, in pixels
    longest: int  # an image is scaled until its longer edge has so many; 0 leaves it
    split: bool
    resample: int  # Pillow's number for the filter
    tokens: int  # per tile

    def prompt(self, image: Image) -> str:
        """What stands for it among a chat's text."""
        columns, rows = self._grid(self._scaled(size_of(image.data)), image)
        places, lines = PLACE * self.tokens, []
        for row in range(1, rows + 1) if rows * columns > 1 else ():
            lines.append("".join(f"{EDGE}<row_{row}_col_{column}>{places}" for column in range(1, columns + 1)) + "\n")
        return "".join(lines) + "\n" * bool(lines) + f"{EDGE}{WHOLE}{places}{EDGE}"

    def count(self, image: Image) -> int:
        """Of its tiles."""
        parts = math.prod(self._grid(self._scaled(size_of(image.data)), image))
        return parts + (parts > 1)

    def tiles(self, image: Image) -> list[np.ndarray]:
        """uint8 `[side, side, 3]`: its parts row by row, and then the whole."""
        picture, side = upright(image.data), self.side
        picture = picture.resize(self._scaled(picture.size), self.resample)
        columns, rows = self._grid(picture.size, image)
        picture = picture.resize((columns * side, rows * side), self.resample)
        parts = np.asarray(picture).reshape(rows, side, columns, side, 3).swapaxes(1, 2).reshape(-1, side, side, 3)
        return [*parts, np.asarray(picture.resize((side, side), self.resample))] if len(parts) > 1 else [*parts]

    def _scaled(self, size: tuple[int, int]) -> tuple[int, int]:
        if not self.longest:
            return size
        short = _shorter(size, self.longest)
        short = max(short + short % 2, 1)
        return (self.longest, short) if size[0] >= size[1] else (short, self.longest)

    def _grid(self, size: tuple[int, int], image: Image) -> tuple[int, int]:
        """Columns and rows."""
        if image.low_detail or not self.split:
            return 1, 1
        many = -(-max(size) // self.side)
        few = max(-(-_shorter(size, many * self.side) // self.side), 1)
        return (many, few) if size[0] >= size[1] else (few, many)


def _shorter(size: tuple[int, int], longer: int) -> int:
    """The shorter edge in proportion, rounded as transformers rounds it."""
    ratio = size[0] / size[1]
    return int(longer / ratio if size[0] >= size[1] else longer * ratio)
