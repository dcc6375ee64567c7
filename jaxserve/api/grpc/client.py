"""A jaxserve server as a `Backend`, and the clients that give it `LLM`'s calls and results."""

import asyncio
import contextlib
import copy
import logging
import os
import threading
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from typing import Any, cast

import grpc
from google.protobuf.message import Message

from jaxserve.api import network
from jaxserve.api.grpc import chats, messages, models, status, wire
from jaxserve.api.grpc import inference_pb2 as pb
from jaxserve.api.grpc.inference_pb2_grpc import InferenceStub
from jaxserve.protocol import (
    Chat,
    ConfigError,
    Encoded,
    EncodeRequest,
    Event,
    InvalidRequest,
    ModelInfo,
    Request,
    TokenizerInfo,
    Unavailable,
    blocking,
    checks,
    limits,
    tracing,
)
from jaxserve.protocol.frontend import AsyncFrontend, Frontend

DEFAULT_ADDRESS = "127.0.0.1:50051"
LONGEST_DEADLINE_SECONDS = 1e8  # gRPC's clock overflows on much longer ones

OPTIONS = (
    ("grpc.max_receive_message_length", -1),  # the server bounds a reply by its entries
    ("grpc.keepalive_time_ms", 30_000),  # notices a vanished server during a long silent wait
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 2_000),  # by default, a restarted server can go unnoticed for two minutes
    ("grpc.use_local_subchannel_pool", 1),  # a new client does not inherit an old one's backoff
)


class GrpcBackend:
    """`options` are those of a `Connection`."""

    def __init__(self, address: str = DEFAULT_ADDRESS, *, model: str | None = None, **options: Any) -> None:
        self._connection, self._model = Connection(address, InferenceStub, **options), _model_name(model)
        self.address, self._call = address, self._connection.call

    def of_model(self, name: str) -> "GrpcBackend":
        """On the same connection."""
        other = copy.copy(self)
        other._model = _model_name(name)
        return other

    async def info(self) -> ModelInfo:
        with self._call("Info", pb.InfoRequest(model=self._model)) as call:
            return models.info_from_proto(await call)

    async def models(self) -> list[ModelInfo]:
        with self._call("ListModels", pb.ListModelsRequest()) as call:
            return [models.info_from_proto(info) for info in (await call).models]

    async def tokenizer_info(self) -> TokenizerInfo:
        with self._call("TokenizerInfo", pb.TokenizerInfoRequest(model=self._model)) as call:
            reply = await call
        return TokenizerInfo(dict(sorted(reply.special_tokens.items())), wire.optional(reply, "chat_template"))

    async def tokenize(self, prompt: str | Chat, *, add_special_tokens: bool = True) -> list[int]:
        message = pb.TokenizeRequest(model=self._model, add_special_tokens=add_special_tokens)
        if isinstance(prompt, Chat):
            message.chat.CopyFrom(chats.chat_to_proto(prompt))
        else:
            message.text = checks.text("the prompt", prompt, limits.MAX_PROMPT_CHARS)
        with self._call("Tokenize", message) as call:
            return list((await call).token_ids)

    async def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        ids = checks.token_ids("token_ids", token_ids)
        message = pb.DetokenizeRequest(model=self._model, token_ids=ids, skip_special_tokens=skip_special_tokens)
        with self._call("Detokenize", message) as call:
            return (await call).text

    async def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        message, with_logprobs = messages.request_to_proto(request), request.sampling.logprobs is not None
        message.model = request.adapter or self._model
        with self._call("GenerateStream" if request.stream else "Generate", message, request.timeout) as call:
            if request.stream:
                origin = None
                while (reply := await call.read()) is not grpc.aio.EOF:
                    origin = messages.origin_from_proto(reply, origin)
                    for event in messages.events_from_proto(reply, with_logprobs, origin):
                        yield event
            else:
                reply = await call
                for event in messages.events_from_proto(reply, with_logprobs, messages.origin_from_proto(reply)):
                    yield event

    async def encode(self, request: EncodeRequest) -> Encoded:
        message = models.encode_to_proto(request)
        message.model = self._model
        with self._call("Encode", message, request.timeout) as call:
            return models.encoded_from_proto(await call, request.return_token_ids)

    async def aclose(self) -> None:
        await self._connection.aclose()


