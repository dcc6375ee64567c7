"""`jaxserve eval`."""

import functools
import logging
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jaxserve.cli import opening, terminal
from jaxserve.cli.flags import ConfigFile, with_settings
from jaxserve.cli.settings import ConnectionFlags, checked, pick
from jaxserve.cli.stopping import stoppable
from jaxserve.evaluation.settings import EvalSettings
from jaxserve.protocol import ConfigError, JaxserveError, blocking

if TYPE_CHECKING:
    from jaxserve.batch.storage import Place
    from jaxserve.evaluation.report import Report
    from jaxserve.protocol.frontend import Frontend

REGRESSED, OTHER_SUITE = 3, 4  # exit statuses; an error is 1

logger = logging.getLogger("jaxserve")


def _file(flag: str, help: str) -> Any:
    return typer.Option(flag, metavar="FILE", help=help)


@with_settings(EvalSettings, *opening.FLAGS)
def eval(
    words: Annotated[
        list[str], typer.Argument(metavar="MODEL SUITE", help="MODEL can be left out with --server or --config.")
    ],
    baseline: Annotated[str | None, _file("--baseline", "Compare with this earlier report.")] = None,
    output: Annotated[str | None, _file("--output", "Write the report as JSON. It can be a later baseline.")] = None,
    prometheus: Annotated[str | None, _file("--prometheus", "Write the metrics for a textfile collector.")] = None,
    pushgateway: Annotated[
        str | None, typer.Option("--pushgateway", metavar="URL", help="Push the metrics to this Pushgateway.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    config: ConfigFile = None,
    **given: Any,
) -> None:
    """Score a model on a suite, and compare it with a baseline.

    --server is a gRPC address, or the URL of an OpenAI-style server such as vLLM. The exit status is 3 for a
    regression, 4 for a baseline of another suite, and 1 for an error.
    """
    from jaxserve.evaluation.baseline import BaselineMismatch
    from jaxserve.evaluation.run import Evaluation
    from jaxserve.evaluation.summary import summary

    if not (1 if config or "server" in given else 2) <= len(words) <= 2:
        raise ConfigError(f"expected MODEL and SUITE, or SUITE and --server, got {len(words)} arguments")
    try:
        evaluation = Evaluation(words[-1], baseline, EvalSettings(**pick(EvalSettings, given)))
    except BaselineMismatch as error:
        logger.error("%s", error)
        sys.exit(OTHER_SUITE)
    exports = _exports(output, prometheus, pushgateway, evaluation.suite.places, baseline)
    with stoppable("nothing was written"), _open(words[0] if len(words) == 2 else None, config, given) as model:
        report = blocking.run(evaluation.run(model.backend))
    failed = False
    for export in exports:  # one that fails hides neither the others nor a regression
        try:
            export(report)
        except JaxserveError as error:
            logger.error("%s", error)
            failed = True
    terminal.write(report.to_json() if as_json else summary(report))
    sys.exit(REGRESSED if report.regressions else int(failed))


def _exports(
    output: str | None, textfile: str | None, gateway: str | None, suite: Sequence["Place"], baseline: str | None
) -> list[Callable[["Report"], None]]:
    """Checked now, and not after the run."""
    from jaxserve.batch.storage import Place
    from jaxserve.evaluation import prometheus
    from jaxserve.evaluation.endpoint import checked_url
    from jaxserve.evaluation.report import Report, destination, write_whole

    def real(place: Place) -> str:
        return os.path.realpath(place.path) if place.local else str(place)

    def write(place: Place, render: Callable[[Report], str], report: Report) -> None:
        write_whole(place, render(report))

    exports: list[Callable[[Report], None]] = []
    taken = dict.fromkeys(map(real, suite), "the suite") | (
        {real(Place.at(baseline)): "--baseline"} if baseline else {}
    )
    for flag, path, render in (("--output", output, Report.to_json), ("--prometheus", textfile, prometheus.exposition)):
        if path is not None:
            if real(place := destination(path)) in taken:
                raise ConfigError(f"{path} is both {taken[real(place)]} and {flag}; name another file")
            taken[real(place)] = flag
            exports.append(functools.partial(write, place, render))
    if gateway is not None:
        exports.append(functools.partial(prometheus.push, url=checked_url(gateway)))
    return exports


def _open(model: str | None, config: str | None, given: dict[str, Any]) -> AbstractContextManager["Frontend"]:
    from jaxserve.cli.load import is_url
    from jaxserve.evaluation.endpoint import EndpointBackend
    from jaxserve.protocol.frontend import Frontend

    if not is_url(server := given.get("server", "")):
        return opening.frontend(model, config, given)
    connection, name = checked(ConnectionFlags, given), opening.on_server(model, config, given)
    if connection.tls and server.lower().startswith("http://"):
        raise ConfigError("--tls is for a gRPC address; for a URL, write https://")
    return Frontend(EndpointBackend(server, model=name, api_key=connection.api_key, ca_file=connection.ca_file))
