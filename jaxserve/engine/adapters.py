"""The LoRA adapters that an engine has loaded: their names, owners and places on the devices."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxserve.engine.config import EngineConfig
from jaxserve.models.peft import Adapter, LowRank, read_adapter
from jaxserve.protocol import AdapterInfo, ConfigError, InvalidRequest, ModelInfo, NotFound, Request, checks, limits
from jaxserve.protocol.step import NO_ADAPTER
from jaxserve.runner import adapters
from jaxserve.runner.runner import Runner

Source = str | os.PathLike[str] | Adapter


class Version(NamedTuple):
    """What a request runs on."""

    info: ModelInfo  # with the adapter's name and fingerprint
    place: int = NO_ADAPTER


@dataclass(frozen=True, eq=False)
class Loaded:
    name: str
    tenant: str
    adapter: Adapter  # the host keeps it, for when the devices' state is made anew
    identity: str
    place: int = NO_ADAPTER

    def info(self, base: ModelInfo) -> ModelInfo:
        fingerprint = hashlib.sha256(f"{base.fingerprint} {self.identity}".encode()).hexdigest()[:32]
        return replace(base, model=self.name, fingerprint=fingerprint)

    def describe(self, base: ModelInfo) -> AdapterInfo:
        return AdapterInfo(self.name, self.info(base).fingerprint, self.adapter.rank, self.tenant)

    def write(self, runner: Runner, layer: list[np.ndarray]) -> None:
        runner.executor.run(("set_adapter", 1), np.int32(self.place), *layer)


def version_for(request: Request, base: ModelInfo, loaded: Mapping[str, Loaded]) -> Version:
    """Another tenant's adapter is as unknown as one that is not there."""
    if not request.adapter:
        return Version(base)
    found = loaded.get(request.adapter)
    if found is None or found.tenant not in ("", request.tenant):
        names = [name for name, each in loaded.items() if each.tenant in ("", request.tenant)]
        hint = f"its adapters are {', '.join(map(repr, names)):.400}" if names else "load it first"
        raise NotFound(f"{base.model} has no adapter {request.adapter!r}; {hint}")
    return Version(found.info(base), found.place)


def open_adapter(name: str, source: Source, tenant: str, config: EngineConfig) -> Loaded:
    """Reads it, and refuses what can be refused without the model."""
    if not config.serves_adapters:
        raise ConfigError("this engine has no room for adapters; start it with enable_lora")
    try:
        checks.text("an adapter's name", name, limits.MAX_NAME_CHARS)
        checks.text("tenant", tenant, limits.MAX_NAME_CHARS)
    except InvalidRequest as error:
        raise ConfigError(str(error)) from None
    if not name.strip() or not name.isprintable() or name == (config.served_model_name or config.model):
        raise ConfigError(f"an adapter needs a printable name that is not the model's, got {name!r}")
    if isinstance(source, Adapter):  # the caller may go on changing its arrays
        own = {module: LowRank(np.array(a), np.array(b), float(s)) for module, (a, b, s) in source.matrices.items()}
        adapter = Adapter(own)
    elif isinstance(source, str | os.PathLike):
        adapter = read_adapter(source)
    else:
        raise ConfigError(f"an adapter is a folder, a hub id or an Adapter, got a {type(source).__name__}")
    if not adapter.matrices:
        raise ConfigError(f"the adapter {name!r} holds no matrix")
    if adapter.rank > config.max_lora_rank:
        raise ConfigError(f"the adapter {name!r} has rank {adapter.rank}; raise max_lora_rank={config.max_lora_rank}")
    return Loaded(name, tenant, adapter, adapter.identity())


def open_modules(config: EngineConfig) -> list[Loaded]:
    """Those of `lora_modules`, with their places."""
    given = config.lora_modules or ()
    entries = [(*pair, "") for pair in given.items()] if isinstance(given, Mapping) else list(map(_entry, given))
    names = [name for name, _, _ in entries]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ConfigError(f"lora_modules names {twice[0]!r} twice")
    if len(entries) > config.max_loras:
        raise ConfigError(f"lora_modules has {len(entries)} adapters; raise max_loras={config.max_loras}")
    return [replace(open_adapter(*entry, config), place=place) for place, entry in enumerate(entries)]


def layers_for(runner: Runner, loaded: Loaded) -> list[list[np.ndarray]]:
    """What `Loaded.write` takes, in turn. It refuses an adapter that does not fit the model, and touches no device."""
    model = runner.executor.programs.model
    targets = adapters.targets(model.structure)
    adapters.check(loaded.adapter, targets, model.dtype)
    return list(adapters.layers_of(loaded.adapter, targets, runner.shapes.adapter_rank))


def _entry(text: object) -> tuple[str, str, str]:
    """vLLM's two forms."""
    fields: object = None
    if isinstance(text, str) and text.lstrip().startswith("{"):
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError):
            fields = None
    elif isinstance(text, str):
        fields = dict(zip(("name", "path"), text.split("=", 1), strict=False))
    if isinstance(fields, dict) and fields.keys() <= {"name", "path", "tenant", "base_model_name"}:
        entry = fields.get("name"), fields.get("path"), fields.get("tenant", "")
        if all(isinstance(value, str) for value in entry) and entry[1]:
            return entry  # type: ignore[return-value]
    raise ConfigError(
        f"an entry of lora_modules is NAME=PATH, or JSON with a name, a path and perhaps a tenant; got {text!r:.200}"
    )
