"""Reads a PDF, a picture or HTML from standard input, and prints its pages as JSON. `documents.py` starts it."""

import functools
import json
import re
import sys
from collections.abc import Iterator
from html.parser import HTMLParser
from typing import Any

from jaxserve.media.confined import refuse, work
from jaxserve.media.documents import MAX_CHARS
from jaxserve.protocol import InvalidRequest

MAX_PAGES, MAX_SCANNED_PAGES = 5000, 500
SCAN_PIXELS = 1600  # along a page's longer edge
FEW_CHARS = 64  # a page with a picture and less text than this is a scan, perhaps with a stamp or a number on it
HIDDEN = {"script", "style", "template", "noscript", "svg"}
# Hidden by an attribute only if their end tag cannot be left out, or they would hide all that follows.
CLOSED = {"a", "article", "aside", "div", "footer", "form", "header", "nav", "ol", "section", "span", "table", "ul"}
UNSEEN = re.compile(r"display\s*:\s*none|visibility\s*:\s*hidden", re.IGNORECASE)
INLINE = {"a", "abbr", "b", "bdi", "cite", "code", "em", "font", "i", "kbd", "mark", "q", "s", "small", "span"}
INLINE |= {"strong", "sub", "sup", "time", "u", "var", "wbr", "ins", "del", "label", "img"}


def pdf_pages(data: bytes, check: bool) -> Iterator[tuple[int, str]]:
    import pypdfium2 as pdfium

    try:
        document, scanned = pdfium.PdfDocument(data), 0
        if len(document) > MAX_PAGES:
            refuse(f"has {len(document)} pages; the limit is {MAX_PAGES}")
        for number in range(1, 2 if check else len(document) + 1):
            page = document[number - 1]
            text = re.sub(r"[\x02\ufffe]\s*", "", page.get_textpage().get_text_bounded())  # hyphens at lines' ends
            if not check and len(text.strip()) < FEW_CHARS and any(page.get_objects([pdfium.raw.FPDF_PAGEOBJ_IMAGE])):
                if (scanned := scanned + 1) > MAX_SCANNED_PAGES:
                    refuse(f"has over {MAX_SCANNED_PAGES} scanned pages; split it")
                seen = recognized(page.render(SCAN_PIXELS / max(page.get_size())).to_pil())
                text = max(text, seen, key=len)
            page.close()
            yield number, text
    except pdfium.PdfiumError as error:
        refuse("needs a password; save a copy without one" if "password" in str(error) else "is not a whole PDF")


def picture_pages(data: bytes, check: bool) -> Iterator[tuple[int, str]]:
    from jaxserve.media import pictures

    try:
        if (count := pictures.pages(data)) > MAX_SCANNED_PAGES:
            refuse(f"has over {MAX_SCANNED_PAGES} scanned pages; split it")
        for page in range(1 if check else count):
            (picture := pictures.upright(data, page)).thumbnail((SCAN_PIXELS, SCAN_PIXELS))
            yield page + 1, "" if check else recognized(picture)
    except InvalidRequest as error:
        refuse(f"cannot be read: {error}")


@functools.cache
def _reader() -> Any:
    from rapidocr import RapidOCR

    return RapidOCR(params={"Global.log_level": "critical", "EngineConfig.onnxruntime.intra_op_num_threads": 4})


def recognized(picture: Any) -> str:
    """Pieces of one line are joined by spaces."""
    if min(picture.size) < 8:
        return ""
    found, text, foot = _reader()(picture.convert("RGB")), "", -1.0
    if not found.txts and (ink := picture.convert("L").point(lambda level: level < 128).getbbox()):
        left, top, right, bottom = ink  # the detector overlooks a few words on an empty page
        around = max(left - 99, 0), max(top - 99, 0), min(right + 99, picture.width), min(bottom + 99, picture.height)
        found = _reader()(picture.crop(around).convert("RGB"))
    for box, words in zip(found.boxes, found.txts, strict=True) if found.txts else ():
        text, foot = text + (" " if box[:, 1].mean() < foot else "\n") + words, box[:, 1].max()
    return text


class Html(HTMLParser):
    """The text that a reader sees, with a line for each block."""

    def __init__(self) -> None:
        super().__init__()
        self.parts: list[str] = []
        self._hider, self._hidden, self._preformatted = "", 0, 0  # the tag that hides, and how many of it are open

    def handle_starttag(self, tag: str, attrs: Any) -> None:
        own = dict(attrs)
        unseen = tag in CLOSED and ("hidden" in own or UNSEEN.search(own.get("style") or ""))
        if not self._hidden:
            self._hider = tag if tag in HIDDEN or unseen else ""
        self._edge(tag, 1)

    def handle_endtag(self, tag: str) -> None:
        self._edge(tag, -1)

    def handle_data(self, data: str) -> None:
        if not self._hidden:
            self.parts.append(data if self._preformatted else re.sub(r"\s+", " ", data))

    def _edge(self, tag: str, step: int) -> None:
        self._hidden = max(self._hidden + step * (tag == self._hider), 0)
        self._preformatted = max(self._preformatted + step * (tag == "pre"), 0)
        self.parts.append("" if tag in INLINE else " " if tag in ("td", "th") else "\n")


def main(mode: str, kind: str) -> None:
    data, pages, size = sys.stdin.buffer.read(), list[tuple[int | None, str]](), 0
    if kind == "html":
        (parser := Html()).feed(data.decode())
        parser.close()
        return print(json.dumps([(None, "".join(parser.parts).replace("\n ", "\n"))]))
    for page in (pdf_pages if kind == "pdf" else picture_pages)(data, mode == "check"):
        pages.append(page)
        if (size := size + len(page[1])) > MAX_CHARS:
            refuse(f"has over {MAX_CHARS} characters of text; split it")
    print(json.dumps(pages))


if __name__ == "__main__":
    work(main)
