"""A file's attributes, and OpenAI's filters on them."""

import math
import operator
from collections.abc import Callable
from typing import Any

from jaxserve.api.http.fields import Fields, json_object
from jaxserve.assistant.books import Json
from jaxserve.protocol import InvalidRequest, checks

MAX_ATTRIBUTES, MAX_CONDITIONS, MAX_VALUES = 16, 100, 1000
ORDERS = {"gt": operator.gt, "gte": operator.ge, "lt": operator.lt, "lte": operator.le}

Filter = Callable[[Json], bool]


def attributes(name: str, given: Any) -> Json:
    checks.items(name, json_object(name, given).keys(), MAX_ATTRIBUTES)
    return {checks.text(f"a key of {name}", key, 64): _value(f"{name}.{key}", value) for key, value in given.items()}


def read(name: str, given: Any) -> Filter:
    count = 0

    def condition(path: str, given: Any) -> Filter:
        nonlocal count
        if (count := count + 1) > MAX_CONDITIONS:
            raise InvalidRequest(f"{name} has over {MAX_CONDITIONS} conditions")
        (fields := Fields(given, path)).require("type")
        if (kind := fields.one_of("type", "and", "or", "eq", "ne", "in", "nin", *ORDERS)) in ("and", "or"):
            listed = enumerate(fields.require("filters", checks.items))
            inner = [condition(f"{path}.filters[{index}]", each) for index, each in listed]
            fields.finish()
            return lambda values: (all if kind == "and" else any)(each(values) for each in inner)
        key, value = fields.require("key", checks.text, 64), fields.require("value")
        fields.finish()
        listed = checks.items(f"{path}.value", value, MAX_VALUES) if kind in ("in", "nin") else [value]  # type: ignore[assignment]
        wanted = [_typed(_value(f"{path}.value", each)) for each in listed]
        if kind in ORDERS:
            return lambda values: (own := _typed(values.get(key)))[0] is wanted[0][0] and ORDERS[kind](own[1], value)
        return lambda values: (_typed(values.get(key)) in wanted) == (kind in ("eq", "in"))

    return condition(name, given)


def _value(name: str, value: Any) -> Any:
    if isinstance(value, str):
        return checks.text(name, value, 512)
    if not isinstance(value, int | float) or (isinstance(value, float) and not math.isfinite(value)):
        checks.refuse(name, "a string, a number or a boolean", value)
    return value


def _typed(value: Any) -> tuple[type, Any]:
    """So that true is not 1, though 1 is 1.0."""
    return float if type(value) is int else type(value), value
