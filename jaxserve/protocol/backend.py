"""The one interface: the engine and the gRPC client each are a `Backend`, and every API uses one."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from jaxserve.protocol.encoding import Encoded, EncodeRequest, Task
from jaxserve.protocol.events import Event
from jaxserve.protocol.request import Request


@dataclass(frozen=True)
class Chat:
    """Messages in OpenAI's form, to be rendered by the model's chat template."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    literal: bool = field(default=False, repr=False)  # text that spells a special token stays text


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    model: str  # the served name
    fingerprint: str  # equal fingerprints give equal tokens for equal requests
    max_model_len: int
    vocab_size: int
    eos_token_ids: tuple[int, ...]
    dtype: str
    kernels: str
    determinism: str
    mesh: str
    device: str
    page_size: int
    num_pages: int
    max_num_seqs: int
    prefix_caching: bool
    tasks: tuple[Task, ...] = ("generate",)  # its main one first
    labels: tuple[str, ...] = ()  # a classifier's
    embedding_size: int = 0
    parent: str = ""  # of a LoRA adapter: the model that it adapts
    lora_rank: int = 0
    tenant: str = ""  # if set, nobody else can use or see it
    versioned: bool = False  # an adapter, or weights that were swapped in: no output moves to or from other weights
    sees_images: bool = False

    @property
    def base(self) -> str:
        """The model whose engine runs it."""
        return self.parent or self.model

    def open_to(self, tenant: str) -> bool:
        return self.tenant in ("", tenant)


@dataclass(frozen=True)
class TokenizerInfo:
    special_tokens: Mapping[str, str]  # by role, such as `eos_token`
    chat_template: str | None


@dataclass(frozen=True)
class TierStats:
    """One tier of the KV cache below the device. The counts from `stored` on only grow."""

    name: str  # host, disk or redis
    bytes: int
    limit: int
    up: bool
    stored: int = 0  # pages that came from the tier above
    loaded: int = 0  # pages that went to the tier above
    dropped: int = 0  # pages that it did not take
    damaged: int = 0  # entries that failed their check
    declined: int = 0  # lookups given up, since computing measured faster
    errors: int = 0


@dataclass(frozen=True, kw_only=True)
class Stats:
    """A snapshot of one engine. The counts from `prompt_tokens` on only grow."""

    running: int = 0  # requests
    waiting: int = 0  # not counting background requests, which are no reason to add a replica
    kv_cache_usage: float = 0.0  # the share of pages that running requests hold
    prompt_tokens: int = 0
    generation_tokens: int = 0
    prefix_cache_queries: int = 0  # tokens
    prefix_cache_hits: int = 0
    preemptions: int = 0
    steps: int = 0
    expert_tokens: tuple[int, ...] = ()  # per expert, over all layers; counted where experts are split
    shard_sequences: tuple[int, ...] = ()  # per data shard, now: those that run or wait
    forced_tokens: int = 0  # of `generation_tokens`: appended by a grammar, without a step of their own
    late_masks: int = 0  # times that a sequence sat out a step, since its grammar was not ready
    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0  # of those
    tiers: tuple[TierStats, ...] = ()
    pinned_tokens: tuple[tuple[str, int], ...] = ()  # by the prefix's name


class Backend(Protocol):
    """Its methods can be called from any event loop, and never block it. They raise only `JaxserveError`s."""

    async def info(self) -> ModelInfo: ...

    async def tokenizer_info(self) -> TokenizerInfo: ...

    async def tokenize(self, prompt: str | Chat, *, add_special_tokens: bool = True) -> list[int]:
        """A chat gets the special tokens that its template writes and no others."""
        ...

    async def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str: ...

    def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        """Yields events until every sample has finished. A refusal comes before the first; closing it cancels."""
        ...

    async def encode(self, request: EncodeRequest) -> Encoded:
        """This and `generate` refuse a task that is not among `ModelInfo.tasks`."""
        ...


class LocalBackend(Backend, Protocol):
    """A `Backend` in this process, which a server can also watch and shut down."""

    def stats(self) -> Stats: ...

    def failure(self) -> str | None:
        """Why the engine can serve no more, if it has died or a step has hung. Cheap enough to poll."""
        ...

    def close(self) -> None:
        """Fails unfinished requests with `Unavailable` and frees the device's memory. Safe to call twice."""
        ...


class Wrapper:
    """A `Backend` that passes every call to another. A subclass changes some."""

    def __init__(self, inner: Backend) -> None:
        self.inner = inner

    async def info(self) -> ModelInfo:
        return await self.inner.info()

    async def tokenizer_info(self) -> TokenizerInfo:
        return await self.inner.tokenizer_info()

    async def tokenize(self, prompt: str | Chat, *, add_special_tokens: bool = True) -> list[int]:
        return await self.inner.tokenize(prompt, add_special_tokens=add_special_tokens)

    async def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        return await self.inner.detokenize(token_ids, skip_special_tokens=skip_special_tokens)

    def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        return self.inner.generate(request)

    async def encode(self, request: EncodeRequest) -> Encoded:
        return await self.inner.encode(request)
