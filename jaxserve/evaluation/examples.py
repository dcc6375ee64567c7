"""The three kinds of example, and how a suite's line becomes one."""

import difflib
import hashlib
import json
import math
import re
import string
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any

from jaxserve.evaluation.answers import NORMALIZERS
from jaxserve.evaluation.settings import EvalSettings
from jaxserve.protocol import Chat, InvalidRequest, SamplingParams, checks, limits
from jaxserve.text.messages import template_variables

MAX_CHOICES = 256
MAX_ANSWERS = 1024
MAX_PATTERN_CHARS = 1024
DEFAULT_TASK = "default"

_OF_ALL = {"id", "task", "prompt", "messages", "chat_template_kwargs"}
_OF_KIND = {
    "perplexity": {"text", "separator"},
    "exact_match": {"answer", "answers", "normalize", "extract", "stop", "max_tokens"},
    "multiple_choice": {"answer", "answers", "choices", "separator"},
}
KEYS = _OF_ALL.union(*_OF_KIND.values())


@dataclass(frozen=True)
class Context:
    """What the model has read before it answers."""

    text: str = ""  # the prompt; in a chat, the start of the assistant's reply
    messages: tuple[Mapping[str, Any], ...] | None = None  # those before that reply
    variables: Mapping[str, Any] | None = None  # of the chat template


@dataclass(frozen=True, kw_only=True)
class Example:
    where: str
    id: str | None
    task: str
    kind: str
    context: Context
    continuations: tuple[str, ...] = ()  # the text or the choices, as they follow the context
    choices: tuple[str, ...] = ()
    right: tuple[int, ...] = ()  # which of the choices
    answers: tuple[str, ...] = ()
    normalize: str | None = None
    extract: str | None = None
    stop: tuple[str, ...] = ()
    max_tokens: int | None = None

    @cached_property
    def key(self) -> str:
        """A hash of all that decides its score, and not of its id or place. It is part of the report's format."""
        context = [self.context.text, self.context.messages, self.context.variables]
        matching = [sorted(set(self.answers)), self.normalize, self.extract, sorted(self.stop), self.max_tokens]
        content = [self.task, self.kind, context, self.continuations, self.choices, self.right, matching]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def example_of(row: Mapping[str, Any], where: str, settings: EvalSettings) -> Example:
    """Raises `InvalidRequest`."""
    row = {key: plain for key, value in row.items() if (plain := _untabled(value)) is not None}
    _refuse_misspelling(row)
    answered = "answer" in row or "answers" in row
    kind = "multiple_choice" if "choices" in row else "exact_match" if answered else "perplexity"
    context = _context(row)
    if kind == "perplexity" and "text" not in row:
        if context.messages is None or not context.text:
            raise InvalidRequest(
                "nothing says what to score; give text, or a prompt and its answer, or a prompt, choices and answer. "
                f"The line has {_listed(row)}"
            )
        row["text"], context = context.text, Context("", context.messages, context.variables)
    if kind != "perplexity" and context.messages is None and not context.text:
        raise InvalidRequest(f"the prompt is missing or empty; give prompt or messages. The line has {_listed(row)}")
    if strays := sorted(row.keys() & KEYS - _OF_ALL - _OF_KIND[kind]):
        raise InvalidRequest(f"{strays[0]} does not apply to {kind.replace('_', ' ')}, which this line is; remove it")
    own: dict[str, Any]
    if kind == "perplexity":
        own = {"continuations": (_following(context, _filled("text", row["text"]), row),)}
    else:
        own = _choices(row, context) if kind == "multiple_choice" else _matching(row, context, settings)
    task, label = _name("task", row.get("task", "")), _name("id", row.get("id", ""))
    return Example(where=where, id=label or None, task=task or DEFAULT_TASK, kind=kind, context=context, **own)


def _untabled(value: Any) -> Any:
    """Mixed kinds leave gaps in a data frame. It writes those as null or NaN, and the integers beside them as 8.0."""
    if not isinstance(value, float):
        return value
    return None if math.isnan(value) else int(value) if value.is_integer() and abs(value) < 2**53 else value


def _refuse_misspelling(row: Mapping[str, Any]) -> None:
    """Other keys are let be, but a line without its `choices` would pass for another kind."""
    for key in row:
        if key not in KEYS and (
            near := difflib.get_close_matches(key[:64].strip().lower(), KEYS - row.keys(), 1, 0.85)
        ):
            raise InvalidRequest(f"unknown key {key[:64]!r}; did you mean {near[0]}?")


def _listed(row: Mapping[str, Any]) -> str:
    return ", ".join(repr(key[:40]) for key in list(row)[:8]) or "no keys"


