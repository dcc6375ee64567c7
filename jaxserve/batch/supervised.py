"""An engine in a process of its own, started again when it dies.

A crash in native code, a hung device and the kernel's out-of-memory killer then cost a job only a restart.
The two ends exchange pickles over a socket pair that no other process can reach.
"""

import asyncio
import contextlib
import itertools
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any

from jaxserve.protocol import (
    Chat,
    ConfigError,
    Encoded,
    EncodeRequest,
    Event,
    JaxserveError,
    LocalBackend,
    ModelInfo,
    Request,
    TokenizerInfo,
    Unavailable,
)

Opener = Callable[[], LocalBackend]  # it is pickled
CLOSE_SECONDS = 30.0  # for the engine to save its cache tiers, and to release other hosts
POLL_SECONDS = 0.05


class Supervised:
    """A `Backend` for one event loop. It starts its engine on first use, and gives a request's events all at once."""

    def __init__(self, opener: Opener) -> None:
        try:
            self._opener = pickle.dumps(opener)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise ConfigError(f"the engine's settings cannot be sent to its process ({error}); pass an LLM") from None
        self._child: _Child | None = None
        self._starting = asyncio.Lock()

    async def info(self) -> ModelInfo:
        return await self._call("info")

    async def tokenizer_info(self) -> TokenizerInfo:
        return await self._call("tokenizer_info")

    async def tokenize(self, prompt: str | Chat, *, add_special_tokens: bool = True) -> list[int]:
        return await self._call("tokenize", prompt, add_special_tokens=add_special_tokens)

    async def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        return await self._call("detokenize", token_ids, skip_special_tokens=skip_special_tokens)

    async def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        for event in await self._call("generate", request):
            yield event

    async def encode(self, request: EncodeRequest) -> Encoded:
        return await self._call("encode", request)

    async def aclose(self, *, gently: bool = True) -> None:
        child, self._child = self._child, None
        if child:
            await child.end(CLOSE_SECONDS if gently else 0)

    async def _call(self, method: str, *args: Any, **keywords: Any) -> Any:
        if not self._child or self._child.death or self._starting.locked():
            async with self._starting:
                if not self._child or self._child.death:
                    await self.aclose(gently=False)
                    self._child = _Child()
                    await self._child.open(self._opener)
        assert self._child
        return await self._child.call(method, args, keywords)


class _Child:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(path or os.getcwd() for path in sys.path)},
            )
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._numbers = itertools.count()
        self._listening: asyncio.Task[None] | None = None
        self.death = ""

    async def open(self, opener: bytes) -> None:
        reader, self._writer = await asyncio.open_connection(sock=self._socket)
        self._listening = asyncio.create_task(self._listen(reader))
        try:
            await self.call("open", (opener,), {})
        except BaseException:
            self.death = self.death or "the engine did not start"
            raise

    async def call(self, method: str, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        if self.death:
            raise Unavailable(self.death)
        number = next(self._numbers)
        self._calls[number] = reply = asyncio.get_running_loop().create_future()
        try:
            _send(self._writer, (number, method, args, keywords))
            return await reply
        finally:
            del self._calls[number]
            if reply.cancelled() and not self.death:
                _send(self._writer, (number, "cancel", (), {}))

    async def end(self, grace: float) -> None:
        try:
            if grace and self._listening and not self.death:
                with contextlib.suppress(JaxserveError, TimeoutError):
                    await asyncio.wait_for(self.call("close", (), {}), grace)
        finally:
            self._process.kill()
            if self._listening:
                await self._listening
            else:
                self._socket.close()
                self._process.wait()

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        cause = ""
        while message := await _receive(reader):
            number, value = message
            if number is None:
                cause = value
                break
            if (reply := self._calls.get(number)) and not reply.done():
                (reply.set_exception if isinstance(value, JaxserveError) else reply.set_result)(value)
        self.death = cause or "the engine's process ended"
        self._writer.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(self._process.wait, 0 if cause else 1)
        self._process.kill()
        status = await asyncio.to_thread(self._process.wait)
        if not cause:
            self.death += (
                f" by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f" with status {status}"
            )
        for reply in self._calls.values():
            if not reply.done():
                reply.set_exception(Unavailable(self.death))


def _send(writer: asyncio.StreamWriter, message: Any) -> None:
    data = pickle.dumps(message)
    if not writer.is_closing():
        writer.write(len(data).to_bytes(8, "big") + data)


async def _receive(reader: asyncio.StreamReader) -> Any:
    try:
        return pickle.loads(await reader.readexactly(int.from_bytes(await reader.readexactly(8), "big")))
    except (asyncio.IncompleteReadError, ConnectionError):
        return None


async def _serve(connection: socket.socket) -> None:
    reader, writer = await asyncio.open_connection(sock=connection)
    running: dict[int, asyncio.Task[None]] = {}
    backend: Any = None

    async def answer(number: int, method: str, args: Sequence[Any], keywords: dict[str, Any]) -> None:
        nonlocal backend
        value: Any = None
        try:
            if method == "open":
                backend = pickle.loads(args[0])()
            elif method == "close":
                await asyncio.to_thread(backend.close)
            elif method == "generate":
                value = [event async for event in backend.generate(*args)]
            else:
                value = await getattr(backend, method)(*args, **keywords)
        except JaxserveError as error:
            value = error
        except Exception as error:
            logging.getLogger("jaxserve").exception("the engine failed")
            value = JaxserveError(f"the engine failed: {type(error).__name__}: {error}")
        finally:
            running.pop(number, None)
        cause = backend.failure() if backend and isinstance(value, JaxserveError) else None
        _send(writer, (None, cause) if cause else (number, value))

    while message := await _receive(reader):
        if message[1] != "cancel":
            running[message[0]] = asyncio.create_task(answer(*message))
        elif task := running.pop(message[0], None):
            task.cancel()
    os._exit(0)


def _follow(parent: int) -> None:
    """Ends with it, even in the middle of loading."""
    while os.getppid() == parent:
        time.sleep(POLL_SECONDS)
    os._exit(1)


if __name__ == "__main__":
    for each in (signal.SIGINT, signal.SIGTERM):  # a terminal and Slurm signal every process, and the job decides
        signal.signal(each, signal.SIG_IGN)
    threading.Thread(target=_follow, args=[int(sys.argv[2])], daemon=True).start()
    asyncio.run(_serve(socket.socket(fileno=int(sys.argv[1]))))
