"""The HTTP API as a Ray Serve application: `serve run jaxserve.ray_serve:build model=MODEL`."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxserve.cli import config_file, local
from jaxserve.cli.settings import ProcessConfig, ServerConfig, checked, settings_of
from jaxserve.engine.config import EngineConfig
from jaxserve.fleet.settings import FleetConfig
from jaxserve.protocol import ConfigError
from jaxserve.protocol.settings import setting

OF_THE_API = ("api_key", "allowed_origins", "otlp_traces_endpoint", "goodput_ttft", "goodput_tpot")


@dataclass(frozen=True)
class ScalingConfig:
    min_replicas: int = setting(1, int, "Fewest engines.", low=0)
    max_replicas: int = setting(4, int, "Most engines.")
    target_requests: int = setting(32, int, "Running and queued requests per engine, above which engines are added.")
    max_queued_requests: int = setting(1024, int, "Requests that may wait for an engine in a proxy. Others get 503.")
    upscale_delay: float = setting(10.0, float, "Seconds above the target before an engine is added.", low=0)
    downscale_delay: float = setting(300.0, float, "Seconds below it before one is removed.", low=0)
    num_cpus: float = setting(1.0, float, "CPUs that an engine reserves.", low=0)
    num_gpus: float = setting(0.0, float, "GPUs that an engine reserves.", low=0)


class Engine:
    """One replica. Its own ports are on loopback, and only its HTTP application is in use."""

    async def __init__(self, values: Mapping[str, Any], load: Any) -> None:  # type: ignore[misc]
        from jaxserve.fleet.parts import Parts

        ports = {name: values[name] for name in OF_THE_API if name in values}
        self.server = Parts(checked(FleetConfig, values)).server(host="127.0.0.1", port=0, grpc_port=0, **ports)
        self._engine = await asyncio.to_thread(load)
        await self.server.start()
        await self.server.open(self._engine)

    async def check_health(self) -> None:
        if cause := self._engine.failure():
            raise RuntimeError(cause)

    async def __del__(self) -> None:
        """Ray calls and awaits this, once the replica's requests have ended."""
        if server := vars(self).pop("server", None):
            await server.stop(1)


async def _application(scope: Any, receive: Any, send: Any) -> None:
    from ray import serve

    if scope["type"] == "lifespan":
        for stage in ("startup", "shutdown"):
            await receive()
            await send({"type": f"lifespan.{stage}.complete"})
        return
    scope["path"] = scope["path"].removeprefix(scope.pop("root_path", ""))  # the application's route prefix
    await serve.get_replica_context().servable_object.server.app(scope, receive, send)  # type: ignore[attr-defined]


def build(args: Mapping[str, Any]) -> Any:
    """`args` has `model`, any engine or fleet settings, and those of `ScalingConfig`. A value can be given as text."""
    try:
        from ray import serve
    except ImportError:
        raise ConfigError('this needs Ray Serve; in the checkout, run: pip install ".[ray]"') from None
    specs = settings_of(EngineConfig, FleetConfig, ProcessConfig, ScalingConfig)
    specs |= {name: spec for name, spec in settings_of(ServerConfig).items() if name in OF_THE_API}
    values = {}
    for given, value in args.items():
        if (name := given.replace("-", "_")) not in ("model", *specs):
            raise ConfigError(f"unknown setting {given!r}; docs/deploying.md lists them")
        as_text = isinstance(value, str) and name in specs
        values[name] = config_file.convert(value, specs[name].metadata["kind"], name) if as_text else value
    scaling, load = checked(ScalingConfig, values), local.loader(values)
    if scaling.min_replicas > scaling.max_replicas:
        raise ConfigError(f"min_replicas={scaling.min_replicas} is more than max_replicas={scaling.max_replicas}")
    deployment = serve.deployment(
        name="jaxserve",
        ray_actor_options={name: getattr(scaling, name) for name in ("num_cpus", "num_gpus")},
        max_ongoing_requests=2 * scaling.target_requests,  # the rest wait where a new engine can take them
        max_queued_requests=scaling.max_queued_requests,
        graceful_shutdown_timeout_s=300,
        autoscaling_config={
            "min_replicas": scaling.min_replicas,
            "max_replicas": scaling.max_replicas,
            "target_ongoing_requests": scaling.target_requests,
            "upscale_delay_s": scaling.upscale_delay,
            "downscale_delay_s": scaling.downscale_delay,
            "look_back_period_s": 15,
        },
    )
    return deployment(serve.ingress(lambda: _application)(Engine)).bind(values, load)
