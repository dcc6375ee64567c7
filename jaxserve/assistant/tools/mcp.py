"""Sessions with the MCP servers that the operator lists. Each tenant has its own, so none sees another's state."""

import asyncio
import contextlib
import json
import logging
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from jaxserve.api import calls
from jaxserve.assistant.books import Json
from jaxserve.assistant.config import McpServer, Tools
from jaxserve.media.extras import require
from jaxserve.protocol import Overloaded, Unavailable

IDLE_SECONDS = 120.0
MAX_SESSIONS, MAX_TOOLS = 64, 128

logger = logging.getLogger("jaxserve")


@dataclass
class _Session:
    """The library's scopes must end in the task that began them, so each session has a task."""

    client: asyncio.Future[Any]
    task: asyncio.Task[None] = field(init=False)
    users: int = 0
    used: bool = True


class McpServers:
    def __init__(self, settings: Tools) -> None:
        self._mcp, self._settings = require("mcp", "assistant", "an MCP server"), settings
        self._sessions: dict[tuple[str, str], _Session] = {}

    async def tools(self, label: str) -> list[Json]:
        """As functions."""

        async def listed(client: Any) -> list[Any]:
            found, page = list[Any](), None
            while len(found) < MAX_TOOLS and (page is None or (page.next_cursor and page.tools)):
                found += (page := await client.list_tools(cursor=page and page.next_cursor)).tools
            return found[:MAX_TOOLS]

        allowed = self._settings.mcp[label].allowed_tools
        tools = [each for each in await self._ask(label, listed, again=True) if allowed is None or each.name in allowed]
        return [
            {"name": each.name, "description": each.description or "", "parameters": each.input_schema}
            for each in tools
        ]

    async def call(self, label: str, name: str, arguments: Json) -> tuple[bool, str]:
        """Whether it worked, and its text."""
        result = await self._ask(label, lambda client: client.call_tool(name, arguments))
        texts = [part.text if part.type == "text" else f"[{part.type} left out]" for part in result.content]
        return not result.is_error, "\n".join(texts) or json.dumps(result.structured_content)

    async def close(self) -> None:
        for task in (tasks := [each.task for each in self._sessions.values()]):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _ask(self, label: str, ask: Callable[[Any], Awaitable[Any]], again: bool = False) -> Any:
        """With `again`, a session that has died meanwhile is replaced. A call is never repeated: it may have acted."""
        if not (session := self._sessions.get(key := (calls.tenant(), label))):
            if len(self._sessions) >= MAX_SESSIONS:
                raise Overloaded(f"the server has its limit of {MAX_SESSIONS} MCP sessions; retry shortly", 10)
            session = self._sessions[key] = _Session(asyncio.get_running_loop().create_future())
            session.task, again = asyncio.create_task(self._hold(key, session)), False
        session.users += 1
        try:
            async with asyncio.timeout(self._settings.timeout_seconds):
                if (client := await asyncio.shield(session.client)) is None:
                    raise ConnectionError
                return await ask(client)
        except Exception as error:
            logger.warning("the MCP server %s failed: %s", label, type(error).__name__)
            self._end(key, session)
            if again:
                return await self._ask(label, ask)
            fault = f"took over {self._settings.timeout_seconds:g} s" if isinstance(error, TimeoutError) else "failed"
            raise Unavailable(f"the MCP server {label!r} {fault}") from None
        finally:
            session.users, session.used = session.users - 1, True

    def _end(self, key: tuple[str, str], session: _Session) -> None:
        if self._sessions.get(key) is session:
            del self._sessions[key]
            session.task.cancel()

    async def _hold(self, key: tuple[str, str], session: _Session) -> None:
        try:
            async with self._connected(self._settings.mcp[key[1]]) as client:
                session.client.set_result(client)
                while session.used or session.users:
                    session.used = False
                    await asyncio.sleep(IDLE_SECONDS)
                del self._sessions[key]
        except Exception as error:
            logger.warning("no session with the MCP server %s: %r", key[1], error)
        finally:
            if not session.client.done():
                session.client.set_result(None)

    @contextlib.asynccontextmanager
    async def _connected(self, server: McpServer) -> AsyncIterator[Any]:
        async with contextlib.AsyncExitStack() as stack:
            if server.url:
                import httpx2
                from mcp.client.streamable_http import streamable_http_client

                http = await stack.enter_async_context(httpx2.AsyncClient(headers=server.headers, timeout=None))
                transport = streamable_http_client(server.url, http_client=http)
            else:
                started = self._mcp.StdioServerParameters(
                    command=server.command[0], args=server.command[1:], env=server.env
                )
                transport = self._mcp.stdio_client(started, sys.__stderr__)
            yield await stack.enter_async_context(self._mcp.Client(transport))
