"""Starts the engines in this process. It is the only part of the CLI that loads JAX."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jaxserve
from jaxserve.cli import terminal
from jaxserve.cli.importing import import_quickly
from jaxserve.cli.settings import ProcessConfig, checked, pick
from jaxserve.engine.config import EngineConfig
from jaxserve.engine.overrides import overridden
from jaxserve.protocol import ConfigError, LocalBackend

if TYPE_CHECKING:
    from jaxserve.engine.hosts.group import Group

MAX_MODELS = 64
OF_ONE_MODEL = ("served_model_name", "revision", "lora_modules")


def loader(values: Mapping[str, Any]) -> Callable[..., LocalBackend]:
    """Checks the settings now, and returns the slow part."""
    if len(entries := values.get("models", ())) > 1:
        raise ConfigError(f"the config file lists {len(entries)} models, and this command runs one; name it")
    values = overridden(values, entries[0]) if entries else values
    if "model" not in values:
        raise ConfigError("no model is named; give a hub id or a folder, such as HuggingFaceTB/SmolLM2-135M-Instruct")
    return functools.partial(load, EngineConfig(values["model"], **pick(EngineConfig, values)), _process(values))


def loader_of_all(values: Mapping[str, Any]) -> Callable[..., Sequence[LocalBackend]]:
    """`loader` for `model`, or for every entry of `models`. With `max_loaded_models`, it shelves them."""
    if len(entries := values.get("models", ())) < 2:
        if "max_loaded_models" in values:
            raise ConfigError("max_loaded_models chooses among several models; name at least two")
        one = loader(values)
        return lambda *group: [one(*group)]
    if len(entries) > MAX_MODELS:
        raise ConfigError(f"{len(entries)} models are named; the limit is {MAX_MODELS}")
    shared = pick(EngineConfig, values)
    if own := [name for name in OF_ONE_MODEL if name in shared]:
        raise ConfigError(f"{own[0]} cannot apply to several models; set it in one's entry under `models:` in --config")
    if shared.get("nnodes", 1) > 1:
        raise ConfigError(f"a server on nnodes={shared['nnodes']} hosts holds one model, and {len(entries)} are named")
    configs = [EngineConfig(**overridden(shared, entry)) for entry in entries]
    names = [config.served_model_name or config.model for config in configs]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise ConfigError(
            f"two models are named {twice!r}; give each its own served_model_name under `models:` in --config"
        )
    if most := values.get("max_loaded_models"):
        return functools.partial(shelve, shared, entries, _process(values), most)
    return functools.partial(load_several, shared, entries, _process(values))


def load(config: EngineConfig, process: ProcessConfig, group: "Group | None" = None) -> LocalBackend:
    if process.simulate_devices and (config.nnodes or 1) > 1:
        import jax

        # `simulate_devices` would start JAX, which has to wait until the hosts have joined.
        jax.config.update("jax_num_cpu_devices", process.simulate_devices)
        jax.config.update("jax_platforms", "cpu")
    elif process.simulate_devices:
        jaxserve.simulate_devices(process.simulate_devices)
    import_quickly("jaxserve.engine.local")
    from jaxserve.engine.local import LocalEngine
    from jaxserve.engine.opening import open_engine

    return LocalEngine(config, group=group) if group else open_engine(config)


def load_several(
    shared: Mapping[str, Any], entries: Sequence[Mapping[str, Any]], process: ProcessConfig
) -> Sequence[LocalBackend]:
    if process.simulate_devices:
        jaxserve.simulate_devices(process.simulate_devices)
    import_quickly("jaxserve.engine.several")
    from jaxserve.engine.several import open_engines

    return open_engines(shared, entries)


def shelve(shared: Mapping[str, Any], entries: Sequence[Mapping[str, Any]], process: ProcessConfig, most: int) -> Any:
    if process.simulate_devices:
        jaxserve.simulate_devices(process.simulate_devices)
    import_quickly("jaxserve.engine.several")
    from jaxserve.engine import several

    return several.shelve(shared, entries, most)


def _process(values: Mapping[str, Any]) -> ProcessConfig:
    process = checked(ProcessConfig, values)
    terminal.set_log(process.log_level, process.log_format)
    return process
