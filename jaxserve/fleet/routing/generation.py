"""One generation, across however many replicas it takes. Each goes on from the tokens that the caller has."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

from jaxserve.api.grpc import inference_pb2 as pb
from jaxserve.api.grpc import messages, rpcs
from jaxserve.fleet import versions
from jaxserve.fleet.broadcast import deadline_of
from jaxserve.fleet.relay.link import Inbox
from jaxserve.fleet.relay.prefixes import marks_of
from jaxserve.fleet.routing.attempts import Attempts
from jaxserve.fleet.routing.fleet import Fleet
from jaxserve.fleet.routing.pool import Pool, Wish
from jaxserve.fleet.routing.replica import Hosted
from jaxserve.fleet.routing.routes import Plan
from jaxserve.protocol import Event, InvalidRequest, JaxserveError, ModelInfo, Origin, Request, Unavailable
from jaxserve.protocol.limits import BACKGROUND
from jaxserve.protocol.sampling import INT32_MAX


@dataclass(frozen=True)
class Reading:
    """What a request's token ids mean."""

    vocabulary: str
    template: str
    again: Callable[[Hosted], Awaitable[list[int]]] | None = None  # reads the prompt as another model does


class Generation:
    def __init__(self, fleet: Fleet, request: Request, reading: Reading, plan: Plan, share: bytes) -> None:
        self._fleet, self._asked, self._reading, self._features = fleet, request, reading, plan.features
        self._plan, self._share, self._deadline = plan, share, deadline_of(request.timeout)
        self._seed = secrets.randbits(53) if request.sampling.seed is None else request.sampling.seed
        self._prompt, self._marks = request.prompt_token_ids, marks_of(request)
        self._outputs = [list(ids) for ids in request.output_token_ids] or [[] for _ in range(request.sampling.n)]
        self._unfinished = set(range(request.sampling.n))
        self._attempts = Attempts(fleet, plan.names, self._deadline, fleet.bans.recall(request))
        fleet.earn_retry()
        self._first: Event | None = None
        self._fingerprint, self._vocabulary, self._inexact = "", reading.vocabulary, False
        self._model, self._versioned = "", False  # of the events so far
        if request.begun_on:
            self._take_over(*request.begun_on)

    async def events(self) -> AsyncGenerator[Event, None]:
        attempts, outputs, unfinished = self._attempts, self._outputs, self._unfinished
        scored = self._asked.sampling.logprobs is not None
        try:
            while True:
                hosted = await attempts.place(self._wish(), self._rank, self._check_version)
                pool, resumed, fresh = self._pool(hosted), self._first, True
                try:
                    inbox, origin, on_first = await self._start(hosted)
                    with inbox:
                        while unfinished:
                            data = await inbox.get()
                            if len(data) > rpcs.INLINE_BYTES:
                                event = await asyncio.to_thread(_event, data, scored, origin)
                            else:
                                event = _event(data, scored, origin)
                            if event.index not in unfinished:  # a resumed request tells again of those that had ended
                                continue
                            if fresh:
                                fresh = on_first(event)
                            if resumed:
                                event = replace(
                                    event, num_cached_tokens=resumed.num_cached_tokens, prompt_logprobs=None
                                )
                            outputs[event.index] += event.token_ids
                            pool.generation_tokens += len(event.token_ids)
                            if event.finish_reason:
                                unfinished.remove(event.index)
                                if event.timing:
                                    hosted.engine.took(event.timing.prefill + event.timing.decode)
                            yield event
                    return
                except InvalidRequest:
                    # What a stand-in cannot do, the model that was asked for may.
                    if self._first or self._is_own(hosted) or not attempts.rule_out(hosted.info.model):
                        raise
                except JaxserveError as error:
                    attempts.failed(hosted, error)
        finally:
            attempts.release()
            self._fleet.bans.note(self._asked, attempts.deaths, finished=not unfinished)

    def _pool(self, hosted: Hosted) -> Pool:
        """In which its tokens are counted."""
        return self._fleet.pools[hosted.info.base]

    def _has_version(self, hosted: Hosted) -> bool:
        """As far as is known before its first event."""
        return not hosted.info.fingerprint or self._may_go_on(hosted.info.fingerprint, hosted.info)

    def _may_go_on(self, fingerprint: str, info: ModelInfo) -> bool:
        return not self._fingerprint or versions.may_go_on(self._fingerprint, self._versioned, fingerprint, info)

    def _check_version(self) -> None:
        """A replica may come back, but hardly weights that every other one has replaced."""
        pool = self._fleet.pools.get(self._model)
        if pool and pool.hosted and not any(map(self._has_version, pool.hosted)):
            lost = Unavailable("this request's replica was lost, and the rest have other weights now; send it again")
            raise versions.weights_changed() if self._asked.begun_on else lost

    def _is_own(self, hosted: Hosted) -> bool:
        return hosted.info.model in self._plan.versions

    def _wish(self) -> Wish:
        by_prefix = self._features.prefix_routing
        return Wish(self._asked.tenant, len(self._prompt), self._marks, self._share, by_turns=not by_prefix)

    def _rank(self, hosted: Hosted) -> int | None:
        """Once it has begun, a replica that gives the same tokens comes before one that merely understands them."""
        if self._fingerprint or any(self._outputs):
            room = len(self._prompt) + max(map(len, self._outputs)) <= hosted.info.max_model_len
            fits = hosted.vocabulary == self._vocabulary and room and self._has_version(hosted)
            return int(self._fingerprint not in ("", hosted.info.fingerprint)) if fits else None
        return 0 if hosted.vocabulary == self._reading.vocabulary or self._reading.again else None

    async def _start(self, hosted: Hosted) -> tuple[Inbox, Origin, Callable[[Event], bool]]:
        asked, reading, pool = self._asked, self._reading, self._fleet.pools[hosted.info.model]
        info, counted = hosted.info, self._pool(hosted)
        begun = bool(self._fingerprint) or any(self._outputs)
        if not begun:
            other = (hosted.vocabulary, hosted.template) != (reading.vocabulary, reading.template)
            prompt = tuple(await reading.again(hosted)) if other and reading.again else asked.prompt_token_ids
            if prompt is not self._prompt:
                self._prompt, self._marks = prompt, marks_of(asked.amended(prompt_token_ids=prompt))
        message = messages.request_to_proto(asked.amended(prompt_token_ids=self._prompt, idempotency_key=""))
        message.model, message.sampling.seed = hosted.info.model, self._seed
        del message.output_token_ids[:]
        message.output_token_ids.extend(pb.TokenIds(ids=ids) for ids in self._outputs if begun)
        if self._deadline is not None:
            message.timeout_seconds = max(self._deadline - asyncio.get_running_loop().time(), 0)
        if self._attempts.on_probation and -INT32_MAX < asked.priority < BACKGROUND:  # others wait for its verdict
            message.priority -= 1
        fields: dict[str, Any] = {"tenant": asked.tenant, "weight": asked.weight, "marks": self._marks}
        fields["share"] = b"" if begun or self._prompt is not asked.prompt_token_ids else self._share
        handing = self._features.prefill_handover and asked.sampling.prompt_logprobs is None
        if prefiller := handing and pool.prefiller(hosted, self._wish()):
            fields |= {"prefill_address": prefiller.replica.address, "prefill_name": prefiller.replica.place.name}
            prefiller.prefixes.add(self._marks)
            prefiller.engine.others += 1  # until it next reports
        inbox = hosted.link.order("Generate", message, self._deadline, **fields)
        inbox.on_end = hosted.engine.take(asked.tenant, len(self._unfinished) * (asked.priority != BACKGROUND))
        hosted.prefixes.add(self._marks)
        moved = bool(self._fingerprint) and (
            hosted.info.fingerprint != self._fingerprint or hosted.info.determinism == "fast"
        )
        changed = () if self._prompt == asked.prompt_token_ids else tuple(self._prompt)
        origin = Origin(hosted.info.model, changed, self._inexact or moved)

        def on_first(event: Event) -> bool:
            if not self._may_go_on(event.fingerprint, info):
                raise Unavailable("the replica's weights changed while it had the request")
            self._model = info.model
            self._versioned |= versions.is_versioned(event.fingerprint, info)
            if self._first is None:
                self._first, self._seed = event, event.seed  # a generation that it shares has a seed of its own
                counted.prompt_tokens += len(self._prompt)
                self._fleet.counts["fallback", info.base] += info.model in self._plan.fallbacks
            self._fleet.counts["inexact_failover", info.base] += moved
            self._fingerprint, self._vocabulary, self._inexact = (
                event.fingerprint,
                hosted.vocabulary,
                origin.inexact_failover,
            )
            self._attempts.keep_to(hosted.info.model)
            self._attempts.progressed()
            return False

        return inbox, origin, on_first

    def _take_over(self, model: str, fingerprint: str, versioned: bool) -> None:
        """From another gateway, which may have chosen any model of the route. Its ids mean what they did there."""
        pool = self._fleet.pools.get(model)
        alike = (each for each in (pool.hosted if pool else ()) if each.info.fingerprint == fingerprint)
        self._vocabulary = next(alike, pool.main).vocabulary if pool else "unknown"
        self._model, self._fingerprint, self._versioned = model, fingerprint, versioned
        self._attempts.admitted = True
        self._attempts.keep_to(model)


def _event(data: bytes, scored: bool, origin: Origin) -> Event:
    (event,) = messages.events_from_proto(pb.GenerateResponse.FromString(data), scored, origin)
    return event
