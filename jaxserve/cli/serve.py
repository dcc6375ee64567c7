"""`jaxserve serve`."""

import functools
import logging
import os
import signal
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxserve.cli import config_file, local, terminal
from jaxserve.cli.assistant import load_speech
from jaxserve.cli.flags import ConfigFile, with_settings
from jaxserve.cli.importing import import_quickly
from jaxserve.cli.settings import FILE_GROUPS, ModelsConfig, ServerConfig, checked
from jaxserve.fleet.folders import Folders
from jaxserve.fleet.settings import FleetConfig
from jaxserve.protocol import ConfigError, ModelInfo

Model = Annotated[str | None, typer.Argument(metavar="MODEL", help="A hub id or a folder.", show_default=False)]
Models = Annotated[
    list[str] | None, typer.Argument(metavar="MODEL...", help="Hub ids or folders, one per model.", show_default=False)
]

NOT_OF_PORTS = ("grace_period", "data_dir", "data_dir_gb", "assistant")
STARTED = time.monotonic()

logger = logging.getLogger("jaxserve")


@with_settings(*FILE_GROUPS)
def serve(
    models: Models = None,
    config: ConfigFile = None,
    demo: Annotated[
        bool, typer.Option("--demo", help="Once ready, stream an answer and print lines to paste.")
    ] = False,
    **given: Any,
) -> None:
    """Serve one model or several, over gRPC and HTTP."""
    values = config_file.merged(config, given | ({"models": [{"model": model} for model in models]} if models else {}))
    shared, of_models = checked(FleetConfig, values), checked(ModelsConfig, values)
    most, folders = of_models.max_loaded_models, Folders(of_models.allowed_weights_dir or ())
    load, settings = local.loader_of_all(values), checked(ServerConfig, values)
    if demo and (settings.api_key or settings.ssl_certfile or shared.policy):
        raise ConfigError("--demo prints lines for a server with no API key and no TLS; leave out one or the other")

    group = None
    if values.get("nnodes", 1) > 1:
        from jaxserve.engine.hosts.group import Group

        load = functools.partial(load, group := Group())
        if values.get("node_rank"):
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, lambda *_: group.ask_to_drain())
            load()  # a follower opens no port for callers, and exits from in here

    import_quickly("jaxserve.api.lifecycle")
    from jaxserve.api.lifecycle import on_thread
    from jaxserve.api.on_demand import OnDemand, Shelved
    from jaxserve.fleet.parts import ReplicaParts

    async def open_models(_: Any, server: Any) -> None:
        loaded: Any = await on_thread(load, "jaxserve-load")
        if most:
            server.serve(OnDemand([Shelved(light, await light.info(), whole) for light, whole in loaded], most))
        else:
            await server.open(*loaded)

    run(values, lambda: ReplicaParts(shared, folders), open_models, "loading the model", demo=demo, followers=group)


def run(
    values: Mapping[str, Any],
    make_parts: Callable[[], Any],
    open_models: Callable[[Any, Any], Awaitable[None]],
    meanwhile: str,
    *,
    demo: bool = False,
    followers: Any = None,
    engines: Any = "final",
) -> None:
    """A server's process, whether its models are here or on replicas."""
    from jaxserve.api import lifecycle, network
    from jaxserve.api.server import Server
    from jaxserve.batch.service.routes import Batches
    from jaxserve.batch.storage import Place
    from jaxserve.cli.demo import show_demo

    settings, parts = checked(ServerConfig, values), functools.cache(make_parts)
    assistant: Any = None

    def bind() -> Server:
        nonlocal assistant
        ports = {name: value for name, value in asdict(settings).items() if name not in NOT_OF_PORTS}
        folder, quota = Place.at(settings.data_dir or _default_data_dir()), int(settings.data_dir_gb * 1e9)
        files = functools.partial(Batches, folder, quota, engines=engines)
        if settings.assistant is None:
            server: Server = parts().server(**ports, services=[files])
        else:
            from jaxserve.assistant import config, service

            own = config.read(settings.assistant)
            home = own.folder or os.path.join(folder.path if folder.local else _default_data_dir(), "assistant")
            server, assistant = service.server(
                own, parts(), files, Path(home).expanduser(), values.get("redis"), **ports
            )
        guarded = settings.api_key or settings.ssl_ca_certs or parts().policies.current.has_tenants
        if not network.is_loopback(server.host) and not guarded:
            logger.warning("whoever can reach %s can use this server; set --api-key", server.host)
        logger.info("Listening on %s (gRPC) and %s; %s", server.grpc_address, server.http_url, meanwhile)
        return server

    async def load(server: Server) -> None:
        if assistant:  # first, since a decoder's KV cache takes all the memory that is left
            speech = assistant.context.config.speech, assistant.audio, values
            await lifecycle.on_thread(lambda: load_speech(*speech), "jaxserve-load")
        await open_models(parts(), server)
        if assistant and engines != "remote":  # a gateway's models can come later
            assistant.check_models()

    async def on_ready(server: Server, infos: list[ModelInfo]) -> None:
        names = ", ".join(info.model for info in infos)
        places = f"gRPC at {server.grpc_address}, HTTP at {server.http_url}"
        terminal.write(f"Ready in {time.monotonic() - STARTED:.1f} s: {names}, {places}\n")
        if assistant and assistant.context.config.page:
            logger.info("The chat page is at %s/", server.http_url)
        if demo and not any("generate" in info.tasks for info in infos):
            logger.warning("--demo needs a model that generates text; docs/encoders.md shows how to call an encoder")
        elif demo:
            await show_demo(server.grpc_address, server.http_url)

    lifecycle.serve(bind, load, on_ready, settings.grace_period, followers)


def _default_data_dir() -> str:
    return os.path.join(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "jaxserve")
