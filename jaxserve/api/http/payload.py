"""JSON in and out, within limits.

Python's JSON codec holds the GIL until it is done, in any thread, which would pause the engine and every stream. So a
large text is measured in slices before it is parsed, and a large value is written in pieces.
"""

import array
import asyncio
import codecs
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn

import orjson

from jaxserve.api.http.errors import Refusal
from jaxserve.api.long_prompts import in_turn

MAX_BODY_BYTES = 32 * 2**20
MAX_DEPTH = 128  # above a schema's limit, so that a schema gets the message about schemas
MAX_VALUES = 2_000_000
MAX_CONTAINERS = 200_000  # lists and objects, which cost twenty times the memory of their text
INLINE_BYTES = 2**16
SLICE_BYTES = 2**18
PIECE_VALUES = 4096

_LONE_SURROGATE = re.compile(
    rb"\\u[dD](?:[89abAB][0-9a-fA-F]{2}(?!\\u[dD][c-fC-F])|(?<!\\u[dD][89abAB]..\\u[dD])[c-fC-F][0-9a-fA-F]{2})"
)
_DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))
_dumps = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def too_large(most: int = 0) -> Refusal:
    message = f"the body is larger than the limit of {most or MAX_BODY_BYTES} bytes; split the request"
    return Refusal(message, status=413, code="body_too_large")


async def parse(data: bytes) -> dict[str, Any]:
    """The object in a body. It has no lone surrogate, and is within the limits on nesting and on values."""
    if len(data) > MAX_BODY_BYTES:
        raise too_large()
    if len(data) <= INLINE_BYTES:
        return _parse(data)
    # Each call of a hook lets another thread have the GIL.
    hooks = {"parse_int": lambda text: int(text), "parse_float": lambda text: float(text), "object_hook": lambda x: x}
    return await in_turn(len(data), lambda: asyncio.to_thread(_parse, data, **hooks))


def check(body: Any) -> int:
    """Holds a body that came by another way to the same limits. Returns its size as JSON."""
    try:
        data = _dumps(body).encode()
    except (TypeError, ValueError):
        _refuse("holds NaN, infinity or another value that is not JSON")
    if len(data) > MAX_BODY_BYTES:
        raise too_large()
    _measure(data)
    return len(data)


def _parse(data: bytes, **hooks: Any) -> dict[str, Any]:
    data = data.removeprefix(codecs.BOM_UTF8)
    if not data or data.isspace():
        _refuse("is empty; send a JSON object")
    try:
        text = data.decode()
    except UnicodeDecodeError as error:
        _refuse(f"is not valid UTF-8, at byte {error.start}")
    _measure(data)
    try:
        value = json.loads(text, parse_constant=lambda name: _refuse(f"holds {name}, which is not JSON"), **hooks)
    except json.JSONDecodeError as error:
        _refuse(f"is not valid JSON: {error}")
    except Refusal:
        raise
    except ValueError:
        _refuse("holds an integer with too many digits")
    if not isinstance(value, dict):
        _refuse("must be a JSON object")
    return value


def _measure(data: bytes) -> None:
    """Checks the limits on the text, before any memory is spent on its values."""
    depth = values = containers = quotes = 0
    for start, plain in _slices(data):
        if lone := _LONE_SURROGATE.search(plain):
            _refuse(
                f"is not valid Unicode: it has a lone surrogate, {lone[0].decode()}, at byte {start + lone.start()}"
            )
        parts = plain.replace(b'\\"', b"").split(b'"')
        outside = b"".join(parts[quotes % 2 :: 2])
        quotes += len(parts) - 1
        changes = outside.translate(_DEPTH_CHANGES, _NOT_BRACKETS)
        opened = changes.count(1)
        if (
            depth + opened > MAX_DEPTH
            and max(itertools.accumulate(array.array("b", changes), initial=depth)) > MAX_DEPTH
        ):
            _refuse(f"is nested deeper than the limit of {MAX_DEPTH} levels")
        depth += 2 * opened - len(changes)
        containers += opened
        values += outside.count(b",")
        if values >= MAX_VALUES or containers > MAX_CONTAINERS:
            limit = f"{MAX_VALUES} values" if values >= MAX_VALUES else f"{MAX_CONTAINERS} lists and objects"
            raise Refusal(f"the body passes the limit of {limit}; split the request", status=413, code="body_too_large")


def _slices(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Offsets and slices, with escaped backslashes blanked. No cut falls inside an escape or a surrogate pair."""
    start = 0
    while start < len(data):
        plain = data[start : start + SLICE_BYTES].replace(b"\\\\", b"__")
        if start + len(plain) < len(data) and (cut := plain.rfind(b"\\", -12)) >= 0:
            after_high_half = plain[cut - 6 : cut - 2].lower() in (b"\\ud8", b"\\ud9", b"\\uda", b"\\udb")
            plain = plain[: cut - 6 * after_high_half]
        yield start, plain
        start += len(plain)


def _refuse(fault: str) -> NoReturn:
    raise Refusal(f"the body {fault}", code="invalid_json") from None


def encode_quickly(chunk: Any) -> bytes | None:
    """`encode`'s JSON, but faster, for a chunk that is known to be small. None if it is not all ASCII."""
    try:
        data = orjson.dumps(chunk)
    except TypeError:  # such as a key that is a token id
        return None
    return data if data.isascii() else None


async def encode(value: Any) -> str:
    """Compact JSON in ASCII, so that no reader of lines finds a line break inside a string."""
    if _is_small(value):
        return _dumps(value)
    return "".join(await encode_in_pieces(value))


async def encode_in_pieces(value: Any) -> list[str]:
    pieces = []
    for piece in _pieces(value):
        pieces.append(piece)
        if len(piece) > 1000:
            await asyncio.sleep(0)
    return pieces


def _pieces(value: Any) -> Iterator[str]:
    if _is_small(value):
        yield _dumps(value)
    elif isinstance(value, dict):
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else '{'}{_dumps(str(key))}:"
            yield from _pieces(item)
        yield "}"
    else:
        start, count = 0, PIECE_VALUES
        while start < len(value):
            while count > 1 and not _is_small(value[start : start + count]):
                count //= 2
            yield "," if start else "["
            yield from _pieces(value[start]) if count == 1 else [_dumps(value[start : start + count])[1:-1]]
            start, count = start + count, min(2 * count, PIECE_VALUES)
        yield "]"


def _is_small(value: Any) -> bool:
    left, pending = PIECE_VALUES, [value]
    for each in pending:
        kind = type(each)
        if kind is dict or kind is list or kind is tuple:
            if (left := left - len(each)) < 0:
                return False
            pending += each.values() if kind is dict else each
        elif kind is str and each is not value and (left := left - len(each) // 64) < 0:
            return False
    return True
