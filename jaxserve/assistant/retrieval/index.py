"""Vectors in Qdrant. It holds no text, and all that it holds can be made again from the books and the files."""

import asyncio
import hashlib
import logging
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from jaxserve.api import calls
from jaxserve.assistant.books import Json
from jaxserve.assistant.config import Retrieval
from jaxserve.assistant.context import Context, digest
from jaxserve.media.extras import require
from jaxserve.protocol import ConfigError, Unavailable

T = TypeVar("T")
Match = Mapping[str, str | Sequence[str]]  # a value of the payload, or any of several

FORMAT = 1
MARKER = str(uuid.UUID(int=0))  # the point that gives a collection an identity, so that a new one is noticed
KEYS = ("tenant", "group", "attempt")

logger = logging.getLogger("jaxserve")


class Index:
    """Each call sees only its tenant's points."""

    def __init__(self, context: Context, settings: Retrieval, folder: Path) -> None:
        qdrant = require("qdrant_client", "assistant", "retrieval")
        self._context, self._settings, self._models = context, settings, qdrant.models
        try:
            if settings.qdrant_url:
                options = {
                    "api_key": settings.qdrant_api_key,
                    "check_compatibility": False,
                    "port": None,
                    "timeout": 30,
                }
                self._client = qdrant.QdrantClient(settings.qdrant_url, **options)
            else:
                folder.mkdir(0o700, parents=True, exist_ok=True)
                self._client = qdrant.QdrantClient(path=str(folder), force_disable_check_same_thread=True)
        except Exception as error:
            advice = "An embedded one serves one process; deleting it only makes the files be indexed again"
            raise ConfigError(f"cannot open the vector index: {error}. {advice}") from None
        self._threads = ThreadPoolExecutor(8 if settings.qdrant_url else 1, "jaxserve-qdrant")
        self._opening, self._name, self._identity = asyncio.Lock(), "", ""

    async def identity(self, *, again: bool = False) -> str:
        """Vectors that were put under another are not here."""
        async with self._opening:
            if again or not self._identity:
                size = self._context.model(self._settings.embedder, "embed")[1].embedding_size
                self._identity = await self._run(lambda: self._open(size))
        return self._identity

    async def embed(self, texts: Sequence[str], *, passages: bool = False) -> np.ndarray:
        prefix = self._settings.passage_prefix if passages else self._settings.query_prefix
        return await self._context.encode(self._settings.embedder, "embed", [prefix + t for t in texts], idle=passages)

    async def add(self, vectors: np.ndarray, payloads: Sequence[Json]) -> None:
        await self.identity()
        ids, tenant = [str(uuid.UUID(digest(payload)[:32])) for payload in payloads], digest()
        batch = self._models.Batch(
            ids=ids, vectors=vectors.tolist(), payloads=[p | {"tenant": tenant} for p in payloads]
        )
        await self._run(lambda: self._client.upsert(self._name, batch))

    async def nearest(self, vector: np.ndarray, count: int, match: Match) -> list[tuple[float, Json]]:
        """Cosines and payloads, the nearest first."""
        await self.identity()
        options = {"query_filter": self._filter(match), "limit": count}
        found = await self._run(lambda: self._client.query_points(self._name, vector.tolist(), **options))
        return [(point.score, point.payload) for point in found.points]

    async def delete(self, match: Match) -> None:
        """A point that stays is harmless, since the books no longer vouch for it."""
        try:
            await self.identity()
            chosen = self._filter(match)
            await self._run(lambda: self._client.delete(self._name, chosen))
        except Unavailable as error:
            logger.warning("vectors of tenant %r were not erased: %s", calls.tenant(), error)

    async def sweep(self, now: float) -> None:
        """Erases the points of all tenants whose `expires` has passed."""
        await self.identity(again=True)
        due = self._models.FieldCondition(key="expires", range=self._models.Range(lte=now))
        await self._run(lambda: self._client.delete(self._name, self._models.Filter(must=[due])))

    async def close(self) -> None:
        await self._run(self._client.close)
        self._threads.shutdown(wait=False)

    def _open(self, size: int) -> str:
        models, client, settings = self._models, self._client, self._settings
        made_by = hashlib.sha256(f"{settings.embedder} {settings.passage_prefix} {size}".encode()).hexdigest()[:16]
        self._name = name = f"jaxserve-{FORMAT}-{made_by}"
        if not client.collection_exists(name):
            client.create_collection(name, models.VectorParams(size=size, distance=models.Distance.DOT))
            for key in (*KEYS, "expires") if settings.qdrant_url else ():
                client.create_payload_index(name, key, "keyword" if key in KEYS else "float")
        if not client.retrieve(name, [MARKER]):
            client.upsert(name, models.Batch(ids=[MARKER], vectors=[[0.0] * size], payloads=[{"is": uuid.uuid4().hex}]))
        return client.retrieve(name, [MARKER])[0].payload["is"]

    def _filter(self, match: Match) -> Any:
        models, wanted = self._models, {**match, "tenant": digest()}
        anyone = {key: models.MatchAny(any=[v] if isinstance(v, str) else list(v)) for key, v in wanted.items()}
        return models.Filter(must=[models.FieldCondition(key=key, match=each) for key, each in anyone.items()])

    async def _run(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)
        except Exception as error:  # those of its HTTP client, of SQLite, and of its own
            logger.warning("the vector index failed: %s: %s", type(error).__name__, error)
            raise Unavailable("the vector index cannot be used; retry") from None
