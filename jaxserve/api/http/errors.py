"""Errors as HTTP statuses, with a body in OpenAI's form."""

import json
import logging
import math
from typing import Any

from starlette.responses import Response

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
from jaxserve.protocol.errors import RateLimited

MAX_MESSAGE_CHARS = 2000

# status, type, code
_FORMS: dict[type[JaxserveError], tuple[int, str, str]] = {
    InvalidRequest: (400, "invalid_request_error", "invalid_request"),
    Unauthenticated: (401, "authentication_error", "invalid_api_key"),
    PermissionDenied: (403, "permission_error", "permission_denied"),
    NotFound: (404, "invalid_request_error", "model_not_found"),
    RateLimited: (429, "rate_limit_error", "rate_limit_exceeded"),
    Overloaded: (429, "rate_limit_error", "overloaded"),
    Unavailable: (503, "server_error", "unavailable"),
    DeadlineExceeded: (504, "server_error", "deadline_exceeded"),
    GenerationFailed: (500, "server_error", "generation_failed"),
    JaxserveError: (500, "server_error", "internal_error"),
}

logger = logging.getLogger("jaxserve.api")


class Refusal(InvalidRequest):
    """An `InvalidRequest` that knows which field is at fault, or has a status or a code of its own."""

    def __init__(
        self, message: str, *, param: str | None = None, status: int = 400, code: str = "invalid_request"
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code


def public(error: Exception) -> JaxserveError:
    """What the caller may see of an error. One that was not raised on purpose goes to the log."""
    if isinstance(error, JaxserveError):
        return error
    logger.error("an HTTP request failed", exc_info=error)
    return JaxserveError("the server failed on this request; its log has the cause")


def status_of(error: JaxserveError) -> int:
    return _form(error)[0]


def error_body(error: JaxserveError) -> dict[str, Any]:
    _, kind, code = _form(error)
    message = str(error)[:MAX_MESSAGE_CHARS].encode(errors="backslashreplace").decode()
    return {"error": {"message": message, "type": kind, "param": getattr(error, "param", None), "code": code}}


def error_response(error: JaxserveError) -> Response:
    status, headers = status_of(error), {}
    if isinstance(error, Overloaded | Unavailable):
        seconds = getattr(error, "retry_after", 1.0)
        headers = {"retry-after": str(math.ceil(seconds)), "retry-after-ms": str(round(seconds * 1000))}
    elif isinstance(error, Unauthenticated):
        headers = {"www-authenticate": "Bearer"}
    elif isinstance(error, DeadlineExceeded | GenerationFailed):  # OpenAI's clients would send it twice more
        headers = {"x-should-retry": "false"}
    elif status == 408:
        headers = {"connection": "close"}
    return Response(json.dumps(error_body(error)), status, headers, "application/json")


def _form(error: JaxserveError) -> tuple[int, str, str]:
    status, kind, code = next(form for cause, form in _FORMS.items() if isinstance(error, cause))
    return (error.status, kind, error.code) if isinstance(error, Refusal) else (status, kind, code)
