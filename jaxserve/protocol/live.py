"""What can change while an engine serves: its adapters, its weights, and whether it holds its devices' memory."""

import os
from dataclasses import dataclass
from typing import Protocol

from jaxserve.protocol.backend import LocalBackend


@dataclass(frozen=True)
class AdapterInfo:
    name: str
    fingerprint: str  # of the model with this adapter
    rank: int
    tenant: str = ""  # if set, nobody else can use or see it


@dataclass(frozen=True)
class LoRARequest:
    """vLLM's way to name an adapter. An engine in this process loads `lora_path` if it lacks the name."""

    lora_name: str
    lora_int_id: int = 0  # not used
    lora_path: str | os.PathLike[str] = ""


class LiveBackend(LocalBackend, Protocol):
    """Any thread may call these. All but the first two block."""

    @property
    def asleep(self) -> bool: ...

    def adapters(self) -> tuple[AdapterInfo, ...]: ...

    def load_adapter(
        self, name: str, source: str | os.PathLike[str], *, tenant: str = "", replace: bool = False
    ) -> AdapterInfo: ...

    def unload_adapter(self, name: str) -> None:
        """New requests are refused at once. It returns when the running ones have ended."""
        ...

    def update_weights(self, weights: str | os.PathLike[str]) -> str:
        """Running requests end on the old weights, and new ones wait. Returns the new fingerprint."""
        ...

    def sleep(self) -> None: ...

    def wake(self) -> None: ...
