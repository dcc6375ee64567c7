"""What every request and WebSocket meets before its route: an id, a check of its origin, and its credentials."""

import re
import reprlib
import uuid
from collections.abc import Collection, Sequence

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jaxserve.api import calls
from jaxserve.api.access import Access, area_of
from jaxserve.api.http import websocket
from jaxserve.api.http.errors import Refusal, error_response
from jaxserve.protocol import JaxserveError, Unauthenticated

# Probes and scrapers seldom have a key, and none of these shows a prompt.
OPEN_PATHS = frozenset({"/health", "/health/live", "/health/ready", "/metrics"})
_REQUEST_ID = re.compile(r"[!-~]{1,200}")


class Labels:
    """Puts the caller's X-Request-Id, or a new one, in `scope["state"]` and on the reply, which no cache may keep."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get("x-request-id", "")
        request_id = given if _REQUEST_ID.fullmatch(given) else uuid.uuid4().hex
        scope.setdefault("state", {})["request_id"] = request_id

        async def labelled(message: Message) -> None:
            if message["type"] == "http.response.start":
                labels = (b"x-request-id", request_id.encode()), (b"cache-control", b"no-store")
                message["headers"] = [*message.get("headers", ()), *labels]
            await send(message)

        await self._app(scope, receive, labelled)


class Admission:
    """Guards every route, whichever are added later. It refuses before the body is read."""

    def __init__(
        self, app: ASGIApp, access: Access, origins: Sequence[str], certified: bool, open_paths: Collection[str]
    ) -> None:
        self._open_paths = open_paths
        self._app, self._access, self._origins, self._certified = app, access, origins, certified

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["path"] not in self._open_paths:
                await self._check(scope)
        except JaxserveError as error:
            return await error_response(error)(scope, receive, send)
        await self._app(scope, receive, send)

    async def _check(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        # CORS only hides a reply. Any web page could still post a form or open a WebSocket, and so run the model.
        origin = headers.get("origin", "").lower()
        own = origin.partition("://")[2] == headers.get("host", "").lower()
        if origin and not own and origin not in self._origins and "*" not in self._origins:
            message = f"pages from {reprlib.repr(origin)} may not call this server; add that to --allowed-origins"
            raise Refusal(message, status=403, code="origin_not_allowed")
        if self._certified and not scope["state"].get("certified"):
            raise Unauthenticated("this server needs a TLS client certificate")
        authorization = headers.get("authorization") or websocket.authorization(scope)
        calls.act_for(await self._access.authenticate(authorization, area_of(scope["path"])))
