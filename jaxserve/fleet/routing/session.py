"""The routing `Backend`. One is made for each request, so it knows what text the token ids came from."""

from collections import OrderedDict
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from jaxserve.api import calls
from jaxserve.api.grpc import chats, models, rpcs
from jaxserve.api.grpc import inference_pb2 as pb
from jaxserve.api.grpc.wire import optional
from jaxserve.api.http.completions import MAX_PROMPTS
from jaxserve.fleet.broadcast import deadline_of
from jaxserve.fleet.policy import Route
from jaxserve.fleet.routing import routes
from jaxserve.fleet.routing.attempts import Attempts
from jaxserve.fleet.routing.fleet import Fleet
from jaxserve.fleet.routing.generation import Generation, Reading
from jaxserve.fleet.routing.pool import Wish
from jaxserve.fleet.routing.replica import Hosted
from jaxserve.fleet.routing.replies import Replies
from jaxserve.protocol import (
    Chat,
    Encoded,
    EncodeRequest,
    Event,
    JaxserveError,
    ModelInfo,
    Request,
    Task,
    TokenizerInfo,
    Unavailable,
    checks,
    limits,
)
from jaxserve.protocol.events import whole_samples


class Session:
    def __init__(self, fleet: Fleet, replies: Replies, name: str, task: Task | None) -> None:
        self._fleet, self._replies, self._name, self._task = fleet, replies, name, task
        self._info, pool = fleet.infos()[name], fleet.main_pool(name)
        assert pool
        self._tenant = calls.tenant()
        self._own = Reading(pool.main.vocabulary, pool.main.template)  # what a caller's ids are taken to mean
        self._read: OrderedDict[tuple[int, ...], tuple[pb.TokenizeRequest, Hosted]] = OrderedDict()
        self._foreign = False  # a prompt was read with another vocabulary

    async def info(self) -> ModelInfo:
        return self._info

    async def tokenizer_info(self) -> TokenizerInfo:
        reply = pb.TokenizerInfoResponse.FromString((await self._ask("TokenizerInfo", pb.TokenizerInfoRequest()))[0])
        return TokenizerInfo(dict(sorted(reply.special_tokens.items())), optional(reply, "chat_template"))

    async def tokenize(self, prompt: str | Chat, *, add_special_tokens: bool = True) -> list[int]:
        message = pb.TokenizeRequest(add_special_tokens=add_special_tokens)
        if isinstance(prompt, Chat):
            message.chat.CopyFrom(chats.chat_to_proto(prompt))
        else:
            message.text = checks.text("the prompt", prompt, limits.MAX_PROMPT_CHARS)
        reply, hosted = await self._ask("Tokenize", message, any_vocabulary=self._task == "generate")
        ids = pb.TokenizeResponse.FromString(reply).token_ids[:]
        self._read[tuple(ids)] = message, hosted
        self._foreign |= hosted.vocabulary != self._own.vocabulary
        if len(self._read) > MAX_PROMPTS:
            self._read.popitem(last=False)
        return ids

    async def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        ids = checks.token_ids("token_ids", token_ids)
        reply, _ = await self._ask(
            "Detokenize", pb.DetokenizeRequest(token_ids=ids, skip_special_tokens=skip_special_tokens)
        )
        return pb.DetokenizeResponse.FromString(reply).text

    def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        """A replica is always asked for a stream, so that its death costs no finished token."""
        features = self._fleet.policies.tier(calls.current().caller).features
        plan = routes.plan(self._name, self._route(), request, features)
        reading, text = self._reading(request)

        def run(request: Request, share: bytes) -> AsyncGenerator[Event, None]:
            return Generation(self._fleet, request, reading, plan, share).events()

        pool = self._fleet.pools.get(plan.names[0])
        if pool and features.response_cache and self._replies.may_keep(request, pool.main):
            same = (pool.main.vocabulary, pool.main.template) == (reading.vocabulary, reading.template)
            events = self._replies.get(
                request, pool.main.info, (self._name, reading.vocabulary, "" if same else text), run
            )
        else:
            events = run(request, b"")
        return events if request.stream else whole_samples(events)

    async def encode(self, request: EncodeRequest) -> Encoded:
        """It has no fallback, since one model's embeddings mean nothing beside another's."""
        message = await rpcs.convert(64 * len(request.inputs), lambda: models.encode_to_proto(request))
        names = routes.drawn(self._name, self._route(), ascii(request.inputs[0]).encode())
        attempts = Attempts(self._fleet, names, deadline := deadline_of(request.timeout))
        self._fleet.earn_retry()
        by_ids = any(type(each) is tuple for each in request.inputs)
        try:
            while True:
                hosted = await attempts.place(Wish(request.tenant), partial(self._rank, not by_ids))
                message.model = hosted.info.model
                try:
                    with hosted.link.order(
                        "Encode", message, deadline, tenant=request.tenant, weight=request.weight
                    ) as inbox:
                        inbox.on_end = hosted.engine.take(request.tenant, int(request.priority != limits.BACKGROUND))
                        data = await inbox.get()
                    break
                except JaxserveError as error:
                    attempts.failed(hosted, error)
        finally:
            attempts.release()
        with_ids = request.return_token_ids
        encoded = await rpcs.convert(
            len(data), lambda: models.encoded_from_proto(pb.EncodeResponse.FromString(data), with_ids)
        )
        return replace(encoded, model=hosted.info.model)

    async def _ask(self, method: str, message: Any, *, any_vocabulary: bool = False) -> tuple[bytes, Hosted]:
        """A call for the tokenizer, which any replica can answer however busy it is."""
        route, main = self._route(), self._fleet.main_pool(self._name)
        names = [*([main.main.info.model] if main else []), *(route.split or [self._name]), *route.fallback]
        attempts = Attempts(self._fleet, list(dict.fromkeys(names)), None)
        try:
            while True:
                hosted = await attempts.place(
                    Wish(self._tenant, takes_slot=False, admitted=True), partial(self._rank, any_vocabulary)
                )
                try:
                    return await _call(hosted, method, message), hosted
                except JaxserveError as error:
                    attempts.failed(hosted, error)
        finally:
            attempts.release()

    def _route(self) -> Route:
        return self._fleet.route_for(self._name, self._tenant)

    def _rank(self, any_vocabulary: bool, hosted: Hosted) -> int | None:
        if hosted.vocabulary != self._own.vocabulary:
            return 2 if any_vocabulary else None
        return int(hosted.template != self._own.template)

    def _reading(self, request: Request) -> tuple[Reading, str]:
        """A request that speaks in token ids cannot move to another vocabulary. Also gives its prompt as text."""
        sampling, known = request.sampling, self._read.get(tuple(request.prompt_token_ids))
        by_ids = sampling.logit_bias or sampling.stop_token_ids or sampling.prompt_logprobs is not None
        if known and not by_ids and not any(request.output_token_ids):
            message, hosted = known

            async def again(other: Hosted) -> list[int]:
                return pb.TokenizeResponse.FromString(await _call(other, "Tokenize", message)).token_ids[:]

            return Reading(hosted.vocabulary, hosted.template, again), message.text or ascii(
                message.chat.SerializeToString()
            )
        if self._foreign and not request.begun_on:
            raise Unavailable(f"no replica of {self._name!r} is up, and its fallback has other token ids; retry")
        return self._own, ""


async def _call(hosted: Hosted, method: str, message: Any) -> bytes:
    message.model = hosted.info.base  # an adapter has its parent's tokenizer
    with hosted.link.order(method, message) as inbox:
        return await inbox.get()
