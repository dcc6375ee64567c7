"""The fields of a new response that are the assistant's, taken out so that the rest is an ordinary request."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jaxserve.api.http import options
from jaxserve.api.http.errors import Refusal
from jaxserve.api.http.fields import Fields
from jaxserve.api.http.responses.items import Json
from jaxserve.assistant.context import digest
from jaxserve.assistant.tools import calls
from jaxserve.assistant.tools.offer import WEB_SEARCH, Offer
from jaxserve.protocol import checks, limits

PASSAGES = "file_search_call.results"
# All but the first ask for what an item always has.
INCLUDABLE = (PASSAGES, "web_search_call.results", "web_search_call.action.sources", "code_interpreter_call.outputs")
INCLUDABLE += ("message.input_image.image_url",)  # type: ignore[assignment]
CHOICES = {"file_search": "file_search_call", "code_interpreter": "code_interpreter_call", "mcp": "mcp_call"}
CHOICES |= dict.fromkeys(WEB_SEARCH, "web_search_call")


@dataclass(frozen=True)
class Asking:
    body: Json
    conversation: str
    user: str
    may_cut: bool
    with_passages: bool
    semantic_cache: bool
    functions: list[Any]  # the caller's own tools
    server_tools: list[tuple[str, Any]]  # with their paths

    @classmethod
    def read(cls, body: Json) -> "Asking":
        fields = Fields(body)
        named = (
            fields.inner("conversation").name("id")
            if isinstance(body.get("conversation"), dict)
            else fields.name("conversation")
        )
        if named and fields.take("previous_response_id"):
            raise fields.refusal("conversation", "and previous_response_id both give the history; keep one")
        stored = bool(named or fields.take("previous_response_id"))
        may_cut = fields.one_of("truncation", *("auto", "disabled")[:: 1 if stored else -1]) == "auto"
        tools = list(enumerate(fields.take("tools", checks.items, limits.MAX_MESSAGES, default=())))
        ours = {
            i: (f"tools[{i}]", tool) for i, tool in tools if isinstance(tool, dict) and tool.get("type") != "function"
        }
        passages = PASSAGES in fields.take("include", checks.items, limits.MAX_MESSAGES, default=())
        functions, cached = [tool for index, tool in tools if index not in ours], fields.flag("semantic_cache")
        return cls(body, named, options.end_user(fields), may_cut, passages, cached, functions, list(ours.values()))

    def ordinary(self, offer: Offer) -> Json:
        """The body, in which the server's tools are functions like any other."""
        tools = [*self.functions, *({"type": "function"} | tool.function for tool in offer.tools.values())]
        include = [each for each in self.body.get("include") or () if each not in INCLUDABLE]
        own = dict.fromkeys(("conversation", "truncation", "semantic_cache"))
        return self.body | own | {"tools": tools, "include": include, "tool_choice": self._choice(offer, bool(tools))}

    @cached_property
    def mark(self) -> str:
        """Of a conversation's turn that has an idempotency key."""
        key = self.conversation and self.body.get("idempotency_key")
        return digest(key, self.body.get("input")) if key else ""

    def marked(self, turn: list[Json]) -> list[Json]:
        """Its items with the same ids at every try, so that a retry takes the place of an earlier one."""
        given = self.body.get("input")
        own = {each.get("id") for each in given} if isinstance(given, list) else ()
        return [
            each | {"id": f"item_{self.mark}{place:04}"} if self.mark and each["id"] not in own else each
            for place, each in enumerate(turn)
        ]

    def echo(self, ordinary: Json) -> Json:
        """What the response repeats."""
        tools = [*ordinary["tools"][: len(self.functions)], *(tool for _, tool in self.server_tools)]
        choice = self.body.get("tool_choice") or "auto" if self.server_tools else ordinary["tool_choice"]
        own = {"tools": tools, "tool_choice": choice, "truncation": "auto" if self.may_cut else "disabled"}
        return ordinary | own | ({"conversation": {"id": self.conversation}} if self.conversation else {})

    def _choice(self, offer: Offer, any_tools: bool) -> Any:
        choice = self.body.get("tool_choice")
        if choice == "required" and offer.first_search and not any_tools:
            return "auto"
        if not isinstance(choice, dict) or not isinstance(choice.get("type"), str) or choice["type"] not in CHOICES:
            return choice
        fields, kind = Fields(choice, "tool_choice"), CHOICES[choice["type"]]
        if kind == "file_search_call" and offer.first_search:
            return "auto"
        label, name = fields.name("server_label"), fields.name("name")
        named = [each for each, tool in offer.tools.items() if (tool.kind, tool.label) == (kind, label)]
        if not (named := [each for each in named if not name or each == calls.mcp_function(label, name)]):
            raise Refusal("tool_choice names a tool that is not among tools", param="tool_choice")
        functions = [{"type": "function", "name": each} for each in named]
        return functions[0] if len(named) == 1 else {"type": "allowed_tools", "mode": "required", "tools": functions}
