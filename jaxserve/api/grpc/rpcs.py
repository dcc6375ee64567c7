"""What every RPC of ours shares: strict parsing, the caller's deadline, and errors as statuses."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import grpc
from google.protobuf.message_factory import GetMessageClass

from jaxserve.api import calls
from jaxserve.api.grpc import status, wire
from jaxserve.protocol import DeadlineExceeded, InvalidRequest, JaxserveError, ModelInfo

INLINE_BYTES = 2**15
STALL_SECONDS = 300.0  # for a caller whose buffers are full to start reading again
CALLER_LEFT = (grpc.aio.InternalError, grpc.aio.UsageError)  # what a write raises then

T = TypeVar("T")

_HANDLERS = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}

logger = logging.getLogger("jaxserve.api")


def handler(service: Any, servicer: object) -> grpc.GenericRpcHandler:
    """Serves each RPC of a service's descriptor with the servicer's method of that name.

    A method takes the request and the context. It writes a stream to the context, and reads one from it as bytes.
    """
    handlers = {}
    for rpc in service.methods:
        make = _HANDLERS[rpc.client_streaming, rpc.server_streaming]
        behaviour = _guard(
            getattr(servicer, rpc.name), None if rpc.client_streaming else GetMessageClass(rpc.input_type)
        )
        handlers[rpc.name] = make(behaviour, response_serializer=GetMessageClass(rpc.output_type).SerializeToString)
    return grpc.method_handlers_generic_handler(service.full_name, handlers)


def timeout(context: Any, asked: float | None) -> float | None:
    """The earlier of the call's deadline and the request's own timeout."""
    left = context.time_remaining()
    return max(left, 0.0) if left is not None and (asked is None or left < asked) else asked


async def write(context: Any, message: Any) -> None:
    """Waits for this caller's flow control, but not for ever: its unread tokens take room in the engine's queue."""
    try:
        async with asyncio.timeout(STALL_SECONDS):
            await context.write(message)
    except TimeoutError:
        raise DeadlineExceeded(f"the caller read nothing of the stream for {STALL_SECONDS:g} s") from None


async def convert(size: int, conversion: Callable[[], T]) -> T:
    """Converts a message of `size` bytes, on a thread if that would stall the streams."""
    return conversion() if size <= INLINE_BYTES else await asyncio.to_thread(conversion)


def check_room(prompt_tokens: int, info: ModelInfo) -> None:
    """`Request.check_fits` says the same, but only after a pass over every id."""
    if prompt_tokens >= info.max_model_len:
        raise InvalidRequest(
            f"the prompt has {prompt_tokens} tokens, and max_model_len={info.max_model_len} leaves no room for output; "
            f"shorten it to at most {info.max_model_len - 1}"
        )


def for_caller(error: Exception, name: str) -> JaxserveError:
    """What to tell the caller. The text of a fault of ours goes to the log alone."""
    if isinstance(error, JaxserveError):
        return error
    logger.error("%s failed", name, exc_info=error)
    return JaxserveError("the server failed on this request; its log has the cause")


def _guard(rpc: Callable[..., Awaitable[Any]], kind: Any) -> Callable[[bytes, Any], Awaitable[Any]]:
    async def behaviour(data: Any, context: Any) -> Any:
        try:
            reply = await (rpc(context) if kind is None else rpc(wire.parse(kind, data), context))
            if headers := calls.current().headers:
                context.set_trailing_metadata(tuple(headers.items()))
            return reply
        except CALLER_LEFT:
            return None
        except Exception as error:
            await status.abort(context, for_caller(error, rpc.__name__))

    return behaviour
