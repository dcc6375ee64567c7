"""`jaxserve serve`."""

import functools
import logging
import os
import signal
import time
from dataclasses import asdict
from typing import Annotated, Any

import typer

from jaxserve.cli import config_file, local, terminal
from jaxserve.cli.flags import ConfigFile, with_settings
from jaxserve.cli.settings import ProcessConfig, ServerConfig, checked
from jaxserve.engine.config import EngineConfig
from jaxserve.protocol import ConfigError, ModelInfo

Model = Annotated[str | None, typer.Argument(metavar="MODEL", help="A hub id or a folder.", show_default=False)]
Models = Annotated[
    list[str] | None, typer.Argument(metavar="MODEL...", help="Hub ids or folders, one per model.", show_default=False)
]

NOT_OF_PORTS = ("grace_period", "data_dir", "data_dir_gb")

logger = logging.getLogger("jaxserve")


@with_settings(ServerConfig, EngineConfig, ProcessConfig)
def serve(
    models: Models = None,
    config: ConfigFile = None,
    demo: Annotated[
        bool, typer.Option("--demo", help="Once ready, stream an answer and print lines to paste.")
    ] = False,
    **given: Any,
) -> None:
    """Serve one model or several, over gRPC and HTTP."""
    started = time.monotonic()
    values = config_file.merged(config, given | ({"models": [{"model": model} for model in models]} if models else {}))
    load, settings = local.loader_of_all(values), checked(ServerConfig, values)
    if demo and (settings.api_key or settings.ssl_certfile):
        raise ConfigError("--demo prints lines for a server with no API key and no TLS; leave out one or the other")

    group = None
    if values.get("nnodes", 1) > 1:
        from jaxserve.engine.hosts.group import Group

        load = functools.partial(load, group := Group())
        if values.get("node_rank"):
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, lambda *_: group.ask_to_drain())
            load()  # a follower opens no port for callers, and exits from in here

    from jaxserve.api import lifecycle, network
    from jaxserve.api.server import Server
    from jaxserve.batch.service.routes import Batches
    from jaxserve.batch.storage import Place
    from jaxserve.cli.demo import show_demo

    def bind() -> Server:
        ports = {name: value for name, value in asdict(settings).items() if name not in NOT_OF_PORTS}
        folder = Place.at(settings.data_dir or _default_data_dir())
        server = Server(**ports, services=[functools.partial(Batches, folder, int(settings.data_dir_gb * 1e9))])
        if not network.is_loopback(server.host) and settings.api_key is None:
            logger.warning("whoever can reach %s can use this server; set --api-key", server.host)
        logger.info("Listening on %s (gRPC) and %s; loading the model", server.grpc_address, server.http_url)
        return server

    async def on_ready(server: Server, infos: list[ModelInfo]) -> None:
        names = ", ".join(info.model for info in infos)
        places = f"gRPC at {server.grpc_address}, HTTP at {server.http_url}"
        terminal.write(f"Ready in {time.monotonic() - started:.1f} s: {names}, {places}\n")
        if demo and not any("generate" in info.tasks for info in infos):
            logger.warning("--demo needs a model that generates text; docs/encoders.md shows how to call an encoder")
        elif demo:
            await show_demo(server.grpc_address, server.http_url)

    lifecycle.serve(bind, load, on_ready, settings.grace_period, group)


def _default_data_dir() -> str:
    return os.path.join(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "jaxserve")
