"""Holds a sample's events back until their text has been checked.

Rules run on the text so far, and its last `HOLD` characters wait, since they may be the start of a match. Models judge
whole sentences. So what is released depends on the text alone, and not on how it fell into events.
"""

import itertools
import re
from dataclasses import replace

from jaxserve.assistant.safety.checks import UNIT_BYTES, Finding
from jaxserve.assistant.safety.guard import Guard, redacted
from jaxserve.protocol import Event, MessageDelta
from jaxserve.protocol.events import joined
from jaxserve.text.sentences import sentences

HOLD = 48  # above the longest secret or number that can have a space inside
HOLD_PHRASES = 160  # for a jailbreak's phrases, and an operator's own patterns
LOOK_BACK = 256
_BREAK = re.compile(r"[^!-~]")  # no key or address goes on past one


class ScreenedSample:
    def __init__(self, guard: Guard, resumed: str = "") -> None:
        self._guard, self._text, self._released, self._judged = guard, resumed, len(resumed), 0
        names = guard.actions("output")
        changing = [name for name, action in names.items() if action != "flag"]
        kinds = {guard.checks.settings[name].rules for name in changing if guard.checks.is_rule(name)}
        self._hold = 0 if not kinds else HOLD if kinds <= {"secrets", "personal_data"} else HOLD_PHRASES
        self._changes = bool(changing)
        self._has_models = not all(map(guard.checks.is_rule, names))
        self._waits_for_models = not all(map(guard.checks.is_rule, changing))
        self._silent: list[Event] = []  # with no text yet. Their tokens belong to the text that follows.
        self._held: list[tuple[int, int, Event]] = []  # with where its text starts and ends
        self._judgements: list[Finding] = []
        self._offset: int | None = None
        self.ended = False

    async def push(self, event: Event) -> list[Event]:
        """The events that can go out now."""
        finished, new = event.finish_reason is not None, _visible(event)
        self._silent.append(event)
        if not new and not finished:
            return []
        event = replace(joined(self._silent), text=new)
        if self._changes and isinstance(event.stop_reason, str):  # its tokens spell more than its text
            event = _rewritten(event, 0, [], len(new) + 1)
        self._held.append((len(self._text), len(self._text) + len(new), event))
        self._text, self._silent = self._text + new, []
        if self._hold and not finished and not _BREAK.search(new):
            return []
        safe, found = await self._examine(finished)
        guard, final = self._guard, [each for each in found if finished or each.end <= safe]
        blocked, hidden = (guard.having(final, "output", action) for action in ("block", "redact"))
        stop = blocked[0].start if blocked else None
        guard.note((each for each in final if stop is None or each.start <= stop), "output")
        if stop is not None:
            await guard.violated()
            return self._end_at(stop, hidden)
        self.ended = finished
        ends = [end for _, end, _ in self._held if end <= safe and not any(f.start < end < f.end for f in hidden)]
        return self._release(ends[-1], hidden) if ends else []

    async def _examine(self, finished: bool) -> tuple[int, list[Finding]]:
        """Up to where no finding can begin that is not known whole, and the findings in what is held."""
        text, guard, first = self._text, self._guard, max(self._released - LOOK_BACK, 0)
        if self._has_models and (units := list(sentences(text, UNIT_BYTES, self._judged, finished=finished))):
            self._judgements += await guard.judged(text, units, "output")
            self._judged = units[-1][1]
        matched = await guard.checks.match(guard.actions("output"), text[first:])
        found = [each._replace(start=each.start + first, end=each.end + first) for each in matched] + self._judgements
        found = [each._replace(start=max(each.start, self._released)) for each in found if each.end > self._released]
        if finished:
            return len(text), found
        safe = self._judged if self._waits_for_models else len(text)
        if self._hold:
            breaks = _BREAK.finditer(text, self._released, max(len(text) - self._hold, 0))
            safe = min(safe, max((each.start() for each in breaks), default=self._released))
        for each in sorted(found, reverse=True):
            if each.start < safe < each.end and guard.actions("output")[each.check] != "flag":
                safe = each.start
        return safe, found

    def _release(self, until: int, hidden: list[Finding], stop: int | None = None) -> list[Event]:
        out = []
        while self._held and (self._held[0][1] <= until or self._held[0][0] < (stop or 0)):
            start, end, event = self._held.pop(0)
            if end > until or any(each.start < end and start < each.end for each in hidden):
                event = _rewritten(event, start, hidden, until)
            self._offset = event.offset if self._offset is None else self._offset
            out.append(replace(event, offset=self._offset))
            self._offset += len(event.token_ids)
        self._released = until
        return out

    def _end_at(self, stop: int, hidden: list[Finding]) -> list[Event]:
        first, last, self.ended = self._held[0][2], self._held[-1][2], True
        out = [replace(each, finish_reason=None, stop_reason=None) for each in self._release(stop, hidden, stop)]
        empty = replace(_rewritten(last, 0, [], 0), prompt_logprobs=None if out else first.prompt_logprobs)
        offset = first.offset if self._offset is None else self._offset
        return [*out, replace(empty, offset=offset, finish_reason="content_filter", stop_reason=None)]


def _pieces(delta: MessageDelta) -> list[str]:
    return [delta.reasoning, delta.content, *(call.arguments for call in delta.tool_calls)]


def _visible(event: Event) -> str:
    """A turn is checked as its reader sees it, which can lag behind its raw text."""
    return event.text if event.message is None else "".join(_pieces(event.message))


def _rewritten(event: Event, start: int, hidden: list[Finding], stop: int) -> Event:
    """Without the tokens, which would spell what is taken out."""
    pieces = [event.text] if event.message is None else _pieces(event.message)
    starts = list(itertools.accumulate(map(len, pieces), initial=start))
    kept = [redacted(piece[: max(stop - at, 0)], hidden, at) for piece, at in zip(pieces, starts, strict=False)]
    message = event.message
    if message:
        calls = zip(message.tool_calls, kept[2:], starts[2:], strict=False)
        message = MessageDelta(
            kept[0], kept[1], tuple(replace(c, arguments=text) for c, text, at in calls if at < stop)
        )
    logprobs = None if event.logprobs is None else ()
    return replace(event, token_ids=(), text="".join(kept), logprobs=logprobs, message=message)
