"""Requests as digests and events as bytes, for what is kept outside the process."""

import hashlib
from collections.abc import Sequence

from jaxserve.api.grpc import inference_pb2 as pb
from jaxserve.api.grpc import messages, rpcs
from jaxserve.protocol import Event, Origin, Request

BYTES_PER_POSITION = 512  # of log-probabilities, roughly


def digest(request: Request, *more: str) -> str:
    """Of all that decides its tokens but the seed, and of `more`."""
    message = messages.request_to_proto(request)
    for name in ("request_id", "priority", "timeout_seconds", "idempotency_key", "output_token_ids"):
        message.ClearField(name)  # type: ignore[arg-type]
    message.sampling.ClearField("seed")
    return hashlib.sha256(
        ascii((request.tenant, *more)).encode() + message.SerializeToString(deterministic=True)
    ).hexdigest()


async def encode(events: Sequence[Event], earlier: Origin | None = None) -> list[bytes]:
    """An origin, which can hold a whole prompt, is written only where it changes."""
    origins = [earlier, *(event.origin for event in events)]
    positions = sum(len(event.logprobs or ()) + len(event.prompt_logprobs or ()) for event in events)
    return await rpcs.convert(BYTES_PER_POSITION * positions, lambda: list(map(_encode, events, origins)))


async def decode(entries: Sequence[bytes], request: Request, earlier: Origin | None = None) -> list[Event]:
    def convert() -> list[Event]:
        events, origin = list[Event](), earlier
        for entry in entries:
            reply = pb.GenerateResponse.FromString(entry)
            origin = messages.origin_from_proto(reply, origin)
            events += messages.events_from_proto(reply, request.sampling.logprobs is not None, origin)
        return events

    return await rpcs.convert(sum(map(len, entries)), convert)


def _encode(event: Event, earlier: Origin | None) -> bytes:
    reply = messages.event_to_proto(event)
    if event.origin and event.origin != earlier:
        messages.add_origin(reply, event.origin)
    return reply.SerializeToString()
