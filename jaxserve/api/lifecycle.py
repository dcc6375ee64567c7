"""A serving process from start to exit: bind, load, serve, then drain on a signal or exit when an engine fails."""

import asyncio
import concurrent.futures
import contextlib
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn, Protocol, TypeVar

import uvloop

from jaxserve.api.server import Server
from jaxserve.protocol import JaxserveError, ModelInfo

T = TypeVar("T")
Open = Callable[[Server], Awaitable[Any]]  # makes the server serve, however long that takes
POLL_SECONDS = 0.05
WATCHDOG_SECONDS = 0.25
CLOSE_SECONDS = 2.0  # for the backends to fail the requests that are left
FLUSH_SECONDS = 3.0  # for the last replies to reach their callers

logger = logging.getLogger("jaxserve.api")


class Followers(Protocol):
    """The engine's other hosts."""

    on_drain: Callable[[], None]  # called, in any thread, when one of them gets a signal

    def leave(self) -> None:
        """Ends them, if the backend has not."""


def serve(
    bind: Callable[[], Server],
    load: Open,
    on_ready: Callable[[Server, list[ModelInfo]], Awaitable[None]],
    grace_period: float,
    followers: Followers | None = None,
) -> NoReturn:
    """Ends the process: with 0 after SIGTERM or SIGINT, and with 1 after an error, which it logs."""

    async def main() -> NoReturn:
        process, status = _Process(grace_period), 1
        if followers:
            followers.on_drain = process.drain_soon
        try:
            status = await process.run(bind, load, on_ready)
        except JaxserveError as error:
            logger.error("%s", error)
        except Exception:
            logger.exception("the server failed")
        if followers:
            followers.leave()
        _exit(status)

    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        runner.run(main())


class _Process:
    def __init__(self, grace_period: float) -> None:
        self._grace_period = grace_period
        self._loop = asyncio.get_running_loop()
        self._stopping: asyncio.Future[None] = self._loop.create_future()
        self._hurry = False  # do not wait for running requests
        self._failed = self._signalled = False
        self._closing = threading.Event()

    async def run(
        self,
        bind: Callable[[], Server],
        load: Open,
        on_ready: Callable[[Server, list[ModelInfo]], Awaitable[None]],
    ) -> int:
        for number in (signal.SIGTERM, signal.SIGINT):
            self._loop.add_signal_handler(number, self._on_signal)
        server = bind()
        await server.start()
        loading = asyncio.ensure_future(load(server))
        either: list[asyncio.Future[Any]] = [loading, self._stopping]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if self._stopping.done():
            logger.info("Stopped while loading")
            return 0
        loading.result()
        catalog = server.gate.catalog
        on_thread(lambda: self._watch(server), "jaxserve-watchdog")
        greeting = asyncio.create_task(self._greet(on_ready(server, list(catalog.infos().values()))))
        await self._stopping
        greeting.cancel()

        if not self._failed:
            server.gate.state = "draining"
            logger.info("Draining %d requests for up to %g s", server.gate.active, self._grace_period)
        end = time.monotonic() + self._grace_period
        while server.gate.active and not self._hurry and time.monotonic() < end:
            await asyncio.sleep(POLL_SECONDS)
        if server.gate.active:
            logger.warning("%d unfinished requests end as UNAVAILABLE", server.gate.active)
        self._closing.set()
        if closing := [on_thread(each.close, "jaxserve-close") for each, _ in catalog.engines()]:
            await asyncio.wait(closing, timeout=CLOSE_SECONDS)
        await asyncio.wait([asyncio.create_task(server.stop(FLUSH_SECONDS))], timeout=FLUSH_SECONDS)
        return int(self._failed)

    def drain_soon(self) -> None:
        """From any thread. It counts as no signal, since a cluster's scheduler sends one to every host at once."""
        self._loop.call_soon_threadsafe(self._drain)

    def _on_signal(self) -> None:
        self._hurry, self._signalled = self._hurry or self._signalled, True
        self._drain()

    def _drain(self) -> None:
        if not self._stopping.done():
            self._stopping.set_result(None)

    async def _greet(self, greeting: Awaitable[None]) -> None:
        try:
            await greeting
        except (JaxserveError, OSError) as error:
            logger.error("%s", error)

    def _watch(self, server: Server) -> None:
        """On its own thread, so that it can end the process even when the event loop is stuck too."""
        engines = server.gate.catalog.engines
        while not (failures := [(info.model, cause) for each, info in engines() if (cause := each.failure())]):
            if self._closing.wait(WATCHDOG_SECONDS):
                return
        if self._closing.is_set():
            return
        self._failed = self._hurry = True
        server.gate.state = "failed"
        logger.error("the engine has failed, so the server exits: %s (model %s)", *failures[0][::-1])
        self.drain_soon()
        time.sleep(CLOSE_SECONDS + FLUSH_SECONDS + 1)
        _exit(1)


def on_thread(function: Callable[[], T], name: str) -> asyncio.Future[T]:
    """Unlike `asyncio.to_thread`, this needs no free worker in a pool that stuck calls may have filled."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return asyncio.wrap_future(future)


def _exit(status: int) -> NoReturn:
    """A normal exit would wait for a download, a compile or a hung device, none of which can be interrupted."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(status)
