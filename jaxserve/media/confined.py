"""Runs a reader of users' files in a process of its own, with limits on memory and time.

A decoder that crashes or never ends then costs one request. It also keeps GPL code (FFmpeg's, eSpeak's) out of the
server.
"""

import asyncio
import contextlib
import logging
import os
import resource
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from typing import NoReturn

from jaxserve.protocol import InvalidRequest, JaxserveError

MEMORY_BYTES = 2**31
REFUSED = 3  # the exit status with which a worker blames its input. Its last line says why.

logger = logging.getLogger("jaxserve")


def python(module: str, *arguments: object) -> list[str]:
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


@contextlib.asynccontextmanager
async def started(command: Sequence[str]) -> AsyncIterator["subprocess.Popen[bytes]"]:
    """It is killed when the block ends."""
    pipe, threads = subprocess.PIPE, {"OPENBLAS_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1"}
    process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env=os.environ | threads)

    def reap() -> None:
        with contextlib.suppress(OSError, ValueError), process:
            pass

    try:
        yield process
    finally:
        process.kill()
        await asyncio.to_thread(reap)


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
    if process.returncode < 0:
        raise InvalidRequest(f"{what} is damaged, or needs more than {MEMORY_BYTES // 2**20} MiB to be read")
    if process.returncode:
        logger.error("%s failed: %s", " ".join(command[-3:]), last)
        raise JaxserveError(f"the server failed to read {what}; its log has the cause")
    return output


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
