"""The `--policy` file: its form, and how it is read. docs/tenants.md and docs/gateway.md describe the keys."""

import functools
import re
from pathlib import Path
from typing import Annotated, Any, TypeVar
from urllib.parse import urlsplit

import yaml
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from jaxserve.api import network
from jaxserve.protocol import ConfigError, limits

MAX_BYTES, MAX_DEPTH, MAX_VALUES = 16 * 2**20, 16, 2_000_000


def _hashed(key: str) -> str:
    if not re.fullmatch(r"sha256:[0-9a-fA-F]{64}", key):
        raise ValueError("must be `sha256:` and a key's hash, never the key itself; `jaxserve key` makes both")
    return key.removeprefix("sha256:").lower()


def _address(address: str) -> str:
    network.host_of(address)
    return address


def _url(url: str) -> str:
    parts = urlsplit(url)
    if not parts.hostname or parts.scheme not in ("https", "http" if network.is_loopback(parts.hostname) else None):
        raise ValueError("must be an https:// URL")
    return url


Name = Annotated[str, Field(min_length=1, max_length=limits.MAX_NAME_CHARS)]
Count = Annotated[int, Field(ge=1, le=10**12)]
Key = Annotated[str, AfterValidator(_hashed)]
Form = TypeVar("Form", bound=BaseModel)


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Features(Strict):
    response_cache: bool = True
    resumable_streams: bool = True
    fallback: bool = True
    rules: bool = True
    prefix_routing: bool = True
    prefill_handover: bool = True


class Tier(Strict):
    """0 stands for no limit."""

    requests_per_minute: Count = 0
    tokens_per_minute: Count = 0
    concurrency: Count = 0
    max_context: Count = 0
    weight: Annotated[float, Field(ge=limits.WEIGHTS[0], le=limits.WEIGHTS[1])] = 1.0
    priority: Annotated[int, Field(ge=-(10**9), le=limits.BACKGROUND)] = 0
    models: list[Name] | None = None
    features: Features = Features()


class Tenant(Strict):
    tier: Name = ""
    keys: list[Key] = []


class Issuer(Strict):
    issuer: Annotated[str, Field(min_length=1, max_length=128)]
    audience: Name
    jwks_uri: Annotated[str, AfterValidator(_url)] = ""
    tenant_claim: Name = "sub"
    tenant_prefix: str | None = None
    tier_claim: Name = ""
    tier: Name = ""

    @model_validator(mode="after")
    def _discoverable(self) -> "Issuer":
        _url(self.jwks_uri or self.issuer)
        return self

    @property
    def prefix(self) -> str:
        """Of its tenants' names. By default they cannot be those of another issuer, or of the file."""
        return f"{self.issuer}#" if self.tenant_prefix is None else self.tenant_prefix


class Source(Strict):
    address: Annotated[str, AfterValidator(_address)]
    region: Name = ""


class Rule(Strict):
    model: Name
    max_prompt_tokens: Count = 0
    max_tokens: Count = 0
    tools: bool = False
    structured_outputs: bool = False


class Route(Strict):
    split: dict[Name, Annotated[float, Field(ge=0, le=10**9)]] = {}
    rules: list[Rule] = []
    fallback: Annotated[list[Name], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)] = []

    @model_validator(mode="after")
    def _leads_somewhere(self) -> "Route":
        if self.split and not any(self.split.values()):
            raise ValueError("the weights of its split are all 0")
        return self


