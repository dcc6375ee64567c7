"""A job's settings. Each is a flag of `jaxserve batch` and a keyword of `run_batch`."""

import codecs
import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from typing import Any

from jaxserve.protocol import ConfigError, InvalidRequest, SamplingParams, limits
from jaxserve.protocol.settings import check_settings, setting

MAX_SHARDS = 10_000
DEFAULT_SAMPLING = {"max_tokens": 512, "temperature": 0.7}  # those of `jaxserve generate`


@dataclass(frozen=True, kw_only=True)
class RowSettings:
    """What turns a row into its result."""

    task: str = setting(
        "generate", str, "What to compute for a row.", choices=("generate", "score", "embed", "classify")
    )
    template: str | None = setting(None, str, "Make each prompt from columns, as in `Translate: {sentence}`.")
    chat: bool = setting(False, bool, "Send each prompt as a user's message.")
    system: str | None = setting(None, str, "A system message for rows that have none. It implies `--chat`.")
    seed: int = setting(0, int, "A row's seed is made from this and its id.", low=-(2**63), high=2**63 - 1)
    sampling: Any = setting(
        None,
        str,
        'More sampling fields for every row, in JSON: `{"ignore_eos": true}`.',
        also=lambda value: isinstance(value, Mapping | SamplingParams),
    )
    truncate_prompt_tokens: int | None = setting(
        None, int, "Cut longer prompts to this many tokens, or with -1 to what fits.", low=-1, high=2**31 - 1
    )
    dimensions: int | None = setting(None, int, "Keep this many leading values of an embedding.", high=2**31 - 1)
    rename: Any = setting(
        None,
        list,
        "OLD=NEW: read a column under another name. Can be repeated.",
        also=lambda value: isinstance(value, Mapping),
    )
    keep: list[str] | None = setting(None, list, "Pass a column through although the job reads it. Can be repeated.")

    def __post_init__(self) -> None:
        check_settings(self)
        sampling = _sampling(self.sampling)
        if (seed := sampling.pop("seed", None)) is not None:
            if self.seed not in (0, seed):
                raise ConfigError(f"seed is {self.seed}, but {seed} among the sampling fields; give one")
            object.__setattr__(self, "seed", seed)
        object.__setattr__(self, "sampling", sampling or None)
        object.__setattr__(self, "rename", _renames(self.rename) or None)
        if not all(isinstance(name, str) for name in self.keep or ()):
            raise ConfigError(f"keep must be a list of column names, got {self.keep!r}")
        if self.truncate_prompt_tokens == 0:
            raise ConfigError("truncate_prompt_tokens must be positive, or -1 for as many as fit")
        for name, tasks in _APPLIES_TO.items():
            if getattr(self, name) and self.task not in tasks:
                raise ConfigError(f"{name} does not apply to the task {self.task}; leave it out")

    @cached_property
    def shared_sampling(self) -> SamplingParams:
        """Of a row with no sampling field."""
        return sampling_params(self.sampling or {})


_APPLIES_TO = {
    "sampling": ("generate",),
    "chat": ("generate", "score"),
    "system": ("generate", "score"),
    "dimensions": ("embed",),
}


@dataclass(frozen=True, kw_only=True)
class InputSettings:
    """Which rows a job has."""

    input_format: str | None = setting(
        None, str, "Default: from the file's name.", choices=("jsonl", "parquet", "csv", "text")
    )
    encoding: str | None = setting(None, str, "Of text files with no byte order mark. Default: UTF-8.")
    delimiter: str | None = setting(
        None, str, "Of a CSV file. Default: the comma, semicolon, tab or bar in its header."
    )
    limit: int | None = setting(None, int, "Take only the first so many rows of the input.", high=2**62)
    shard: str | None = setting(None, str, "I/N: take every Nth row, starting at row I. Shards count from 0.")

    def __post_init__(self) -> None:
        check_settings(self)
        try:
            if self.encoding is not None:
                "".encode(self.encoding)  # refuses the codecs that are not for text
                object.__setattr__(self, "encoding", codecs.lookup(self.encoding).name)
        except LookupError:
            raise ConfigError(f"encoding {self.encoding!r} is not known; Windows mostly writes cp1252") from None
        if self.delimiter == "\\t":
            object.__setattr__(self, "delimiter", "\t")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise ConfigError(f"delimiter must be one character, got {self.delimiter!r}")
        if self.shard is not None:
            match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", self.shard)
            if not match or not int(match[1]) < int(match[2]) <= MAX_SHARDS:
                raise ConfigError(
                    f"shard must be I/N, with I from 0 to N-1 and N up to {MAX_SHARDS}, got {self.shard!r}"
                )
            object.__setattr__(self, "shard", f"{int(match[1])}/{int(match[2])}")

    @property
    def share(self) -> tuple[int, int]:
        index, count = (self.shard or "0/1").split("/")
        return int(index), int(count)


