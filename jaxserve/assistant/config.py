"""The `--assistant` settings. docs/assistant.md describes the keys."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from jaxserve.fleet import policy
from jaxserve.fleet.policy import Name, Strict

DAY = 86_400


def _url(url: str) -> str:
    if (parts := urlsplit(url)).scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("must be an http:// or https:// URL")
    return url


def _pattern(pattern: str) -> str:
    try:
        if re.compile(pattern).fullmatch(""):
            raise ValueError("matches the empty text")
    except re.error as error:
        raise ValueError(f"is not a regular expression: {error}") from None
    return pattern


Url = Annotated[str, AfterValidator(_url)]
Label = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_/-]{0,63}$")]
Share = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0, le=10**6)]
Action = Literal["block", "redact", "flag"]
Stage = Literal["input", "output", "tool"]


class Conversations(Strict):
    ttl_days: Positive = 30
    response_ttl_days: Positive = 7
    tenant_storage_mb: Positive = 2000


class Check(Strict):
    rules: Literal["secrets", "personal_data", "jailbreak"] | None = None
    patterns: list[Annotated[str, AfterValidator(_pattern)]] = []
    classifier: Name = ""
    labels: list[Name] = []
    nli: Name = ""
    hypotheses: list[Annotated[str, Field(min_length=1, max_length=100)]] = []
    threshold: Share = 0.5

    @model_validator(mode="after")
    def _one_kind(self) -> "Check":
        if sum(map(bool, (self.rules, self.patterns, self.classifier, self.nli))) != 1:
            raise ValueError("needs exactly one of rules, patterns, classifier and nli")
        if bool(self.classifier) != bool(self.labels) or bool(self.nli) != bool(self.hypotheses):
            raise ValueError("a classifier goes with labels, and nli with hypotheses")
        return self

    @property
    def model(self) -> str:
        return self.classifier or self.nli


class SafetyPolicy(Strict):
    input: dict[Label, Action] = {}
    output: dict[Label, Action] = {}
    tool: dict[Label, Action] = {}
    on_failure: Literal["refuse", "allow"] = "refuse"
    max_violations: Annotated[int, Field(ge=0, le=1000)] = 5
    window_seconds: Positive = 600
    throttle: Literal["user", "tenant"] = "user"


class Safety(Strict):
    checks: dict[Label, Check] = {}
    policies: dict[Name, SafetyPolicy] = {}
    timeout_seconds: Positive = 30


class Retrieval(Strict):
    embedder: Name
    reranker: Name = ""
    qdrant_url: Url | None = None
    qdrant_api_key: str | None = None
    query_prefix: str = ""
    passage_prefix: str = ""
    chunk_tokens: Annotated[int, Field(ge=16, le=4096)] = 200
    overlap_tokens: Annotated[int, Field(ge=0, le=2048)] = 40
    passages: Annotated[int, Field(ge=1, le=50)] = 5
    searches: Literal["always", "model"] = "always"


class Cache(Strict):
    threshold: Share = 0.97
    ttl_days: Positive = 1


class WebSearch(Strict):
    provider: Literal["searxng", "brave"]
    url: Url
    api_key: str = ""
    results: Annotated[int, Field(ge=1, le=20)] = 5


class Python(Strict):
    seconds: Annotated[float, Field(gt=0, le=600)] = 5
    memory_mb: Annotated[int, Field(ge=8, le=2**14)] = 128


class McpServer(Strict):
    command: list[str] = []
    env: dict[str, str] = {}
    url: Url | None = None
    headers: dict[str, str] = {}
    allowed_tools: list[Name] | None = None

    @model_validator(mode="after")
    def _one_way(self) -> "McpServer":
        if bool(self.command) == bool(self.url):
            raise ValueError("needs either a command or a url")
        return self


class Tools(Strict):
    max_calls: Annotated[int, Field(ge=1, le=100)] = 8
    timeout_seconds: Positive = 30
    max_output_chars: Annotated[int, Field(ge=100, le=10**6)] = 4000
    web_search: WebSearch | None = None
    python: Python | None = None
    mcp: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9-]{1,32}$")], McpServer] = {}


class Images(Strict):
    allowed_hosts: list[Name] = []
    detail: Literal["low", "high"] = "high"


class Speech(Strict):
    transcriber: str = ""
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    voices: dict[Name, str] = {}


class Profile(Strict):
    system_prompt: str = ""
    safety: str = ""
    tools: list[Name] | None = None
    history: Literal["trim", "relevant", "summarize"] = "trim"
    max_prompt_tokens: Annotated[int, Field(ge=0, le=2**31)] = 0


class Assistant(Strict):
    folder: str = ""
    page: bool = True
    conversations: Conversations = Conversations()
    safety: Safety = Safety()
    retrieval: Retrieval | None = None
    semantic_cache: Cache | None = None
    tools: Tools = Tools()
    images: Images = Images()
    speech: Speech = Speech()
    defaults: Profile = Profile()
    tenants: dict[Name, Profile] = {}

    @model_validator(mode="after")
    def _consistent(self) -> "Assistant":
        for name, each in self.safety.policies.items():
            if unknown := {*each.input, *each.output, *each.tool} - self.safety.checks.keys():
                raise ValueError(f"the policy {name!r} has {min(unknown)!r}, which is not among safety.checks")
        tools = {"file_search", "web_search", "code_interpreter", *self.tools.mcp}
        for name, profile in (("defaults", self.defaults), *self.tenants.items()):
            if profile.safety and profile.safety not in self.safety.policies:
                raise ValueError(f"{name!r} has the policy {profile.safety!r}, which is not among safety.policies")
            if unknown := {*(profile.tools or ())} - tools:
                raise ValueError(f"{name!r} has the tool {min(unknown)!r}; these exist: {', '.join(sorted(tools))}")
            if not self.retrieval and (profile.history == "relevant" or self.semantic_cache):
                raise ValueError("`history: relevant` and semantic_cache need retrieval's embedder")
        if self.safety.policies and not any(each.safety for each in (self.defaults, *self.tenants.values())):
            raise ValueError("nobody has one of safety.policies; name one as defaults.safety")
        return self

    def profile(self, tenant: str) -> Profile:
        own = self.tenants.get(tenant)
        return self.defaults.model_copy(update=own.model_dump(exclude_unset=True)) if own else self.defaults


def read(given: str | Mapping[str, Any]) -> Assistant:
    """A YAML file's name, or its content from a `--config` file."""
    if isinstance(given, Mapping):
        return policy.validated(Assistant, given, "assistant")
    values = policy.document(policy.read(given, "the assistant's file"), given, "`safety` and `retrieval`")
    return policy.validated(Assistant, values, given)
