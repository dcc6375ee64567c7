"""Runs coroutines for blocking callers on a background event loop, so that they work inside a running loop too."""

import asyncio
import concurrent.futures
import contextlib
import os
import queue
import sys
import threading
from collections.abc import AsyncGenerator, Coroutine, Generator, Iterator
from typing import Any, TypeVar

T = TypeVar("T")
CANCEL_WAIT_SECONDS = 5.0

_lock = threading.Lock()
_loops: dict[int, tuple[asyncio.AbstractEventLoop, threading.Thread]] = {}  # by process id: a fork copies no thread


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    """Its result. Ctrl-C cancels it."""
    with _running(coroutine) as future:
        return future.result()


def iterate(source: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    """Its items. Ctrl-C, `close()` and dropping the generator cancel it."""
    items: queue.SimpleQueue[Any] = queue.SimpleQueue()

    async def pump() -> None:
        async with contextlib.aclosing(source):
            async for item in source:
                items.put(item)

    with _running(pump()) as future:
        future.add_done_callback(items.put)
        while (item := items.get()) is not future:
            yield item
        future.result()


def _background() -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
    with _lock:
        if os.getpid() not in _loops:
            loop = asyncio.new_event_loop()
            thread = threading.Thread(target=loop.run_forever, name="jaxserve-calls", daemon=True)
            thread.start()
            _loops[os.getpid()] = loop, thread
        return _loops[os.getpid()]


@contextlib.contextmanager
def _running(coroutine: Coroutine[Any, Any, T]) -> Iterator[concurrent.futures.Future[T]]:
    """Unlike `run_coroutine_threadsafe`'s future, this one is done only when a cancelled task has cleaned up."""
    loop, thread = _background()
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    tasks: list[asyncio.Task[T]] = []

    def start() -> None:
        tasks.append(loop.create_task(coroutine))
        tasks[0].add_done_callback(finish)

    def finish(task: asyncio.Task[T]) -> None:
        try:
            future.set_result(task.result())
        except BaseException as error:
            future.set_exception(error)

    try:
        loop.call_soon_threadsafe(start)
        yield future
    finally:
        if not future.done() and not sys.is_finalizing():
            loop.call_soon_threadsafe(lambda: [task.cancel() for task in tasks])
            if threading.current_thread() is not thread:  # the garbage collector can close a generator on any thread
                concurrent.futures.wait([future], CANCEL_WAIT_SECONDS)
