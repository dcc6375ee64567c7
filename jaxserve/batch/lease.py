"""Keeps a second run off an output. It only saves work: rows are the same whoever writes them.

A run rewrites a file of its own every few seconds. Another watches that file, so no two clocks are compared. A run on
the same machine is known to be dead without waiting.
"""

import asyncio
import contextlib
import json
import logging
import os
import socket
import time
import uuid
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import psutil

from jaxserve.batch.errors import JobBusy
from jaxserve.batch.storage import Place, aside
from jaxserve.protocol import JaxserveError

BEAT_SECONDS = 2.0
SILENT_BEATS = 5

logger = logging.getLogger("jaxserve")


@contextlib.asynccontextmanager
async def hold(folder: Place) -> AsyncIterator[None]:
    own, scratch = folder / f"{time.time_ns():020d}-{uuid.uuid4().hex[:8]}.json", folder / "tmp"
    state = {"host": socket.gethostname(), "system": _system(), "pid": os.getpid(), "holding": False}
    state["started"] = psutil.Process().create_time()

    def write() -> None:
        own.write(json.dumps(state | {"time": time.time()}).encode(), scratch)

    async def beat() -> None:
        while True:
            await asyncio.sleep(BEAT_SECONDS)
            with contextlib.suppress(JaxserveError):  # the job's own writes report an outage
                await aside(write)

    beating = asyncio.create_task(beat())
    try:
        await aside(write)
        await _outlast_others(folder, own.name)
        state["holding"] = True
        await aside(write)
        yield
    finally:
        beating.cancel()
        await asyncio.gather(beating, return_exceptions=True)
        with contextlib.suppress(JaxserveError):
            await aside(own.remove)


def is_held(folder: Place) -> bool:
    """A quick guess, which trusts the clocks."""
    recent = time.time() - 3 * SILENT_BEATS * BEAT_SECONDS
    return any(state and state["time"] > recent for state in _others(folder, "").values())


async def _outlast_others(folder: Place, own: str) -> None:
    """Of two that start together, the one with the earlier name goes on."""
    first = others = await aside(_others, folder, own)
    began, told = time.monotonic(), False
    while any(others.values()) and time.monotonic() - began < SILENT_BEATS * BEAT_SECONDS:
        await asyncio.sleep(BEAT_SECONDS / 8)
        others = await aside(_others, folder, own)
        for name, state in others.items():
            if state and state != first.get(name) and (state["holding"] or name < own):
                raise JobBusy(f"another run is working on this output: process {state['pid']} on {state['host']}")
        if not told and (told := time.monotonic() - began > 1.5 * BEAT_SECONDS):
            logger.info("Waiting to see whether an earlier run is still alive")
    for name in others:
        await aside((folder / name).remove)


def _others(folder: Place, own: str) -> dict[str, dict[str, Any] | None]:
    """None stands for one that is surely dead."""
    found: dict[str, dict[str, Any] | None] = {}
    for name in folder.names():
        if name != own and name.endswith(".json"):
            try:
                state = json.loads((folder / name).read() or b"")
                found[name] = None if state["system"] == _system() and not _is_alive(state) else state
            except (ValueError, KeyError, TypeError):
                found[name] = None
    return found


def _is_alive(state: dict[str, Any]) -> bool:
    try:
        process = psutil.Process(state["pid"])
        return process.status() != psutil.STATUS_ZOMBIE and abs(process.create_time() - state["started"]) < 5
    except psutil.Error as error:
        return not isinstance(error, psutil.NoSuchProcess)


def _system() -> str:
    """Where a process id means the same process: one boot of one machine, and one container on it."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return socket.gethostname()
