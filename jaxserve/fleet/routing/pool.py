"""The replicas of one model, and the choice among them."""

import asyncio
import hashlib
import itertools
import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jaxserve.fleet.routing.replica import Hosted
from jaxserve.fleet.settings import GatewayConfig
from jaxserve.protocol import Stats

# A prompt that is wholly cached on a replica goes there unless that has this many more sequences than another, or this
# share of its slots more. One that is partly cached is drawn there by that part.
AFFINITY_SEQUENCES, AFFINITY_SHARE = 4, 0.25
SHARING_SEQUENCES = 2  # the pull of the replica that all gateways pick for identical requests


@dataclass(frozen=True)
class Wish:
    """What of a request bears on the choice."""

    tenant: str = ""
    tokens: int = 1
    marks: Sequence[int] = ()
    share: bytes = b""
    by_turns: bool = False
    takes_slot: bool = True
    admitted: bool = False  # it is under way, so the queue's limit does not apply


class Pool:
    def __init__(self, first: Hosted, config: GatewayConfig, on_close: Callable[[], None]) -> None:
        self.main, self._config, self.close = first, config, on_close  # `main` has the most common fingerprint
        self.hosted: list[Hosted] = []  # on replicas that serve
        self.down_since, self._turns = time.monotonic(), itertools.count()
        self.waiting = self.prompt_tokens = self.generation_tokens = 0
        self.probation = asyncio.Lock()

    def update(self, known: list[Hosted]) -> None:
        """`known` includes those that sleep, whose weights can change meanwhile."""
        hosted = [each for each in known if each.replica.serving]
        if self.hosted and not hosted:
            self.down_since = time.monotonic()
        self.hosted, counts = hosted, Counter(each.info.fingerprint for each in hosted or known)
        was = self.main.info.fingerprint
        self.main = max(
            hosted or known,
            key=lambda h: (h.loaded, counts[h.info.fingerprint], h.info.fingerprint == was),
            default=self.main,
        )

    @property
    def unloaded(self) -> bool:
        """It is an adapter, and the last replica that had it is up without it."""
        info, replica = self.main.info, self.main.replica
        return bool(info.parent) and replica.up and info.model not in replica.models

    def usable(self) -> list[Hosted]:
        """Ejected replicas are used only if there are no others, and so are those that are meant for prefill."""
        now = time.monotonic()
        well = [each for each in self.hosted if each.replica.ejected_until <= now] or self.hosted
        return [each for each in well if each.role != "prefill"] or well

    def choose(self, candidates: Sequence[Hosted], wish: Wish) -> Hosted | None:
        """In the nearest region that has a free slot, or else the nearest with room in a queue."""
        if not wish.admitted:
            candidates = [each for each in candidates if each.has_room(wish.tenant, self._config)]
        candidates = [each for each in candidates if not each.engine.updating] or candidates
        if not any(each.loaded for each in candidates):
            return min(candidates, key=self._cost_of_loading, default=None)
        candidates = [each for each in candidates if each.loaded]
        if len({each.replica.place.region for each in candidates}) > 1:
            nearest = min(candidates, key=lambda each: (each.load >= each.info.max_num_seqs, *self._distance(each)))
            candidates = [each for each in candidates if each.replica.place.region == nearest.replica.place.region]
        start = next(self._turns) % len(candidates) if wish.takes_slot else random.randrange(len(candidates))
        if wish.by_turns or len(candidates) == 1:
            return candidates[start]
        meeting = wish.share and max(
            candidates, key=lambda each: hashlib.sha256(each.replica.address.encode() + wish.share).digest()
        )

        def cost(each: Hosted) -> float:
            slots, cached = each.info.max_num_seqs, each.prefixes.cached_tokens(wish.marks) / wish.tokens
            pull = cached * max(AFFINITY_SEQUENCES, AFFINITY_SHARE * slots) + SHARING_SEQUENCES * (each is meeting)
            return (each.load - pull) / slots

        return min([*candidates[start:], *candidates[:start]], key=cost)

    def prefiller(self, decoder: Hosted, wish: Wish) -> Hosted | None:
        """One in the same region that makes the same pages, if the prompt is worth it and that one is not swamped."""
        if (
            decoder.role != "decode"
            or wish.tokens - decoder.prefixes.cached_tokens(wish.marks) < self._config.prefill_threshold
        ):
            return None
        alike = ("prefill", decoder.info.fingerprint, decoder.replica.place.region)
        found = [h for h in self.hosted if (h.role, h.info.fingerprint, h.replica.place.region) == alike]
        return self.choose(
            [each for each in found if each.load < each.info.max_num_seqs and not each.engine.updating], wish
        )

    def stats(self) -> Stats:
        """Of this gateway's requests. Those past a replica's slots count as waiting."""
        queued = sum(min(max(each.load - each.info.max_num_seqs, 0), each.engine.own) for each in self.hosted)
        return Stats(
            running=sum(each.engine.own for each in self.hosted) - queued,
            waiting=self.waiting + queued,
            prompt_tokens=self.prompt_tokens,
            generation_tokens=self.generation_tokens,
        )

    def failure(self) -> None:
        """A gateway outlives its replicas."""

    def _cost_of_loading(self, hosted: Hosted) -> tuple[object, ...]:
        """Where it is being loaded already, or else where it displaces the least."""
        others = [each for each in hosted.replica.models.values() if not each.info.parent]
        return self._distance(hosted)[0], not hosted.load, sum(o.loaded for o in others), sum(o.load for o in others)

    def _distance(self, hosted: Hosted) -> tuple[bool, float]:
        own = hosted.replica.place.region == (self._config.region or "")
        return not own, 0.0 if own else hosted.link.round_trip
