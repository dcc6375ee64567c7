"""Keeps the paths of admin calls under the folders that the server allows."""

import json
import os
import reprlib
import stat
from collections.abc import Sequence
from pathlib import Path

from jaxserve.protocol import ConfigError, InvalidRequest, PermissionDenied, checks

MAX_PATH_CHARS = 4096
MAX_ENTRIES = 1_000_000  # in one folder and below it; an Orbax checkpoint has a file for each chunk
MAX_INDEX_BYTES = 2**28
FLAG = "--allowed-weights-dir"


class Folders:
    def __init__(self, allowed: Sequence[str]) -> None:
        self._allowed = [os.path.abspath(os.path.expanduser(each)) for each in allowed]
        for given, folder in zip(allowed, self._allowed, strict=True):
            if not given or not os.path.isdir(folder):
                raise ConfigError(f"allowed_weights_dir {given!r} is not a folder; create it, or name another")

    def resolve(self, path: str) -> str:
        """Blocks. The folder as an absolute path with no link in it, which no loader can take for a hub id."""
        if not self._allowed:
            raise PermissionDenied(f"this server reads no adapters or weights while it runs; start it with {FLAG}")
        if not checks.text("path", path, MAX_PATH_CHARS) or "\0" in path:
            checks.refuse("path", "a folder on the server", path)
        roots = [Path(os.path.realpath(each)) for each in self._allowed]  # now, since a link may have been moved on
        folder = Path(os.path.realpath(os.path.expanduser(path)))
        if not _is_under(folder, roots):  # whether or not it exists
            raise PermissionDenied(
                f"{path[:200]!r} is not under this server's {FLAG} ({', '.join(self._allowed)}); "
                "copy it there, since the server downloads nothing"
            )
        if not os.path.isdir(folder):
            raise InvalidRequest(f"there is no folder {path[:200]!r} on the server; give the one that holds the files")
        try:
            _check_contents(folder, roots)
        except OSError as error:
            raise InvalidRequest(f"cannot read {error.filename!r}: {error.strerror}") from None
        return str(folder)


def _is_under(path: Path, roots: Sequence[Path]) -> bool:
    return any(path.is_relative_to(root) for root in roots)


def _check_contents(top: Path, roots: Sequence[Path]) -> None:
    """Links may lead anywhere under the roots, as those of a hub cache's snapshot do."""
    waiting, seen, count = [top], {top}, 0
    while waiting:
        with os.scandir(waiting.pop()) as entries:
            for entry in entries:
                if (count := count + 1) > MAX_ENTRIES:
                    raise InvalidRequest(f"{top} holds over {MAX_ENTRIES} files; give the folder of one checkpoint")
                path = Path(os.path.realpath(entry.path) if entry.is_symlink() else entry.path)
                if not _is_under(path, roots):
                    raise PermissionDenied(f"{entry.path!r} is a link that leads out of {FLAG}; put a copy there")
                if not os.path.exists(path):  # a loader that needs it says so
                    continue
                if stat.S_ISDIR(mode := path.stat().st_mode):
                    waiting += [path] * (path not in seen)
                    seen.add(path)
                elif not stat.S_ISREG(mode):
                    raise InvalidRequest(f"{entry.path!r} is a pipe, a socket or a device; remove it")
                elif entry.name.endswith(".safetensors.index.json"):
                    _check_index(Path(entry.path), roots)


def _check_index(index: Path, roots: Sequence[Path]) -> None:
    if index.stat().st_size > MAX_INDEX_BYTES:
        raise InvalidRequest(f"{index} is over {MAX_INDEX_BYTES} bytes, which no index is")
    try:
        names = set(json.loads(index.read_bytes())["weight_map"].values())
        files = {name: Path(os.path.realpath(index.parent / name)) for name in names}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise InvalidRequest(f"{index} must be JSON with a weight_map from tensor names to files") from None
    for name, file in files.items():
        if not _is_under(file, roots):
            raise PermissionDenied(f"{index} names {reprlib.repr(name)}, which is not under {FLAG}")
