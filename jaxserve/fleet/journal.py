"""Requests with an idempotency key: one generation, which any server can replay or take over.

An event is stored before any caller sees it. So whatever a caller has is in the log, in the same pieces, and a server
that takes over goes on from the log's end. The generation outlives its caller by the grace time.
"""

import asyncio
import contextlib
import json
import secrets
import uuid
from array import array
from collections.abc import AsyncGenerator, Callable
from dataclasses import replace

from jaxserve.api.http.errors import Refusal
from jaxserve.fleet import stored, versions
from jaxserve.fleet.broadcast import Broadcast, deadline_of
from jaxserve.fleet.state.logs import Logs, Name, Page
from jaxserve.fleet.state.redis import BEAT_SECONDS
from jaxserve.fleet.tenants.usage import Outcome, Usage, UsageLog
from jaxserve.protocol import (
    DeadlineExceeded,
    Event,
    GenerationFailed,
    InvalidRequest,
    JaxserveError,
    MessageDelta,
    ModelInfo,
    Origin,
    Request,
    Unavailable,
)

POLL_SECONDS = 0.025  # for a log that another server writes
FIELDS = ("digest", "seed", "drawn", "resumed", "usage", "outcome", "error", "versioned")

Run = Callable[[Request, bool], AsyncGenerator[Event, None]]  # the flag says that it was admitted before


class Journal:
    def __init__(self, logs: Logs, grace: float, usage: UsageLog) -> None:
        self.logs, self.grace, self.usage = logs, grace, usage
        self._writers: set[asyncio.Task[None]] = set()

    async def follow(
        self, request: Request, info: ModelInfo, text: str | None, usage: Usage, run: Run
    ) -> AsyncGenerator[Event, None]:
        """The events after the request's `output_token_ids`. `text` is what its prompt was made from, if anything."""
        have = request.output_token_ids or ((),) * request.sampling.n
        async with contextlib.aclosing(self._from_start(request, info, text, usage, run)) as events:
            async for event in events:
                own = have[event.index]
                if event.offset >= len(own) and (event.token_ids or event.offset > len(own) or not own):
                    yield event
                elif tuple(own[event.offset : event.offset + len(event.token_ids)]) != event.token_ids:
                    raise InvalidRequest("output_token_ids are not what this idempotency key's replies have sent")
                elif event.finish_reason:
                    yield _closing(event)

    async def beat(self) -> None:
        """Records the usage of requests whose server died or failed them, and for which no caller came back."""
        with contextlib.suppress(Unavailable):
            for outcome, record in await self.logs.reap(self.grace):
                self.usage.write(Usage(**json.loads(record)), outcome.decode())  # type: ignore[arg-type]

    async def close(self) -> None:
        for task in self._writers:
            task.cancel()
        await asyncio.gather(*self._writers, return_exceptions=True)

    async def _from_start(
        self, request: Request, info: ModelInfo, text: str | None, usage: Usage, run: Run
    ) -> AsyncGenerator[Event, None]:
        name, deadline = Name(request.tenant, request.idempotency_key), deadline_of(request.timeout)
        asked = request if text is None else request.amended(prompt_token_ids=())
        digest, seed, me = (
            stored.digest(asked, usage.model, text or "").encode(),
            request.sampling.seed,
            uuid.uuid4().hex,
        )
        fields = {"digest": digest, "seed": b"%d" % (secrets.randbits(53) if seed is None else seed)}
        fields |= {"drawn": b"%d" % (seed is None), "resumed": json.dumps(request.output_token_ids).encode()}
        fields |= {"usage": usage.to_json(), "prompt": array("i", request.prompt_token_ids).tobytes()}
        seen: list[Event] = []
        new = not request.rejoins and await self.logs.create(name, me, fields)
        page: Page | None = Page(fields, [], "yours") if new else await self.logs.read(name, FIELDS, 0)
        while True:
            _check(request, page, digest, seen)
            assert page
            told, writer = len(seen), None
            seen += await stored.decode(page.entries, request, seen[-1].origin if seen else None)
            if page.state == "yours":
                if seen and (begun := await self.logs.read(name, ["prompt"])):  # as it was tokenized then
                    request = request.amended(prompt_token_ids=tuple(array("i", begun.fields["prompt"])))
                writer = _Writer(self, name, me, request, info, page.fields, seen)
                self._writers.add(task := asyncio.create_task(writer.run(run)))
                task.add_done_callback(self._writers.discard)
            for event in seen[told:]:
                yield event
            if writer:
                async with contextlib.aclosing(writer.broadcast.read(deadline)) as events:
                    async for event in events:
                        seen.append(event)
                        yield event
            if sum(event.finish_reason is not None for event in seen) == request.sampling.n:
                return
            if "error" in page.fields:
                raise GenerationFailed(page.fields["error"].decode())
            if page.state == "finished":
                message = f"nobody read this key's request for {self.grace:g} s, so it was stopped; use a new key"
                raise Refusal(message, status=410, code="stream_expired")
            if deadline is not None and asyncio.get_running_loop().time() > deadline:
                raise DeadlineExceeded("the request did not finish within its timeout")
            await asyncio.sleep(POLL_SECONDS * (page.state == "busy"))
            page = await self.logs.read(name, FIELDS, len(seen), taker=me)


