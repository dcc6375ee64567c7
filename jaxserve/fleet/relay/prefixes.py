"""A guess at which prompts a replica has in its prefix cache. A wrong guess costs time, and nothing else.

A *mark* stands for one prefix of a prompt: a checksum in its upper half, and in its lower the tokens since the mark
before. Marks lie further apart as a prompt grows, so that even a long one has few.
"""

import zlib
from array import array
from collections import OrderedDict
from collections.abc import Iterator, Sequence

from jaxserve.protocol import Request

STEP, GROWTH = 16, 8  # a mark follows the last by this many tokens, or by this part of the prompt so far
_TOKENS = 2**32 - 1


def marks_of(request: Request) -> list[int]:
    ids, marks = memoryview(array("i", request.prompt_token_ids)), []
    checksum, start = zlib.crc32(ascii((request.tenant, request.cache_salt)).encode()), 0
    while (end := start + max(start // GROWTH, STEP)) <= len(ids):
        checksum = zlib.crc32(ids[start:end], checksum)
        marks.append(checksum << 32 | end - start)
        start = end
    return marks


class Prefixes:
    """The latest marks, up to the tokens that the cache holds."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self._tokens = capacity, 0
        self._marks: OrderedDict[int, None] = OrderedDict()

    def __iter__(self) -> Iterator[int]:
        """In the order that `add` takes: the last to be forgotten first."""
        return reversed(self._marks)

    def add(self, marks: Sequence[int]) -> None:
        for mark in reversed(marks):  # a prefix's head outlasts its tail
            self._tokens += 0 if mark in self._marks else mark & _TOKENS
            self._marks[mark] = None
            self._marks.move_to_end(mark)
        while self._tokens > self.capacity:
            self._tokens -= self._marks.popitem(last=False)[0] & _TOKENS

    def cached_tokens(self, marks: Sequence[int]) -> int:
        tokens = 0
        for mark in marks:
            if mark not in self._marks:
                break
            tokens += mark & _TOKENS
        return tokens
