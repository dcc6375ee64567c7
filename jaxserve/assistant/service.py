"""Puts the stages together, and onto a server's two ports."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from prometheus_client.core import CounterMetricFamily, Metric
from starlette.routing import BaseRoute, WebSocketRoute

from jaxserve.api.gate import Gate
from jaxserve.api.http.exchange import Call, Json, route
from jaxserve.api.http.responses.store import Store
from jaxserve.api.server import Server
from jaxserve.assistant import page, rpc
from jaxserve.assistant.attachments import Attachments
from jaxserve.assistant.audio import live
from jaxserve.assistant.audio.routes import Audio
from jaxserve.assistant.books import Books
from jaxserve.assistant.books.redis import RedisBooks
from jaxserve.assistant.books.sqlite import SqliteBooks
from jaxserve.assistant.config import Assistant
from jaxserve.assistant.context import Context
from jaxserve.assistant.conversations import Conversations
from jaxserve.assistant.layer import Assisted
from jaxserve.assistant.retrieval.cache import SemanticCache
from jaxserve.assistant.retrieval.index import Index
from jaxserve.assistant.retrieval.routes import VectorStores
from jaxserve.assistant.retrieval.stores import Stores
from jaxserve.assistant.safety.guard import Safety
from jaxserve.assistant.safety.moderations import moderate
from jaxserve.assistant.tools.mcp import McpServers
from jaxserve.assistant.tools.offer import Toolbox
from jaxserve.assistant.tools.sandbox import Sandbox
from jaxserve.assistant.turns.responses import AssistedResponses, Stages
from jaxserve.batch.service.routes import Batches
from jaxserve.fleet.parts import Parts
from jaxserve.protocol import ConfigError, JaxserveError, Task, Unavailable

TEND_SECONDS, RETRY_SECONDS = 3600.0, 10.0

logger = logging.getLogger("jaxserve")


class AssistantService:
    """`server` makes it. Its methods are those of a `Service`."""

    def __init__(
        self, config: Assistant, parts: Parts, gate: Gate, files: Batches, folder: Path, redis: str | None
    ) -> None:
        books: Books = RedisBooks(redis) if redis else SqliteBooks(folder / "assistant.sqlite")
        self.context = context = Context(config, books, gate, parts.meter)
        self.safety, settings, tools = Safety(context), config.retrieval, config.tools
        stores = Stores(context, settings, Index(context, settings, folder / "qdrant"), files) if settings else None
        self.stores, sandbox = stores, Sandbox(tools.python, tools.max_output_chars) if tools.python else None
        self._toolbox = Toolbox(context, stores, sandbox, McpServers(tools) if tools.mcp else None)
        cache = SemanticCache(stores, config.semantic_cache) if stores and config.semantic_cache else None
        attachments = Attachments(config.images, files)
        self.stages = Stages(self.safety, Conversations(self.safety), attachments, self._toolbox, cache)
        self.audio, self.files, gate.fetch_images = Audio(self.safety), files, attachments.fetch_images
        self.realtime, self._tending = live.Realtime(self.audio), list[asyncio.Task[None]]()

    def routes(self) -> list[BaseRoute]:
        return [
            *self.stages.conversations.routes(),
            *(VectorStores(self.stores).routes() if self.stores else ()),
            *self.audio.routes(),
            WebSocketRoute(live.PATH, self.realtime),
            route("/v1/moderations", partial(moderate, self.safety)),
            route("/assistant", self._features, ["GET"]),
            *(page.routes() if self.context.config.page else ()),
        ]

    def open(self) -> None:
        self._tending.append(asyncio.create_task(self._tend()))

    def check_models(self) -> None:
        """For a server whose models are all there."""
        settings, checks = self.context.config.retrieval, self.safety.checks
        needed: Mapping[str, Task] = {settings.embedder: "embed", settings.reranker: "score"} if settings else {}
        try:
            for name in filter(None, needed):
                self.context.model(name, needed[name])
            for name in (name for name in checks.settings if not checks.is_rule(name)):
                checks.columns(name)
        except Unavailable as error:
            raise ConfigError(str(error)) from None

    async def close(self) -> None:
        for task in self._tending:
            task.cancel()
        await asyncio.gather(*self._tending, return_exceptions=True)
        tools, index = self._toolbox, self.stores.index if self.stores else None
        for part in (self.stores, tools.mcp, tools.sandbox, index, self.context.books):
            if part:
                with contextlib.suppress(JaxserveError):
                    await part.close()

    def collect(self) -> Iterator[Metric]:
        family = CounterMetricFamily("jaxserve:safety", "What safety checks did.", labels=["stage", "check", "action"])
        for labels, count in list(self.safety.counts.items()):
            family.add_metric(labels, count)
        yield family

    async def _features(self, call: Call) -> Json:
        config = self.context.config
        speech = {"transcribes": bool(config.speech.transcriber), "voices": list(config.speech.voices)}
        return speech | {"tools": self._toolbox.names(), "semantic_cache": bool(self.stages.cache)}

    async def _tend(self) -> None:
        while True:
            try:
                await self.context.books.sweep()
                if self.stores:
                    await self.stores.tend_all()
            except Exception as error:
                logger.warning(
                    "the assistant's upkeep failed: %s", error, exc_info=not isinstance(error, JaxserveError)
                )
                await asyncio.sleep(RETRY_SECONDS)
            else:
                await asyncio.sleep(TEND_SECONDS)


def server(
    config: Assistant, parts: Parts, files: Callable[[Gate], Batches], folder: Path, redis: str | None, **ports: Any
) -> tuple[Server, AssistantService]:
    """`parts.server`, with the assistant."""
    made: list[AssistantService] = []

    def responses(gate: Gate, store: Store) -> AssistedResponses:
        made.append(AssistantService(config, parts, gate, files(gate), folder, redis))
        return AssistedResponses(made[0].stages, store)

    whole = parts.server(
        **ports,
        responses=responses,
        services=[lambda _: made[0].files, lambda _: made[0]],
        layers=[lambda backend, info: Assisted(made[0].safety, backend, info)],
        rpcs=[lambda _: (rpc.SERVICE, rpc.AssistantService(lambda: whole.routes, made[0].files, made[0].realtime))],
        open_paths=page.FILES if config.page else (),
    )
    whole.metrics.registry.register(made[0])  # type: ignore[arg-type]
    return whole, made[0]
