"""`jaxserve gateway` and `jaxserve key`."""

import secrets
from typing import Any

from jaxserve.cli import config_file, serve, terminal
from jaxserve.cli.flags import ConfigFile, with_settings
from jaxserve.cli.settings import GATEWAY_GROUPS, LogConfig, checked
from jaxserve.fleet.settings import FleetConfig, GatewayConfig


@with_settings(*GATEWAY_GROUPS)
def gateway(config: ConfigFile = None, **given: Any) -> None:
    """Front a fleet of replicas, over gRPC and HTTP."""
    values = (config_file.read(config, GATEWAY_GROUPS) if config is not None else {}) | given
    log, shared, own = checked(LogConfig, values), checked(FleetConfig, values), checked(GatewayConfig, values)
    terminal.set_log(log.log_level, log.log_format)

    from jaxserve.fleet.gateway import Gateway

    serve.run(values, lambda: Gateway(shared, own), Gateway.join, "waiting for a replica", engines="remote")


def key() -> None:
    """Make an API key, and the hash that stands for it in a policy file."""
    from jaxserve.api.access import digest

    new = f"jsk-{secrets.token_urlsafe(32)}"
    print(f"key:  {new}\nhash: sha256:{digest(new)}")
