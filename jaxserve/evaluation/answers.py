"""What counts as the same answer. A change here changes scores, and so needs a new version of the report."""

import re
import string
import unicodedata
from collections.abc import Callable
from decimal import Decimal

_OPENING = " \"'`*“”‘’«»¡¿"
_CLOSING = _OPENING + ".,;:!?。、"
_NUMBER = re.compile(
    r"(?:(?<![\w)])-[$€£]?)?(?:(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?|(?<![\w.])\.[0-9]+)"
)
_ARTICLE = re.compile(r"\b(?:a|an|the)\b")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def basic(text: str) -> str:
    """Punctuation inside stays, since -5, 3.5 and C++ are not 5, 35 and C."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).lstrip(_OPENING).rstrip(_CLOSING)


def squad(text: str) -> str:
    return " ".join(_ARTICLE.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split())


def number(text: str) -> str:
    """The last one, in one spelling."""
    if not (found := _NUMBER.findall(unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-"))):
        return ""
    value = Decimal(re.sub("[,$€£]", "", found[-1]))
    digits = format(value or Decimal(0), "f")
    return digits.rstrip("0").removesuffix(".") if "." in digits else digits


NORMALIZERS: dict[str, Callable[[str], str]] = {"basic": basic, "strip": str.strip, "squad": squad, "number": number}


def extracted(output: str, pattern: str | None) -> str:
    """The pattern's last match, or the first group that took part in it."""
    if pattern is None:
        return output
    if not (matches := list(re.finditer(pattern, output))):
        return ""
    return next((group for group in matches[-1].groups() if group is not None), matches[-1][0])
