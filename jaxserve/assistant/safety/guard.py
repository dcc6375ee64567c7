"""One request under its tenant's policy: what is blocked, redacted and flagged, and who is throttled."""

import json
import logging
import time
import uuid
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from jaxserve.api import calls
from jaxserve.api.http.errors import Refusal
from jaxserve.assistant.books import own
from jaxserve.assistant.config import Action, SafetyPolicy, Stage
from jaxserve.assistant.context import Context
from jaxserve.assistant.safety.checks import UNIT_BYTES, Checks, Finding, Span, passages
from jaxserve.protocol import JaxserveError, Unavailable
from jaxserve.protocol.errors import RateLimited
from jaxserve.text.sentences import sentences

REDACTED, WITHHELD = "[redacted]", "[withheld by the safety policy]"
FLAGS = "x-safety-flags"
NO_POLICY = SafetyPolicy(max_violations=0)

logger = logging.getLogger("jaxserve")


class Safety:
    def __init__(self, context: Context) -> None:
        self.context, self.checks = context, Checks(context)
        self.counts: Counter[tuple[str, str, str]] = Counter()  # by stage, check and action

    def guard(self) -> "Guard":
        return Guard(self, self.context.config.safety.policies.get(self.context.profile.safety, NO_POLICY))


class Guard:
    def __init__(self, safety: Safety, policy: SafetyPolicy) -> None:
        self._safety, self.checks, self.policy, self._books = safety, safety.checks, policy, safety.context.books
        self.active = bool(policy.input or policy.output or policy.tool)

    def actions(self, stage: Stage) -> dict[str, Action]:
        return getattr(self.policy, stage)

    async def admit(self) -> None:
        """Refuses whoever has been blocked too often of late."""
        most, now = self._most_violations, time.time()
        if most and len(times := await self._violations()) >= most:
            wait = max(times[-most] + self.policy.window_seconds - now, 1)
            self._safety.counts["input", "", "throttle"] += 1
            raise RateLimited(f"the safety policy has blocked {most} requests of yours; retry in {wait:.0f} s", wait)

    async def strict(self, text: str, stage: Stage, *, changeable: bool = True) -> str:
        """The text, redacted. If it is blocked, so is the request."""
        found = await self.findings(text, stage)
        if blocked := self.having(found, stage, "block") or (not changeable and self.having(found, stage, "redact")):
            await self.violated()
            message = f"the request was blocked by the safety check {blocked[0].check!r}"
            raise Refusal(message, code="content_policy_violation")
        return redacted(text, self.having(found, stage, "redact"))

    async def lenient(self, text: str, stage: Stage) -> str:
        """For what the caller has not just written: a tool's result, or history. Blocked text is left out."""
        found = await self.findings(text, stage)
        return WITHHELD if self.having(found, stage, "block") else redacted(text, self.having(found, stage, "redact"))

    async def check_values(self, values: Any, stage: Stage) -> None:
        """For JSON that reaches the prompt, and cannot be rewritten."""
        if values and self.actions(stage):
            await self.strict(text_of(values), stage, changeable=False)

    async def findings(self, text: str, stage: Stage) -> list[Finding]:
        if not text or not (names := self.actions(stage)):
            return []
        units: Sequence[Span] = ()
        if not all(map(self.checks.is_rule, names)):  # an output is judged as it would be in a stream
            units = list(sentences(text, UNIT_BYTES)) if stage == "output" else passages(text)
        self.note(found := await self.checks.match(names, text) + await self.judged(text, units, stage), stage)
        return found

    async def judged(self, text: str, units: Sequence[Span], stage: Stage) -> list[Finding]:
        """What the stage's models find in these parts of the text."""
        found = []
        for name in (name for name in self.actions(stage) if units and not self.checks.is_rule(name)):
            try:
                scored = await self.checks.score(name, text, units)
            except JaxserveError as error:
                logger.warning("the safety check %s failed: %s", name, error)
                self._safety.counts[stage, name, "failure"] += 1
                if self.policy.on_failure == "refuse":
                    raise Unavailable(
                        f"the safety check {name!r} cannot run, so the request is refused; retry"
                    ) from None
                _flag(f"{stage}:{name}:unchecked")
            else:
                found += [each for each in scored if each.score >= self.checks.settings[name].threshold]
        return found

    def having(self, found: Iterable[Finding], stage: Stage, action: Action) -> list[Finding]:
        return sorted(each for each in found if self.actions(stage)[each.check] == action)

    def note(self, found: Iterable[Finding], stage: Stage) -> None:
        """In the reply's header, the metrics and the log, and never with the text."""
        for name in sorted({each.check for each in found}):
            if _flag(f"{stage}:{name}:{(action := self.actions(stage)[name])}"):
                self._safety.counts[stage, name, action] += 1
                fields = {"tenant": calls.tenant(), "stage": stage, "check": name, "action": action}
                logger.info("safety check matched", extra={"fields": fields})

    async def violated(self) -> None:
        if self._most_violations:
            entry = {"id": uuid.uuid4().hex, "at": time.time()}
            await self._books.write(self._record, {}, [entry], create=True, ttl=self.policy.window_seconds)

    @property
    def _most_violations(self) -> int:
        """A stored batch's rows are data, so they neither count nor wait."""
        return 0 if calls.current().caller.batch else self.policy.max_violations

    @property
    def _record(self) -> Any:
        return own("violations", calls.current().user if self.policy.throttle == "user" else "")

    async def _violations(self) -> list[float]:
        try:
            entries, since = await self._books.entries(self._record), time.time() - self.policy.window_seconds
            for old in (each for each in entries if each["at"] <= since):
                await self._books.remove(self._record, old["id"])
        except Unavailable:  # the checks themselves still run
            return []
        return [each["at"] for each in entries if each["at"] > since]


def flags() -> list[str]:
    """Of this call so far, each as `stage:check:action`."""
    return list(filter(None, calls.current().headers.get(FLAGS, "").split(",")))


def _flag(flag: str) -> bool:
    if new := flag not in flags():
        calls.tell({FLAGS: ",".join([*flags(), flag])})
    return new


def text_of(values: Any) -> str:
    """A JSON value's strings, a line each."""
    if isinstance(values, dict):
        values = [each for pair in values.items() for each in pair]
    if isinstance(values, list | tuple):
        return "\n".join(map(text_of, values))
    return values if isinstance(values, str) else json.dumps(values)


def redacted(text: str, found: Iterable[Finding], offset: int = 0) -> str:
    """The text begins at `offset` of the one in which they were found. One that began before it leaves no mark."""
    parts, done = [], offset
    for start, end, *_ in sorted(found):
        if done <= start < offset + len(text):
            parts += [text[done - offset : start - offset], REDACTED]
        done = max(done, end) if start < offset + len(text) else done
    return "".join(parts) + text[done - offset :]
