"""The routes on the HTTP port, and the order in which a request meets the layers before them."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial

from fastapi import FastAPI
from prometheus_client import CollectorRegistry, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute

from jaxserve.api.access import Access
from jaxserve.api.gate import Gate
from jaxserve.api.http import chat, completions, edge, encoding, models, websocket
from jaxserve.api.http.answer import Answer, Json
from jaxserve.api.http.errors import Refusal, error_response
from jaxserve.api.http.exchange import Call, EventStream, route

METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"  # the version that every Prometheus reads

Prepare = Callable[[Gate, Json, str, int], Awaitable[Answer]]
GENERATING: dict[str, Prepare] = {"/v1/completions": completions.prepare, "/v1/chat/completions": chat.prepare}


def create_app(
    gate: Gate,
    registry: CollectorRegistry,
    access: Access,
    allowed_origins: Sequence[str],
    *,
    certified: bool,
    open_paths: Collection[str] = (),
) -> FastAPI:
    """With `certified`, callers need a TLS certificate. `open_paths` need no credentials."""
    layers = [Middleware(edge.Labels)]
    if allowed_origins:
        exposed = ["x-request-id", "retry-after", "retry-after-ms", "x-should-retry"]
        exposed += [f"x-ratelimit-{a}-{b}" for a in ("limit", "remaining", "reset") for b in ("requests", "tokens")]
        layers.append(Middleware(CORSMiddleware, allowed_origins, ["*"], ["*"], expose_headers=exposed))
    layers.append(Middleware(edge.Admission, access, allowed_origins, certified, edge.OPEN_PATHS | {*open_paths}))
    app = FastAPI(title="jaxserve", openapi_url=None, middleware=layers, redirect_slashes=False)
    app.add_exception_handler(HTTPException, _no_route)
    app.router.routes += [
        *(route(path, partial(_generate, gate, prepare)) for path, prepare in GENERATING.items()),
        *encoding.routes(gate),
        *models.routes(gate),
        *websocket.routes(gate, GENERATING),
        *_probes(gate, registry),
    ]
    return app


async def _generate(gate: Gate, prepare: Prepare, call: Call) -> Json | EventStream:
    answer = await prepare(gate, call.with_headers("idempotency-key", "last-event-id"), call.request_id, call.size)
    return EventStream(answer.chunks(), is_plain=answer.is_plain) if answer.stream else await answer.reply()


def _probes(gate: Gate, registry: CollectorRegistry) -> list[BaseRoute]:
    async def ready(call: Call) -> Response:
        return JSONResponse({"status": gate.state}, 200 if gate.serving else 503)

    async def live(call: Call) -> Response:
        return JSONResponse({"status": gate.state}, 503 if gate.state == "failed" else 200)

    async def metrics(call: Call) -> Response:
        return Response(generate_latest(registry), media_type=METRICS_TYPE)

    handlers = {"/health": ready, "/health/ready": ready, "/health/live": live, "/metrics": metrics}
    return [route(path, handler, ["GET"]) for path, handler in handlers.items()]


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path, allowed = request.scope["path"][:200], (error.headers or {}).get("Allow")
    message, code = f"there is no route {path!r}; OpenAI's routes start with /v1", "unknown_url"
    if allowed:
        message, code = f"{path!r} takes {allowed}, not {request.method}", "method_not_allowed"
    response = error_response(Refusal(message, status=error.status_code, code=code))
    response.headers.update(error.headers or {})
    return response
