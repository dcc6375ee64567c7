"""Reads parts of tensors from a Hugging Face folder of safetensors files."""

import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxserve.models.config import read_json
from jaxserve.protocol import ConfigError

INDEX = "model.safetensors.index.json"
WEIGHT_FILES = ("model*.safetensors", INDEX)
TEXT_MODEL = re.compile(r"^(model\.)?language_model\.(model\.)?(?=embed_tokens|layers|norm)")  # beside a vision tower


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files = _weight_files(folder)
        self._tensors: dict[str, tuple[Path, str, tuple[int, ...], str]] = {}
        for path in self.files:
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118  (not a dict)
                    part = file.get_slice(name)
                    self._tensors[TEXT_MODEL.sub("model.", name)] = (
                        path,
                        name,
                        tuple(part.get_shape()),
                        part.get_dtype(),
                    )

    def check(self, name: str, shape: tuple[int, ...], types: tuple[str, ...]) -> None:
        if name not in self._tensors:
            raise ConfigError(f"the weights in {self.folder} lack {name}, which config.json calls for")
        path, _, found, dtype = self._tensors[name]
        if found != shape:
            raise ConfigError(f"{name} in {path} has shape {list(found)}, but config.json calls for {list(shape)}")
        if dtype not in types:
            raise ConfigError(f"{name} in {path} has type {dtype}; only {', '.join(types)} can be loaded")

    def names(self) -> list[str]:
        return list(self._tensors)

    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        # The file is opened anew each time, so that its mapped pages never add up in resident memory.
        path, stored_name, *_ = self._tensors[name]
        with _open(path) as file:
            return file.get_slice(stored_name)[index]

    def identity(self) -> str:
        """A hash of the files' content."""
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


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="numpy")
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
