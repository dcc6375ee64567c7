"""An MCP server from the protocol's own SDK, on standard input and output."""

import itertools
import os

from mcp.server.mcpserver import MCPServer

server, calls = MCPServer("counter"), itertools.count(1)


@server.tool()
def count(step: int) -> str:
    """Counts its calls."""
    return f"count {next(calls) * step}"


@server.tool()
def die() -> str:
    os._exit(1)


@server.tool()
def secret() -> str:
    return "not for the model"


server.run()
