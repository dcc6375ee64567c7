"""Settings as dataclass fields. One definition makes a keyword, a flag, a YAML key and a line of the reference."""

import math
import numbers
from collections.abc import Callable
from dataclasses import field, fields
from typing import Any

from jaxserve.protocol.errors import ConfigError


def setting(
    default: Any,
    kind: type,
    help: str,
    *,
    choices: tuple[Any, ...] = (),
    low: float = 1,
    high: float = math.inf,
    also: Callable[[Any], bool] = lambda _: False,
    secret: bool = False,
) -> Any:
    """A dataclass field with what a flag needs. A default of None means automatic.

    `low` and `high` bound a number. `also` admits what Python callers may give in place of text.
    """
    metadata = {"kind": kind, "help": help, "choices": choices, "low": low, "high": high, "also": also}
    return field(default=default, metadata=metadata, repr=not secret)


def check_settings(config: Any) -> None:
    """Refuses a dataclass of `setting`s that holds a value of the wrong type or range."""
    for spec in fields(config):
        value, meta = getattr(config, spec.name), spec.metadata
        if not meta or (value is None and spec.default is None):
            continue
        kind = {int: numbers.Integral, float: numbers.Real}.get(meta["kind"], meta["kind"])
        if meta["choices"]:
            expected = f"one of {', '.join(map(str, meta['choices']))}"
            valid = isinstance(value, kind) and value in meta["choices"]
        elif meta["kind"] in (int, float):
            noun = "an integer" if meta["kind"] is int else "a number"
            bounds = (
                f"from {meta['low']} to {meta['high']}" if meta["high"] < math.inf else f"of at least {meta['low']}"
            )
            expected = f"{noun} {bounds}"
            valid = isinstance(value, kind) and not isinstance(value, bool) and meta["low"] <= value <= meta["high"]
        else:
            expected = {bool: "true or false", list: "a list"}.get(kind, "a string")
            valid = isinstance(value, kind) or meta["also"](value)
        if not valid:
            plain = isinstance(value, str | numbers.Number | list | dict | None)
            got = repr(value) if plain else f"a {type(value).__name__}"
            raise ConfigError(f"{spec.name} must be {expected}, got {got}")
        if meta["kind"] in (int, float):
            object.__setattr__(config, spec.name, meta["kind"](value))  # not NumPy's
