"""Writes a model in any of its forms as one of our checkpoints."""

import hashlib
import json
import logging
import math
import os
import re
import shutil
from collections.abc import Container, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

import jaxserve
from jaxserve.engine.config import EngineConfig
from jaxserve.engine.given import given_model, with_dtype
from jaxserve.engine.source import CONFIG, GENERATION_CONFIG, Unloaded, open_source
from jaxserve.models import loading
from jaxserve.models.atomic_folder import atomic_folder
from jaxserve.models.checkpoint import DTYPES, Checkpoint
from jaxserve.models.decoder import CausalLM, split_model
from jaxserve.models.families import idefics
from jaxserve.models.in_memory import Rename
from jaxserve.models.orbax_checkpoint import FORMAT, MANIFEST, NAME, VERSION, WEIGHTS, read_manifest, reason_of
from jaxserve.models.packed import Packing
from jaxserve.models.published import Published
from jaxserve.models.quantization import Quantization
from jaxserve.models.storage import FLOAT_TYPES
from jaxserve.models.weights import Matrix
from jaxserve.protocol import ConfigError
from jaxserve.runner.memory import gigabytes
from jaxserve.text import TOKENIZER_FILES
from sharding import Layout

logger = logging.getLogger("jaxserve")

STORED_DTYPES = ("bfloat16", "float16", "float32")


def save_checkpoint(
    output: str | os.PathLike[str],
    config: Any,
    weights: Any,
    tokenizer: Any = None,
    *,
    rename: Rename = None,
    dtype: str | None = None,
    quantization: str | None = None,
    overwrite: bool = False,
) -> Path:
    """Writes what `LLM.from_weights` takes as the folder that `jaxserve convert` makes, and returns its path.

    `dtype` is the type to store matrices in; by default each keeps its own. With `quantization`, those that the
    engine's setting of that name would quantize are stored so.
    """
    with given_model(config, weights, tokenizer, rename) as model:
        return save(model, output, dtype, overwrite, quantization)


def save(
    model: Unloaded, output: str | os.PathLike[str], dtype: str | None, overwrite: bool, quantization: str | None = None
) -> Path:
    """What could not be served is not written, and the output is checked before weights are downloaded."""
    if dtype is not None and not (isinstance(dtype, str) and dtype in STORED_DTYPES):
        raise ConfigError(f"dtype must be one of {', '.join(STORED_DTYPES)}, got {dtype!r:.80}")
    idefics.refuse(model.settings, "a converted checkpoint")
    target = _target(output)
    settings = EngineConfig(str(target), quantization=quantization)
    open_source(replace(settings, quantization=None, load_format="dummy"), model)
    try:
        with atomic_folder(target, lambda existing: _check_replaceable(existing, overwrite)) as folder:
            config = open_source(settings, model).config
            recipes, _ = split_model(CausalLM(config, Layout(), 1))
            source, schemes = model.open_checkpoint(recipes), config.quantization
            encoded = source.encodings if isinstance(source, Published) else {}
            manifest: dict[str, Any] = {
                "format": FORMAT,
                "version": 1,
                "written_by": f"jaxserve {jaxserve.__version__}",
            }
            source = source.as_stored()
            if schemes and not encoded:
                source = source if model.quantization else Packing(source, recipes)
                manifest |= {"version": VERSION, "quantization": _describe(schemes)}
            dtypes = _stored_dtypes(source, recipes, dtype, encoded)
            manifest |= {
                "files": _write_small_files(folder, model, dtype),
                **_write_weights(folder, source, dtypes, dtype),
            }
            (folder / MANIFEST).write_text(json.dumps(manifest) + "\n")  # last, since nothing loads without it
    except ConfigError:
        raise
    except (OSError, ValueError) as error:  # TensorStore raises the latter for a failed write
        raise ConfigError(f"cannot write {target}: {reason_of(error)}") from error
    return target


def _target(output: Any) -> Path:
    text = os.fspath(output) if isinstance(output, str | os.PathLike) else None
    if not text or "\0" in text or re.match(r"\w+://", text):
        raise ConfigError(f"the output must be the path of a folder on this machine, got {output!r:.200}")
    target = Path(os.path.realpath(os.path.expanduser(text)))
    if os.path.ismount(target) or target == Path.cwd():
        kind = "a mount point" if os.path.ismount(target) else "the current folder"
        raise ConfigError(f"{target} is {kind}, which cannot be replaced whole; name a new folder inside it")
    return target