class Policy(Strict):
    tiers: dict[Name, Tier] = {}
    tenants: dict[Name, Tenant] | None = None
    oidc: list[Issuer] = []
    admin_keys: list[Key] = []
    replicas: list[Annotated[Source, BeforeValidator(lambda v: {"address": v} if isinstance(v, str) else v)]] = []
    routes: dict[Name, Route] = {}
    features: Features = Features()

    @model_validator(mode="after")
    def _consistent(self) -> "Policy":
        holders = dict.fromkeys(self.admin_keys, "admin_keys")
        for name, tenant in (self.tenants or {}).items():
            for key in tenant.keys:
                if (holder := holders.setdefault(key, f"tenant {name!r}")) != f"tenant {name!r}":
                    raise ValueError(f"{holder} and tenant {name!r} have the same key; give each its own")
        users: list[tuple[str, Tenant | Issuer]] = [*(self.tenants or {}).items(), *((i.issuer, i) for i in self.oidc)]
        for name, user in users:
            if user.tier and user.tier not in self.tiers:
                raise ValueError(f"{name!r} has the tier {user.tier!r}, which is not among `tiers`")
        if len({each.issuer for each in self.oidc}) < len(self.oidc):
            raise ValueError("an issuer is listed twice under `oidc`")
        return self

    @property
    def has_tenants(self) -> bool:
        return self.tenants is not None or bool(self.oidc)

    @functools.cached_property
    def key_holders(self) -> dict[str, str]:
        return {key: name for name, tenant in (self.tenants or {}).items() for key in tenant.keys}

    @functools.cached_property
    def resolved_tiers(self) -> dict[str, Tier]:
        """Each with the features that it does not set itself. The one named "" is for those who have none."""
        tiers = {"": Tier()} | self.tiers
        own = {name: tier.features.model_dump(exclude_unset=True) for name, tier in tiers.items()}
        features = {name: self.features.model_copy(update=own[name]) for name in tiers}
        return {name: tier.model_copy(update={"features": features[name]}) for name, tier in tiers.items()}


def read(path: str, what: str = "the policy") -> bytes:
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {what} {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{what} {path} is over {MAX_BYTES} bytes; use `oidc` for so many tenants")
    return data


def parse(data: bytes, path: str) -> Policy:
    return validated(Policy, document(data, path, "`tenants` and `routes`"), path)


def document(data: bytes, path: str, keys: str) -> dict[str, Any]:
    try:
        values = _Reader(data, path).document()
    except yaml.MarkedYAMLError as error:
        where = f"{path}, line {error.problem_mark.line + 1}" if error.problem_mark else path
        raise ConfigError(f"{where}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError:
        raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if not isinstance(values, dict):
        raise ConfigError(f"{path} must hold one YAML mapping, with keys such as {keys}")
    return values


def validated(form: type[Form], values: Any, path: str) -> Form:
    """No message quotes a value, which could be a key that was pasted in place of its hash."""
    try:
        return form.model_validate(values)
    except ValidationError as errors:
        first = errors.errors()[0]
        told = {"extra_forbidden": "is not a known key", "model_type": "must be a mapping; write {} for an empty one"}
        fault = told.get(first["type"]) or first["msg"].removeprefix("Value error, ")
        raise ConfigError(
            f"{path}: {'.'.join(str(part)[:80] for part in first['loc']) or form.__name__.lower()}: {fault}"
        ) from None


class _Reader:
    """Scalars stay text, for the form to convert: YAML would make a tenant `no` false, and `0123` the number 83."""

    def __init__(self, data: bytes, path: str) -> None:
        self._events, self._path = yaml.parse(data, getattr(yaml, "CSafeLoader", yaml.SafeLoader)), path
        self._anchors: dict[str, tuple[Any, int]] = {}  # with how many values each holds
        self._count = 0

    def document(self) -> Any:
        found = [self._value(next(self._events), 0) for e in self._events if isinstance(e, yaml.DocumentStartEvent)]
        return found[0] if len(found := [each for each in found if each != ""]) == 1 else None

    def _value(self, event: Any, depth: int) -> Any:
        where, before = f"{self._path}, line {event.start_mark.line + 1}", self._count
        value: Any
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise ConfigError(f"{where}: this alias has no anchor before it")
            value, size = self._anchors[event.anchor]
            self._count += size
        elif isinstance(event, yaml.ScalarEvent):
            value, self._count = event.value, self._count + 1
        elif depth < MAX_DEPTH:
            value, self._count = [], self._count + 1
            while not isinstance(inner := next(self._events), yaml.CollectionEndEvent):
                value.append(self._value(inner, depth + 1))
            value = _mapping(value, where) if isinstance(event, yaml.MappingStartEvent) else value
        else:
            raise ConfigError(f"{where}: nested deeper than {MAX_DEPTH} levels")
        if self._count > MAX_VALUES:
            raise ConfigError(f"{where}: the policy has over {MAX_VALUES} values")
        if event.anchor:
            self._anchors[event.anchor] = value, self._count - before
        return value


def _mapping(items: list[Any], where: str) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in zip(items[::2], items[1::2], strict=True):
        if not isinstance(key, str) or key in values:
            fault = f"has {key[:80]!r} twice" if isinstance(key, str) else "has a key that is not text"
            raise ConfigError(f"{where}: this mapping {fault}")
        values[key] = value
    return values.pop("<<") | values if isinstance(values.get("<<"), dict) else values