class Connection:
    """A channel belongs to one event loop, so this keeps one for each loop that calls it. It connects on first use."""

    def __init__(
        self,
        address: str,
        stub: Callable[[grpc.aio.Channel], Any],
        *,
        api_key: str | None = None,
        tls: bool = False,
        ca_file: str | os.PathLike[str] | None = None,
    ) -> None:
        host = network.host_of(address)
        self.address, self._stub = address, stub
        self._metadata = () if api_key is None else (("authorization", f"Bearer {network.check_api_key(api_key)}"),)
        roots = None if ca_file is None else network.read_certificates("ca_file", ca_file)
        self._credentials = grpc.ssl_channel_credentials(roots) if tls or roots else None
        self._options = (*OPTIONS, ("grpc.enable_http_proxy", int(not network.is_loopback(host))))
        self._lock = threading.Lock()
        self._links: dict[asyncio.AbstractEventLoop, _Link] = {}
        self._closed = False
        logging.getLogger("asyncio").addFilter(_is_not_lost_wakeup)

    async def aclose(self) -> None:
        """Unfinished calls raise `Unavailable`."""
        with self._lock:
            links, self._links, self._closed = self._links, {}, True
        for loop, link in links.items():
            if loop is asyncio.get_running_loop():
                await link.close()
            elif loop.is_running():
                asyncio.run_coroutine_threadsafe(link.close(), loop)

    @contextlib.contextmanager
    def call(self, method: str, message: Message, timeout: float | None = None) -> Iterator[Any]:
        if (size := message.ByteSize()) > wire.MAX_REQUEST_BYTES:
            raise InvalidRequest(f"the request has {size} bytes; the limit is {wire.MAX_REQUEST_BYTES}")
        link = self._link()
        deadline = None if timeout is None else min(timeout, LONGEST_DEADLINE_SECONDS)
        call = getattr(link.stub, method)(message, metadata=(*self._metadata, *tracing.headers()), timeout=deadline)
        link.calls.add(call)
        try:
            yield call
        except grpc.aio.AioRpcError as failure:
            raise status.to_error(failure, self.address) from None
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if self._closed and task and not task.cancelling():  # the call was cancelled, not its caller
                raise Unavailable("the client was closed before the call finished") from None
            raise
        finally:
            link.calls.discard(call)
            call.cancel()

    def _link(self) -> "_Link":
        loop = asyncio.get_running_loop()
        with self._lock:
            if self._closed:
                raise Unavailable("the client has been closed; make a new one")
            if loop not in self._links:
                self._links = {other: link for other, link in self._links.items() if not other.is_closed()}
                if self._credentials:
                    channel = grpc.aio.secure_channel(self.address, self._credentials, self._options)
                else:
                    channel = grpc.aio.insecure_channel(self.address, self._options)
                self._links[loop] = _Link(channel, self._stub(channel))
            return self._links[loop]


class _Link:
    def __init__(self, channel: grpc.aio.Channel, stub: Any) -> None:
        self.channel, self.stub = channel, stub
        self.calls: set[grpc.aio.Call] = set()

    async def close(self) -> None:
        for call in list(self.calls):
            call.cancel()
        await self.channel.close()


def _model_name(model: str | None) -> str:
    try:
        return "" if model is None else checks.text("model", model, limits.MAX_PROMPT_CHARS)
    except InvalidRequest as error:
        raise ConfigError(str(error)) from None


def _is_not_lost_wakeup(record: logging.LogRecord) -> bool:
    """grpc.aio wakes every loop in the process for each event. Those that lose the race log a harmless traceback."""
    lost = isinstance(record.exc_info, tuple) and isinstance(record.exc_info[1], BlockingIOError)
    return not (lost and "PollerCompletionQueue" in record.getMessage())


class Client(Frontend):
    """`LLM`'s calls and results, from the server at `address` (HOST:PORT).

    `model` picks one of the server's models. Without it, each call goes to the first one that can do its task.
    `tls=True` trusts gRPC's public root certificates. `ca_file` names a PEM file to trust instead, and implies `tls`.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        model: str | None = None,
        api_key: str | None = None,
        tls: bool = False,
        ca_file: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__(GrpcBackend(address, model=model, api_key=api_key, tls=tls, ca_file=ca_file))

    def models(self) -> list[ModelInfo]:
        """Every model of the server, and the adapters that this caller may use."""
        return blocking.run(cast(GrpcBackend, self.backend).models())


class AsyncClient(AsyncFrontend):
    """`AsyncLLM`'s calls and results, from a server. It takes `Client`'s arguments."""

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        model: str | None = None,
        api_key: str | None = None,
        tls: bool = False,
        ca_file: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__(GrpcBackend(address, model=model, api_key=api_key, tls=tls, ca_file=ca_file))

    async def models(self) -> list[ModelInfo]:
        return await cast(GrpcBackend, self.backend).models()
