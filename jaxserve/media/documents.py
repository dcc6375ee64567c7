"""The text of a document: plain text, Markdown, HTML, a PDF, or a picture of a page."""

import codecs
import json
import re
from typing import NamedTuple

from jaxserve.media import confined
from jaxserve.protocol import InvalidRequest

WORKER = "jaxserve.media.document_worker"
MAX_BYTES = 100 * 2**20
MAX_CHARS = 20_000_000
CHECK_SECONDS, READ_SECONDS = 20.0, 3600.0
_BOMS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32", codecs.BOM_UTF8: "utf-8-sig"}
_BOMS |= {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_PICTURE = re.compile(rb"\x89PNG|\xff\xd8\xff|II\*\0|MM\0\*|RIFF....WEBP|GIF8[79]a|BM....\0{4}", re.DOTALL)
_HTML = re.compile(r"\s*(<\?xml[^>]*>\s*)?<(!doctype html|html)", re.IGNORECASE)
_CHARSET = re.compile(rb"<meta[^>]{0,200}charset=[\"']?([\w-]+)", re.IGNORECASE)
_CONTROL = re.compile(r"[\0-\x08\x0e-\x19\x1c-\x1f]")


class Page(NamedTuple):
    number: int | None  # from 1, in a document that has pages
    text: str


async def check(data: bytes, name: str) -> None:
    """Quickly refuses a file that `read` could never take."""
    if (kind := _kind(data, name)) in ("pdf", "picture"):
        await confined.run(confined.python(WORKER, "check", kind), data, "the file", CHECK_SECONDS)


async def read(data: bytes, name: str, seconds: float = READ_SECONDS) -> list[Page]:
    if (kind := _kind(data, name)) == "text":
        pages = [Page(None, _decoded(data))]
    else:
        given = _decoded(data).encode() if kind == "html" else data
        found = await confined.run(confined.python(WORKER, "read", kind), given, "the file", seconds)
        pages = [Page(*page) for page in json.loads(found)]
    if (size := sum(len(page.text) for page in pages)) > MAX_CHARS:
        raise InvalidRequest(f"the file has {size} characters of text; the limit is {MAX_CHARS}")
    pages = [Page(number, _tidy(text)) for number, text in pages]
    if not (pages := [page for page in pages if page.text]):
        raise InvalidRequest("the file holds no text")
    return pages


def _kind(data: bytes, name: str) -> str:
    """By its content where that can tell, since names are often wrong."""
    if len(data) > MAX_BYTES:
        raise InvalidRequest(f"the file has {len(data)} bytes; the limit for a document is {MAX_BYTES}")
    if _PICTURE.match(data):
        return "picture"
    if data.lstrip().startswith(b"%PDF-") or (
        name.lower().endswith(".pdf") and not _HTML.match(_decoded(data[:256], False))
    ):
        return "pdf"
    start = _decoded(data[:8192], False)
    if len(_CONTROL.findall(start)) > 2 + len(start) // 100:  # exports leave a few
        raise InvalidRequest("the file is not text, Markdown, HTML, a PDF or a picture; save it as one of those")
    if not start:
        raise InvalidRequest("the file is empty")
    return "html" if _HTML.match(start) or name.lower().endswith((".html", ".htm", ".xhtml")) else "text"


def _decoded(data: bytes, whole: bool = True) -> str:
    """By its byte order mark; else as UTF-8; else as a page says of itself, or as Windows writes Western text."""
    if marked := next((name for mark, name in _BOMS.items() if data.startswith(mark)), None):
        return data.decode(marked, "replace")
    if (head := data[:400]) and max(head[::2].count(0), head[1::2].count(0)) > 0.4 * len(head):
        return data.decode("utf-16-be" if head[::2].count(0) > head[1::2].count(0) else "utf-16-le", "replace")
    try:
        return codecs.utf_8_decode(data, "strict", whole)[0]
    except UnicodeDecodeError:
        text = data.decode(errors="replace")
    if 2 * text.count("\ufffd") < len(text) - len(text.encode("ascii", "ignore")):  # UTF-8 with a few bad bytes
        return text
    try:
        return data.decode(named[1].decode() if (named := _CHARSET.search(data[:4096])) else "cp1252", "replace")
    except (LookupError, ValueError):
        return data.decode("cp1252", "replace")


def _tidy(text: str) -> str:
    text = _CONTROL.sub("", text.encode(errors="replace").decode()).replace("\ufeff", "").replace("\x1a", "")
    return re.sub(r"\n{3,}", "\n\n", "\n".join(line.rstrip() for line in text.splitlines())).strip()
