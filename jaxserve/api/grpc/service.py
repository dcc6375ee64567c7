"""The RPCs of `jaxserve.v1.Inference`, over the models behind a gate."""

import asyncio
import contextlib
from typing import Any

from jaxserve.api.gate import Gate
from jaxserve.api.grpc import chats, messages, models, rpcs, wire
from jaxserve.api.grpc import inference_pb2 as pb
from jaxserve.api.long_prompts import in_turn
from jaxserve.protocol import Backend, Chat, EncodeRequest, Event, InvalidRequest, Origin, Request, limits
from jaxserve.protocol.images import images_of

SERVICE = pb.DESCRIPTOR.services_by_name["Inference"]
INLINE_POSITIONS = 64  # log-probabilities at more positions than this are converted off the event loop


class InferenceService:
    def __init__(self, gate: Gate) -> None:
        self._gate = gate

    async def Generate(self, message: pb.GenerateRequest, context: Any) -> pb.GenerateResponse:
        backend, request, reply = await self._begin(message, context, stream=False)
        async with contextlib.aclosing(backend.generate(request)) as source:
            events = [event async for event in source]
        if events and events[-1].origin:
            _tell_origin(reply, events[-1].origin)
        for event in sorted(events, key=lambda event: event.index):
            await _add(reply, event)
            if event.logprobs:  # many short samples add up to a long pause for every stream
                await asyncio.sleep(0)
        return reply

    async def GenerateStream(self, message: pb.GenerateRequest, context: Any) -> None:
        backend, request, reply = await self._begin(message, context, stream=True)
        origin = None
        async with contextlib.aclosing(backend.generate(request)) as events:
            async for event in events:
                if event.origin is not origin and event.origin:
                    _tell_origin(reply, origin := event.origin)
                await _add(reply, event)
                await rpcs.write(context, reply)
                reply = pb.GenerateResponse(usage=reply.usage)

    async def Encode(self, message: pb.EncodeRequest, context: Any) -> pb.EncodeResponse:
        def read() -> EncodeRequest:
            fields = models.encode_fields(message)
            fields["timeout"] = rpcs.timeout(context, fields["timeout"])
            return EncodeRequest(**fields)

        size = message.ByteSize()
        request = await in_turn(size, lambda: rpcs.convert(size, read))
        backend, info = await self._gate.find(message.model, request.task)
        encoded = await backend.encode(request)
        reply = await rpcs.convert(
            encoded.values.nbytes + 4 * sum(map(len, encoded.prompt_token_ids)),
            lambda: models.encoded_to_proto(encoded),
        )
        reply.request_id, reply.model = request.request_id, encoded.model or info.model
        return reply

    async def Tokenize(self, message: pb.TokenizeRequest, context: Any) -> pb.TokenizeResponse:
        backend, _ = await self._gate.find(message.model)
        add = wire.optional(message, "add_special_tokens", True)

        async def read() -> list[int]:
            return await backend.tokenize(await self._prompt(message), add_special_tokens=add)

        return pb.TokenizeResponse(token_ids=await in_turn(message.ByteSize(), read))

    async def Detokenize(self, message: pb.DetokenizeRequest, context: Any) -> pb.DetokenizeResponse:
        backend, _ = await self._gate.find(message.model)
        wire.check_count("token_ids", message.token_ids, limits.MAX_REPLY_ENTRIES)
        text = await backend.detokenize(message.token_ids[:], skip_special_tokens=message.skip_special_tokens)
        return pb.DetokenizeResponse(text=text)

    async def Info(self, message: pb.InfoRequest, context: Any) -> pb.InfoResponse:
        _, info = await self._gate.find(message.model)
        return models.info_to_proto(info)

    async def ListModels(self, message: pb.ListModelsRequest, context: Any) -> pb.ListModelsResponse:
        return pb.ListModelsResponse(models=map(models.info_to_proto, await self._gate.models()))

    async def TokenizerInfo(self, message: pb.TokenizerInfoRequest, context: Any) -> pb.TokenizerInfoResponse:
        backend, _ = await self._gate.find(message.model)
        info = await backend.tokenizer_info()
        return pb.TokenizerInfoResponse(special_tokens=info.special_tokens, chat_template=info.chat_template)

    async def _begin(
        self, message: pb.GenerateRequest, context: Any, *, stream: bool
    ) -> tuple[Backend, Request, pb.GenerateResponse]:
        """The model, the request, and a reply with the fields that are sent only once."""
        backend, info = await self._gate.find(message.model, "generate")
        size = message.ByteSize()

        async def read() -> tuple[dict[str, Any], Any]:
            fields = await rpcs.convert(size, lambda: messages.request_fields(message))
            if message.HasField("token_ids"):
                return fields, message.token_ids.ids
            if fields["images"]:
                raise InvalidRequest("images goes with token_ids; put a chat's images into its messages")
            ids = await backend.tokenize(prompt := await self._prompt(message))
            images = await rpcs.convert(size, lambda: images_of(prompt)) if isinstance(prompt, Chat) else ()
            return fields | {"images": images}, ids

        fields, ids = await in_turn(size, read)
        rpcs.check_room(len(ids), info)
        fields["timeout"] = rpcs.timeout(context, fields["timeout"])
        request = Request(ids, **fields, stream=stream)
        reply = pb.GenerateResponse(
            request_id=request.request_id,
            model=info.model,
            usage=pb.Usage(prompt_tokens=len(ids)),
            prompt_token_ids=ids if message.return_token_ids else (),
        )
        return backend, request, reply

    async def _prompt(self, message: pb.GenerateRequest | pb.TokenizeRequest) -> str | Chat:
        if message.HasField("text"):
            return message.text
        if message.HasField("chat"):
            chat = await rpcs.convert(message.chat.ByteSize(), lambda: chats.chat_from_proto(message.chat))
            return await self._gate.fetch_images(chat)
        forms = ", ".join(field.name for field in message.DESCRIPTOR.oneofs_by_name["prompt"].fields)
        raise InvalidRequest(f"the request has no prompt; set one of {forms}")


def _tell_origin(reply: pb.GenerateResponse, origin: Origin) -> None:
    messages.add_origin(reply, origin)
    if reply.model:  # the first message
        reply.model = origin.model
    if origin.prompt_token_ids:
        reply.usage.prompt_tokens = len(origin.prompt_token_ids)
        reply.prompt_token_ids[:] = origin.prompt_token_ids if reply.prompt_token_ids else ()


async def _add(reply: pb.GenerateResponse, event: Event) -> None:
    messages.add_event(reply, event)
    if event.logprobs or event.prompt_logprobs:
        pairs = (reply.outputs[-1].logprobs, event.logprobs or ()), (reply.prompt_logprobs, event.prompt_logprobs or ())
        for field, positions in pairs:
            if len(positions) > INLINE_POSITIONS:
                await asyncio.to_thread(messages.add_logprobs, field, positions)
            else:
                messages.add_logprobs(field, positions)
