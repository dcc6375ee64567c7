"""Runs a model's Python in Monty: an interpreter with no files, sockets or processes, in a worker of its own."""

import ast
import asyncio
import contextlib
from typing import Any

from jaxserve.assistant.config import Python
from jaxserve.media.extras import require

WORKERS = 4
MAX_CODE_CHARS = 100_000


class Sandbox:
    def __init__(self, settings: Python, max_output_chars: int) -> None:
        self._monty = require("pydantic_monty", "assistant", "the Python tool")
        self._settings, self._most = settings, max_output_chars
        self._pool: Any = None
        self._stack, self._opening = contextlib.AsyncExitStack(), asyncio.Lock()

    async def run(self, code: str) -> tuple[bool, str]:
        """Whether it ran to its end, and what it printed, with its last value or the reason that it stopped."""
        if len(code) > MAX_CODE_CHARS:
            return False, f"Not run: the code has over {MAX_CODE_CHARS} characters."
        monty, settings, printed = self._monty, self._settings, self._monty.CollectString(4 * self._most)
        limits = {"max_feed_duration_secs": settings.seconds, "max_total_sleep_secs": settings.seconds}
        limits["max_memory"] = settings.memory_mb * 2**20
        try:
            async with (await self._open()).checkout(limits=limits) as session:
                await session.feed_run(_showing_its_value(code), print_callback=printed)
            done, ending = True, ""
        except (monty.MontyRuntimeError, monty.MontySyntaxError) as error:
            done, ending = False, self._why(error)
        except monty.MontyError as error:
            done = False
            ending = f"Stopped: it passed the limit of {settings.seconds:g} s or {settings.memory_mb} MB ({error})."
        output = printed.output[: self._most] + "\n[output cut]\n" * (len(printed.output) > self._most)
        return done, output + ending[:1000]

    async def close(self) -> None:
        await self._stack.aclose()

    async def _open(self) -> Any:
        async with self._opening:
            if not self._pool:
                options = {
                    "max_processes": WORKERS,
                    "max_checkouts_per_worker": 1,
                    "request_timeout": 2 * self._settings.seconds + 2,
                }
                self._pool = await self._stack.enter_async_context(self._monty.AsyncMonty(**options))
        return self._pool

    def _why(self, error: Any) -> str:
        told, settings = error.display("type-msg"), self._settings
        match error.exception():
            case TimeoutError():
                return f"Stopped: it passed the time limit of {settings.seconds:g} s."
            case MemoryError():
                most = f"{settings.memory_mb} MB of memory, or {self._most} characters of output"
                return f"Stopped: it passed the limit of {most}."
            case PermissionError() | ImportError():
                return f"{told}\nThe sandbox has no files, network or processes, and only part of the standard library."
        return f"{told} (line {frames[-1].line})" if (frames := error.traceback()) else told


def _showing_its_value(code: str) -> str:
    """As a notebook would. Printing it inside the sandbox keeps a huge value under the limits."""
    try:
        last = ast.parse(code).body[-1]
    except (SyntaxError, ValueError, IndexError, RecursionError, MemoryError):
        return code
    if not isinstance(last, ast.Expr):
        return code
    lines = code.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    line = lines[last.lineno - 1].encode()  # the offset counts bytes
    lines[last.lineno - 1] = (line[: last.col_offset] + b"_value = " + line[last.col_offset :]).decode()
    return "\n".join([*lines, "if _value is not None: print(repr(_value))"])
