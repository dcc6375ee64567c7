"""Checks on single values of a request. Each returns the value in its plain Python type."""

import copy
import numbers
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn, Self

from jaxserve.protocol.errors import InvalidRequest


class Checked:
    def amended(self, **changes: Any) -> Self:
        """Unlike `dataclasses.replace`, this does not pass over the prompt again. The values must be valid."""
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed


def refuse(name: str, expected: str, value: Any) -> NoReturn:
    huge = isinstance(value, int) and value.bit_length() > 128
    raise InvalidRequest(f"{name} must be {expected}, got {'a huge integer' if huge else reprlib.repr(value)}")


def integer(name: str, value: Any, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        refuse(name, f"an integer from {low} to {high}", value)
    return int(value)


def number(name: str, value: Any, low: float, high: float, *, open_low: bool = False) -> float:
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    real = real and not (isinstance(value, int) and value.bit_length() > 1023)  # no float holds it
    if not real or not low <= value <= high or (open_low and value == low):
        refuse(name, f"a number {'above' if open_low else 'from'} {low:g} up to {high:g}", value)
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        refuse(name, "true or false", value)
    return value


def text(name: str, value: Any, max_chars: int) -> str:
    if not isinstance(value, str):
        refuse(name, "a string", value)
    if len(value) > max_chars:
        raise InvalidRequest(f"{name} has {len(value)} characters; the limit is {max_chars}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequest(f"{name} is not valid Unicode: a lone surrogate at character {error.start}") from None
    return value


def items(name: str, value: Any, max_items: int | None = None) -> tuple[Any, ...]:
    if hasattr(value, "tolist"):  # NumPy, JAX and torch arrays
        value = value.tolist()
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        refuse(name, "a list", value)
    values = tuple(value)
    if max_items is not None and len(values) > max_items:
        raise InvalidRequest(f"{name} has {len(values)} entries; the limit is {max_items}")
    return values


def token_ids(name: str, value: Any, max_items: int | None = None) -> tuple[int, ...]:
    ids = items(name, value, max_items)
    if set(map(type, ids)) <= {int} and min(ids, default=0) >= 0 and max(ids, default=0) < 2**31:
        return ids
    return tuple(integer(f"{name}[{index}]", token, 0, 2**31 - 1) for index, token in enumerate(ids))


def within_vocabulary(name: str, ids: Iterable[int], vocab_size: int) -> None:
    highest = max(ids, default=0)
    if highest >= vocab_size:
        raise InvalidRequest(f"{name} holds token id {highest}, outside the vocabulary of 0 to {vocab_size - 1}")
