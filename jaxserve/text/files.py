"""Reads a tokenizer's files as editors save them, and names the file when one is damaged."""

import codecs
import json
from pathlib import Path
from typing import Any

from jaxserve.protocol import ConfigError


def damaged(path: Path, reason: object) -> ConfigError:
    return ConfigError(f"{path} cannot be used: {str(reason)[:300]}. Repair it, or download it again")


def present(path: Path) -> bool:
    """A dangling link counts, so that a broken download is reported and not passed over."""
    return path.is_symlink() or path.exists()


def read_bytes(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise damaged(path, error.strerror) from None
    if data.startswith(b"version https://git-lfs"):
        raise ConfigError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")
    return data


def read_text(path: Path) -> str:
    data = read_bytes(path)
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise damaged(path, f"it is not UTF-8 text (byte {error.start})") from None


def read_object(path: Path) -> dict[str, Any]:
    """The JSON object in a file that is optional: a missing one is empty."""
    if not present(path):
        return {}
    text = read_text(path)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"it is not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise damaged(path, f"it holds a {type(value).__name__}, not a JSON object")
    return value
