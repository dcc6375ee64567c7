"""Reads a JSON object field by field, so that one which nobody read can be refused instead of dropped."""

import difflib
import re
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

from jaxserve.api.http.errors import Refusal
from jaxserve.protocol import InvalidRequest, checks, limits


def json_object(name: str, value: Any) -> dict[str, Any]:
    """A check for `Fields.take`."""
    if not isinstance(value, dict):
        checks.refuse(name, "an object", value)
    return value


def integer_text(name: str, value: Any, low: int, high: int) -> int:
    """A check for an integer that a query or a header gives as text."""
    digits = isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,12}", value)
    return checks.integer(name, int(value) if digits else value, low, high)


class Fields:
    """A null is the same as an absent field. `path` names an inner object in messages."""

    def __init__(self, values: Any, path: str = "") -> None:
        if not isinstance(values, Mapping):
            raise Refusal(f"{path or 'the body'} must be an object, got {reprlib.repr(values)}", param=path or None)
        self._values, self._prefix = values, f"{path}." if path else ""
        self._read: set[str] = set()

    def take(self, name: str, check: Callable[..., Any] | None = None, *args: Any, default: Any = None) -> Any:
        """`check(name, value, *args)` is one of `protocol.checks`, or like them."""
        self._read.add(name)
        if (value := self._values.get(name)) is None:
            return default
        try:
            return value if check is None else check(self._prefix + name, value, *args)
        except Refusal:
            raise
        except InvalidRequest as error:
            raise Refusal(str(error), param=self._prefix + name) from None

    def require(self, name: str, check: Callable[..., Any] | None = None, *args: Any) -> Any:
        if (value := self.take(name, check, *args)) is None:
            raise self.refusal(name, "is required")
        return value

    def flag(self, name: str, default: bool = False) -> bool:
        return self.take(name, checks.flag, default=default)

    def name(self, name: str) -> str:
        """A short string, such as a model's name. Empty if it is absent."""
        return self.take(name, checks.text, limits.MAX_NAME_CHARS, default="")

    def one_of(self, name: str, *choices: str) -> str:
        """The first choice is the default."""
        if (value := self.take(name, default=choices[0])) not in choices:
            raise self.refusal(name, f"must be one of {', '.join(choices)}, got {reprlib.repr(value)}")
        return value

    def inner(self, name: str) -> "Fields":
        """An inner object, empty if it is absent. It needs its own `finish`."""
        return Fields(self.take(name, default={}), self._prefix + name)

    def given(self, *names: str) -> dict[str, Any]:
        """Those of the fields that are set, for a constructor that checks them."""
        self._read.update(names)
        return {name: value for name in names if (value := self._values.get(name)) is not None}

    def ignore(self, *names: str) -> None:
        """For fields that cannot change the result."""
        self._read.update(names)

    def unsupported(self, name: str, *neutral: Any, instead: str = "leave it out") -> None:
        """Refuses a field unless it has one of the values that ask for nothing."""
        if (value := self.take(name)) is not None and value not in neutral:
            message = f"{self._prefix}{name}={reprlib.repr(value)} is not supported; {instead}"
            raise Refusal(message, param=self._prefix + name, code="unsupported_parameter")

    def refusal(self, name: str, fault: str) -> Refusal:
        return Refusal(f"{self._prefix}{name} {fault}", param=self._prefix + name)

    def finish(self) -> None:
        for key, value in self._values.items():
            if key not in self._read and value is not None:
                name = self._prefix + key[:80]
                near = difflib.get_close_matches(key[:80], self._read, n=1, cutoff=0.75)
                advice = f"did you mean {self._prefix + near[0]!r}?" if near else "leave it out"
                raise Refusal(f"this route has no field {name!r}; {advice}", param=name, code="unknown_parameter")
