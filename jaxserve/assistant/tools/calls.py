"""A server's tool call as an item of a response. The item is its whole record: a later prompt is made from it."""

import json
from functools import partial
from typing import Any

from jaxserve.api.http.fields import Fields, json_object
from jaxserve.api.http.responses.items import Json, Reader
from jaxserve.protocol import checks, limits

FUNCTIONS = {"file_search_call": "search_files", "web_search_call": "search_web", "code_interpreter_call": "run_python"}
KINDS = (*FUNCTIONS, "mcp_call")
MAX_RESULTS = 50


def mcp_function(label: str, name: str) -> str:
    return f"{label}_{name}"


def function_call(item: Json) -> tuple[str, str]:
    """The name and the arguments that the model wrote."""
    match item["type"]:
        case "file_search_call":
            arguments = {"query": " ".join(item["queries"])}
        case "web_search_call":
            arguments = {"query": item["action"]["query"]}
        case "code_interpreter_call":
            arguments = {"code": item["code"]}
        case _:
            return mcp_function(item["server_label"], item["name"]), item["arguments"]
    return FUNCTIONS[item["type"]], json.dumps(arguments, ensure_ascii=False)


def result_text(item: Json) -> str:
    """Of a call that found no sources."""
    if item["type"] == "code_interpreter_call":
        return "\n".join(each["logs"] for each in item["outputs"]) or "It printed nothing."
    if item["type"] == "mcp_call":
        return f"Error: {item['error']['content']}" if item["error"] else item["output"] or ""
    return "The search failed." if item["status"] == "failed" else "Nothing was found."


def without_passages(item: Json) -> Json:
    """Only the vector store keeps a file's text, so that deleting the file takes it out of every conversation."""
    if item["type"] != "file_search_call":
        return item
    return item | {"results": [each | {"text": None} if each.get("chunk_id") else each for each in item["results"]]}


def _text(fields: Fields, name: str) -> str:
    return fields.take(name, checks.text, limits.MAX_PROMPT_CHARS, default="")


def _each(fields: Fields, path: str, name: str) -> list[Fields]:
    listed = fields.take(name, checks.items, MAX_RESULTS, default=())
    return [Fields(each, f"{path}.{name}[{index}]") for index, each in enumerate(listed)]


def _file_search(fields: Fields, path: str) -> Json:
    queries = fields.require("queries", checks.items, MAX_RESULTS)
    results: list[Json] = [
        {name: each.name(name) for name in ("vector_store_id", "file_id", "chunk_id", "filename")}
        | {"page": each.take("page", checks.integer, 1, 2**31), "text": _text(each, "text")}
        for each in _each(fields, path, "results")
    ]
    return {"queries": [checks.text("a query", each, limits.MAX_PROMPT_CHARS) for each in queries], "results": results}


def _web_search(fields: Fields, path: str) -> Json:
    results = [
        {name: _text(each, name) for name in ("url", "title", "snippet")} for each in _each(fields, path, "results")
    ]
    fields.ignore("error")
    action = {"type": "search", "query": _text(fields.inner("action"), "query")}
    return {"action": action, "results": [each | {"type": "text_result"} for each in results]}


def _code(fields: Fields, path: str) -> Json:
    outputs = [
        {"type": each.one_of("type", "logs"), "logs": _text(each, "logs")} for each in _each(fields, path, "outputs")
    ]
    return {"code": _text(fields, "code"), "container_id": fields.name("container_id"), "outputs": outputs}


def _mcp(fields: Fields, path: str) -> Json:
    fields.ignore("approval_request_id")
    error: Any = fields.take("error", json_object) and mcp_error(_text(fields.inner("error"), "content"))
    names = {name: fields.require(name, checks.text, limits.MAX_NAME_CHARS) for name in ("server_label", "name")}
    return names | {"arguments": _text(fields, "arguments"), "output": _text(fields, "output"), "error": error or None}


def mcp_error(text: str) -> Json:
    return {"type": "mcp_tool_execution_error", "content": text}


def _with_call_id(read: Reader, fields: Fields, path: str) -> Json:
    return read(fields, path) | {"call_id": fields.name("call_id") or None}


READERS: dict[str, Reader] = {
    kind: partial(_with_call_id, read)
    for kind, read in zip(KINDS, (_file_search, _web_search, _code, _mcp), strict=True)
}
