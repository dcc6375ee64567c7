"""Cuts text into sentences. Where one ends depends on no text after the next character, so a stream can use it."""

import re
from collections.abc import Iterator

_TITLES = "".join(
    rf"(?<!\b{title})" for title in ("Mr", "Mrs", "Ms", "Dr", "St", "Prof", r"e\.g", r"i\.e", "vs", "[A-Z]")
)
_END = re.compile(rf"(?:{_TITLES}\.|[!?…])[\"'”’)\]]*(?=\s)|[。！？]|(?<=\S)(?=[ \t\r]*\n)")
_SPACE = re.compile(r"\s*")


def sentences(text: str, most: int, start: int = 0, *, finished: bool = True) -> Iterator[tuple[int, int]]:
    """The start and end of each, without the space between them. One of over `most` bytes is cut at a space.

    Unless the text is `finished`, a last one that may go on is left out.
    """
    while (start := _SPACE.match(text, start).end()) < len(text):  # type: ignore[union-attr]
        reach = start + len(text[start : start + most].encode(errors="replace")[:most].decode(errors="ignore"))
        if (found := _END.search(text, start, reach + 1)) and found.end() <= reach:
            end = found.end()
        elif reach < len(text):
            end = space if (space := text.rfind(" ", start, reach + 1)) > start else reach
        elif finished:
            end = start + len(text[start:].rstrip())
        else:
            return
        yield start, (start := end)
