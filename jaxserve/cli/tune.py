"""`jaxserve tune`."""

import contextlib
import logging
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import typer

import jaxserve
from jaxserve.cli import config_file, terminal
from jaxserve.cli.flags import ConfigFile, with_settings
from jaxserve.cli.settings import ProcessConfig, checked, pick
from jaxserve.protocol import ConfigError
from jaxserve.tune.settings import TuneSettings

DIVERGED = 3  # an exit status; an error is 1

logger = logging.getLogger("jaxserve")


@with_settings(TuneSettings, ProcessConfig)
def tune(
    words: Annotated[
        list[str], typer.Argument(metavar="MODEL DATA OUTPUT", help="MODEL can be left out if --config has it.")
    ],
    config: ConfigFile = None,
    **given: Any,
) -> None:
    """Train a model or an adapter, or resume the run that OUTPUT holds.

    DATA is a file, a folder or a glob of JSON lines. The result is written to OUTPUT/model. The exit status is 3 for a
    loss that is not finite, and 1 for an error.
    """
    values = (config_file.read_for("tune", config, (TuneSettings, ProcessConfig)) if config is not None else {}) | given
    if len(words) != 3 and not (len(words) == 2 and "model" in values):
        raise ConfigError(f"expected MODEL, DATA and OUTPUT, got {len(words)} arguments")
    model, data, output = words if len(words) == 3 else (values["model"], *words)
    settings, process = TuneSettings(**pick(TuneSettings, values)), checked(ProcessConfig, values)
    terminal.set_log(process.log_level, process.log_format)
    if process.simulate_devices:
        jaxserve.simulate_devices(process.simulate_devices)
    from jaxserve.tune.run import Diverged, Stopped, run

    with _signals() as (stop, received):
        try:
            result = run(model, data, output, settings, stop)
        except Diverged as error:
            logger.error("%s", error)
            sys.exit(DIVERGED)
        except (Stopped, KeyboardInterrupt) as error:
            logger.warning(
                "%s", str(error) or "stopped; the same command resumes from the last checkpoint, if there is one"
            )
            sys.exit(128 + (received or [signal.SIGINT])[0])
    terminal.write(f"{result.path}\n")


@contextlib.contextmanager
def _signals() -> Iterator[tuple[Callable[[], bool], list[int]]]:
    """Once steps have begun, the first asks for a checkpoint. Any other interrupts."""
    stepping, received = False, list[int]()

    def stop() -> bool:
        nonlocal stepping
        stepping = True
        return bool(received)

    def handle(number: int, _: Any) -> None:
        received.append(number)
        if len(received) > 1 or not stepping:
            raise KeyboardInterrupt
        logger.warning("stopping at the next step, with a checkpoint; another signal stops at once")

    earlier = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield stop, received
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
