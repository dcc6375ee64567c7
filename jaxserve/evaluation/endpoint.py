"""An OpenAI-style server as a `Backend`, as far as evaluation needs one. It must have vLLM's `/tokenize`."""

import contextlib
from collections.abc import AsyncGenerator, Iterator, Sequence
from typing import Any

import httpx

from jaxserve.api import network
from jaxserve.protocol import (
    Chat,
    ConfigError,
    Encoded,
    EncodeRequest,
    Event,
    InvalidRequest,
    JaxserveError,
    Logprob,
    MessageDelta,
    ModelInfo,
    NotFound,
    Overloaded,
    PermissionDenied,
    Request,
    TokenizerInfo,
    Unauthenticated,
    Unavailable,
)

CONNECT_SECONDS = 10.0
CONCURRENCY = 16  # such a server does not say how many sequences it runs
_ERRORS: dict[int, type[JaxserveError]] = {
    400: InvalidRequest,
    401: Unauthenticated,
    403: PermissionDenied,
    404: NotFound,
}
_ERRORS |= dict.fromkeys((502, 503, 504), Unavailable)


def checked_url(url: str) -> httpx.URL:
    with contextlib.suppress(httpx.InvalidURL):
        if (parsed := httpx.URL(url)).scheme in ("http", "https") and parsed.host and (parsed.port or 0) < 2**16:
            return parsed
    raise ConfigError(f"expected a URL such as http://127.0.0.1:8000, got {url.rpartition('@')[2]!r}")


def shown(url: httpx.URL) -> str:
    """Without a password."""
    return str(url.copy_with(userinfo=b""))


class EndpointBackend:
    """`url` is the server's root or its /v1. It is used from one event loop, and `info` is called first."""

    def __init__(
        self, url: str, *, model: str | None = None, api_key: str | None = None, ca_file: str | None = None
    ) -> None:
        root = checked_url(url.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1"))
        self._root, self._model = shown(root).rstrip("/"), model
        self._client = httpx.AsyncClient(
            base_url=root,
            headers={} if api_key is None else {"authorization": f"Bearer {network.check_api_key(api_key)}"},
            limits=httpx.Limits(max_connections=None),
            timeout=httpx.Timeout(None, connect=CONNECT_SECONDS),
            trust_env=not network.is_loopback(root.host),
            verify=True if ca_file is None else network.trusting(ca_file),
        )

    async def info(self) -> ModelInfo:
        with self._reading():
            cards = (await self._call("/v1/models"))["data"]
            if self._model is None:
                self._model = min(cards, key=lambda card: "generate" not in card.get("tasks", ["generate"]))["id"]
            card = next((card for card in cards if card["id"] == self._model), dict[str, Any]())
            try:
                probe = await self._call("/tokenize", prompt="a")
            except NotFound as error:
                if card:
                    error.args = (f"{self._root} has no /tokenize; evaluation needs it, as jaxserve and vLLM have it",)
                raise
            unknown: dict[str, Any] = dict.fromkeys(("dtype", "kernels", "determinism", "mesh", "device"), "")
            unknown |= {"vocab_size": 0, "eos_token_ids": (), "page_size": 0, "num_pages": 0, "prefix_caching": False}
            return ModelInfo(
                model=str(self._model),
                fingerprint=card.get("system_fingerprint") or "",
                max_model_len=int(card.get("max_model_len") or probe["max_model_len"]),
                max_num_seqs=CONCURRENCY,
                tasks=tuple(card.get("tasks", ["generate"])),
                **unknown,
            )

    async def tokenize(self, prompt: str | Chat, *, add_special_tokens: bool = True) -> list[int]:
        body: dict[str, Any] = {"prompt": prompt, "add_special_tokens": add_special_tokens}
        if isinstance(prompt, Chat):
            names = ("messages", "add_generation_prompt", "continue_final_message", "chat_template_kwargs")
            body = {name: getattr(prompt, name) for name in names}
        with self._reading():
            return [int(token) for token in (await self._call("/tokenize", **body))["tokens"]]

    async def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        with self._reading():
            skip = {"skip_special_tokens": True} if skip_special_tokens else {}
            return str((await self._call("/detokenize", tokens=list(token_ids), **skip))["prompt"])

    async def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        """One greedy sample, in one event, with its text and no ids."""
        sampling, ids = request.sampling, list(request.prompt_token_ids)
        scoring = sampling.prompt_logprobs is not None
        body: dict[str, Any] = {"echo": True, "logprobs": 1} if scoring else {"stop": list(sampling.stop or ())}
        body |= {"priority": request.priority} if request.priority else {}
        with self._reading():
            reply = await self._call(
                "/v1/completions", prompt=ids, max_tokens=sampling.max_tokens, temperature=0, **body
            )
            choice, scores = reply["choices"][0], None
            if scoring:
                values = (choice.get("logprobs") or {}).get("token_logprobs") or []
                pairs = zip(ids[1:], values[1:], strict=False)
                scores = (None, *(None if p is None else {token: Logprob(float(p), 0, "")} for token, p in pairs))
            event = Event(
                index=0,
                offset=0,
                token_ids=(),
                text=choice["text"],
                finish_reason="length" if choice.get("finish_reason") == "length" else "stop",
                prompt_logprobs=scores,
                fingerprint=str(reply.get("system_fingerprint") or ""),
                message=MessageDelta(content=choice["text"].rpartition("</think>")[2]),
            )
        yield event

    async def tokenizer_info(self) -> TokenizerInfo:
        raise InvalidRequest(f"{self._root} is not asked for its tokenizer; use a gRPC address")

    async def encode(self, request: EncodeRequest) -> Encoded:
        raise InvalidRequest(f"{self._root} is only asked to generate; use a gRPC address to {request.task}")

    async def aclose(self) -> None:
        await self._client.aclose()

    async def _call(self, path: str, **body: Any) -> Any:
        try:
            sent = self._client.post(path, json={"model": self._model} | body) if body else self._client.get(path)
            response = await sent
        except httpx.HTTPError as error:
            raise Unavailable(f"no answer from {self._root}: {str(error) or type(error).__name__}") from None
        if response.status_code == 200:
            return response.json()
        message = f"{self._root}{path} answered HTTP {response.status_code}: {response.text[:300]}"
        if response.status_code == 429:
            wait = response.headers.get("retry-after", "")
            raise Overloaded(message, int(wait) if wait.isdecimal() else 1)
        raise _ERRORS.get(response.status_code, JaxserveError)(message)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except JaxserveError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise JaxserveError(f"the reply of {self._root} is not in the form that vLLM's has: {error!r}") from None
