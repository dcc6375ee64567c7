"""The deaths that requests were present at, so that a caller's retry does not start with a clean record."""

import math
import time
from collections import OrderedDict
from dataclasses import dataclass, replace

from jaxserve.fleet import stored
from jaxserve.protocol import GenerationFailed, Request

KEEP_SECONDS, MAX_KEPT = 600.0, 10_000


class Convicted(GenerationFailed):
    def __init__(self) -> None:
        super().__init__("replicas kept dying while they had this request, so it is refused; change it")


@dataclass
class Deaths:
    count: int = 0
    fruitless: int = 0  # since its last token
    first_at: float = math.inf
    convicted: bool = False


class Bans:
    def __init__(self) -> None:
        self._kept: OrderedDict[str, tuple[float, Deaths]] = OrderedDict()

    def recall(self, request: Request) -> Deaths:
        while self._kept and (len(self._kept) > MAX_KEPT or next(iter(self._kept.values()))[0] < time.monotonic()):
            self._kept.popitem(last=False)
        _, deaths = self._kept.get(stored.digest(request), (0, Deaths())) if self._kept else (0, Deaths())
        if deaths.convicted:
            raise Convicted
        return replace(deaths)

    def note(self, request: Request, deaths: Deaths, *, finished: bool) -> None:
        """When it ends. One that has finished is cleared."""
        if deaths.count:
            self._kept.pop(key := stored.digest(request), None)
            if not finished:
                self._kept[key] = time.monotonic() + KEEP_SECONDS, deaths
