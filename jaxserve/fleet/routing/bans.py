"""Requests that were found to kill replicas, so that a caller's retries kill no more."""

import time
from collections import OrderedDict

from jaxserve.fleet import stored
from jaxserve.protocol import GenerationFailed, Request

BAN_SECONDS, MAX_BANS = 600.0, 10_000


class Convicted(GenerationFailed):
    def __init__(self) -> None:
        super().__init__("replicas kept dying while they had this request, so it is refused; change it")


class Bans:
    def __init__(self) -> None:
        self._until: OrderedDict[str, float] = OrderedDict()

    def add(self, request: Request) -> None:
        self._until[stored.digest(request)] = time.monotonic() + BAN_SECONDS

    def check(self, request: Request) -> None:
        while self._until and (len(self._until) > MAX_BANS or next(iter(self._until.values())) < time.monotonic()):
            self._until.popitem(last=False)
        if self._until and stored.digest(request) in self._until:
            raise Convicted
