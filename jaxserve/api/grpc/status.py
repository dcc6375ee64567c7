"""Errors as gRPC statuses, and statuses as the same errors again."""

import contextlib
from typing import Any, NoReturn

import grpc
from google.protobuf.message import DecodeError
from google.rpc import error_details_pb2, status_pb2

from jaxserve.api import calls
from jaxserve.protocol import (
    DeadlineExceeded,
    GenerationFailed,
    InvalidRequest,
    JaxserveError,
    NotFound,
    Overloaded,
    PermissionDenied,
    Unauthenticated,
    Unavailable,
)

DOMAIN = "jaxserve"
DETAILS_KEY = "grpc-status-details-bin"
MAX_MESSAGE_BYTES = 1200  # it is sent twice, once percent-encoded, and clients drop trailers above 8 KiB

_STATUSES: dict[type[JaxserveError], tuple[grpc.StatusCode, str]] = {
    InvalidRequest: (grpc.StatusCode.INVALID_ARGUMENT, "INVALID_REQUEST"),
    NotFound: (grpc.StatusCode.NOT_FOUND, "NOT_FOUND"),
    Unauthenticated: (grpc.StatusCode.UNAUTHENTICATED, "UNAUTHENTICATED"),
    PermissionDenied: (grpc.StatusCode.PERMISSION_DENIED, "PERMISSION_DENIED"),
    Overloaded: (grpc.StatusCode.RESOURCE_EXHAUSTED, "OVERLOADED"),
    DeadlineExceeded: (grpc.StatusCode.DEADLINE_EXCEEDED, "DEADLINE_EXCEEDED"),
    Unavailable: (grpc.StatusCode.UNAVAILABLE, "UNAVAILABLE"),
    GenerationFailed: (grpc.StatusCode.INTERNAL, "GENERATION_FAILED"),
    JaxserveError: (grpc.StatusCode.INTERNAL, "INTERNAL"),
}
_ERRORS = {reason: kind for kind, (_, reason) in _STATUSES.items()}


def of(error: JaxserveError) -> tuple[grpc.StatusCode, str]:
    """The code, and the reason of its `ErrorInfo`."""
    return next(status for kind, status in _STATUSES.items() if isinstance(error, kind))


def named(reason: str, message: str, retry_after: float) -> JaxserveError:
    kind = _ERRORS.get(reason, JaxserveError)
    return Overloaded(message, retry_after) if kind is Overloaded else kind(message)


async def abort(context: Any, error: JaxserveError) -> NoReturn:
    code, reason = of(error)
    calls.refused(code.name)
    message = str(error).encode(errors="backslashreplace")[:MAX_MESSAGE_BYTES].decode(errors="ignore")
    status = status_pb2.Status(code=code.value[0], message=message)
    status.details.add().Pack(error_details_pb2.ErrorInfo(reason=reason, domain=DOMAIN))
    trailers: list[tuple[str, str | bytes]] = list(calls.current().headers.items())
    if isinstance(error, Overloaded):
        retry = error_details_pb2.RetryInfo()
        retry.retry_delay.FromMilliseconds(milliseconds := round(error.retry_after * 1000))
        status.details.add().Pack(retry)
        trailers.append(("grpc-retry-pushback-ms", str(milliseconds)))  # what gRPC's own retry policies obey
    await context.abort(code, message, (*trailers, (DETAILS_KEY, status.SerializeToString())))
    raise AssertionError("abort() always raises")


def to_error(failure: grpc.aio.AioRpcError, address: str) -> JaxserveError:
    code, message = failure.code(), failure.details() or ""
    info, retry = error_details_pb2.ErrorInfo(), error_details_pb2.RetryInfo()
    with contextlib.suppress(DecodeError):
        details = dict(iter(failure.trailing_metadata() or ())).get(DETAILS_KEY, b"")
        for detail in status_pb2.Status.FromString(details).details:
            detail.Unpack(info) or detail.Unpack(retry)
    if info.domain == DOMAIN and info.reason in _ERRORS:
        return named(info.reason, message, retry.retry_delay.ToMilliseconds() / 1000)

    # The status came from gRPC itself or from a proxy.
    match code:
        case grpc.StatusCode.UNAVAILABLE | grpc.StatusCode.CANCELLED:
            return Unavailable(
                f"no connection to {address}; check that a server has its gRPC port there, and that both sides or "
                f"neither use TLS ({message})"
            )
        case grpc.StatusCode.DEADLINE_EXCEEDED:
            return DeadlineExceeded(f"the request to {address} did not finish within its timeout")
        case grpc.StatusCode.UNAUTHENTICATED:
            return Unauthenticated(f"{address} refused the credentials: {message}")
        case grpc.StatusCode.RESOURCE_EXHAUSTED if "larger than max" in message:  # waiting would never help
            return InvalidRequest(f"a message to or from {address} is too large: {message}")
        case grpc.StatusCode.UNIMPLEMENTED:
            return JaxserveError(f"{address} speaks gRPC, but does not serve this call of jaxserve.v1: {message}")
    return JaxserveError(f"{address} answered {code.name}: {message}")
