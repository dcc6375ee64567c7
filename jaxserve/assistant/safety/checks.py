"""Runs the configured checks on text, and says where each finds something."""

import asyncio
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxserve.assistant.context import Context, Recent, digest
from jaxserve.assistant.safety import rules
from jaxserve.protocol import TextPair, Unavailable
from jaxserve.text.sentences import sentences

UNIT_BYTES = 400  # a token has at least a byte, so with a hypothesis this fits an encoder's usual 512
INLINE_CHARS = 4096
REMEMBERED = 100_000  # scores, so that a conversation's earlier messages cost nothing

Span = tuple[int, int]


class Finding(NamedTuple):
    start: int
    end: int
    check: str
    score: float = 1.0


class Checks:
    def __init__(self, context: Context) -> None:
        self._context, self.settings = context, context.config.safety.checks
        self._rules = {
            name: rules.RULES[check.rules] if check.rules else [rules.Rule(re.compile(each)) for each in check.patterns]
            for name, check in self.settings.items()
            if not check.model
        }
        self._scores: Recent[float] = Recent(REMEMBERED)

    def is_rule(self, name: str) -> bool:
        return name in self._rules

    async def match(self, names: Iterable[str], text: str) -> list[Finding]:
        """By those of the checks that are rules."""

        def match() -> list[Finding]:
            return [
                Finding(*at, name)
                for name in filter(self.is_rule, names)
                for at in rules.spans(self._rules[name], text)
            ]

        return match() if len(text) <= INLINE_CHARS else await asyncio.to_thread(match)

    async def score(self, name: str, text: str, units: Sequence[Span]) -> list[Finding]:
        """Each unit, with a model's score for it, however low."""
        texts, seconds = [text[start:end] for start, end in units], self._context.config.safety.timeout_seconds
        known = {each: self._scores.get(digest(name, each)) for each in texts}
        if new := [each for each, score in known.items() if score is None]:
            try:
                async with asyncio.timeout(seconds):
                    scores = await self._judge(name, new)
            except TimeoutError:
                raise Unavailable(f"it took over {seconds:g} s") from None
            known |= {
                each: self._scores.put(digest(name, each), score) for each, score in zip(new, scores, strict=True)
            }
        return [Finding(*unit, name, known[each] or 0.0) for unit, each in zip(units, texts, strict=True)]

    def columns(self, name: str) -> list[int]:
        """Those of its model's labels that count."""
        check = self.settings[name]
        labels = [label.lower() for label in self._context.model(check.model, "classify")[1].labels]
        if missing := [label for label in check.labels or ["entailment"] if label.lower() not in labels]:
            raise Unavailable(
                f"the check {name!r} needs the label {missing[0]!r}, and its model has {', '.join(labels)}"
            )
        return [labels.index(label.lower()) for label in check.labels or ["entailment"]]

    async def _judge(self, name: str, texts: list[str]) -> list[float]:
        check, columns = self.settings[name], self.columns(name)
        inputs = [TextPair(text, each) for text in texts for each in check.hypotheses] if check.nli else texts
        values = await self._context.encode(check.model, "classify", inputs)
        return values[:, columns].reshape(len(texts), -1).max(axis=1).tolist()


def passages(text: str) -> list[Span]:
    """Runs of whole sentences that a model takes at once."""
    found: list[Span] = []
    for start, end in sentences(text, UNIT_BYTES):
        fits = found and end - found[-1][0] <= UNIT_BYTES and len(text[found[-1][0] : end].encode()) <= UNIT_BYTES
        found.append((found.pop()[0] if fits else start, end))
    return found
