"""`jaxserve plan`."""

import json
import logging
from pathlib import Path
from typing import Annotated

import typer

from jaxserve.cli import terminal
from jaxserve.cli.importing import import_quickly
from jaxserve.protocol import ConfigError

logger = logging.getLogger("jaxserve")


def plan(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="A hub id, a folder, a config.json, or a built-in name such as llama-3.1-70b."
        ),
    ],
    hardware: Annotated[
        str,
        typer.Option(
            metavar="KIND[:COUNT]", help="h100, h200, a100, v5e, v5p, v6e, a YAML file, or `local`, which is measured."
        ),
    ] = "local",
    input_len: Annotated[int, typer.Option(help="Mean tokens in a prompt.")] = 1024,
    output_len: Annotated[int, typer.Option(help="Mean tokens in an answer.")] = 256,
    cached_len: Annotated[int, typer.Option(help="Of a prompt's tokens, those that the prefix cache has.")] = 0,
    ttft_ms: Annotated[float | None, typer.Option(help="Target for the mean time to the first token.")] = None,
    tpot_ms: Annotated[float | None, typer.Option(help="Target for the mean time of each further token.")] = None,
    request_rate: Annotated[float | None, typer.Option(help="Size a fleet for this many requests a second.")] = None,
    utilization: Annotated[float, typer.Option(help="Share of its capacity that the fleet uses at that rate.")] = 0.8,
    price: Annotated[float | None, typer.Option(help="Dollars for a device-hour, in place of those assumed.")] = None,
    mesh: Annotated[list[str] | None, typer.Option(help="Rank only this mesh. Can be repeated.")] = None,
    rules: Annotated[str | None, typer.Option(help="For those meshes, as in `serve`.")] = None,
    dtype: Annotated[str, typer.Option(help="As in `serve`.")] = "auto",
    determinism: Annotated[str, typer.Option(help="As in `serve`.")] = "exact",
    max_model_len: Annotated[int | None, typer.Option(help="The longest request that must fit.")] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Write the best layout as a config for `serve`."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Let --output replace a file.")] = False,
    show_all: Annotated[bool, typer.Option("--all", help="List every layout, not the first ten.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole plan as JSON.")] = False,
) -> None:
    """Rank the ways to shard a model on some hardware, from its config alone."""
    import_quickly("jax")
    import sharding
    from sharding.planner import find_hardware, model_shape
    from sharding.planner.hardware import split_count

    if rules and not mesh:
        raise ConfigError("--rules applies to the meshes of --mesh; give one, or leave it out")
    try:
        lengths = {"input_len": input_len, "output_len": output_len, "cached_len": cached_len}
        workload = sharding.Workload(
            **lengths, ttft_ms=ttft_ms, tpot_ms=tpot_ms, request_rate=request_rate, utilization=utilization
        )
        layouts = [sharding.Layout(each, rules) for each in mesh] if mesh else None
        shape, (kind, count) = model_shape(model), split_count(hardware)
        if kind.lower() == "local":
            _offer_cpu_devices(count)
        devices = find_hardware(hardware, **({} if price is None else {"price_per_hour": price}))
        result = sharding.plan(
            shape, devices, workload, layouts=layouts, dtype=dtype, determinism=determinism, max_model_len=max_model_len
        )
        if as_json:
            print(json.dumps(result.to_dict(), indent=2))
        else:
            terminal.write(result.text(None if show_all else 10) + "\n")
        config = result.config()  # if nothing fits, the command fails
    except (sharding.PlanError, sharding.MeshError) as error:
        raise ConfigError(str(error)) from None
    if output:
        _write(output, config, force)


def _offer_cpu_devices(count: int | None) -> None:
    """They are only used if the machine has no accelerator."""
    import jax

    from jaxserve.runner.versions import jax_has_started

    if count and not jax_has_started():
        jax.config.update("jax_num_cpu_devices", count)


def _write(path: Path, config: str, force: bool) -> None:
    try:
        with path.open("w" if force else "x", encoding="utf-8") as file:
            file.write(config)
    except FileExistsError:
        raise ConfigError(f"{path} exists and was left as it is; add --force to replace it") from None
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None
    logger.info("Wrote %s, for `jaxserve serve --config`", path)