@dataclass(frozen=True, kw_only=True)
class CallSettings:
    """How the engine or the server is called. These change no result."""

    max_outage: float = setting(300.0, float, "Seconds of an outage to wait out before stopping.", low=0)
    priority: int | None = setting(
        None,
        int,
        "Of the requests. Default: on a server, the background, which yields to all others.",
        low=-limits.BACKGROUND,
        high=limits.BACKGROUND,
    )

    def __post_init__(self) -> None:
        check_settings(self)


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """What one run of a job does. These can differ between its runs."""

    dry_run: bool = setting(False, bool, "Check every row and count its tokens. Load no weights and write nothing.")
    retry_failed: bool = setting(False, bool, "Run the error rows again.")
    max_error_rate: float = setting(1.0, float, "Abort once a larger share of the rows has failed.", low=0, high=1)
    overwrite: bool = setting(False, bool, "Start over if OUTPUT belongs to another job, or to none.")
    allow_new_fingerprint: bool = setting(False, bool, "Resume on another model, device or version, and record that.")

    def __post_init__(self) -> None:
        check_settings(self)


@dataclass(frozen=True, kw_only=True)
class RaySettings:
    ray: str | None = setting(None, str, "Run on the Ray cluster at this address, which can be `auto` or `local`.")
    ray_workers: int | None = setting(None, int, "Engines on the cluster. Default: as many as fit.", high=10_000)
    ray_resources: Any = setting(
        None,
        str,
        "What an engine reserves, such as `GPU=4` or `CPU=16,TPU=8`. Default: a GPU, or else a node's CPUs.",
        also=lambda value: isinstance(value, Mapping),
    )

    def __post_init__(self) -> None:
        check_settings(self)
        if self.ray is None and (self.ray_workers or self.ray_resources):
            raise ConfigError("ray_workers and ray_resources are for a cluster; add --ray ADDRESS")
        if isinstance(given := self.ray_resources, str):
            pairs = [re.fullmatch(r"\s*([^=\s]+)=([0-9]*\.?[0-9]+)\s*", part) for part in given.split(",")]
            if not all(pairs):
                raise ConfigError(f"ray_resources must be like GPU=1,CPU=8, got {given!r}")
            object.__setattr__(self, "ray_resources", {pair[1]: float(pair[2]) for pair in pairs if pair})


@dataclass(frozen=True, kw_only=True)
class KafkaSettings:
    brokers: str = setting("127.0.0.1:9092", str, "Bootstrap servers, with commas between them.")
    requests: str = setting("jaxserve-requests", str, "Topic to read.")
    results: str = setting("jaxserve-results", str, "Topic to write.")
    dead_letters: str = setting("jaxserve-dead-letters", str, "Topic for messages that cannot be run.")
    group: str = setting("jaxserve", str, "Consumer group. Workers in one group share the partitions.")
    kafka_properties: str | None = setting(None, str, "File of librdkafka `name=value` lines, for TLS and SASL.")

    def __post_init__(self) -> None:
        check_settings(self)
        if len({self.requests, self.results, self.dead_letters}) < 3:
            raise ConfigError("requests, results and dead_letters must be three different topics")


def chosen(*groups: Any) -> dict[str, Any]:
    """Those that differ from their defaults, so that a setting added later does not change a stored job."""
    pairs = ((spec, getattr(group, spec.name)) for group in groups for spec in fields(group))
    return {spec.name: value for spec, value in pairs if value != spec.default}


def sampling_params(given: Mapping[str, Any]) -> SamplingParams:
    """From fields with the names and forms that the HTTP API takes."""
    from jaxserve.api.http import options  # here, since every command imports this module for its flags
    from jaxserve.api.http.fields import Fields

    read = Fields(DEFAULT_SAMPLING | dict(given))
    limit = read.take("max_completion_tokens", default=read.take("max_tokens"))
    top = read.take("logprobs")
    top = {True: 0, False: None}[top] if isinstance(top, bool) else top
    read.unsupported("prompt_logprobs", instead="use the task score")
    sampling = options.sampling_params(read, max_tokens=limit, logprobs=top)
    read.finish()
    return sampling


def _sampling(given: Any) -> dict[str, Any]:
    """As plain JSON, which is how a job's progress holds it."""
    if isinstance(given, SamplingParams):
        plain = asdict(SamplingParams())
        given = {key: value for key, value in asdict(given).items() if key in DEFAULT_SAMPLING or value != plain[key]}
    try:
        values = json.loads(given if isinstance(given, str) else json.dumps(dict(given or {}), default=asdict))
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"sampling is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise ConfigError('sampling must be a JSON object, such as {"ignore_eos": true}')
    try:
        sampling_params(values)
    except InvalidRequest as error:
        raise ConfigError(str(error).replace("this route has no field", "there is no sampling field")) from None
    return values


def _renames(given: Any) -> dict[str, str]:
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        pairs = [str(entry).rpartition("=")[::2] for entry in given or ()]
    if not all(isinstance(name, str) and name for pair in pairs for name in pair):
        raise ConfigError(f"rename takes OLD=NEW, such as question=prompt; got {given!r}")
    return dict(pairs)
