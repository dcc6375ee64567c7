"""One unit of work for a `Backend`."""

import math
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field

from jaxserve.protocol import checks, limits
from jaxserve.protocol.errors import InvalidRequest
from jaxserve.protocol.images import Image, check_images
from jaxserve.protocol.sampling import INT32_MAX, SamplingParams
from jaxserve.protocol.turn import Turn


@dataclass(frozen=True)
class Request(checks.Checked):
    """A prompt and its settings. With the output ids so far, it is the whole state of a generation."""

    prompt_token_ids: Sequence[int]
    sampling: SamplingParams = field(default_factory=SamplingParams)
    output_token_ids: Sequence[Sequence[int]] = ()  # to resume: one list per sample. Only what follows is sent.
    request_id: str = field(default_factory=lambda: uuid.uuid4().hex)  # a label; it need not be unique
    priority: int = 0  # lower runs first
    cache_salt: str = ""  # requests share cached pages only if their salts are equal
    timeout: float | None = None  # seconds from submission
    stream: bool = True  # False asks for one event per sample, when it finishes
    turn: Turn | None = None  # set if the output is an assistant's turn
    idempotency_key: str = ""  # a server runs a tenant's requests with one key once
    rejoins: bool = False  # it is refused unless the server has that key already
    # If known, what made `output_token_ids`: a model, its fingerprint, and whether that was `ModelInfo.versioned`.
    begun_on: tuple[str, str, bool] | None = None
    tenant: str = ""  # a server sets these two from the caller's credentials
    weight: float = 1.0
    adapter: str = ""  # the name of a LoRA adapter that the engine has loaded
    images: Sequence[Image] = ()  # whose places the prompt holds, in order

    def __post_init__(self) -> None:
        if not isinstance(self.sampling, SamplingParams):
            checks.refuse("sampling", "a SamplingParams", self.sampling)
        if self.turn is not None and not isinstance(self.turn, Turn):
            checks.refuse("turn", "a Turn", self.turn)
        outputs = checks.items("output_token_ids", self.output_token_ids, limits.MAX_SAMPLES)
        checked = {
            "prompt_token_ids": checks.token_ids("prompt_token_ids", self.prompt_token_ids),
            "output_token_ids": tuple(checks.token_ids("output_token_ids", ids) for ids in outputs),
            "request_id": checks.text("request_id", self.request_id, limits.MAX_NAME_CHARS),
            "priority": checks.integer("priority", self.priority, -INT32_MAX, INT32_MAX),
            "cache_salt": checks.text("cache_salt", self.cache_salt, limits.MAX_NAME_CHARS),
            "idempotency_key": checks.text("idempotency_key", self.idempotency_key, 2 * limits.MAX_NAME_CHARS),
            "tenant": checks.text("tenant", self.tenant, limits.MAX_NAME_CHARS),
            "adapter": checks.text("adapter", self.adapter, limits.MAX_NAME_CHARS),
            "images": check_images(self.images) if self.images else (),
            "weight": checks.number("weight", self.weight, *limits.WEIGHTS),
            "timeout": None if self.timeout is None else checks.number("timeout", self.timeout, 0, math.inf),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if not self.prompt_token_ids:
            raise InvalidRequest("the prompt is empty; give at least one token")
        if outputs and len(outputs) != self.sampling.n:
            raise InvalidRequest(f"output_token_ids has {len(outputs)} lists, but n={self.sampling.n}; give one each")
        if any(self.output_token_ids) and self.sampling.seed is None and not self.sampling.greedy:
            raise InvalidRequest("resuming a sampled request needs its seed; the first reply carried it")

    def token_budget(self, max_model_len: int) -> int:
        """The most tokens that one sample can produce."""
        return min(self.sampling.max_tokens or max_model_len, max_model_len - len(self.prompt_token_ids))

    def reply_entries(self, max_model_len: int) -> int:
        """The most tokens and log-probabilities that the reply can hold."""
        sampling = self.sampling
        per_token = 1 if sampling.logprobs is None else sampling.logprobs + 2
        per_prompt_token = 0 if sampling.prompt_logprobs is None else sampling.prompt_logprobs + 1
        return sampling.n * self.token_budget(max_model_len) * per_token + len(self.prompt_token_ids) * per_prompt_token

    def check_fits(self, vocab_size: int, max_model_len: int) -> None:
        """Refuses what a model with this vocabulary and context can never serve."""
        length, sampling = len(self.prompt_token_ids), self.sampling
        if length >= max_model_len:
            raise InvalidRequest(
                f"the prompt has {length} tokens, and max_model_len={max_model_len} leaves no room for output; "
                f"shorten it to at most {max_model_len - 1}"
            )
        checks.within_vocabulary("the prompt", self.prompt_token_ids, vocab_size)
        checks.within_vocabulary("logit_bias", sampling.logit_bias or (), vocab_size)
        checks.within_vocabulary("stop_token_ids", sampling.stop_token_ids or (), vocab_size)
        for ids in self.output_token_ids:
            checks.within_vocabulary("output_token_ids", ids, vocab_size)
            if len(ids) > (budget := self.token_budget(max_model_len)):
                raise InvalidRequest(f"output_token_ids has {len(ids)} tokens, but the request ends after {budget}")
        if (entries := self.reply_entries(max_model_len)) > limits.MAX_REPLY_ENTRIES:
            raise InvalidRequest(
                f"the reply could hold {entries} tokens and log-probabilities; the limit is "
                f"{limits.MAX_REPLY_ENTRIES}. Lower n, max_tokens, logprobs or prompt_logprobs"
            )
