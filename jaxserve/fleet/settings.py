"""The flags of a server with tenants or shared state, and those of a gateway."""

from dataclasses import dataclass

from jaxserve.protocol.settings import setting

DAY = 86_400


@dataclass(frozen=True, repr=False)  # it holds a secret
class FleetConfig:
    policy: str | None = setting(None, str, "YAML file of tenants, keys, routes and features. Changes apply at once.")
    redis: str | None = setting(
        None,
        str,
        "`redis://` URL of the state that servers share: limits, streams, responses. Default: in the process.",
    )
    usage_log: str | None = setting(
        None, str, "Where each request's usage goes: a file, `-` for standard output, or `kafka://HOST:PORT/TOPIC`."
    )
    usage_kafka_properties: str | None = setting(None, str, "File of librdkafka's `name=value` lines, for TLS or SASL.")
    resume_grace: float = setting(
        60.0, float, "Seconds that a request with an idempotency key waits for its caller to return.", low=1, high=3000
    )
    tenant_storage_mb: float = setting(
        256.0, float, "Megabytes of such requests that a tenant can have stored.", low=0, high=10**6
    )


@dataclass(frozen=True, repr=False)
class GatewayConfig:
    replica: list[str] | None = setting(
        None, list, "A replica's gRPC address, or `dns:///NAME:PORT` for all that a name has. Can be repeated."
    )
    region: str | None = setting(None, str, "This gateway's region. Its replicas are used first.")
    replica_api_key: str | None = setting(None, str, "The replicas' `--api-key`.")
    replica_ca_file: str | None = setting(None, str, "Connect to replicas with TLS, trusting this PEM file.")
    replica_certfile: str | None = setting(None, str, "PEM certificate chain to show them, for mutual TLS.")
    replica_keyfile: str | None = setting(None, str, "PEM private key of that certificate.")
    replica_timeout: float = setting(5.0, float, "Seconds of silence after which a replica is dead.", low=0.2, high=DAY)
    stall_timeout: float = setting(
        60.0, float, "Seconds without a step after which a replica that has requests is hung.", low=0.2, high=DAY
    )
    failover_wait: float = setting(
        60.0, float, "Seconds that a request whose replica failed waits for another.", low=0, high=DAY
    )
    max_queue: int = setting(256, int, "Requests that may wait on one replica. Others get 429.", low=0, high=10**6)
    max_queue_seconds: float = setting(
        30.0, float, "Fewer may, if they would be expected to wait longer than this.", low=0, high=DAY
    )
    cache_ttl: float = setting(
        300.0, float, "Seconds that greedy and seeded replies are cached. 0 turns that off.", low=0, high=30 * DAY
    )
    cache_mb: float = setting(256.0, float, "Megabytes of cached replies.", low=0, high=10**6)
    prefill_threshold: int = setting(
        256, int, "Uncached prompt tokens from which a prefill replica computes the prompt.", low=0, high=2**31
    )
