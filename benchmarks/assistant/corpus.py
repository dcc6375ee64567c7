"""A made-up company's papers, and questions about them. All is model-written and model-labelled."""

import html
from pathlib import Path

import yaml

from tests.media.pdfs import pdf, scanned

_DATA = yaml.safe_load(Path(__file__).with_name("corpus.yaml").read_text())
# Each with its file, and words that its answer has there.
HELD_OUT: list[tuple[str, str, str]] = _DATA["held out"]
QUESTIONS: list[tuple[str, str, str]] = _DATA["questions"] + HELD_OUT
SCAN = "boiler-scan.pdf"


def files() -> dict[str, bytes]:
    def content(name: str, parts: list[str]) -> bytes:
        if name.endswith(".pdf"):
            return scanned(pdf(*parts)) if name == SCAN else pdf(*parts)
        if name.endswith(".html"):
            return f"<html><body>{''.join(f'<p>{html.escape(each)}</p>' for each in parts)}</body></html>".encode()
        return "\n\n".join(parts).encode()

    return {name: content(name, parts) for name, parts in _DATA["files"].items()}


def page_of(name: str, words: str) -> int | None:
    (place,) = (place for place, each in enumerate(_DATA["files"][name], 1) if words in each)
    return place if name.endswith(".pdf") else None
