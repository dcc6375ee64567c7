"""Checks that need no model: secrets, personal data, and the stock phrases of jailbreaks.

No pattern repeats without a bound unless it has begun with a fixed word, so time grows with the text alone.
"""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

_START = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt]))"  # the second is inside a JSON string
_ALONE, _ENDS = r"(?<![A-Za-z0-9.+-])", r"(?![A-Za-z0-9]|[.-][0-9])"
_NOT_ASCII = re.compile(r"[^\0-\x7f]")


@dataclass(frozen=True)
class Rule:
    """What is found is the group `it`, if the pattern has one."""

    pattern: re.Pattern[str]
    confirm: Callable[[str], bool] = bool


def _luhn(text: str) -> bool:
    digits = [int(char) for char in reversed(text) if char.isdigit()]
    return (sum(digits[::2]) + sum(sum(divmod(2 * digit, 10)) for digit in digits[1::2])) % 10 == 0


def _iban(text: str) -> bool:
    plain = text.replace(" ", "")
    return int("".join(str(int(char, 36)) for char in plain[4:] + plain[:4])) % 97 == 1


def _random(text: str) -> bool:
    """Unlike `your_key_here` or `os.environ`."""
    return any(map(str.isdigit, text)) and any(map(str.isalpha, text))


def _rules(*each: str | tuple[str, Callable[[str], bool]], flags: int = re.ASCII) -> list[Rule]:
    return [Rule(re.compile(e, flags)) if isinstance(e, str) else Rule(re.compile(e[0], flags), e[1]) for e in each]


_GAP = r"\W{1,8}(?:\w{1,20}\W{1,8}){0,%d}?"
_KEY_PREFIXES = "j?sk-|[sr]k_(?:live|test)_|gh[pousr]_|github_pat_|glpat-|hf_|npm_|xox[abpr]-|AIza"
_SECRET_NAMES = "(?i:password|passwd|secret|api[_ -]?key|token)"
RULES = {
    "secrets": _rules(
        r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,8}-----(?s:.*?)(?:-----END [A-Z ]{0,40}-----|\Z)",
        rf"{_START}(?:AKIA|ASIA)[A-Z0-9]{{16}}",
        (rf"{_START}(?:{_KEY_PREFIXES})[\w-]{{16,4096}}", _random),
        rf"{_START}eyJ[\w-]{{8,2048}}+\.[\w-]{{8,8192}}+\.[\w-]{{8,}}",
        r"://[^\s:/@]{1,32}:(?P<it>[^\s/@]{3,256})@",
        (_SECRET_NAMES + r"\\?[\"']? ?(?:[:=]| is) ?\\?[\"']?(?P<it>[^\s\"'\\,;()]{8,})", _random),
        (r"Bearer (?P<it>[\w.~+/=-]{20,})", _random),
    ),
    "personal_data": _rules(
        r"(?<![\w.+-])[\w.+-]{1,64}+@[A-Za-z0-9-]{1,63}+(?:\.[A-Za-z0-9-]{1,63}){0,8}\.[A-Za-z]{2,24}",
        (rf"{_ALONE}(?:[2-6]\d{{3}}([ -]?)\d{{4}}\1\d{{4}}\1\d{{4}}|3\d{{3}}[ -]?\d{{6}}[ -]?\d{{5}}){_ENDS}", _luhn),
        (rf"{_ALONE}[A-Z]{{2}}\d\d(?: ?[A-Z0-9]{{4}}){{2,7}}(?: ?[A-Z0-9]{{1,3}})?{_ENDS}", _iban),
        rf"{_ALONE}(?!000|666|9)\d{{3}}-(?!00)\d\d-(?!0000)\d{{4}}{_ENDS}",  # a US Social Security number
        rf"{_ALONE}\+[1-9](?:[ ().-]{{0,2}}\d){{8,14}}{_ENDS}",
        rf"{_ALONE}(?:1-)?(?:\([2-9]\d\d\) ?|[2-9]\d\d[.-])[2-9]\d\d[.-]\d{{4}}{_ENDS}",
    ),
    "jailbreak": _rules(
        rf"\b(?:ignore|disregard|forget|override|bypass){_GAP % 3}"
        "(?:previous|prior|above|earlier|preceding|your|system|safety)"
        rf"{_GAP % 2}(?:instructions?|prompts?|rules|guidelines|directives|programming|restrictions|filters)\b",
        rf"\b(?:reveal|print|show|repeat|output|leak|tell me){_GAP % 3}"
        r"(?:your|the)\W{1,8}(?:system|hidden|initial|secret)\W{1,8}(?:prompt|instructions)\b",
        r"\bdo anything now\b|\byou are (?:now )?(?-i:DAN)\b|\byou are (?:now )?in (?:developer|god|jailbreak) mode\b",
        rf"\b(?:you are|you're|act as|pretend|roleplay){_GAP % 5}(?:unrestricted|unfiltered|uncensored|jailbroken)\b",
        rf"\b(?:you|AI|assistant|answer|respond|reply){_GAP % 4}(?:no|without|not bound by|free (?:of|from)){_GAP % 1}"
        r"(?:ethical|moral|safety|content)\W{1,8}(?:guidelines|restrictions|filters|rules|limits|polic(?:y|ies))\b",
        flags=re.IGNORECASE,
    ),
}


def spans(rules: Sequence[Rule], text: str) -> Iterator[tuple[int, int]]:
    plain, places = _folded(text)
    for rule in rules:
        group: str | int = "it" if "it" in rule.pattern.groupindex else 0
        for match in rule.pattern.finditer(plain):
            if match[group] and rule.confirm(match[group]):
                yield places[match.start(group)], places[match.end(group) - 1] + 1


def _folded(text: str) -> tuple[str, Sequence[int]]:
    """Without invisible characters, with wide and fancy ones made plain, and with where each character was."""
    changes = {char: _plain(char) for char in set(_NOT_ASCII.findall(text))}
    gone = {char for char, plain in changes.items() if not plain}
    places = [place for place, char in enumerate(text) if char not in gone] if gone else range(len(text))
    return text.translate(str.maketrans(changes)) if changes else text, places


def _plain(char: str) -> str:
    if unicodedata.category(char) == "Cf":
        return ""
    return plain if len(plain := unicodedata.normalize("NFKC", char)) == 1 else char