def _check_replaceable(existing: Path, overwrite: bool) -> None:
    if not os.path.exists(existing / MANIFEST):
        raise ConfigError(f"{existing} exists and is not a jaxserve checkpoint, so it stays; choose another output")
    if not overwrite:
        raise ConfigError(f"{existing} is already a checkpoint; --overwrite (overwrite=True in Python) replaces it")
    try:
        manifest = read_manifest(existing)
    except ConfigError as error:
        raise ConfigError(f"{existing} stays until you remove it, as its manifest is unusable: {error}") from None
    listed = {Path(name) for name in (MANIFEST, *manifest["files"])}
    found = (path.relative_to(existing) for path in existing.rglob("*") if not path.is_dir() or path.is_symlink())
    if others := sorted(path for path in found if path not in listed and path.parts[0] != WEIGHTS):
        raise ConfigError(f"{existing} also holds {others[0]}, which replacing it would lose; move that out first")


def _write_small_files(folder: Path, model: Unloaded, dtype: str | None) -> list[str]:
    configs = {CONFIG: with_dtype(model.settings, dtype) if dtype else model.settings}
    configs |= {GENERATION_CONFIG: model.generation} if model.generation else {}
    for name, values in configs.items():
        (folder / name).write_text(json.dumps(values, indent=2) + "\n")
    copied = [name for name in TOKENIZER_FILES if (model.tokenizer_folder / name).is_file()]
    for name in copied:
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(model.tokenizer_folder / name, folder / name)
    return [*configs, *copied]


def _describe(schemes: Quantization) -> dict[str, Any]:
    both = {"layers": schemes.layers, "tables": schemes.tables}
    return {name: {key: getattr(each, key) for key in ("codes", "group", "scales")} for name, each in both.items()}


def _stored_dtypes(
    source: Checkpoint, recipes: Sequence[loading.Recipe], dtype: str | None, encoded: Container[str]
) -> dict[str, np.dtype]:
    """`dtype` rounds what loading in that type would round, and no more. Tensors that no layer uses yet are kept."""
    matrices = loading.tensors([recipe for recipe in recipes if isinstance(recipe, Matrix)])
    floats = (name for name, _, types in matrices if types == FLOAT_TYPES and name not in encoded)
    rounded = {name: np.dtype(dtype) for name in floats if dtype}
    stored = {
        name: rounded.get(name, DTYPES[entry.type])
        for name, entry in sorted(source.entries.items())
        if re.fullmatch(NAME, name) and entry.type in DTYPES and entry.shape and all(entry.shape)
    }
    if left := sorted(source.entries.keys() - stored.keys()):
        logger.warning("Leaving out %d unused tensors that the format cannot hold, such as %r", len(left), left[0])
    return stored


def _write_weights(folder: Path, source: Checkpoint, dtypes: dict[str, np.dtype], dtype: str | None) -> dict[str, Any]:
    from jaxserve.models.orbax_writer import write_tensors

    size = sum(math.prod(source.entries[name].shape) * stored.itemsize for name, stored in dtypes.items())
    if size > (free := shutil.disk_usage(folder).free):
        raise ConfigError(f"the checkpoint needs {gigabytes(size)}, but its disk has {gigabytes(free)} free")
    logger.info("Writing %d tensors, %s", len(dtypes), gigabytes(size))
    # With the same values it keeps its source's identity, so that replicas of the two have one fingerprint.
    identity = source.identity()
    if not all(stored in _exact_in(source.entries[name].type) for name, stored in dtypes.items()):
        identity = hashlib.sha256(f"{identity} rounded to {dtype}".encode()).hexdigest()
    with tqdm(total=size, unit="B", unit_scale=True, delay=1, disable=None) as bar:  # disable=None: only on a terminal
        return {"identity": identity, "tensors": write_tensors(folder / WEIGHTS, source, dtypes, identity, bar.update)}


def _exact_in(kind: str) -> tuple[np.dtype, ...]:
    return (DTYPES[kind], DTYPES["F32"]) if kind in ("BF16", "F16") else (DTYPES[kind],)
