"""The server's tools that one request asks for: how each is described to the model, and how a call of it is run."""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from jaxserve.api.http.errors import Refusal
from jaxserve.api.http.fields import Fields
from jaxserve.api.http.responses.items import Json, unsupported_type
from jaxserve.assistant.context import Context
from jaxserve.assistant.fetching import FetchFailed
from jaxserve.assistant.retrieval.search import Wish, search
from jaxserve.assistant.retrieval.stores import Stores
from jaxserve.assistant.safety.guard import WITHHELD, Guard, text_of
from jaxserve.assistant.tools import calls, web
from jaxserve.assistant.tools.mcp import McpServers
from jaxserve.assistant.tools.sandbox import Sandbox
from jaxserve.protocol import Overloaded, PermissionDenied, Unavailable, checks, limits

MAX_STORES, MAX_DOMAINS = 8, 100
WEB_SEARCH = ("web_search", "web_search_2025_08_26", "web_search_preview", "web_search_preview_2025_03_11")


@dataclass(frozen=True)
class Tool:
    kind: str  # of its items
    function: Json
    begin: Callable[[Json], Json]  # from the arguments, the item's own fields
    run: Callable[[Json], Awaitable[Json]]  # from the item, what it gains. A failure of the tool is a result too.
    label: str = ""  # of its MCP server


