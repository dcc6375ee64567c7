"""The settings that the commands add to the engine's. Each is a flag and a line of the reference."""

from collections.abc import Mapping
from dataclasses import Field, dataclass, fields
from typing import Any, TypeVar

from jaxserve.engine.config import EngineConfig
from jaxserve.fleet.settings import FleetConfig, GatewayConfig
from jaxserve.protocol.settings import check_settings, setting

T = TypeVar("T")


@dataclass(frozen=True, repr=False)  # it holds a secret
class ServerConfig:
    host: str = setting("127.0.0.1", str, "Address to listen on. `0.0.0.0` lets other machines in.")
    grpc_port: int = setting(50051, int, "Port for gRPC. 0 picks a free one.", low=0, high=65535)
    port: int = setting(8000, int, "Port for HTTP: the API, health and metrics. 0 picks a free one.", low=0, high=65535)
    api_key: str | None = setting(None, str, "Key that callers must send. Health and metrics need none.")
    ssl_certfile: str | None = setting(None, str, "PEM certificate chain. Turns on TLS for both ports.")
    ssl_keyfile: str | None = setting(None, str, "PEM private key of the certificate.")
    ssl_ca_certs: str | None = setting(
        None, str, "Callers need a TLS certificate that one in this PEM file has signed."
    )
    grace_period: float = setting(25.0, float, "Seconds that running requests get after SIGTERM or Ctrl-C.", low=0)
    max_connection_age: float = setting(
        300.0,
        float,
        "Seconds after which gRPC callers reconnect, and so find new replicas. No running call is cut. 0 is never.",
        low=0,
        high=1_000_000,
    )
    allowed_origins: str | None = setting(
        None, str, "Origins whose web pages may call the HTTP API, with commas between them, or `*`. Default: none."
    )
    data_dir: str | None = setting(
        None, str, "Folder or fsspec URL for uploaded files and batches. Default: `~/.local/state/jaxserve`."
    )
    data_dir_gb: float = setting(
        50.0, float, "Most gigabytes of files in it, for each tenant. 0 refuses uploads.", low=0, high=10**9
    )
    assistant: Any = setting(
        None,
        str,
        "YAML file of the assistant's settings, which switches it on. In `--config`, they can stand here.",
        also=lambda value: isinstance(value, Mapping),
    )
    otlp_traces_endpoint: str | None = setting(
        None, str, "Send OpenTelemetry spans to `grpc://HOST:4317`, `http://HOST:4318/v1/traces` or the like."
    )
    goodput_ttft: float = setting(2.0, float, "Seconds to the first token, for a request to count as goodput.", low=0)
    goodput_tpot: float = setting(0.1, float, "Mean seconds per later token, for the same.", low=0)


@dataclass(frozen=True)
class ModelsConfig:
    max_loaded_models: int | None = setting(
        None, int, "Load the models on demand, and keep at most this many. Default: all are loaded at the start."
    )
    allowed_weights_dir: list[str] | None = setting(
        None, list, "A folder from which admin calls may load adapters and weights. Can be repeated. Default: none."
    )


@dataclass(frozen=True)
class LogConfig:
    log_level: str = setting(
        "info", str, "What to log on standard error.", choices=("debug", "info", "warning", "error")
    )
    log_format: str = setting(
        "text", str, "`json` logs an object a line, one for each request too, and no prompt.", choices=("text", "json")
    )


@dataclass(frozen=True)
class ProcessConfig(LogConfig):
    simulate_devices: int | None = setting(None, int, "Split the CPU into this many devices, to try a mesh.", high=256)


@dataclass(frozen=True, repr=False)
class ConnectionFlags:
    server: str | None = setting(None, str, "A running server's gRPC address, HOST:PORT.")
    api_key: str | None = setting(None, str, "The server's API key.")
    tls: bool = setting(False, bool, "Connect with TLS, trusting the public root certificates.")
    ca_file: str | None = setting(None, str, "Connect with TLS, trusting the certificates in this PEM file.")


@dataclass(frozen=True)
class AdapterFlags:
    adapter: str | None = setting(
        None, str, "Run with this LoRA adapter: its folder or hub id, or its name in `--lora-modules` or on the server."
    )


@dataclass(frozen=True)
class SamplingFlags:
    """`SamplingParams` checks the values."""

    max_tokens: int = setting(512, int, "Most tokens in an answer.")
    temperature: float = setting(0.7, float, "0 is greedy.")
    top_k: int = setting(0, int, "Sample from this many likeliest tokens. 0 is off.")
    top_p: float = setting(1.0, float, "Sample from the likeliest tokens that together have this probability.")
    min_p: float = setting(0.0, float, "Drop tokens less likely than this share of the likeliest.")
    repetition_penalty: float = setting(1.0, float, "Above 1 discourages tokens that have occurred.")
    seed: int | None = setting(None, int, "The same seed gives the same answer.")
    stop: list[str] | None = setting(None, list, "End the answer before this text. Can be repeated.")


@dataclass(frozen=True)
class WorkloadFlags:
    num_prompts: int = setting(32, int, "Requests to send.")
    input_len: str = setting("128", str, "Prompt tokens after the shared prefix: N or LOW-HIGH.")
    output_len: str = setting("64", str, "Output tokens: N or LOW-HIGH.")
    shared_prefix: int = setting(0, int, "Tokens that start every prompt.", low=0, high=2**24)
    max_concurrency: int | None = setting(None, int, "Most requests in flight. Default: 1, or no limit with a rate.")
    request_rate: float | None = setting(None, float, "Send at random times, this many a second.", low=0.001)
    token_range: str | None = setting(
        None, str, "Ids that prompts are drawn from: LOW-HIGH. Default: 256-16383, or all of a smaller vocabulary."
    )
    seed: int | None = setting(None, int, "Picks the prompts. Default: a new one, so that no cache knows them.", low=0)
    model: str | None = setting(None, str, "Model name for an OpenAI-style server. Default: the first that it lists.")
    timeout: float = setting(600.0, float, "Seconds after which a request counts as failed.", low=0.001, high=1_000_000)


FILE_GROUPS = (ServerConfig, FleetConfig, ModelsConfig, EngineConfig, ProcessConfig)  # what a --config file can hold
GATEWAY_GROUPS = (GatewayConfig, ServerConfig, FleetConfig, LogConfig)


def settings_of(*groups: Any) -> dict[str, Field[Any]]:
    return {spec.name: spec for group in groups for spec in fields(group) if spec.metadata}


def pick(group: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: values[name] for name in settings_of(group) if name in values}


def checked(group: type[T], values: Mapping[str, Any]) -> T:
    config = group(**pick(group, values))
    check_settings(config)
    return config


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")
