"""Checks the settings of the tiers and of pinned prefixes. No message here quotes a URL, which may hold a password."""

import json
import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import urlsplit

from jaxserve.protocol import Chat, ConfigError, limits

if TYPE_CHECKING:
    from jaxserve.engine.config import EngineConfig

GIB = 2**30
HOST_GIB, STORE_GIB = 4, 16  # the defaults beside a `kv_store`
MAX_PREFIXES = 256
ONE_HOST_ONLY = (
    "kv_offloading_size, kv_store and kv_role work within one host, and this engine spans several, each with only its "
    "own part of a page; leave them out. pinned_prefixes works on any number of hosts"
)
_OF_CHATS = {"messages", "tools", "chat_template_kwargs"}


class Prefix(NamedTuple):
    name: str
    prompt: str | Chat
    cache_salt: str
    tenant: str = ""


def check(config: "EngineConfig") -> None:
    for name in ("kv_offloading_size", "kv_store", "kv_role", "pinned_prefixes"):
        if getattr(config, name) is not None and not config.enable_prefix_caching:
            raise ConfigError(f"{name} extends the prefix cache, which enable_prefix_caching turns off; drop one")
    if config.kv_store_size is not None and config.kv_store is None:
        raise ConfigError("kv_store_size needs kv_store: a directory, or a redis:// URL")
    if wanted(config) and (config.nnodes or 1) > 1:
        raise ConfigError(ONE_HOST_ONLY)
    if config.kv_store is not None:
        redis_address(os.fspath(config.kv_store))
    prefixes(config.pinned_prefixes)


def wanted(config: "EngineConfig") -> bool:
    return config.kv_offloading_size is not None or config.kv_store is not None or config.kv_role is not None


def redis_address(store: str) -> str | None:
    """HOST:PORT if `store` is a Redis URL, and None if it is a directory."""
    if not store.strip() or "\0" in store:
        raise ConfigError("kv_store is empty or holds a NUL; give a directory, or a redis:// URL")
    if "://" not in store and not re.match(r"\s*rediss?:|[^/]*:[^/]*@", store, re.IGNORECASE):
        return None
    try:
        url = urlsplit(store)
        plain = re.fullmatch(r"(/\d*)?", url.path) and "@" not in url.query and "#" not in store
        if store.startswith(("redis://", "rediss://")) and url.hostname and plain:
            return f"{url.hostname}:{url.port or 6379}"
    except ValueError:
        pass
    raise ConfigError(
        "kv_store must be a directory, or redis://[USER:PASSWORD@]HOST[:PORT][/DB] (rediss:// for TLS); "
        "percent-encode any of / ? # @ [ ] in the password"
    )


def prefixes(given: Any) -> list[Prefix]:
    """`given` is a mapping by name, or its JSON."""
    if given is None:
        return []
    example = '{"support": "You are..."}'
    if isinstance(given, str):
        try:
            given = json.loads(given)
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"pinned_prefixes is not valid JSON ({error}); write it as {example}") from None
    if not isinstance(given, Mapping) or len(given) > MAX_PREFIXES:
        raise ConfigError(f"pinned_prefixes must map at most {MAX_PREFIXES} names to prefixes, as in {example}")
    return [_prefix(name, value) for name, value in given.items()]


def _prefix(name: Any, value: Any) -> Prefix:
    if not isinstance(name, str) or not re.fullmatch(r"[\w.-]{1,64}", name):
        raise ConfigError(f"a pinned prefix's name must be 1 to 64 letters, digits or . _ -, got {repr(name)[:80]}")
    if not isinstance(value, Mapping):
        value = {"messages" if isinstance(value, list | tuple) else "prompt": value}
    owner = {key: value.get(key, "") for key in ("cache_salt", "tenant")}
    for key, text in owner.items():
        if not isinstance(text, str) or len(text) > limits.MAX_NAME_CHARS:
            raise ConfigError(
                f"the {key} of pinned prefix {name!r} must be a string of at most {limits.MAX_NAME_CHARS} characters"
            )
    keys = value.keys() - owner.keys()
    if keys == {"prompt"} and isinstance(value["prompt"], str) and value["prompt"]:
        return Prefix(name, value["prompt"], **owner)
    messages = value.get("messages")
    listed = isinstance(messages, list | tuple) and messages and all(isinstance(m, Mapping) for m in messages)
    if keys <= _OF_CHATS and listed:
        return Prefix(name, Chat(**{key: value[key] for key in keys}, add_generation_prompt=False), **owner)
    raise ConfigError(
        f"pinned prefix {name!r} must be a text, a list of chat messages, or a mapping with `prompt` or `messages`, "
        "and perhaps `cache_salt` and `tenant`; `tools` and `chat_template_kwargs` go with `messages`"
    )
