"""Reads a `--config` file: a YAML mapping whose keys are the flags' names, and perhaps a list of `models`."""

import difflib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from jaxserve.cli.local import MAX_MODELS
from jaxserve.cli.settings import FILE_GROUPS, settings_of
from jaxserve.engine.config import EngineConfig
from jaxserve.engine.overrides import overridden
from jaxserve.protocol import ConfigError

MAX_BYTES = 2**20
MAX_NODES, MAX_DEPTH = 100_000, 64  # of a nested value, with its aliases written out
_KINDS = {"model": str} | {name: spec.metadata["kind"] for name, spec in settings_of(*FILE_GROUPS).items()}
_OF_HOSTS = ("nnodes", "node_rank", "master_addr", "master_port", "join_timeout")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_EXPECTED = {int: "an integer", float: "a number", bool: "true or false"}


def merged(path: str | None, given: dict[str, Any]) -> dict[str, Any]:
    """The file's settings, overridden by those from the command line."""
    return overridden({} if path is None else read(path), given)


def read(path: str, groups: tuple[Any, ...] = ()) -> dict[str, Any]:
    """A value is read as its setting's type, not by YAML's guess, which makes `revision: 0123` the number 83."""
    kinds = {name: spec.metadata["kind"] for name, spec in settings_of(*groups).items()}
    values = _settings(path, _entries(path), kinds or _KINDS | {"models": list})
    if "model" in values and "models" in values:
        raise ConfigError(f"{path} has both model and models; move the one into the list")
    return values


def read_for(command: str, path: str, groups: tuple[Any, ...]) -> dict[str, Any]:
    """`model`, and the settings of a command that is no server."""
    kinds = {"model": str} | {name: spec.metadata["kind"] for name, spec in settings_of(*groups).items()}
    return _settings(path, _entries(path), kinds, command)


def _models(path: str, where: str, node: yaml.Node) -> list[dict[str, Any]]:
    """An entry is a model's name alone, or its `model` and engine settings."""
    if not isinstance(node, yaml.SequenceNode) or not 0 < len(node.value) <= MAX_MODELS:
        raise ConfigError(f"{where}: models must be a list of 1 to {MAX_MODELS} entries, such as `- model: org/name`")
    kinds = {name: _KINDS[name] for name in ("model", *settings_of(EngineConfig)) if name not in _OF_HOSTS}
    entries = []
    for item in node.value:
        key = yaml.ScalarNode("", "model", item.start_mark, item.end_mark)
        entries.append(_settings(path, item.value if isinstance(item, yaml.MappingNode) else [(key, item)], kinds))
        if "model" not in entries[-1]:
            raise ConfigError(f"{path}, line {item.start_mark.line + 1}: this entry has no model; add `model: NAME`")
    return entries


def _settings(
    path: str, pairs: list[tuple[yaml.Node, yaml.Node]], kinds: dict[str, type], command: str = ""
) -> dict[str, Any]:
    values: dict[str, Any] = {}
    lines: dict[str, int] = {}
    for key, node in pairs:
        line = key.start_mark.line + 1
        where = f"{path}, line {line}"
        if not isinstance(key, yaml.ScalarNode):
            raise ConfigError(f"{where}: a key must be a setting's name")
        name = key.value.removeprefix("--").replace("-", "_")
        misplaced = not command and name not in kinds and name in (*_KINDS, "models")
        if misplaced and "model" not in kinds:
            raise ConfigError(f"{where}: {name} is for a replica, and this is a gateway's file")
        if misplaced:
            raise ConfigError(f"{where}: {name} is for the whole server; move it out of the model's entry")
        if name not in kinds:
            nearest = difflib.get_close_matches(name.lower(), kinds, n=1)
            command = command or ("serve" if "model" in kinds else "gateway")
            hint = f"did you mean {nearest[0]}?" if nearest else f"`jaxserve {command} --help` lists them"
            raise ConfigError(f"{where}: unknown setting {key.value!r}; {hint}")
        if name in lines:
            raise ConfigError(f"{where}: {name} is already set on line {lines[name]}; keep one of them")
        lines[name] = line
        if name == "models":
            values[name] = _models(path, where, node)
            continue
        if kinds[name] is list:
            items = node.value if isinstance(node, yaml.SequenceNode) else [node]
            if not all(isinstance(item, yaml.ScalarNode) for item in items):
                raise ConfigError(f"{where}: {name} must be a value, or a list of values")
            values[name] = [item.value for item in items]
            continue
        if name in ("pinned_prefixes", "assistant") and not isinstance(node, yaml.ScalarNode):
            values[name] = _nested(node, f"{where}: {name}", itertools.count())
            continue
        if not isinstance(node, yaml.ScalarNode):
            raise ConfigError(f"{where}: {name} must be a single value; quote it if it starts with {{ or [")
        if not node.value:  # an `api_key:` that a template failed to fill must not open the server
            raise ConfigError(f"{where}: {name} has no value; give one, or remove the line")
        if not node.tag.endswith(":null"):
            values[name] = convert(node.value, kinds[name], f"{where}: {name}")
    return values


def _nested(node: yaml.Node, what: str, seen: Iterator[int], depth: int = 0) -> Any:
    """Scalars are read as JSON would read them, and else as text: `no` and `12:30` stay what they are."""
    if next(seen) > MAX_NODES or depth > MAX_DEPTH:
        raise ConfigError(f"{what} has over {MAX_NODES} values or {MAX_DEPTH} levels")
    if isinstance(node, yaml.SequenceNode):
        return [_nested(item, what, seen, depth + 1) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        names = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        if len(set(names)) < len(node.value):
            raise ConfigError(f"{what} has a key twice, or one that is not text, from line {node.start_mark.line + 1}")
        return {key.value: _nested(value, what, seen, depth + 1) for key, value in node.value}
    try:
        return node.value if node.tag.endswith(":str") else json.loads(node.value)
    except (ValueError, RecursionError):
        return node.value


def convert(text: str, kind: type, what: str) -> Any:
    try:
        return _BOOLEANS[text.strip().lower()] if kind is bool else kind(text)
    except (KeyError, ValueError):
        raise ConfigError(f"{what} must be {_EXPECTED[kind]}, got {text[:80]!r}") from None


def _entries(path: str) -> list[tuple[yaml.Node, yaml.Node]]:
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ConfigError(f"{path} is over {MAX_BYTES} bytes, which no config file is")
        documents = [node for node in yaml.compose_all(data, yaml.SafeLoader) if node.value]
    except OSError as error:
        raise ConfigError(f"cannot read the config file {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which could hold the API key
        if (at := data.find(":\u00a0".encode())) >= 0:  # from a web page; YAML blames another line
            line = data.count(b"\n", 0, at) + 1
            raise ConfigError(f"{path}, line {line}: a no-break space follows the colon; type a plain one") from None
        where = f"{path}, line {error.problem_mark.line + 1}" if error.problem_mark else path
        raise ConfigError(f"{where}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError:
        raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply; settings are flat `name: value` lines") from None
    if len(documents) > 1 or (documents and not isinstance(documents[0], yaml.MappingNode)):
        raise ConfigError(f"{path} must hold one YAML mapping, of lines such as `max-model-len: 4096`")
    return documents[0].value if documents else []
