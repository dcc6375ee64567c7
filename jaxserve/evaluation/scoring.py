"""Runs a suite through a `Backend`, and marks what comes back."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TypeVar

from tqdm import tqdm

from jaxserve.evaluation.answers import NORMALIZERS, extracted
from jaxserve.evaluation.examples import Example
from jaxserve.evaluation.passes import Pass, Plan, Planner
from jaxserve.evaluation.report import Result
from jaxserve.evaluation.settings import USUAL_CONCURRENCY, EvalSettings
from jaxserve.protocol import (
    Backend,
    DeadlineExceeded,
    JaxserveError,
    ModelInfo,
    Overloaded,
    Request,
    SamplingParams,
    Turn,
    Unavailable,
)
from jaxserve.protocol.window import MIN_RETRY_SECONDS, complete

T = TypeVar("T")
OUTAGE_WAITS = (0.25, 1.0, 4.0)  # seconds before each new try, for a replica that restarts or drains
KEPT_CHARS = 1000  # of an answer, in the report
SCORING = SamplingParams(max_tokens=1, temperature=0, seed=0, prompt_logprobs=0)


class Scorer:
    def __init__(self, backend: Backend, info: ModelInfo, settings: EvalSettings) -> None:
        self._backend, self._info, self._settings = backend, info, settings
        self._concurrency = settings.max_concurrency or min(info.max_num_seqs, USUAL_CONCURRENCY)
        self.fingerprints: set[str] = set()  # of the replies

    async def score(self, examples: Sequence[Example], window: int) -> list[Result]:
        """Every example is known to fit the model before the first runs. One failure ends the run."""
        planner = Planner(self._backend, self._info, window)
        plans = await self._all([(each, partial(planner.plan, each)) for each in examples], "example")
        pairs = list(zip(examples, plans, strict=True))
        calls = [(each, partial(self._run, each, one)) for each, plan in pairs for one in plan.passes]
        replies = iter(await self._all(calls, "request"))
        return [_marked(each, plan, [next(replies) for _ in plan.passes]) for each, plan in pairs]

    async def _run(self, example: Example, one: Pass) -> float | str:
        """The log-probability of the scored tokens, or the answer."""
        sampling, turn = SCORING, None
        if one.start is None:
            sampling = SamplingParams(max_tokens=example.max_tokens, stop=example.stop, temperature=0, seed=0)
            turn = None if example.context.messages is None else Turn()
        request = Request(one.ids, sampling, priority=self._settings.priority, stream=False, turn=turn)
        output = await complete(self._backend, request, None)
        self.fingerprints.add(output.fingerprint)
        if tuple(output.prompt_token_ids) != request.prompt_token_ids:
            raise JaxserveError(
                "a gateway passed the request to a model with another tokenizer; name a model, not a route"
            )
        if one.start is None:
            (sample,) = output.outputs
            return sample.text if sample.message is None else sample.message.content or ""
        scored = zip(one.ids[one.start :], (output.prompt_logprobs or [])[one.start :], strict=False)
        logprobs = [entries[token].logprob for token, entries in scored if entries and token in entries]
        if len(logprobs) != len(one.ids) - one.start or not all(map(math.isfinite, logprobs)):
            raise JaxserveError("the reply lacks finite log-probabilities of the prompt, which this example needs")
        return math.fsum(logprobs)

    async def _all(self, calls: Sequence[tuple[Example, Callable[[], Awaitable[T]]]], unit: str) -> list[T]:
        results, pending = dict[int, T](), enumerate(calls)

        async def work() -> None:
            for index, (example, call) in pending:
                try:
                    results[index] = await patiently(call, self._settings.timeout)
                except JaxserveError as error:
                    error.args = (f"{example.where}: {error}",)
                    raise
                bar.update()

        with tqdm(total=len(calls), unit=unit, delay=1, disable=None, leave=False) as bar:
            try:
                async with asyncio.TaskGroup() as group:
                    for _ in range(min(len(calls), self._concurrency)):
                        group.create_task(work())
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None
        return [results[index] for index in range(len(calls))]


async def patiently(call: Callable[[], Awaitable[T]], timeout: float) -> T:
    """Waits out a full queue, and a short outage."""
    waits, limit, refusal = iter(OUTAGE_WAITS), asyncio.timeout(timeout), ""
    try:
        async with limit:
            while True:
                try:
                    return await call()
                except (Overloaded, Unavailable) as error:
                    full = isinstance(error, Overloaded)
                    wait = max(getattr(error, "retry_after", 0), MIN_RETRY_SECONDS) if full else next(waits, None)
                    if wait is None:
                        raise
                    refusal = f" (last refused with: {error})"
                await asyncio.sleep(wait)
    except TimeoutError:
        if not limit.expired():
            raise
        raise DeadlineExceeded(f"no answer within {timeout:g} s{refusal}; raise --timeout") from None


def _marked(example: Example, plan: Plan, replies: list[float | str]) -> Result:
    result = partial(Result, key=example.key, where=example.where, id=example.id, task=example.task, kind=example.kind)
    if example.kind == "exact_match":
        normal, output = NORMALIZERS[example.normalize or ""], str(replies[0])
        correct = normal(extracted(output, example.extract)) in map(normal, example.answers)
        return result(correct={"exact_match": correct}, outputs={"exact_match": _kept(output)})
    logprobs = list(map(float, replies))
    if example.kind == "perplexity":
        tokens = sum(len(one.ids) - (one.start or 0) for one in plan.passes)
        return result(logprobs=[math.fsum(logprobs)], tokens=tokens, bytes=plan.bytes)
    per_character = [logprob / len(choice) for logprob, choice in zip(logprobs, example.choices, strict=True)]
    picks = {"accuracy": logprobs.index(max(logprobs)), "accuracy_norm": per_character.index(max(per_character))}
    return result(
        logprobs=logprobs,
        correct={metric: pick in example.right for metric, pick in picks.items()},
        outputs={metric: _kept(example.choices[pick]) for metric, pick in picks.items()},
    )


def _kept(text: str) -> str:
    """The end, where a long answer concludes."""
    return text if len(text) <= KEPT_CHARS else "…" + text[1 - KEPT_CHARS :]
