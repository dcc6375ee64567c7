"""What every part of jaxserve agrees on: requests, events, errors and the `Backend` that joins them. No JAX."""

from jaxserve.protocol.backend import Backend, Chat, LocalBackend, ModelInfo, Stats, TierStats, TokenizerInfo
from jaxserve.protocol.encoding import Encoded, EncodeRequest, Task, TextPair
from jaxserve.protocol.errors import (
    ConfigError,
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
from jaxserve.protocol.events import Event, FinishReason, Logprob, Origin, Timing, TokenLogprobs
from jaxserve.protocol.live import AdapterInfo, LiveBackend, LoRARequest
from jaxserve.protocol.request import Request
from jaxserve.protocol.sampling import SamplingParams
from jaxserve.protocol.structured import StructuredOutputsParams
from jaxserve.protocol.turn import Message, MessageDelta, ToolCall, ToolCallDelta, Turn

__all__ = [
    "AdapterInfo",
    "Backend",
    "Chat",
    "ConfigError",
    "DeadlineExceeded",
    "EncodeRequest",
    "Encoded",
    "Event",
    "FinishReason",
    "GenerationFailed",
    "InvalidRequest",
    "JaxserveError",
    "LiveBackend",
    "LoRARequest",
    "LocalBackend",
    "Logprob",
    "Message",
    "MessageDelta",
    "ModelInfo",
    "NotFound",
    "Origin",
    "Overloaded",
    "PermissionDenied",
    "Request",
    "SamplingParams",
    "Stats",
    "StructuredOutputsParams",
    "Task",
    "TextPair",
    "TierStats",
    "Timing",
    "TokenLogprobs",
    "TokenizerInfo",
    "ToolCall",
    "ToolCallDelta",
    "Turn",
    "Unauthenticated",
    "Unavailable",
]
