"""Makes a command's flags from dataclasses of settings."""

import inspect
from collections.abc import Callable
from dataclasses import Field
from typing import Annotated, Any

import typer

from jaxserve.cli.settings import flag_name, settings_of

Command = Callable[..., None]
ConfigFile = Annotated[
    str | None, typer.Option("--config", metavar="FILE", help="YAML file of settings. Flags override it.")
]


def with_settings(*groups: Any) -> Callable[[Command], Command]:
    """Adds a flag per setting. The command's `**given` gets only those that were typed, so a file can fill the rest."""
    specs = settings_of(*groups)

    def decorate(function: Command) -> Command:
        def command(**values: Any) -> None:
            function(**{name: value for name, value in values.items() if name not in specs or value not in (None, [])})

        own = [spec for spec in inspect.signature(function).parameters.values() if spec.kind is not spec.VAR_KEYWORD]
        parameters = own + [_parameter(spec) for spec in specs.values()]
        command.__name__, command.__doc__ = function.__name__, function.__doc__
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        vars(command).update(__signature__=inspect.Signature(parameters))
        return command

    return decorate


def spelling(spec: Field[Any]) -> str:
    flag = flag_name(spec.name)
    return f"{flag}/--no-{flag[2:]}" if spec.metadata["kind"] is bool else flag


def shown(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else f"{value:g}" if isinstance(value, float) else str(value)


def _parameter(spec: Field[Any]) -> inspect.Parameter:
    kind, choices = spec.metadata["kind"], spec.metadata["choices"]
    option = typer.Option(
        spelling(spec),
        help=spec.metadata["help"] + ("" if spec.default is None else f" Default: {shown(spec.default)}."),
        metavar="|".join(map(str, choices)) or None,
        show_default=False,
    )
    annotation: Any = Annotated[(list[str] if kind is list else kind) | None, option]
    return inspect.Parameter(spec.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
