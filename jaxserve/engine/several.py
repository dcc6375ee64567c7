"""Loads several models into one process, and divides an accelerator's memory among them."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxserve.engine import layouts
from jaxserve.engine.adapters import open_modules
from jaxserve.engine.config import EngineConfig
from jaxserve.engine.encoder.engine import EncoderEngine
from jaxserve.engine.encoder.startup import check_settings
from jaxserve.engine.opening import Engine, open_engine
from jaxserve.engine.overrides import overridden
from jaxserve.engine.source import ModelSource, Unloaded, find, open_source
from jaxserve.engine.weightless import Weightless
from jaxserve.models import loading
from jaxserve.models.decoder import CausalLM, split_model
from jaxserve.models.encoders.families import is_encoder
from jaxserve.protocol import AdapterInfo, ConfigError
from jaxserve.runner import devices
from sharding import make_mesh

SHARE, LEAST_SHARE = "gpu_memory_utilization", 0.01
# Beside a decoder, an encoder takes only these of the shared settings. The others were surely chosen for the decoder.
FOR_ANY_MODEL = {"load_format", "dtype", "kernels", "determinism", "step_timeout", "max_queued_tokens", SHARE}
FOR_ANY_MODEL |= {"max_background_tokens", "restart_cache", "restart_cache_gb"}
BALLAST_BYTES = 2**28  # in one array, so that scattered free memory can hold them


def open_engines(shared: Mapping[str, Any], entries: Sequence[Mapping[str, Any]]) -> list[Engine]:
    """One engine per entry, which has a `model` and overrides `shared`. If one fails to start, all are closed.

    Encoders start first, since a decoder's KV cache takes all that it is allowed.
    """
    total = EngineConfig("any", **shared).gpu_memory_utilization
    devices.reserve(total)
    found = [find(entry["model"], entry.get("revision")) for entry in entries]
    decoders = [index for index, each in enumerate(found) if not is_encoder(each.settings)]
    encoders = [index for index in range(len(entries)) if index not in decoders]
    for_encoders = {name: value for name, value in shared.items() if name in FOR_ANY_MODEL or not decoders}
    configs = [EngineConfig(**overridden(shared if i in decoders else for_encoders, e)) for i, e in enumerate(entries)]
    for index in encoders:
        check_settings(configs[index])
    asked = {index: entries[index][SHARE] for index in decoders if SHARE in entries[index]}
    if sum(asked.values()) + LEAST_SHARE * (len(decoders) - len(asked)) > total + 1e-9:
        raise ConfigError(
            f"the models' own {SHARE} add up to {sum(asked.values()):g}, which leaves too little of the server's "
            f"{total:g}; lower theirs, or raise the server's"
        )
    weights = {index: _weight_bytes(configs[index], found[index]) for index in decoders if index not in asked}

    engines: dict[int, Engine] = {}
    with contextlib.ExitStack() as on_failure, contextlib.ExitStack() as ballast:
        for index in (*encoders, *asked, *weights):
            config = configs[index]
            mesh = make_mesh(layouts.wanted_layout(config).mesh)
            if index in decoders and _has_own_memory(mesh):
                # An engine fills the devices up to its setting, whoever holds what is below.
                used = _used(mesh, total)
                later = sum(size for other, size in weights.items() if other not in engines)
                share = asked[index] if index in asked else (total - used) * weights[index] / later
                config = replace(config, gpu_memory_utilization=min(max(used + share, LEAST_SHARE), total))
            engine = engines[index] = open_engine(config, found[index])
            on_failure.callback(engine.close)
            # A step's memory is free between steps. It is held meanwhile, or the next model's cache would take it.
            if len(engines) < len(entries) and _has_own_memory(mesh):
                left = devices.free_bytes(mesh, config.gpu_memory_utilization)
                for array in _hold(mesh, engine.parts.runner.step_bytes if isinstance(engine, EncoderEngine) else left):
                    ballast.callback(array.delete)
        on_failure.pop_all()
    return [engines[index] for index in range(len(entries))]


def shelve(shared: Mapping[str, Any], entries: Sequence[Mapping[str, Any]], most: int) -> list[tuple[Any, Any]]:
    """For each entry, what answers for it without weights, and what loads it into one of `most` equal shares of memory.

    Encoders are small. They are loaded now, and have nothing more to load.
    """
    total = EngineConfig("any", **shared).gpu_memory_utilization
    devices.reserve(total)
    for_encoders = {name: value for name, value in shared.items() if name in FOR_ANY_MODEL}

    def load(config: EngineConfig) -> Engine:
        if _has_own_memory(mesh := make_mesh(layouts.wanted_layout(config).mesh)):
            share = (total - of_encoders(mesh)) / most
            config = replace(config, gpu_memory_utilization=min(_used(mesh, total) + share, total))
        return open_engine(config)

    of_encoders = functools.cache(lambda mesh: _used(mesh, total))  # first asked before any decoder is loaded

    shelved: list[tuple[Any, Any]] = []
    for entry in entries:
        if is_encoder((found := find(entry["model"], entry.get("revision"))).settings):
            shelved.append((open_engine(EngineConfig(**overridden(for_encoders, entry)), found), None))
        else:
            config = EngineConfig(**overridden(shared, entry))
            shelved.append((_Shelved(config, open_source(config, found)), functools.partial(load, config)))
    return shelved


class _Shelved(Weightless):
    """It lists the adapters that the engine will have. Their fingerprints are unknown until then, as the model's is."""

    def __init__(self, config: EngineConfig, source: ModelSource) -> None:
        super().__init__(config, source)
        self._adapters = tuple(AdapterInfo(e.name, "", e.adapter.rank, e.tenant) for e in open_modules(config))

    def adapters(self) -> tuple[AdapterInfo, ...]:
        return self._adapters


def _weight_bytes(config: EngineConfig, found: Unloaded) -> int:
    """On each of a decoder's devices."""
    source, layout = open_source(config, found), layouts.wanted_layout(config)
    placed = layouts.place(layout, config, source.config, source.dtype, weigh=False)
    return loading.bytes_per_device(split_model(CausalLM(source.config, placed, 1))[0], source.dtype)


def _has_own_memory(mesh: Mesh) -> bool:
    return bool(mesh.devices.flat[0].platform != "cpu")


def _used(mesh: Mesh, total: float) -> float:
    """As a share of the devices' memory."""
    return total * (1 - devices.free_bytes(mesh, total) / _allowed_bytes(mesh, total))


def _allowed_bytes(mesh: Mesh, utilization: float) -> int:
    """What `devices.free_bytes` would be if the devices were empty."""
    return devices.free_bytes(mesh, utilization) + max(_bytes_in_use(device) for device in mesh.local_devices)


def _bytes_in_use(device: Any) -> int:
    return int(device.memory_stats()["bytes_in_use"])


def _hold(mesh: Mesh, size: int) -> list[Array]:
    sizes = [min(BALLAST_BYTES, size - start) for start in range(0, size, BALLAST_BYTES)]
    return [jnp.zeros(each, np.uint8, device=d).block_until_ready() for d in mesh.local_devices for each in sizes]
