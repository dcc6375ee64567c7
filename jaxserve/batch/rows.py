"""What a job makes of a row's columns: its id, its prompt and its settings. The rest pass through."""

import dataclasses
import functools
import hashlib
import json
import math
import reprlib
import string
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

from jaxserve.batch.reading.records import Record, is_decoded
from jaxserve.batch.settings import RowSettings
from jaxserve.protocol import ConfigError, InvalidRequest, SamplingParams, checks

MAX_ID_CHARS = 1024
SAMPLING = (
    *(spec.name for spec in dataclasses.fields(SamplingParams)),
    *("max_completion_tokens", "response_format", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
)
CHAT = ("tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs")
PROMPTS = {  # the columns that can hold a row's input
    "generate": ("prompt", "messages", "prompt_token_ids"),
    "score": ("prompt", "messages", "prompt_token_ids", "query"),
    "embed": ("prompt", "prompt_token_ids"),
    "classify": ("prompt", "prompt_token_ids"),
}
_OTHERS = {"generate": (*SAMPLING, *CHAT), "score": ("completion", "document")}
_TEXTS = {"prompt", "completion", "query", "document", "guided_regex", "guided_grammar", "logprobs_mode"}
_ENDINGS = {"prompt_tokens": None, "completion_tokens": None, "error": None}
OUTPUTS: dict[str, dict[str, Any]] = {
    task: dict.fromkeys(("id", *own)) | _ENDINGS
    for task, own in {
        "generate": ("text", "finish_reason"),
        "score": ("score",),
        "embed": ("embedding",),
        "classify": ("text", "probs"),
    }.items()
}
EXTRAS = {"n": "samples", "logprobs": "logprobs", "tools": "tool_calls"}  # a job that has the one writes the other


@dataclass(slots=True)
class Row:
    """All that a worker needs."""

    index: int  # in the output
    id: str
    where: str
    values: dict[str, Any]  # by role
    fault: str | None = None

    def seed(self, job_seed: int) -> int:
        """It is part of the progress format. 53 bits survive any JSON reader."""
        return int.from_bytes(hashlib.sha256(f"{job_seed}:{self.id}".encode()).digest()[:8], "big") >> 11

    def order(self) -> str:
        """Rows that are close in this order start alike."""
        values = self.values["body"] if isinstance(self.values.get("body"), dict) else self.values
        start = next((values[key] for key in (*PROMPTS["score"], "input") if key in values), "")
        return start if isinstance(start, str) else json.dumps(start, default=str)


class Result(NamedTuple):
    index: int  # type: ignore[assignment]
    columns: dict[str, Any]
    failed: bool = False
    prompt_tokens: int = 0
    completion_tokens: int = 0
    fingerprint: str = ""


class Split(NamedTuple):
    roles: dict[str, str]  # each of these is from a name to a key of the row
    fields: dict[str, str]  # of the template
    passing: dict[str, str]


class Columns:
    """Roles and template fields are found whatever their case."""

    def __init__(self, settings: RowSettings) -> None:
        self.openai = False  # rows are lines of an OpenAI batch
        self.from_cells = False  # a cell's line breaks follow its file's, and a prompt should not
        self.settings, self._pieces = settings, _pieces(settings.template)
        self.fields = {name for _, name in self._pieces if name is not None}
        self._prompts = () if self.fields else PROMPTS[settings.task]
        self._roles = {"id", *self._prompts, *_OTHERS.get(settings.task, ())}
        self._kept = {_folded(name) for name in settings.keep or ()}
        self.split = functools.lru_cache(256)(self._split)

    def suffices(self, keys: Sequence[str]) -> bool:
        names = {_folded(self.renamed(key)) for key in keys}
        return names >= set(map(_folded, self.fields)) if self.fields else not names.isdisjoint(self._prompts)

    def renamed(self, key: str) -> str:
        return self.settings.rename.get(key, key) if self.settings.rename else key

    def row(self, index: int, record: Record, default_id: str | None = None) -> Row:
        row = Row(index, default_id or record.default_id, record.where, {})
        try:
            self.fill(row, record.values())
        except InvalidRequest as error:
            row.fault = str(error)
        return row

    def fill(self, row: Row, values: Mapping[str, Any]) -> None:
        if self.openai:
            row.id, row.values = _id("custom_id", values.get("custom_id")), dict(values)
            return
        if self.from_cells:
            values = {key: cell.replace("\r\n", "\n") for key, cell in values.items()}
        split = self.split(tuple(values))
        given = {role: values[key] for role, key in split.roles.items() if not _is_missing(values[key])}
        if "id" in given:
            row.id = _id("id", given.pop("id"))
        row.values = {role: _typed(role, value) for role, value in given.items()}
        if self.fields:
            row.values["prompt"] = self._render({name: values[key] for name, key in split.fields.items()})
        elif len(prompts := [role for role in self._prompts if role in given]) > 1:
            raise InvalidRequest(f"the row has both {prompts[0]} and {prompts[1]}; --rename the one that is not meant")
        elif not prompts:
            raise InvalidRequest(f"the row has no {' or '.join(self._prompts[:2])}")

    def _split(self, keys: tuple[str, ...]) -> Split:
        split, seen = Split({}, {}, {}), dict[str, str]()
        for key in keys:
            folded = _folded(name := self.renamed(key))
            if not is_decoded(name):
                raise InvalidRequest(f"the column name {reprlib.repr(name)} is not valid Unicode")
            if (other := seen.setdefault(folded, key)) != key:
                raise ConfigError(f"the columns {other!r} and {key!r} have one name; give --rename '{key}=NEW'")
            split.fields.update(fields := {field: key for field in self.fields if _folded(field) == folded})
            if folded == "id" or (folded in self._roles and not fields):
                split.roles[folded] = key
            elif not fields:
                split.passing[name] = key
            if folded in self._kept and folded != "id":
                split.passing[name] = key
        return split

    def _render(self, values: Mapping[str, Any]) -> str:
        texts = []
        for literal, name in self._pieces:
            value = "" if name is None else values.get(name)
            if value is None:
                raise InvalidRequest(f"the row has no {name!r}, which the template needs")
            plain = isinstance(value, str | Decimal)
            texts += [literal, str(value) if plain else json.dumps(value, ensure_ascii=False, default=str)]
        return "".join(texts)


def is_openai(values: Mapping[str, Any]) -> bool:
    return "custom_id" in values and (isinstance(values.get("body"), dict) or {"method", "url"} <= values.keys())


def model_of(line: Mapping[str, Any]) -> str:
    name = body.get("model") if isinstance(body := line.get("body"), dict) else None
    return name if isinstance(name, str) else ""


def _folded(name: str) -> str:
    return name.strip().lower()


def _pieces(template: str | None) -> list[tuple[str, str | None]]:
    """Python's format syntax, but a field is only ever a column's name."""
    if template is None:
        return []
    advice = "write a column as {name}, and a brace itself as {{ or }}"
    try:
        parsed = list(string.Formatter().parse(template))
    except ValueError as error:
        raise ConfigError(f"the template is malformed ({error}); {advice}") from None
    if any(name == "" or spec or conversion for _, name, spec, conversion in parsed):
        raise ConfigError(f"the template has braces around something that is not a column's name; {advice}")
    if all(name is None for _, name, _, _ in parsed):
        raise ConfigError(f"the template names no column; {advice}")
    return [(literal, name) for literal, name, _, _ in parsed]


def _is_missing(value: Any) -> bool:
    return value is None or value == "" or (isinstance(value, float) and math.isnan(value))


def _id(name: str, value: Any) -> str:
    whole = isinstance(value, float | Decimal) and math.isfinite(value) and value == int(value)
    if whole or type(value) is int:
        value = str(int(value))
    if isinstance(value, uuid.UUID):
        value = str(value)
    if not isinstance(value, str) or not value:
        checks.refuse(name, "a string or an integer", value)
    return checks.text(name, value, MAX_ID_CHARS)


def _typed(role: str, value: Any) -> Any:
    """A CSV cell is always text, and pandas makes floats of the integers in a column with gaps."""
    if isinstance(value, str) and role not in _TEXTS:
        word = value.strip().lower()
        try:
            parsed = json.loads(word if word in ("true", "false") else value)
        except (ValueError, RecursionError):
            return value  # for its own check to refuse, unless it is a stop string or a tool choice
        value = parsed if role != "stop" or isinstance(parsed, list) else value
    if isinstance(value, Decimal):
        value = float(value)
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        return int(value)
    return value