@dataclass
class Offer:
    tools: dict[str, Tool] = field(default_factory=dict)  # by function
    first_search: Tool | None = None  # that is run on the user's message, unasked
    stores: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Toolbox:
    """What the server has."""

    context: Context
    stores: Stores | None
    sandbox: Sandbox | None
    mcp: McpServers | None

    def names(self) -> list[str]:
        """Of those that the caller may use."""
        config, allowed = self.context.config, self.context.profile.tools
        present = {"file_search": self.stores, "web_search": config.tools.web_search, "code_interpreter": self.sandbox}
        return [
            name
            for name, there in (present | config.tools.mcp).items()
            if there and (allowed is None or name in allowed)
        ]

    async def offer(self, asked: list[tuple[str, Any]], guard: Guard) -> Offer:
        """Each is a tool of the request, and its path."""
        offer = Offer()
        for path, given in asked:
            fields = Fields(given, path)
            kind = "web_search" if (kind := fields.name("type")) in WEB_SEARCH else kind
            makers = {
                "file_search": self._files,
                "web_search": self._web,
                "code_interpreter": self._code,
                "mcp": self._mcp,
            }
            if kind not in makers:
                raise unsupported_type(path, kind, ["function", *makers])
            name = fields.require("server_label", checks.text, 256) if kind == "mcp" else kind
            if name not in self.names() or (kind == "mcp" and name not in self.context.config.tools.mcp):
                had = ", ".join(self.names()) or "none"
                raise PermissionDenied(f"{path} asks for {name!r}; the tools that you have here: {had}")
            for tool in await makers[kind](fields, guard, offer):
                if offer.tools.setdefault(tool.function["name"], tool) is not tool:
                    raise Refusal(f"{path} is there twice; keep one", param=path)
        if self.stores and self.stores.settings.searches == "always":
            offer.first_search = offer.tools.pop(calls.FUNCTIONS["file_search_call"], None)
        return offer

    async def _files(self, fields: Fields, guard: Guard, offer: Offer) -> list[Tool]:
        stores = self.stores
        assert stores
        listed = fields.require("vector_store_ids", checks.items, MAX_STORES)
        wish = Wish.read(fields, stores.settings.passages)
        fields.finish()
        if not listed:
            raise fields.refusal("vector_store_ids", "is empty; name a vector store")
        offer.stores = [(await stores.use(checks.text("a vector store's id", each, 256)))["id"] for each in listed]

        async def run(item: Json) -> Json:
            found = await search(stores, offer.stores, item["queries"], wish)
            return {"results": await _screened(guard, found, "filename", "text")}

        function = _function("file_search_call", "Searches the user's documents.", "query", "What to look for.")
        return [Tool("file_search_call", function, lambda given: {"queries": [given["query"]], "results": []}, run)]

    async def _web(self, fields: Fields, guard: Guard, _: Offer) -> list[Tool]:
        settings, filters = self.context.config.tools, fields.inner("filters")
        domains = [
            checks.text("a domain", d, 256)
            for d in filters.take("allowed_domains", checks.items, MAX_DOMAINS, default=())
        ]
        fields.ignore("search_context_size", "user_location")
        fields.unsupported("external_web_access", True)
        filters.finish()
        fields.finish()

        async def run(item: Json) -> Json:
            assert settings.web_search
            try:
                found = await web.search(
                    settings.web_search, item["action"]["query"], domains, settings.timeout_seconds
                )
            except FetchFailed as error:
                return {"status": "failed", "error": f"the search provider failed: {error}"}
            results = await _screened(guard, found, "url", "title", "snippet")
            sources = [{"type": "url", "url": each["url"]} for each in results]
            return {"results": results, "action": item["action"] | {"sources": sources}}

        def begin(given: Json) -> Json:
            return {"action": {"type": "search", "query": given["query"]}, "results": []}

        function = _function("web_search_call", "Searches the web.", "query", "What to look for.")
        return [Tool("web_search_call", function, begin, run)]

    async def _code(self, fields: Fields, guard: Guard, _: Offer) -> list[Tool]:
        (container := fields.inner("container")).one_of("type", "auto")
        container.unsupported("file_ids", [], instead="the sandbox has no files; put the data into the input")
        container.unsupported("network_policy", {"type": "disabled"}, instead="the sandbox has no network")
        container.finish()
        fields.finish()

        async def run(item: Json) -> Json:
            assert self.sandbox
            done, logs = await self.sandbox.run(item["code"])
            outputs = [{"type": "logs", "logs": await guard.lenient(logs, "tool")}]
            return {"outputs": outputs} | ({} if done else {"status": "failed"})

        told = "Runs Python, and returns what it prints. It has no files, network or packages, and keeps no variables."
        function = _function("code_interpreter_call", told, "code", "The program.")
        own = {"container_id": "sandbox", "outputs": []}
        return [Tool("code_interpreter_call", function, lambda given: {"code": given["code"], **own}, run)]

    async def _mcp(self, fields: Fields, guard: Guard, _: Offer) -> list[Tool]:
        servers = self.mcp
        assert servers
        label, most = fields.name("server_label"), self.context.config.tools.max_output_chars
        for name in ("server_url", "connector_id", "headers", "authorization"):
            fields.unsupported(name, instead="only the operator's servers are called; give server_label alone")
        fields.unsupported("require_approval", "never", instead="calls run without approval; set it to 'never'")
        fields.ignore("server_description")
        allowed = fields.take("allowed_tools", lambda name, given: checks.items(name, given, limits.MAX_MESSAGES))
        fields.finish()

        async def run(item: Json) -> Json:
            try:
                done, text = await servers.call(label, item["name"], json.loads(item["arguments"]))
            except (Unavailable, Overloaded) as error:
                done, text = False, str(error)
            text = await guard.lenient(text if len(text) <= most else f"{text[:most]}\n[output cut]", "tool")
            return {"output": text} if done else {"status": "failed", "error": calls.mcp_error(text)}

        def tool(function: Json) -> Tool:
            own = {"server_label": label, "name": function["name"], "output": None, "error": None}
            named = function | {"name": calls.mcp_function(label, function["name"])}
            return Tool("mcp_call", named, lambda a: own | {"arguments": json.dumps(a, ensure_ascii=False)}, run, label)

        listed = [each for each in await servers.tools(label) if allowed is None or each["name"] in allowed]
        return [tool(each) for each in listed if await guard.lenient(text_of(each), "tool") != WITHHELD]


def _function(kind: str, description: str, argument: str, meaning: str) -> Json:
    properties = {argument: {"type": "string", "description": meaning}}
    parameters = {"type": "object", "properties": properties, "required": [argument], "additionalProperties": False}
    return {"name": calls.FUNCTIONS[kind], "description": description, "parameters": parameters}


async def _screened(guard: Guard, results: list[Json], *names: str) -> list[Json]:
    """Without those that the policy blocks."""
    changed = [each | {name: await guard.lenient(each[name], "tool") for name in names} for each in results]
    return [each for each in changed if all(each[name] != WITHHELD for name in names)]
