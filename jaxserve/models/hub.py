"""Finds a model's folder, downloading it from the Hugging Face hub if need be."""

import os
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxserve.models.atomic_folder import set_aside
from jaxserve.protocol import ConfigError

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
QUIET_SECONDS = 1.0


def fetch(model: str, revision: str | None, patterns: Sequence[str]) -> Path:
    """The folder of `model`. For a hub id, the files that match `patterns` are downloaded first, showing progress."""
    folder = Path(os.path.expanduser(model))
    if os.path.isdir(folder):
        return folder
    if os.path.exists(folder):
        raise ConfigError(f"{model} is a file; give the folder that holds config.json and the .safetensors files")
    if os.path.isdir(aside := set_aside(folder)):
        raise ConfigError(f"{model} is being replaced, or a convert was stopped doing so; the old one is in {aside}")
    if not HUB_ID.fullmatch(model):
        raise ConfigError(f"there is no folder {model!r}, and it is not a hub id such as Qwen/Qwen3-0.6B")

    from huggingface_hub import errors

    try:
        return _download(model, revision, list(patterns))
    except errors.GatedRepoError:
        raise ConfigError(f"{model} is gated: accept its terms on the hub, then run `hf auth login`") from None
    except errors.RevisionNotFoundError:
        raise ConfigError(f"{model} has no revision {revision!r} on the hub") from None
    except errors.RepositoryNotFoundError:
        raise ConfigError(
            f"{model} is neither a folder nor a model on the hub; if private, run `hf auth login`"
        ) from None
    except Exception as error:  # the hub's client raises those of its HTTP library too, which differs by version
        reason = " ".join(str(error).split()) or type(error).__name__
        raise ConfigError(f"{model} is not a folder, and could not be downloaded: {reason}") from None


def _download(model: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import errors, hf_hub_download, list_repo_files, snapshot_download
    from huggingface_hub.utils import filter_repo_objects

    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=patterns, tqdm_class=_bar()))
    except errors.LocalEntryNotFoundError as error:
        if not isinstance(error.__cause__, errors.HfHubHTTPError) or error.__cause__.response.status_code != 404:
            raise
    # A snapshot is asked for by its commit, which a mirror that keeps only branches may not know.
    names = list(filter_repo_objects(list_repo_files(model, revision=revision), allow_patterns=patterns))
    files = {name: Path(hf_hub_download(model, name, revision=revision)) for name in names}
    folder = Path(snapshot_download(model, revision=revision, allow_patterns=patterns, local_files_only=True))
    if any(path != folder / name for name, path in files.items()):
        raise OSError("it changed on the hub meanwhile; try again")
    return folder


def _bar() -> Any:
    """The hub's progress bar, less its showing up for files that are here already."""
    from huggingface_hub.utils import tqdm

    class Late(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            self._shown_from = time.monotonic() + QUIET_SECONDS
            super().__init__(*arguments, **options | {"delay": QUIET_SECONDS})

        def display(self, *arguments: Any, **options: Any) -> Any:
            return time.monotonic() >= self._shown_from and super().display(*arguments, **options)

    return Late
