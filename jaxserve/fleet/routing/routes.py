"""Which models a request may go to, best first."""

import hashlib
import math
from array import array
from typing import NamedTuple

from jaxserve.fleet.policy import Features, Route, Rule
from jaxserve.protocol import Request
from jaxserve.protocol.limits import BACKGROUND


class Plan(NamedTuple):
    simple: list[str]  # by a rule
    versions: list[str]  # of the model that was asked for
    fallbacks: list[str]
    features: Features

    @property
    def names(self) -> list[str]:
        return [*self.simple, *self.versions, *self.fallbacks]


def plan(name: str, route: Route, request: Request, features: Features) -> Plan:
    """Background work would rather wait than go to another model."""
    versions = [name]
    if route.split:
        content = array("i", request.prompt_token_ids).tobytes() + b"%d" % (request.sampling.seed or 0)
        versions = drawn(name, route, content)
    if request.priority == BACKGROUND:
        return Plan([], versions, [], features)
    simple = [rule.model for rule in route.rules if features.rules and _matches(rule, request)]
    return Plan(simple[:1], versions, route.fallback if features.fallback else [], features)


def drawn(name: str, route: Route, content: bytes) -> list[str]:
    """The versions in an order drawn by weight from the request's content, so that the same request gets the same one.

    Raising one's weight moves requests only to that one.
    """
    digest = hashlib.sha256(content).digest()

    def arrival(version: str) -> float:
        draw = int.from_bytes(hashlib.sha256(digest + version.encode()).digest()[:6])
        return -math.log((draw + 0.5) / 2**48) / route.split[version]

    return sorted(filter(route.split.get, route.split), key=arrival) or [name]


def _matches(rule: Rule, request: Request) -> bool:
    sampling = request.sampling
    return (
        len(request.prompt_token_ids) <= (rule.max_prompt_tokens or math.inf)
        and (sampling.max_tokens or math.inf) <= (rule.max_tokens or math.inf)
        and (rule.tools or not (request.turn and request.turn.tools))
        and (rule.structured_outputs or not sampling.structured_outputs)
    )
