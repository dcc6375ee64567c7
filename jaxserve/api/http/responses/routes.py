"""/v1/responses: create, retrieve, resume, cancel, delete, and list the input."""

import asyncio
import contextlib
import reprlib
from collections.abc import AsyncGenerator, Mapping

from starlette.routing import BaseRoute

from jaxserve.api.gate import Gate
from jaxserve.api.http import listing, payload
from jaxserve.api.http.errors import Refusal, error_body
from jaxserve.api.http.exchange import Call, EventStream, route
from jaxserve.api.http.fields import Fields, integer_text
from jaxserve.api.http.responses import items, settings
from jaxserve.api.http.responses.items import Json
from jaxserve.api.http.responses.job import Job, Work
from jaxserve.api.http.responses.output import Output
from jaxserve.api.http.responses.store import Store
from jaxserve.api.long_prompts import in_turn
from jaxserve.protocol import Chat, JaxserveError, checks, limits
from jaxserve.protocol.sampling import INT32_MAX


class Responses:
    """Only `create` passes the gate, so that results can be fetched while the server drains."""

    def __init__(self, gate: Gate, store: Store) -> None:
        self._gate, self.store = gate, store
        self._background: dict[str, Job] = {}

    def routes(self) -> list[BaseRoute]:
        return [
            route("/v1/responses", self.create),
            route("/v1/responses/{id}", self._one, ["GET", "DELETE"]),
            route("/v1/responses/{id}/cancel", self._cancel),
            route("/v1/responses/{id}/input_items", self._input_items, ["GET"]),
        ]

    def open(self) -> None:
        """A response does not outlast the server that runs it, so there is nothing to resume."""

    async def close(self) -> None:
        await asyncio.gather(*(job.cancel() for job in list(self._background.values())))

    async def prepare(self, call: Call) -> tuple[settings.Settings, Job]:
        """A response that has not started. The assistant has its own."""
        fields = Fields(call.with_headers("idempotency-key"))
        backend, info = await self._gate.find(fields.name("model"), "generate")
        asked, given = await read(call, fields)
        earlier, stored_size = await self._earlier(asked.previous_response_id, given)
        conversation = list(checks.items("the conversation", earlier + given, limits.MAX_MESSAGES))
        messages = items.messages(asked.instructions, conversation)
        chat = Chat(messages, asked.tools or None, chat_template_kwargs=asked.template_variables)
        request = await in_turn(call.size + stored_size, lambda: asked.request(backend, info, chat))
        output = Output(info, asked.echo, len(request.prompt_token_ids))
        work = Work(backend, request, output)
        return asked, Job(work, self.store if asked.store else None, conversation)

    async def create(self, call: Call) -> Json | EventStream:
        asked, job = await self.prepare(call)
        output = job.output
        if asked.background:
            queued = output.response
            await job.start()
            self._keep(output.id, job)
            return self._stream(output.id, -1) if asked.stream else queued
        if asked.stream:
            return EventStream(job.events(), named=True)
        async with contextlib.aclosing(job.events()) as events:
            async for _ in events:
                pass
        return output.response

    def _keep(self, response_id: str, job: Job) -> None:
        assert job.task
        self._background[response_id] = job
        job.task.add_done_callback(lambda _: self._background.pop(response_id))

    async def _earlier(self, previous_id: str, given: list[Json]) -> tuple[list[Json], int]:
        """The earlier items, and the size of all that came from the store. References in `given` are replaced."""
        earlier: list[Json] = []
        if previous_id:
            previous, earlier = await self._with_items(previous_id, "previous_response_id")
            if previous["status"] in ("queued", "in_progress"):
                message = f"the previous response is {previous['status']}; wait for it to finish, or cancel it"
                raise Refusal(message, param="previous_response_id")
            earlier += map(items.as_input, previous["output"])
        size = len(await payload.encode(earlier))
        outputs: dict[str, Json] = {}
        for index, item in enumerate(given):
            if item["type"] != "item_reference":
                continue
            if item["id"] not in outputs and (source := await self.store.response(items.response_of(item["id"]))):
                outputs |= {each["id"]: items.as_input(each) for each in source["output"]}
            if item["id"] not in outputs:
                message = f"input[{index}] refers to {reprlib.repr(item['id'])}, which no stored response has as output"
                raise Refusal(message, param=f"input[{index}].id", status=404, code="item_not_found")
            given[index] = outputs[item["id"]]
            if (size := size + len(await payload.encode(given[index]))) > payload.MAX_BODY_BYTES:
                raise payload.too_large()
        return earlier, size

    async def _one(self, call: Call) -> Json | EventStream:
        response_id = call.request.path_params["id"]
        if call.request.method == "DELETE":
            if (found := await self.store.response(response_id)) and found["background"]:
                await self.store.cancel(response_id)
            if not await self.store.delete(response_id):
                raise _not_found(response_id)
            return {"id": response_id, "object": "response", "deleted": True}
        query = listing.query_of(call)
        stream = query.one_of("stream", "false", "true") == "true"
        after = query.take("starting_after", integer_text, -1, INT32_MAX)
        query.ignore("include_obfuscation")
        query.finish()
        response = await self._response(response_id)
        if not stream and after is not None:
            raise query.refusal("starting_after", "needs stream=true")
        if stream and not response["background"]:
            raise query.refusal("stream", "works only for a response that was created with background set to true")
        return self._stream(response_id, -1 if after is None else after) if stream else response

    def _stream(self, response_id: str, after: int) -> EventStream:
        async def events() -> AsyncGenerator[Json, None]:
            nonlocal after
            ended = False
            async with contextlib.aclosing(self.store.events(response_id, after)) as stored:
                async for event in stored:
                    after = event["sequence_number"]
                    ended = event["type"] in ("response.completed", "response.incomplete", "response.failed")
                    yield event
            if not ended:
                await self._response(response_id)  # if it was dropped under this reader, say so

        def on_error(error: JaxserveError) -> Json:
            told = error_body(error)["error"]
            return told | {"type": "error", "sequence_number": after + 1}

        return EventStream(events(), named=True, on_error=on_error)

    async def _cancel(self, call: Call) -> Json:
        response_id = call.request.path_params["id"]
        call.fields().finish()
        if not (await self._response(response_id))["background"]:
            raise Refusal("only a background response can be cancelled; to stop another, close its connection")
        await self.store.cancel(response_id)
        return await self._response(response_id)

    async def _input_items(self, call: Call) -> Json:
        _, listed = await self._with_items(call.request.path_params["id"])
        return listing.page(listing.query_of(call), listed, "this response's input")

    async def _response(self, response_id: str, param: str | None = None) -> Json:
        if (response := await self.store.response(response_id)) is None:
            raise _not_found(response_id, param)
        return response

    async def _with_items(self, response_id: str, param: str | None = None) -> tuple[Json, list[Json]]:
        response = await self._response(response_id, param)
        if (listed := await self.store.items(response_id)) is None:
            raise _not_found(response_id, param)
        return response, listed


async def read(
    call: Call, fields: Fields, readers: Mapping[str, items.Reader] = items.READERS
) -> tuple[settings.Settings, list[Json]]:
    def both() -> tuple[settings.Settings, list[Json]]:
        found = settings.read(fields, call.request_id), items.read(fields.take("input", default=[]), readers)
        fields.finish()
        return found

    return await in_turn(call.size, lambda: asyncio.to_thread(both)) if call.size > payload.INLINE_BYTES else both()


def _not_found(response_id: str, param: str | None = None) -> Refusal:
    return Refusal(
        f"there is no response {response_id[:80]!r}: it was not stored, has expired or been deleted, or is on another "
        "server",
        param=param,
        status=404,
        code="previous_response_not_found" if param else "response_not_found",
    )
