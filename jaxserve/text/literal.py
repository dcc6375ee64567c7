"""Keeps a chat's text from being read as the tokens that mark turns, tools and images.

A mark is put inside each such token that the text spells. The rendered chat is cut at the marks and encoded piece by
piece, so the model reads the very same characters, as ordinary tokens.
"""

import re
import uuid
from collections.abc import Iterable
from typing import Any

from jaxserve.text.pieces import Pieces

CUT = f"cut{uuid.uuid4().hex}"  # it survives a template's filters, and no caller knows it


class Markup:
    def __init__(self, pieces: Pieces) -> None:
        tokens = (text for text, number in pieces.added_ids.items() if number in pieces.special_ids or _is_tag(text))
        self._pattern = _first_character_of([token for token in tokens if len(token) > 1])

    def cut(self, value: Any) -> Any:
        """A JSON value, with marks in its strings."""
        if isinstance(value, str):
            return self._pattern.sub(rf"\g<0>{CUT}", value)
        if isinstance(value, dict):
            return {self.cut(key): self.cut(item) for key, item in value.items()}
        return [self.cut(item) for item in value] if isinstance(value, list) else value


def _is_tag(token: str) -> bool:
    """Such as `<tool_call>`, which its tokenizer does not call special."""
    return token[0] + token[-1] in ("<>", "[]")


def _first_character_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matching no more than that also finds a token inside another."""
    rests: dict[str, list[str]] = {}
    for token in tokens:
        rests.setdefault(token[0], []).append(re.escape(token[1:]))
    return re.compile("|".join(f"{re.escape(first)}(?={'|'.join(rest)})" for first, rest in rests.items()) or "(?!)")
