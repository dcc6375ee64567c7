"""Runs a reader of users' files in a process of its own, with limits on memory and time.

A decoder that crashes or never ends then costs one request. It also keeps GPL code (FFmpeg's, eSpeak's) out of the
server.
"""

import asyncio
import contextlib
import logging
import os
import resource
import signal
import struct
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from typing import IO, NoReturn

from jaxserve.protocol import InvalidRequest, JaxserveError

MEMORY_BYTES = 2**31
REFUSED = 3  # the exit status with which a worker blames its input. Its last line says why.
LENGTH = struct.Struct("<I")  # before each message to or from a worker that is asked more than once
ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1"}

logger = logging.getLogger("jaxserve")


def python(module: str, *arguments: object) -> list[str]:
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


@contextlib.asynccontextmanager
async def started(command: Sequence[str]) -> AsyncIterator["subprocess.Popen[bytes]"]:
    """It is killed when the block ends."""
    pipe = subprocess.PIPE
    process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env=os.environ | ENVIRONMENT)
    try:
        yield process
    finally:
        process.kill()
        await asyncio.to_thread(_end, process)


async def run(command: Sequence[str], data: bytes, what: str, seconds: float) -> bytes:
    """Its output for this input, which is `what`."""
    async with started(command) as process:
        try:
            output, errors = await asyncio.to_thread(process.communicate, data, seconds)
        except subprocess.TimeoutExpired:
            raise InvalidRequest(f"{what} could not be read within {seconds:g} s; split it") from None
    last = errors.decode(errors="replace").strip().rpartition("\n")[2][:300]
    if process.returncode == REFUSED:
        raise InvalidRequest(f"{what} {last}")
    if process.returncode:
        raise _failure(command, process.returncode, what, last)
    return output


class Resident:
    """A worker that stays between files, for reads that take less time than its start. For one thread at a time."""

    def __init__(self, command: Sequence[str]) -> None:
        self._command = command
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, data: bytes, what: str) -> bytes:
        """What the function that the worker gave to `answer` makes of `data`, which is `what`."""
        if self._process is None or self._process.poll() is not None:
            self.close()
            pipe, env = subprocess.PIPE, os.environ | ENVIRONMENT
            # In a session of its own it misses Ctrl-C, and serves a draining server. It ends with its input.
            self._process = subprocess.Popen(self._command, stdin=pipe, stdout=pipe, env=env, start_new_session=True)
        try:
            reply = exchange(self._process, data)
        except (OSError, EOFError):
            if (status := self._process.wait()) == -signal.SIGALRM:
                raise InvalidRequest(f"{what} takes too long to read; save it again, or smaller") from None
            raise _failure(self._command, status, what, f"exit status {status}") from None
        if reply[0] == REFUSED:
            raise InvalidRequest(reply[1:].decode())
        return reply[1:]

    def close(self) -> None:
        if self._process:
            _end(self._process)


def exchange(process: "subprocess.Popen[bytes]", data: bytes) -> bytes:
    assert process.stdin
    assert process.stdout
    send(process.stdin, data)
    return receive(process.stdout)


def send(sink: IO[bytes], data: bytes) -> None:
    sink.write(LENGTH.pack(len(data)) + data)
    sink.flush()


def receive(source: IO[bytes]) -> bytes:
    if len(head := source.read(LENGTH.size)) == LENGTH.size:
        (size,) = LENGTH.unpack(head)
        if len(data := source.read(size)) == size:
            return data
    raise EOFError


def _end(process: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(OSError, ValueError), process:
        process.kill()


def _failure(command: Sequence[str], status: int, what: str, cause: str) -> JaxserveError:
    if status < 0:
        return InvalidRequest(f"{what} is damaged, or needs more than {MEMORY_BYTES // 2**20} MiB to be read")
    logger.error("%s failed: %s", " ".join(command[-3:]), cause)
    return JaxserveError(f"the server failed to read {what}; its log has the cause")


def answer(read: Callable[[bytes], bytes], what: str, seconds: float) -> None:
    """In a `Resident`'s worker. The timer's signal ends the process, even inside a decoder."""
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            data = receive(sys.stdin.buffer)
            signal.setitimer(signal.ITIMER_REAL, seconds)
            try:
                reply = b"\0" + read(data)
            except InvalidRequest as error:
                reply = bytes([REFUSED]) + str(error).encode(errors="replace")
            except MemoryError:
                reply = bytes([REFUSED]) + f"{what} needs more than {MEMORY_BYTES // 2**20} MiB to be read".encode()
            signal.setitimer(signal.ITIMER_REAL, 0)
            send(sys.stdout.buffer, reply)


def refuse(fault: str) -> NoReturn:
    """In a worker. `fault` continues a sentence about the file."""
    print(" ".join(fault.split()), file=sys.stderr, flush=True)
    os._exit(REFUSED)


def work(main: Callable[..., None]) -> None:
    """A worker's entry."""
    for kind, limit in ((resource.RLIMIT_DATA, MEMORY_BYTES), (resource.RLIMIT_CORE, 0)):
        with contextlib.suppress(ValueError):  # it is lower already
            resource.setrlimit(kind, (limit, limit))
    try:
        main(*sys.argv[1:])
    except MemoryError:
        refuse(f"needs more than {MEMORY_BYTES // 2**20} MiB to be read")
