"""The errors that users see. Each message names the cause, and needs no traceback."""


class JaxserveError(Exception):
    """The base of every error that jaxserve raises on purpose."""


class ConfigError(JaxserveError, ValueError):
    """A model, file or engine setting cannot be used."""


class InvalidRequest(JaxserveError, ValueError):
    """The request can never succeed as it is."""


class NotFound(JaxserveError):
    """The request names a model that is not served."""


class Unauthenticated(JaxserveError):
    """The API key is missing or wrong."""


class PermissionDenied(JaxserveError):
    """The credentials are right, and do not allow this."""


class Overloaded(JaxserveError):
    """The queue is full. The same request can succeed after `retry_after` seconds."""

    def __init__(self, message: str, retry_after: float = 1.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class RateLimited(Overloaded):
    """The tenant has reached one of its limits."""


class DeadlineExceeded(JaxserveError, TimeoutError):
    """The request's time ran out."""


class Unavailable(JaxserveError):
    """The engine is loading, draining, closed, dead or unreachable. Another replica can take the request."""


class GenerationFailed(JaxserveError):
    """The model gave this request no finite logit to choose from, or its grammar broke down. Others are unaffected."""
