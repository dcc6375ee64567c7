"""A model served inside this process."""

import os
from typing import Any

from jaxserve.engine.config import EngineConfig
from jaxserve.engine.local import LocalEngine
from jaxserve.protocol.frontend import AsyncFrontend, Frontend


class LLM(Frontend):
    """Loads `model`, a hub id or a folder. The keywords are the engine's settings, listed in docs/reference.md."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        super().__init__(LocalEngine(EngineConfig.from_keywords(model, **settings)))


class AsyncLLM(AsyncFrontend):
    """`LLM` for asyncio. Loading blocks; to keep a loop running meanwhile, build it with `asyncio.to_thread`."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        super().__init__(LocalEngine(EngineConfig.from_keywords(model, **settings)))
