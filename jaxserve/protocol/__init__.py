"""What every part of jaxserve agrees on: requests, events, errors and the `Backend` that joins them. No JAX."""

from jaxserve.protocol.backend import Backend, Chat, LocalBackend, ModelInfo, Stats
from jaxserve.protocol.errors import (
    ConfigError,
    DeadlineExceeded,
    GenerationFailed,
    InvalidRequest,
    JaxserveError,
    NotFound,
    Overloaded,
    Unauthenticated,
    Unavailable,
)
from jaxserve.protocol.events import Event, FinishReason, Logprob, TokenLogprobs
from jaxserve.protocol.request import Request
from jaxserve.protocol.sampling import SamplingParams

__all__ = [
    "Backend",
    "Chat",
    "ConfigError",
    "DeadlineExceeded",
    "Event",
    "FinishReason",
    "GenerationFailed",
    "InvalidRequest",
    "JaxserveError",
    "LocalBackend",
    "Logprob",
    "ModelInfo",
    "NotFound",
    "Overloaded",
    "Request",
    "SamplingParams",
    "Stats",
    "TokenLogprobs",
    "Unauthenticated",
    "Unavailable",
]
