"""Cuts a page into overlapping chunks that its embedder takes whole, measured by that model's own tokenizer."""

import re
from collections.abc import AsyncGenerator, Awaitable, Callable

Count = Callable[[str], Awaitable[int]]

USUAL_CHARS = 5  # per token, as a first guess
SHORT_SHARE = 6  # a paragraph under this part of a chunk, such as a heading, joins the next
MOST_CHARS = 40  # per token: a tokenizer can make one unknown token of a word of any length
_EDGES = [re.compile(each) for each in (r"\n\n", r"[.!?][\"'”)]*\s|[。！？\n]", r"\s")]  # the best first


async def chunks(text: str, count: Count, size: int, overlap: int) -> AsyncGenerator[str, None]:
    """Each has at most `size` tokens. Where a paragraph is cut, the next repeats at most `overlap` of them.

    One vector for several topics finds none of them well, so a paragraph of some length ends its chunk.
    """
    start, least = 0, USUAL_CHARS * size // SHORT_SHARE
    for gap in (*_EDGES[0].finditer(text), None):
        if gap is None or gap.start() - start >= least:
            async for chunk in _windows(text[start : gap and gap.start()], count, size, overlap):
                yield chunk
            start = gap.end() if gap else start


async def _windows(text: str, count: Count, size: int, overlap: int) -> AsyncGenerator[str, None]:
    start = 0
    while True:
        end = start + await _fitting(text[start : start + MOST_CHARS * size], count, size)
        if end < len(text) and (edge := _edge(text, start + 2 * (end - start) // 3, end)) < end:
            end = edge if await count(text[start:edge]) <= size else end
        if chunk := text[start:end].strip():
            yield chunk
        if end == len(text):
            return
        tail = text[(start + end + 1) // 2 : end]
        back = end - await _fitting(tail[::-1], lambda piece: count(piece[::-1]), overlap) if overlap and tail else end
        start = space.end() if (space := _EDGES[-1].search(text, back - 1, end)) else back


async def _fitting(text: str, count: Count, most: int) -> int:
    """The length of a start of the text that has at most so many tokens, and not far fewer."""
    length = min(USUAL_CHARS * most, len(text))
    if (tokens := await count(text[:length])) < most and length < len(text):
        tokens = await count(text[: (length := min(length * most // max(tokens, 1) + USUAL_CHARS, len(text)))])
    while tokens > most and length > 1:
        tokens = await count(text[: (length := max(length * most // tokens, 1))])
    return length


def _edge(text: str, first: int, last: int) -> int:
    ends = ([match.end() for match in edge.finditer(text, first, last)] for edge in _EDGES)
    return next((each[-1] for each in ends if each), last)
