"""LLM inference in JAX. Same request, same tokens.

Names are imported on first use, so that a program that only calls a server never loads JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxserve.api.grpc.client import AsyncClient, Client
    from jaxserve.engine.compare import compare
    from jaxserve.engine.explain import explain
    from jaxserve.engine.llm import LLM, AsyncLLM
    from jaxserve.engine.saving import save_checkpoint
    from jaxserve.evaluation.run import evaluate
    from jaxserve.fleet.admin_client import AdminClient
    from jaxserve.jobs import RayStage, batch_status, merge_batches, run_batch
    from jaxserve.protocol import JaxserveError, LoRARequest, Message, SamplingParams, StructuredOutputsParams, ToolCall
    from jaxserve.protocol.outputs import CompletionOutput, RequestOutput
    from jaxserve.tune.run import train
    from sharding import simulate_devices

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "AdminClient",
    "AsyncClient",
    "AsyncLLM",
    "Client",
    "CompletionOutput",
    "JaxserveError",
    "LoRARequest",
    "Message",
    "RayStage",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "ToolCall",
    "batch_status",
    "compare",
    "evaluate",
    "explain",
    "merge_batches",
    "run_batch",
    "save_checkpoint",
    "simulate_devices",
    "train",
]

_HOMES = {
    "LLM": "jaxserve.engine.llm",
    "AdminClient": "jaxserve.fleet.admin_client",
    "AsyncClient": "jaxserve.api.grpc.client",
    "AsyncLLM": "jaxserve.engine.llm",
    "Client": "jaxserve.api.grpc.client",
    "CompletionOutput": "jaxserve.protocol.outputs",
    "JaxserveError": "jaxserve.protocol",
    "LoRARequest": "jaxserve.protocol",
    "Message": "jaxserve.protocol",
    "RequestOutput": "jaxserve.protocol.outputs",
    "SamplingParams": "jaxserve.protocol",
    "StructuredOutputsParams": "jaxserve.protocol",
    "ToolCall": "jaxserve.protocol",
    **dict.fromkeys(("RayStage", "batch_status", "merge_batches", "run_batch"), "jaxserve.jobs"),
    "compare": "jaxserve.engine.compare",
    "evaluate": "jaxserve.evaluation.run",
    "explain": "jaxserve.engine.explain",
    "save_checkpoint": "jaxserve.engine.saving",
    "simulate_devices": "sharding",
    "train": "jaxserve.tune.run",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxserve' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
