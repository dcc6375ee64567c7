"""Reads a multipart upload as it comes, so that no file is ever held in memory."""

from collections.abc import Callable
from typing import IO

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from jaxserve.api.http.errors import Refusal

MAX_FIELDS = 16
MAX_FIELD_BYTES = 4096  # and of a part's headers


class Form:
    """The part named `file` goes to `file`, and the others into `fields`."""

    def __init__(self, content_type: str, file: IO[bytes]) -> None:
        kind, options = parse_options_header(content_type)
        if kind != b"multipart/form-data" or not options.get(b"boundary"):
            raise Refusal("send the file as multipart/form-data, in a field named file")
        self.fields: dict[str, bytes] = {}
        self.filename: str | None = None
        self._file, self._head, self._name, self._ended = file, b"", "", False
        callbacks: dict[str, Callable[..., None]] = {
            "on_header_field": self._on_head,
            "on_header_value": self._on_head,
            "on_header_end": lambda: self._on_head(b"\n", 0, 1),
            "on_headers_finished": self._on_part,
            "on_part_data": self._on_data,
            "on_end": lambda: setattr(self, "_ended", True),
        }
        try:
            self._parser = MultipartParser(options[b"boundary"], callbacks)  # type: ignore[arg-type]
        except FormParserError as error:
            raise Refusal(f"the form is malformed: {error}") from None

    def write(self, part: bytes) -> None:
        try:
            self._parser.write(part)
        except FormParserError as error:
            raise Refusal(f"the form is malformed: {error}") from None

    def finish(self) -> dict[str, str]:
        if not self._ended:
            raise Refusal("the form is cut short")
        if self.filename is None:
            raise Refusal("file is required", param="file")
        return {name: value.decode(errors="replace") for name, value in self.fields.items()}

    def _on_head(self, data: bytes, start: int, end: int) -> None:
        self._head = _bounded(self._head + data[start:end])

    def _on_part(self) -> None:
        name, head, self._head = b"content-disposition", self._head, b""
        value = next((line[len(name) :] for line in head.split(b"\n") if line.lower().startswith(name)), b"")
        options = parse_options_header(value)[1]
        self._name = options.get(b"name", b"").decode(errors="replace")
        if self._name.endswith("[]") and self._name in self.fields:  # a list, which gets a line for each value
            self.fields[self._name] = _bounded(self.fields[self._name] + b"\n")
            return
        if self._name in self.fields or (self._name == "file" and self.filename is not None):
            raise Refusal(f"the form has {self._name[:80]!r} twice")
        if len(self.fields) == MAX_FIELDS:
            raise Refusal(f"the form has more than {MAX_FIELDS} fields")
        if self._name == "file":
            self.filename = options.get(b"filename", b"").decode(errors="replace") or "file"
        else:
            self.fields[self._name] = b""

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        if self._name == "file":
            self._file.write(data[start:end])
        else:
            self.fields[self._name] = _bounded(self.fields[self._name] + data[start:end])


def _bounded(data: bytes) -> bytes:
    if len(data) > MAX_FIELD_BYTES:
        raise Refusal(f"a field or a header of the form passes the limit of {MAX_FIELD_BYTES} bytes")
    return data
