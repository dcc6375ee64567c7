"""What all conversions to and from protobuf share: limits on size, strict parsing, and JSON inside a string field."""

import json
import reprlib
from collections.abc import Mapping, Sized
from typing import Any

from google.protobuf.message import DecodeError

from jaxserve.protocol import InvalidRequest, checks, limits

MAX_REQUEST_BYTES = 64 * 2**20  # holds the longest legal prompt in any script
MAX_JSON_CHARS = 2 * limits.MAX_PROMPT_CHARS + limits.MAX_IMAGE_BYTES * 4 // 3  # of one chat


def parse(kind: Any, data: bytes) -> Any:
    message = decode(kind, data)
    refuse_unknown(message)
    return message


def decode(kind: Any, data: bytes) -> Any:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InvalidRequest(f"the request is not a valid {kind.DESCRIPTOR.full_name}") from None


def refuse_unknown(message: Any) -> None:
    """Ignoring a field could change the result."""
    size = message.ByteSize()
    message.DiscardUnknownFields()
    if message.ByteSize() != size:
        raise InvalidRequest("the request has a field that this server does not know; unset it, or upgrade the server")


def optional(message: Any, name: str, default: Any = None) -> Any:
    return getattr(message, name) if message.HasField(name) else default


def check_count(name: str, values: Sized, limit: int) -> None:
    """Counting a repeated field is free, while turning millions of entries into Python objects stalls every stream."""
    if len(values) > limit:
        raise InvalidRequest(f"{name} has {len(values)} entries; the limit is {limit}")


def to_json(name: str, value: Any) -> str:
    def as_dict(other: Any) -> dict[Any, Any]:
        if not isinstance(other, Mapping):
            raise TypeError(f"{reprlib.repr(other)} is not a JSON value")
        return dict(other)

    try:
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=as_dict)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"{name} cannot be sent as JSON: {error}") from None
    return checks.text(name, text, MAX_JSON_CHARS)


def from_json(name: str, text: str, kind: type) -> Any:
    if not text:
        return None
    checks.text(name, text, MAX_JSON_CHARS)
    try:
        value = json.loads(text)
    except RecursionError:
        raise InvalidRequest(f"{name} is nested too deeply; the limit is {limits.MAX_NESTING} levels") from None
    except ValueError as error:
        raise InvalidRequest(f"{name} is not valid JSON: {error}") from None
    if not isinstance(value, kind):
        checks.refuse(name, "a JSON list" if kind is list else "a JSON object", value)
    return value
