"""A request's result, under vLLM's names, made by folding its `Event`s."""

from dataclasses import dataclass, field, replace

from jaxserve.protocol.events import Event, FinishReason, Origin, TokenLogprobs
from jaxserve.protocol.request import Request
from jaxserve.protocol.turn import Message


@dataclass
class CompletionOutput:
    """One sample."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None  # the sum over `token_ids`; None unless `logprobs` was asked for
    logprobs: list[TokenLogprobs] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None  # the stop string or stop token id that ended it; None for EOS
    message: Message | None = None  # of a chat: `text` split into reasoning, content and tool calls

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    """A prompt and its samples. `==` leaves out the fields that differ between runs of one seeded request."""

    request_id: str = field(compare=False)
    prompt: str | None  # None if it was given as token ids or as messages
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: list[TokenLogprobs | None] | None = None  # entry 0 is None
    num_cached_tokens: int = field(default=0, compare=False)
    seed: int = 0
    fingerprint: str = ""
    origin: Origin | None = field(default=None, compare=False)  # from a gateway

    @property
    def finished(self) -> bool:
        return all(sample.finished() for sample in self.outputs)


def empty_output(request: Request, prompt: str | None = None) -> RequestOutput:
    """The result before the first event."""
    samples = [
        CompletionOutput(index, message=Message() if request.turn else None) for index in range(request.sampling.n)
    ]
    if request.sampling.logprobs is not None:
        samples = [replace(sample, token_ids=[], logprobs=[], cumulative_logprob=0.0) for sample in samples]
    return RequestOutput(request.request_id, prompt, list(request.prompt_token_ids), samples)


def add_event(output: RequestOutput, event: Event) -> None:
    output.seed, output.fingerprint = event.seed, event.fingerprint
    if event.origin is not output.origin and event.origin:
        output.origin = event.origin
        output.prompt_token_ids = list(event.origin.prompt_token_ids or output.prompt_token_ids)
    output.num_cached_tokens = max(output.num_cached_tokens, event.num_cached_tokens)
    if event.prompt_logprobs is not None:
        output.prompt_logprobs = list(event.prompt_logprobs)
    sample = output.outputs[event.index]
    sample.text += event.text
    sample.token_ids += event.token_ids
    sample.finish_reason, sample.stop_reason = event.finish_reason, event.stop_reason
    if event.message is not None and sample.message is not None:
        sample.message.add(event.message)
    if event.logprobs and sample.logprobs is not None:
        sample.logprobs += event.logprobs
        # Added token by token, so that the sum does not depend on how tokens were grouped into events.
        for token, entries in zip(event.token_ids, event.logprobs, strict=True):
            sample.cumulative_logprob = (sample.cumulative_logprob or 0.0) + entries[token].logprob


def snapshot(output: RequestOutput) -> RequestOutput:
    """A copy that later events leave alone."""
    samples = [
        replace(
            sample,
            token_ids=sample.token_ids[:],
            logprobs=None if sample.logprobs is None else sample.logprobs[:],
            message=sample.message and sample.message.copy(),
        )
        for sample in output.outputs
    ]
    return replace(output, outputs=samples)
