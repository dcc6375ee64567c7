"""The model that a command works on: a running server's or one of its own, perhaps with an adapter."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from jaxserve.cli import config_file, local, terminal
from jaxserve.cli.settings import AdapterFlags, ConnectionFlags, ProcessConfig, checked, flag_name, pick
from jaxserve.engine.config import EngineConfig
from jaxserve.protocol import Backend, ConfigError
from jaxserve.protocol.adapted import adapted, loading

if TYPE_CHECKING:
    from jaxserve.protocol.frontend import Frontend

FLAGS = (ConnectionFlags, AdapterFlags, EngineConfig, ProcessConfig)


@contextlib.contextmanager
def engine(model: str | None, config: str | None, given: Mapping[str, Any]) -> Iterator[Any]:
    """A `Client`, or else a function that loads the engine, in whichever process calls it."""
    connection, adapter = pick(ConnectionFlags, given), given.get("adapter")
    if "server" in connection:
        from jaxserve.api.grpc.client import Client

        with Client(connection.pop("server"), model=on_server(model, config, given), **connection) as client:
            yield client
        return
    if connection:
        raise ConfigError(f"{flag_name(next(iter(connection)))} is for a running server; add --server HOST:PORT")
    own = _of_engine(given) | ({} if model is None else {"model": model})
    values = loading(config_file.merged(config, own), adapter)
    start = local.loader(values)
    if values.get("node_rank"):
        start()  # a follower takes its steps from host 0, and exits from in here
    yield functools.partial(load, values | {"dry_run": given.get("dry_run"), "adapter": adapter})


@contextlib.contextmanager
def frontend(model: str | None, config: str | None, given: Mapping[str, Any]) -> Iterator["Frontend"]:
    """`engine`, loaded in this process."""
    from jaxserve.protocol.frontend import Frontend

    with engine(model, config, given) as opened, contextlib.ExitStack() as loaded:
        yield opened if isinstance(opened, Frontend) else loaded.enter_context(Frontend(opened()))


def on_server(model: str | None, config: str | None, given: Mapping[str, Any]) -> str | None:
    """The name to ask a server for. It sets up the log, and refuses the flags that only an engine can follow."""
    process = checked(ProcessConfig, given)
    terminal.set_log(process.log_level, process.log_format)
    unused = [flag_name(name) for name in _of_engine(given) if not name.startswith("log_")]
    if unused := ["--config"] * (config is not None) + unused:
        raise ConfigError(f"with --server, the server has chosen its settings; leave out {unused[0]}")
    return given.get("adapter", model)


def load(values: Mapping[str, Any]) -> Backend:
    """In the engine's own process."""
    terminal.set_up()
    start = local.loader(values)
    if not values["dry_run"]:
        return adapted(start(), values["adapter"])
    from jaxserve.engine.weightless import open_weightless

    return open_weightless(start.args[0])  # type: ignore[attr-defined, return-value]


def _of_engine(given: Mapping[str, Any]) -> dict[str, Any]:
    return pick(EngineConfig, given) | pick(ProcessConfig, given)
