"""Finds the passages that answer a question: the nearest by their vectors, in the order that a reranker gives them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from jaxserve.api.http.fields import Fields
from jaxserve.assistant.books import Json
from jaxserve.assistant.retrieval import filters
from jaxserve.assistant.retrieval.stores import Stores, file_key, is_current
from jaxserve.protocol import TextPair, checks

MAX_RESULTS, CANDIDATES = 50, 20
MAX_QUERY_CHARS = 4000  # of a longer one, the start and the end are used


@dataclass(frozen=True)
class Wish:
    count: int
    filter: filters.Filter | None
    rerank: bool
    threshold: float

    @classmethod
    def read(cls, fields: Fields, count: int) -> "Wish":
        ranking = fields.inner("ranking_options")
        rerank = ranking.one_of("ranker", "auto", "default-2024-11-15", "none") != "none"
        threshold = ranking.take("score_threshold", checks.number, 0, 1, default=0.0)
        ranking.finish()
        count = fields.take("max_num_results", checks.integer, 1, MAX_RESULTS, default=count)
        return cls(count, fields.take("filters", filters.read), rerank, threshold)


async def search(stores: Stores, names: Sequence[str], queries: Sequence[str], wish: Wish) -> list[Json]:
    """Of stores that the caller has. A passage is scored by the query that it suits best."""
    half, match = MAX_QUERY_CHARS // 2, {"group": names}
    queries = [each if len(each) <= MAX_QUERY_CHARS else f"{each[:half]} {each[-half:]}" for each in queries]
    if wish.filter:
        match["attempt"] = [
            f["attempt"] for name in names for f in await stores.files(name) if wish.filter(f["attributes"])
        ]
    reranker, found = stores.settings.reranker if wish.rerank else "", dict[tuple[str, str], Json]()
    for query, vector in zip(queries, await stores.index.embed(queries), strict=True):
        near = await stores.index.nearest(vector, max(wish.count, CANDIDATES), match) if all(match.values()) else []
        own = [
            (score, await passage(stores, at["group"], at["file"], at["chunk"], at["attempt"])) for score, at in near
        ]
        passages, scores = [each for _, each in own if each], [score for score, each in own if each]
        if reranker and passages:
            pairs = [TextPair(query, each["text"]) for each in passages]
            logits = (await stores.context.encode(reranker, "score", pairs, raw=True))[:, 0].tolist()
            scores = [1 / (1 + math.exp(-max(logit, -50))) for logit in logits]
        for each, score in zip(passages, scores, strict=True):
            key, score = (each["file_id"], each["chunk_id"]), min(max(score, 0.0), 1.0)
            found[key] = max(found.get(key, {"score": -1}), each | {"score": score}, key=lambda one: one["score"])
    ranked = sorted(found.values(), key=lambda each: -each["score"])
    return [each for each in ranked if each["score"] >= wish.threshold][: wish.count]


async def passage(stores: Stores, store: str, file_id: str, chunk: str, attempt: str) -> Json | None:
    """None once its file has gone, or has been indexed anew."""
    books, key = stores.context.books, file_key(store, file_id)
    head = await books.head(key)
    if not head or not is_current(head) or (head["attempt"], head["status"]) != (attempt, "completed"):
        return None
    place = {"vector_store_id": store, "file_id": file_id, "chunk_id": f"{attempt}-{chunk}"}
    described = {"filename": head["filename"], "attributes": head["attributes"]}
    return next(
        (place | described | {"page": e["page"], "text": e["text"]} for e in await books.entries(key, [chunk])), None
    )
