"""Answers a question with the answer to one that means the same, which the same end user asked in the same setting."""

import re
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import numpy as np

from jaxserve.assistant.books import Json, own
from jaxserve.assistant.config import DAY, Cache
from jaxserve.assistant.context import digest
from jaxserve.assistant.retrieval.stores import Stores

CANDIDATES = 4
_EXACT = re.compile(r"\d+(?:[.,]\d+)*|[+*/^<>=%$€£]|(?<=[\d\s])-(?=[\d\s])")
_OPPOSITES = "un", "in", "im", "il", "ir", "non", "dis", "de", "en", "ex", "anti", "hyper", "hypo", "over", "under"
_NEGATION = re.compile(r"\b(?:no|not|never|without|cannot|except)\b|n['’]t\b", re.IGNORECASE)


def particulars(question: str) -> list[Any]:
    """What an embedding barely registers, and an answer depends on. Two questions must agree in these."""
    return [_EXACT.findall(question), len(_NEGATION.findall(question))]


def words_of(question: str) -> list[str]:
    return list(dict.fromkeys(re.findall(r"\w+", question.lower())))


def may_agree(first: Sequence[str], second: Sequence[str]) -> bool:
    """Of two questions' words. An embedding hardly tells `from A to B` from `from B to A`, or `safe` from `unsafe`."""
    if [word for word in first if word in second] != [word for word in second if word in first]:
        return False
    ours, theirs = (
        {stem for word in set(a) - set(b) for stem in _stems(word)} for a, b in permutations((first, second))
    )
    return not ours & theirs


def _stems(word: str) -> set[str]:
    bare = {word.removeprefix(each) for each in _OPPOSITES} | {word.removesuffix(each) for each in ("less", "ful")}
    return {each for each in bare if len(each) > 2}


@dataclass(frozen=True)
class Asked:
    words: list[str]
    group: str  # a digest of all that must be equal
    vector: np.ndarray


class SemanticCache:
    def __init__(self, stores: Stores, settings: Cache) -> None:
        self._stores, self._index, self._context, self._settings = stores, stores.index, stores.context, settings
        self._context.erasers["answers"] = self._erase

    async def ask(self, question: str, store_names: Sequence[str], *setting: Any) -> Asked | None:
        """None if the embedder would not read all of the question."""
        backend, info = self._context.model(self._stores.settings.embedder, "embed")
        if len(await backend.tokenize(self._stores.settings.query_prefix + question)) > info.max_model_len:
            return None
        files = [
            (f["attempt"], f["status"], f["attributes"]) for name in store_names for f in await self._stores.files(name)
        ]
        (vector,) = await self._index.embed([question])
        return Asked(words_of(question), digest(particulars(question), files, *setting), vector)

    async def find(self, asked: Asked) -> tuple[float, Json] | None:
        """The similarity, and what was kept."""
        for similarity, point in await self._index.nearest(asked.vector, CANDIDATES, {"group": asked.group}):
            if similarity >= self._settings.threshold:
                for kept in await self._context.books.entries(own("answers", point["attempt"])):
                    if may_agree(asked.words, kept["words"]):
                        return min(similarity, 1.0), kept
        return None

    async def keep(self, asked: Asked, answer: Json, sources: Sequence[str]) -> None:
        name, ttl = secrets.token_hex(16), self._settings.ttl_days * DAY
        for source in sources:
            await self._context.derive(source, "answers", name)
        entry = answer | {"id": name, "words": asked.words}
        await self._context.books.write(own("answers", name), {}, [entry], create=True, ttl=ttl)
        await self._index.add(
            asked.vector[None], [{"group": asked.group, "attempt": name, "expires": time.time() + ttl}]
        )

    async def _erase(self, name: str) -> None:
        if await self._context.books.delete(own("answers", name)):
            await self._index.delete({"attempt": name})
