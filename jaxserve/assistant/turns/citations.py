"""Which sources an answer rests on, as OpenAI's annotations."""

import re
from collections.abc import Sequence

from jaxserve.api.http.responses.items import Json
from jaxserve.text.sentences import sentences

_MARK = re.compile(r"\[(\d{1,3}(?:, ?\d{1,3}){0,9})\]")
_WORD = re.compile(r"\w{4,}|\d+")
SHARED = 0.5  # of a sentence's words, for a source that the model did not name


def cite(text: str, sources: Sequence[Json]) -> list[Json]:
    """Those that the model marked as `[1]`. If it marked none, those whose words its sentences repeat."""
    marks = [(*mark.span(), int(number) - 1) for mark in _MARK.finditer(text) for number in mark[1].split(",")]
    if not (marks := [mark for mark in marks if 0 <= mark[2] < len(sources)]) and sources:
        words = [set(_WORD.findall(each["text"].lower())) for each in sources]
        for start, end in sentences(text, 1000):
            own = set(_WORD.findall(text[start:end].lower()))
            best = max(range(len(sources)), key=lambda index: len(own & words[index]))
            if own and len(own & words[best]) >= SHARED * len(own) and all(best != mark[2] for mark in marks):
                marks.append((start, end, best))
    return [_annotation(sources[index], start, end) for start, end, index in marks]


def _annotation(source: Json, start: int, end: int) -> Json:
    if "url" in source:
        return {
            "type": "url_citation",
            "url": source["url"],
            "title": source["title"],
            "start_index": start,
            "end_index": end,
        }
    return {"type": "file_citation", "index": end} | {name: source[name] for name in ("file_id", "filename", "page")}