class _Writer:
    """Runs the generation while it holds the log. If another server takes that, its broadcast just ends."""

    def __init__(
        self,
        journal: Journal,
        name: Name,
        me: str,
        request: Request,
        info: ModelInfo,
        fields: dict[str, bytes],
        seen: list[Event],
    ) -> None:
        self._journal, self._name, self._me, self._new = journal, name, me, "outcome" not in fields
        self._usage, self._last = Usage(**json.loads(fields["usage"])), seen[-1] if seen else None
        self._info, self._versioned = info, fields.get("versioned") == b"1"
        outputs = json.loads(fields["resumed"]) or [[] for _ in range(request.sampling.n)]
        for event in seen:
            outputs[event.index] += event.token_ids
        self._unfinished = set(range(request.sampling.n)) - {event.index for event in seen if event.finish_reason}
        sampling = replace(request.sampling, seed=int(fields["seed"]))
        resumed = tuple(map(tuple, outputs)) if any(outputs) else ()
        origin = self._last and self._last.origin
        self._request = request.amended(
            sampling=sampling, output_token_ids=resumed, timeout=None, idempotency_key="", rejoins=False
        )
        if self._last:
            prompt = (origin and origin.prompt_token_ids) or request.prompt_token_ids
            begun_on = self._usage.model, self._last.fingerprint, self._versioned
            self._request = self._request.amended(prompt_token_ids=prompt, begun_on=begun_on)
        self._pending: list[Event] = []
        self._origin = origin or None  # of the last event that was stored
        self._woken, self.broadcast = asyncio.Event(), Broadcast()

    async def run(self, run: Run) -> None:
        pump = asyncio.create_task(self._pump(run(self._request, not self._new)))
        pump.add_done_callback(lambda _: self._woken.set())
        try:
            going = True
            while going:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(BEAT_SECONDS):
                        await self._woken.wait()
                going = await self._flush(pump)
            self.broadcast.end()
        except BaseException as error:
            pump.cancel()
            with contextlib.suppress(JaxserveError):
                if self._new and isinstance(error, Exception):  # a refusal leaves no trace
                    await self._journal.logs.delete(self._name, self._me)
                elif isinstance(error, GenerationFailed):  # it would fail again
                    await self._write([], "failed", error=str(error).encode(errors="replace"))
                else:
                    await self._journal.logs.write(self._name, self._me, (), {}, "release")
            closed = Unavailable("the server closed before this request finished; send it again to resume")
            self.broadcast.end(error if isinstance(error, Exception) else closed)
        finally:
            pump.cancel()
            await asyncio.gather(pump, return_exceptions=True)

    async def _pump(self, events: AsyncGenerator[Event, None]) -> None:
        async with contextlib.aclosing(events):
            async for event in events:
                self._check_version(event)
                if event.index in self._unfinished:  # a resumed request tells again of the samples that had finished
                    self._pending.append(self._continuing(event) if self._last else event)
                    self._woken.set()

    def _check_version(self, event: Event) -> None:
        if not self._last:
            self._versioned = versions.is_versioned(event.fingerprint, self._info)
        elif event.origin:  # a gateway has checked it, against the replica that it chose
            return
        elif not versions.may_go_on(self._last.fingerprint, self._versioned, event.fingerprint, self._info):
            raise versions.weights_changed()

    def _continuing(self, event: Event) -> Event:
        assert self._last
        last, origin = self._last, event.origin or Origin(self._usage.model)
        earlier = last.origin or origin
        inexact = origin.inexact_failover or earlier.inexact_failover or event.fingerprint != last.fingerprint
        origin = Origin(origin.model, earlier.prompt_token_ids, inexact)
        return replace(event, num_cached_tokens=last.num_cached_tokens, prompt_logprobs=None, origin=origin)

    async def _flush(self, pump: asyncio.Task[None]) -> bool:
        """Whether to go on."""
        self._woken.clear()
        events, self._pending, ended = self._pending, [], pump.done()
        for event in events:
            self._usage.add(event)
            self._unfinished -= {event.index} if event.finish_reason else set()
        self._new = self._new and not events
        if events or not ended:
            entries = await stored.encode(events, self._origin)
            unwanted = await self._write(entries, None if self._unfinished else "finished")
            if unwanted is None:
                return False
            self._origin = events[-1].origin if events else self._origin
            self.broadcast.add(events)
            if self._unfinished and unwanted >= self._journal.grace:
                await self._write([], "abandoned")
                return False
        if ended and self._unfinished:
            raise pump.exception() or Unavailable("the reply ended before every sample had finished")
        return bool(self._unfinished)

    async def _write(self, entries: list[bytes], outcome: Outcome | None, **more: bytes) -> float | None:
        """An outcome ends it. Returns the seconds for which nobody has read it, or None if it is another's now."""
        logs, wanted = self._journal.logs, self.broadcast.readers > 0
        fields = {"usage": self._usage.to_json(), "outcome": (outcome or "abandoned").encode(), **more}
        fields |= {"versioned": b"1"} if self._versioned else {}
        written = await logs.write(
            self._name, self._me, entries, fields, "finish" if outcome else "keep", wanted=wanted
        )
        if written and outcome:
            owed = True  # in doubt, a record twice is better than none: its id tells
            with contextlib.suppress(Unavailable):
                owed = await logs.claim(self._name)
            if owed:
                self._journal.usage.write(self._usage, outcome)
        return written and written.unwanted


