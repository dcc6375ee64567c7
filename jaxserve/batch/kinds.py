"""The Parquet type that holds all values of a passed-through column unchanged. Where none does, it is JSON text.

A kind is None, a name, `[kind]`, `{key: kind}`, or the Arrow type of a column that came from Parquet.
"""

import math
from typing import Any

from jaxserve.batch.reading.records import is_decoded
from jaxserve.protocol import ConfigError

JSON = "json"
MAX_KEYS = 256
MAX_DEPTH = 16
_JOINS = {frozenset(("int", "float")): "float", frozenset(("int", "long")): "long"}  # no float holds a long


def widened(kind: Any, value: Any, depth: int = 0) -> Any:
    if value is None or kind == JSON:
        return kind
    if isinstance(value, list | dict):
        if depth == MAX_DEPTH or not isinstance(kind := type(value)() if kind is None else kind, type(value)):
            return JSON
        items = value.items() if isinstance(value, dict) else ((0, item) for item in value)
        inner = dict(kind if isinstance(kind, dict) else enumerate(kind))
        for key, item in items:
            inner[key] = widened(inner.get(key), item, depth + 1)
        if JSON in inner.values() or len(inner) > MAX_KEYS or not is_decoded("".join(map(str, inner))):
            return JSON
        return inner if isinstance(value, dict) else list(inner.values())
    own = _scalar(value)
    return own if kind in (None, own) else _JOINS.get(frozenset((str(kind), own)), JSON)


def unified(name: str, kind: Any, other: Any) -> Any:
    """Of one column in two Parquet files."""
    import pyarrow as pa

    if kind is None or kind == other or pa.types.is_null(kind):
        return other
    families = (pa.types.is_signed_integer, pa.types.is_floating, lambda each: each in (pa.string(), pa.large_string()))
    widens = any(family(kind) and family(other) for family in families)  # any other cast could change a value, or fail
    try:
        schemas = [pa.schema([(name, each)]) for each in (kind, other)]
        joined = pa.unify_schemas(schemas, promote_options="permissive" if widens else "default").field(0).type
    except pa.ArrowException:
        joined = None
    if joined is None:
        raise ConfigError(f"the column {name!r} is {other} here, and {kind} in an earlier file; give it one type")
    return joined


def arrow_type(kind: Any) -> Any:
    """None for JSON text."""
    import pyarrow as pa

    if isinstance(kind, list):
        return None if (inner := arrow_type(kind[0] if kind else None)) is None else pa.list_(inner)
    if isinstance(kind, dict):
        types = {key: arrow_type(each) for key, each in kind.items()}
        return pa.struct(types) if types and all(each is not None for each in types.values()) else None
    if isinstance(kind, pa.DataType):
        return kind
    named = {"bool": pa.bool_(), "int": pa.int64(), "long": pa.int64(), "float": pa.float64(), JSON: None}
    return named.get(kind, pa.string())


def _scalar(value: Any) -> str:
    if isinstance(value, str):
        return "text" if is_decoded(value) else JSON
    if isinstance(value, bool | float):
        return type(value).__name__ if math.isfinite(value) else JSON
    return "int" if abs(value) <= 2**53 else "long" if -(2**63) <= value < 2**63 else JSON