def _name(name: str, value: Any) -> str:
    text = checks.text(name, str(value) if type(value) is int else value, limits.MAX_NAME_CHARS)
    return unicodedata.normalize("NFKC", text).strip()


def _filled(name: str, value: Any) -> str:
    if not checks.text(name, value, limits.MAX_PROMPT_CHARS).strip():
        raise InvalidRequest(f"{name} is empty; fill it, or remove the line")
    return value


def _context(row: Mapping[str, Any]) -> Context:
    if "prompt" in row and "messages" in row:
        raise InvalidRequest("the line has both prompt and messages; keep one")
    given = row.get("messages", row.get("prompt", ""))
    if "messages" not in row and not isinstance(given, list):
        if "chat_template_kwargs" in row:
            raise InvalidRequest("chat_template_kwargs needs messages in place of a prompt")
        return Context(checks.text("prompt", given, limits.MAX_PROMPT_CHARS))
    variables = row.get("chat_template_kwargs", {})
    last = template_variables(Chat(given, chat_template_kwargs=variables))["messages"][-1]
    if last["role"] != "assistant":
        return Context("", tuple(given), variables)
    if last.get("tool_calls"):
        raise InvalidRequest("the last message calls a tool, and only text can be scored; end the chat with text")
    return Context(last["content"], tuple(given[:-1]), variables)


def _following(context: Context, text: str, row: Mapping[str, Any]) -> str:
    touching = context.text and not context.text[-1].isspace() and not text[0].isspace()
    return checks.text("separator", row.get("separator", " " if touching else ""), limits.MAX_NAME_CHARS) + text


def _answers(row: Mapping[str, Any]) -> tuple[Any, ...]:
    if "answer" in row and "answers" in row:
        raise InvalidRequest("the line has both answer and answers; keep one")
    given = row.get("answer", row.get("answers", []))
    if not (answers := checks.items("answer", given if isinstance(given, list) else [given], MAX_ANSWERS)):
        raise InvalidRequest("the answer is missing; give one, or a list of those that are right")
    return answers


def _choices(row: Mapping[str, Any], context: Context) -> dict[str, Any]:
    listed = checks.items("choices", row["choices"], MAX_CHOICES)
    choices = tuple(_filled(f"choices[{index}]", choice) for index, choice in enumerate(listed))
    if len(choices) < 2:
        raise InvalidRequest(f"choices has {len(choices)} entries; give at least 2")
    named = {choices[_index(answer, choices)] for answer in _answers(row)}  # a choice can be listed twice
    return {
        "choices": choices,
        "continuations": tuple(_following(context, choice, row) for choice in choices),
        "right": tuple(index for index, choice in enumerate(choices) if choice in named),
    }


def _index(answer: Any, choices: tuple[str, ...]) -> int:
    if type(answer) in (int, float) and answer in range(len(choices)):
        return int(answer)
    if isinstance(answer, str):
        for names in ([choice.strip() for choice in choices], list(string.ascii_uppercase[: len(choices)])):
            if answer.strip() in names:
                return names.index(answer.strip())
    checks.refuse("answer", f"a choice's text, its letter, or its index from 0 to {len(choices) - 1} unquoted", answer)


def _matching(row: Mapping[str, Any], context: Context, settings: EvalSettings) -> dict[str, Any]:
    normalize = row.get("normalize", settings.normalize)
    if not isinstance(normalize, str) or normalize not in NORMALIZERS:
        checks.refuse("normalize", f"one of {', '.join(NORMALIZERS)}", normalize)
    answers = tuple(_spelled(answer) for answer in _answers(row))
    if normalize != "strip":
        answers = tuple(unicodedata.normalize("NFC", answer) for answer in answers)
    for answer in answers:
        if not NORMALIZERS[normalize](answer):
            raise InvalidRequest(f"normalize={normalize} leaves nothing of the answer {answer[:40]!r}; try strip")
    if (extract := row.get("extract")) is not None:
        try:
            re.compile(checks.text("extract", extract, MAX_PATTERN_CHARS))
        except (re.error, OverflowError, RecursionError) as error:
            raise InvalidRequest(f"extract is not a regular expression: {error}") from None
    sampling = SamplingParams(
        stop=row.get("stop", "\n" if context.messages is None else ()),
        max_tokens=row.get("max_tokens", settings.max_tokens),
    )
    generating = {"stop": sampling.stop, "max_tokens": sampling.max_tokens}
    return {"answers": answers, "normalize": normalize, "extract": extract, **generating}


def _spelled(answer: Any) -> str:
    if isinstance(answer, float) and (value := Decimal(repr(answer))).is_finite():
        return format(value.normalize(), "f")
    return _filled("answer", json.dumps(answer) if isinstance(answer, int) else answer)
