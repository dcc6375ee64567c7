"""The chat page: static files, with no build step."""

from functools import partial
from importlib import resources

from starlette.responses import Response
from starlette.routing import BaseRoute

from jaxserve.api.http.exchange import Call, route

# They hold no data, and a browser cannot send a key with them.
PARTS = "api.js", "app.js", "chats.js", "items.js", "markdown.js", "style.css"
FILES = {"/": "index.html", **{f"/page/{name}": name for name in PARTS}}
TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css"}
HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src blob: data:; media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
}


def routes() -> list[BaseRoute]:
    async def serve(content: bytes, kind: str, call: Call) -> Response:
        return Response(content, headers=HEADERS, media_type=kind)

    folder = resources.files(__name__)
    return [
        route(path, partial(serve, (folder / name).read_bytes(), TYPES[name.rpartition(".")[2]]), ["GET"])
        for path, name in FILES.items()
    ]
