"""A line of an OpenAI batch goes through the HTTP API's own handlers, less all that would differ between two runs."""

import hashlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

from jaxserve.api.gate import Gate
from jaxserve.api.http import app, encoding, payload
from jaxserve.api.http.errors import Refusal, error_body, status_of
from jaxserve.api.http.exchange import Call, Json
from jaxserve.api.http.fields import Fields, json_object
from jaxserve.api.http.responses.routes import Responses
from jaxserve.api.http.responses.store import MemoryStore
from jaxserve.batch.rows import Result, Row
from jaxserve.batch.settings import RowSettings
from jaxserve.protocol import Backend, JaxserveError, ModelInfo

RESPONSES = "/v1/responses"
URLS = (*app.GENERATING, RESPONSES, *encoding.handlers(Gate()))


class OpenAITask:
    rows_at_once = 1

    def __init__(
        self, backend: Backend, info: ModelInfo, settings: RowSettings, priority: int, only: str | None = None
    ) -> None:
        """With `only`, a line must have that URL, and name this model. Without it, the job has chosen the model."""
        self._info, self._settings, self._priority, self._only = info, settings, priority, only
        self._gate = gate = Gate()
        gate.open([(backend, replace(info, tenant=""))])  # whoever gave the backend has checked its owner
        self._handlers: dict[str, Callable[[Call], Awaitable[Any]]] = {
            **{url: partial(self._generate, prepare) for url, prepare in app.GENERATING.items()},
            **encoding.handlers(gate),
            RESPONSES: Responses(gate, MemoryStore()).create,
        }

    async def check(self) -> None:
        """Each line has its own settings."""

    async def run(self, rows: Sequence[Row]) -> list[Result]:
        (row,) = rows
        line, name = Fields(row.values), self._name(row)
        line.one_of("method", "POST", "post")
        url, body = line.require("url"), dict(line.require("body", json_object))
        if url not in (urls := (self._only,) if self._only else URLS):
            raise line.refusal("url", f"must be {' or '.join(urls[:5])}, got {str(url)[:80]!r}")
        if self._only and body.get("model") not in (None, self._info.model):
            raise Refusal(f"a batch has one model, and its first line chose {self._info.model!r}", param="model")
        for field in ("stream", "background"):
            Fields(body).unsupported(field, False, instead="a batch gives whole replies")
        if url in (*app.GENERATING, RESPONSES):
            shared = dict(self._settings.sampling or {}) | {"seed": row.seed(self._settings.seed)}
            if url == RESPONSES:
                shared["max_output_tokens"], body["store"] = shared.pop("max_tokens", None), False
            body |= {field: value for field, value in shared.items() if body.get(field) is None and value is not None}
        body |= {"model": self._info.model, "priority": self._priority, "timeout": None}
        size = payload.check(body)
        reply = _repeatable(await self._handlers[url](Call(cast(Any, None), body, size, name)), name)
        usage = reply["usage"]
        prompt_tokens = usage.get("prompt_tokens", usage.get("input_tokens", 0))
        counts = prompt_tokens, usage["total_tokens"] - prompt_tokens
        return [Result(row.index, self._line(row, 200, reply, None), False, *counts, reply["system_fingerprint"])]

    def failed(self, row: Row, error: JaxserveError) -> Result:
        body = error_body(error)
        told = {"code": body["error"]["code"], "message": f"{row.where}: {body['error']['message']}"}
        return Result(row.index, self._line(row, status_of(error), body, told), True)

    async def _generate(self, prepare: app.Prepare, call: Call) -> Json:
        return await (await prepare(self._gate, call.body, call.request_id, call.size)).reply()

    def _name(self, row: Row) -> str:
        return hashlib.sha256(f"{self._settings.seed}:{row.id}:name".encode()).hexdigest()[:32]

    def _line(self, row: Row, status: int, body: Json, error: Json | None) -> Json:
        name = self._name(row)
        response = {"status_code": status, "request_id": name, "body": body}
        return {"id": f"batch_req_{name}", "custom_id": row.id, "response": response, "error": error}


def _repeatable(reply: Json, name: str) -> Json:
    """Without the time, the cache's hits and random ids."""
    reply |= {key: 0 for key in ("created", "created_at", "completed_at") if reply.get(key)}
    for details in ("prompt_tokens_details", "input_tokens_details"):
        if details in reply["usage"]:
            reply["usage"][details] = dict.fromkeys(reply["usage"][details], 0)
    if reply.get("object") == "response":
        reply["id"] = f"resp_{name}"
        for index, item in enumerate(reply["output"]):
            item["id"] = f"{item['id'].partition('_')[0]}_{name}{index:04x}"
    return reply
