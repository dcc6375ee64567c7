"""Joins the commands, and turns every deliberate error into one message and a failing exit status."""

import logging
import sys
from typing import Annotated

import typer

import jaxserve
from jaxserve.cli import terminal
from jaxserve.cli.assistant import moderate
from jaxserve.cli.batch import batch, batch_merge, batch_status, kafka
from jaxserve.cli.bench import bench
from jaxserve.cli.convert import convert
from jaxserve.cli.eval import eval
from jaxserve.cli.gateway import gateway, key
from jaxserve.cli.plan import plan
from jaxserve.cli.selftest import selftest
from jaxserve.cli.serve import serve
from jaxserve.cli.talk import chat, generate
from jaxserve.cli.tune import tune
from jaxserve.protocol import JaxserveError

COMMANDS = (
    serve,
    gateway,
    key,
    generate,
    chat,
    batch,
    batch_status,
    batch_merge,
    kafka,
    bench,
    eval,
    moderate,
    tune,
    plan,
    convert,
    selftest,
)

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # brackets in a user's text are not markup
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 120,
        "token_normalize_func": lambda name: name.replace("_", "-"),
    },
)
for command in COMMANDS:
    app.command()(command)


def _version(asked: bool) -> None:
    if asked:
        print(f"jaxserve {jaxserve.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Show the version.")] = False,
) -> None:
    """LLM inference in JAX. Same request, same tokens."""


def run() -> None:
    terminal.set_up()
    try:
        app(prog_name="jaxserve")
    except JaxserveError as error:
        logging.getLogger("jaxserve").error("%s", error)
        sys.exit(1)
