"""Named tensors that can be read in parts, and those of a Hugging Face folder of safetensors files."""

import hashlib
import json
import math
import re
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxserve.models.config import read_json
from jaxserve.models.storage import Stored
from jaxserve.protocol import ConfigError
from pallas_kernels.quantized.form import Quantized, Scheme

INDEX = "model.safetensors.index.json"
WEIGHT_FILES = ("model*.safetensors", INDEX)
# Its place beside a vision tower.
TEXT_MODEL = re.compile(r"^(model\.)?(language|text)_model\.(model\.)?(?=embed_tokens|layers|norm)")
SLAB_BYTES = 2**25
DTYPES: dict[str, np.dtype] = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
TYPE_NAMES = {dtype.name: name for name, dtype in DTYPES.items()}


class Entry(NamedTuple):
    shape: tuple[int, ...]
    type: str  # as safetensors spells it
    home: Path | str  # for messages


class Checkpoint(ABC):
    """Tensors under the names, and in the shapes, that Hugging Face's checkpoints of their family have."""

    def __init__(self, folder: Path | str, entries: dict[str, Entry]) -> None:
        self.folder, self.entries = folder, entries

    def check(self, name: str, shape: tuple[int, ...], types: tuple[str, ...]) -> None:
        if name not in self.entries:
            raise ConfigError(f"the weights in {self.folder} lack {name}, which config.json calls for")
        found, dtype, path = self.entries[name]
        if found != shape:
            raise ConfigError(f"{name} in {path} has shape {list(found)}, but config.json calls for {list(shape)}")
        if dtype not in types:
            raise ConfigError(f"{name} in {path} has type {dtype}; only {', '.join(types)} can be loaded")

    def names(self) -> list[str]:
        return list(self.entries)

    @abstractmethod
    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        """A copy of part of a tensor. The slices have a start and a stop, and axes without one are read whole."""

    def quantized(
        self, stored: Stored, place: tuple[int, ...], index: tuple[slice, ...], scheme: Scheme
    ) -> Quantized | None:
        """Whole groups of the matrix at `place`, if it is held in this scheme."""
        return None

    def as_stored(self) -> "Checkpoint":
        """Of a view: the tensors beneath it."""
        return self

    @abstractmethod
    def identity(self) -> str:
        """A hash of the content."""

    def slabs(self, name: str, unit: int = 1) -> list[slice]:
        """Cuts a tensor's first axis, at multiples of `unit`, into pieces that are small enough to hold."""
        (rows, *rest), dtype, _ = self.entries[name]
        step = max(1, SLAB_BYTES // (unit * math.prod(rest) * DTYPES[dtype].itemsize)) * unit
        return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


class Safetensors(Checkpoint):
    def __init__(self, folder: Path, files: list[Path] | None = None) -> None:
        super().__init__(folder, {})
        self.files = files or _weight_files(folder)
        self._offsets: dict[str, int] = {}
        for path in self.files:
            tensors, first = _header(path)
            for stored_name, tensor in tensors.items():
                name = TEXT_MODEL.sub("model.", stored_name)
                shape = tuple(tensor["shape"]) or ((1,) if ".weight_scale" in name else ())  # so that it can be sliced
                self.entries[name] = Entry(shape, tensor["dtype"], path)
                self._offsets[name] = first + tensor["data_offsets"][0]

    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        # The library gives NumPy no FP8. The file is mapped anew each time, so that its pages never add up in memory.
        shape, dtype, path = self.entries[name]
        try:
            return np.array(np.memmap(path, DTYPES[dtype], "r", self._offsets[name], shape)[index])
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot read {name} from {path}: {error}") from None

    def identity(self) -> str:
        with ThreadPoolExecutor(8) as pool:
            return hashlib.sha256("".join(pool.map(_sha256, self.files)).encode()).hexdigest()


def _weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    if (folder / INDEX).exists():
        names = read_json(folder / INDEX).get("weight_map")
        if not isinstance(names, dict) or not all(isinstance(n, str) and Path(n).name == n for n in names.values()):
            raise ConfigError(f"{folder / INDEX} must have a weight_map from tensor names to files in its own folder")
        return [folder / name for name in sorted(set(names.values()))]
    if files := sorted(folder.glob("[!.]*.safetensors")):
        return files
    raise ConfigError(f"{folder} has no .safetensors weights; convert them, or use --load-format dummy for random ones")


def _header(path: Path) -> tuple[dict[str, Any], int]:
    """A file's tensors, once the library has checked them against its size, and where their data begins."""
    try:
        with safe_open(path, framework="numpy") as checked, path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            return {name: header[name] for name in checked.keys()}, file.tell()  # noqa: SIM118  (not a dict)
    except FileNotFoundError:
        raise ConfigError(f"the weight file {path} is missing; download it again") from None
    except OSError as error:
        raise ConfigError(f"cannot read the weight file {path}: {error}") from None
    except SafetensorError as error:
        with path.open("rb") as file:
            if file.read(23) == b"version https://git-lfs":
                raise ConfigError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`") from None
        raise ConfigError(f"the weight file {path} is truncated or damaged ({error}); download it again") from None


def _sha256(path: Path) -> str:
    target = path.resolve()
    if target.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", target.name):
        return target.name  # the hub's cache names a large file by this very hash
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
