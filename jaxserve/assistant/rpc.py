"""`jaxserve.v1.Assistant`. A call is handed to its twin route's handler, so the two cannot differ."""

import contextlib
import json
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from typing import Any
from urllib.parse import urlencode

import grpc
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute

from jaxserve.api.grpc import rpcs, wire
from jaxserve.api.http import payload
from jaxserve.api.http.errors import Refusal
from jaxserve.api.http.exchange import Call, EventStream, Json, handler_of
from jaxserve.api.http.fields import Fields
from jaxserve.assistant import assistant_pb2 as pb
from jaxserve.assistant.audio.live import Realtime
from jaxserve.assistant.audio.routes import Spoken
from jaxserve.batch.service.routes import PURPOSES, Batches
from jaxserve.protocol import InvalidRequest, NotFound

SERVICE = pb.DESCRIPTOR.services_by_name["Assistant"]
_RESPONSE, _CONVERSATION, _STORE = "/v1/responses/{id}", "/v1/conversations/{id}", "/v1/vector_stores/{id}"
TWINS = {
    "CreateResponse": "POST /v1/responses",
    "StreamResponse": "POST /v1/responses",
    "ResumeResponse": f"GET {_RESPONSE}",
    "GetResponse": f"GET {_RESPONSE}",
    "CancelResponse": f"POST {_RESPONSE}/cancel",
    "DeleteResponse": f"DELETE {_RESPONSE}",
    "ListResponseItems": f"GET {_RESPONSE}/input_items",
    "CreateConversation": "POST /v1/conversations",
    "GetConversation": f"GET {_CONVERSATION}",
    "UpdateConversation": f"POST {_CONVERSATION}",
    "DeleteConversation": f"DELETE {_CONVERSATION}",
    "AddItems": f"POST {_CONVERSATION}/items",
    "ListItems": f"GET {_CONVERSATION}/items",
    "GetItem": f"GET {_CONVERSATION}/items/{{inner}}",
    "DeleteItem": f"DELETE {_CONVERSATION}/items/{{inner}}",
    "ListFiles": "GET /v1/files",
    "GetFile": "GET /v1/files/{id}",
    "DeleteFile": "DELETE /v1/files/{id}",
    "CreateVectorStore": "POST /v1/vector_stores",
    "ListVectorStores": "GET /v1/vector_stores",
    "GetVectorStore": f"GET {_STORE}",
    "UpdateVectorStore": f"POST {_STORE}",
    "DeleteVectorStore": f"DELETE {_STORE}",
    "SearchVectorStore": f"POST {_STORE}/search",
    "AddStoreFile": f"POST {_STORE}/files",
    "ListStoreFiles": f"GET {_STORE}/files",
    "GetStoreFile": f"GET {_STORE}/files/{{inner}}",
    "UpdateStoreFile": f"POST {_STORE}/files/{{inner}}",
    "DeleteStoreFile": f"DELETE {_STORE}/files/{{inner}}",
    "GetStoreFileContent": f"GET {_STORE}/files/{{inner}}/content",
    "Moderate": "POST /v1/moderations",
    "Transcribe": "POST /v1/audio/transcriptions",
    "Translate": "POST /v1/audio/translations",
    "Speak": "POST /v1/audio/speech",
}


class AssistantService:
    def __init__(self, routes: Callable[[], Sequence[BaseRoute]], files: Batches, realtime: Realtime) -> None:
        self._routes, self._files, self._realtime = routes, files, realtime

    def __getattr__(self, name: str) -> Callable[[pb.AssistantCall, Any], Awaitable[pb.AssistantReply | None]]:
        (method, path), streams = TWINS[name].split(), SERVICE.methods_by_name[name].server_streaming

        async def call(message: pb.AssistantCall, context: Any) -> pb.AssistantReply | None:
            try:
                handler = handler_of(self._routes(), method, path)
            except StopIteration:
                raise InvalidRequest(f"{name} is not switched on in this server's assistant") from None
            with _statuses():
                replies = _replies(await handler(await _call(message, name, method, path, streams)))
                async with contextlib.aclosing(replies):
                    async for reply in replies:
                        if not streams:
                            return reply
                        await rpcs.write(context, reply)
            return None

        call.__name__ = name
        return call

    async def UploadFile(self, message: pb.AssistantCall, context: Any) -> pb.AssistantReply:
        fields = Fields(await _body(message))
        name, purpose = fields.name("filename") or "file", fields.one_of("purpose", "assistants", *PURPOSES)
        fields.finish()
        return pb.AssistantReply(json=json.dumps(await self._files.add(name, purpose, message.data)))

    async def Listen(self, context: Any) -> None:
        async def tell(events: AsyncGenerator[Json, None]) -> None:
            async for event in events:
                await rpcs.write(context, pb.AssistantReply(json=json.dumps(event)))

        async with self._realtime.session() as live:
            while (data := await self._realtime.next(context.read())) is not grpc.aio.EOF:
                if (message := wire.parse(pb.AssistantCall, data)).json:
                    await rpcs.write(
                        context, pb.AssistantReply(json=json.dumps(live.update(Fields(await _body(message)))))
                    )
                await tell(live.append(message.data))
            if live.has_speech:
                await tell(live.commit())


@contextlib.contextmanager
def _statuses() -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise NotFound(str(refusal)) if refusal.status == 404 else refusal from None


async def _body(message: pb.AssistantCall) -> Json:
    return await payload.parse(message.json.encode()) if message.json else {}


async def _call(message: pb.AssistantCall, name: str, method: str, path: str, streams: bool) -> Call:
    body, query, takes_file = await _body(message), "", name in ("Transcribe", "Translate")
    if "stream" in body or "stream_format" in body or (message.data and not takes_file):
        raise InvalidRequest(
            f"{name} takes no stream field{'' if takes_file else ' and no data'}; the call says how it replies"
        )
    body |= {"file": message.data} if takes_file else {"stream": True} if streams and name != "Speak" else {}
    if method == "GET":
        query, body = urlencode({key: v if isinstance(v, str) else json.dumps(v) for key, v in body.items()}), {}
    ids = {key: value for key, value in (("id", message.id), ("inner", message.inner_id)) if f"{{{key}}}" in path}
    scope = {"type": "http", "method": method, "path_params": ids, "query_string": query.encode(), "headers": []}
    return Call(Request(scope), body, message.ByteSize(), uuid.uuid4().hex)


async def _replies(reply: Json | EventStream | Response) -> AsyncGenerator[pb.AssistantReply, None]:
    if isinstance(reply, EventStream):
        async with contextlib.aclosing(reply.chunks) as events:
            async for event in events:
                yield pb.AssistantReply(json=await payload.encode(event))
    elif isinstance(reply, Spoken):
        async with contextlib.aclosing(reply.rest):
            async for part in reply.body_iterator:
                yield pb.AssistantReply(data=part)  # type: ignore[arg-type]
    elif isinstance(reply, Response):
        body = bytes(reply.body)
        yield pb.AssistantReply(json=body.decode()) if isinstance(reply, JSONResponse) else pb.AssistantReply(data=body)
    else:
        yield pb.AssistantReply(json=await payload.encode(reply))