def _check(request: Request, page: Page | None, digest: bytes, seen: list[Event]) -> None:
    if page is None and (request.rejoins or seen):
        message = "no request with this idempotency key is stored: it has expired, or went to another fleet"
        raise Refusal(message, status=404, code="stream_not_found")
    if page is None:
        raise Unavailable("the first request with this idempotency key has just been refused; retry")
    seed = request.sampling.seed
    same_seed = page.fields["drawn"] == b"1" if seed is None else int(page.fields["seed"]) == seed
    have = request.output_token_ids or ((),) * request.sampling.n
    begun = zip(json.loads(page.fields["resumed"]), have, strict=False)
    if page.fields["digest"] != digest or not same_seed or any(list(own[: len(ids)]) != ids for ids, own in begun):
        message = "this idempotency key was used for another request; give each request its own"
        raise Refusal(message, status=422, code="idempotency_key_reused")


def _closing(event: Event) -> Event:
    """For a caller that has all of a sample, as an engine would answer it."""
    if not event.token_ids:
        return event
    logprobs, message = None if event.logprobs is None else (), event.message and MessageDelta()
    offset = event.offset + len(event.token_ids)
    return replace(
        event, offset=offset, token_ids=(), text="", logprobs=logprobs, message=message, prompt_logprobs=None
    )
