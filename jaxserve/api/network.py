"""Addresses, ports, keys and certificates, checked here so that a mistake is named before any library sees it."""

import codecs
import contextlib
import errno
import ipaddress
import os
import re
import resource
import socket
import ssl
from pathlib import Path
from typing import NoReturn

from jaxserve.protocol import ConfigError

BACKLOG = 4096
OPEN_FILES = 65536


def host_of(address: str) -> str:
    """The host of HOST:PORT, or of gRPC's dns:///HOST:PORT."""
    pattern = r"(?:dns:///)?(\[[0-9A-Fa-f:.]+\]|[\w.-]+):([0-9]{1,5})"
    match = re.fullmatch(pattern, address) if isinstance(address, str) else None
    if not match or not 0 < int(match[2]) < 2**16:
        raise ConfigError(f"the server's address must be HOST:PORT, such as 127.0.0.1:50051, got {address!r}")
    return match[1].strip("[]")


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def resolve(host: str) -> str:
    """One address for both ports. Given a name with two, gRPC would be content with whichever is free."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"host {host!r} is not an address, nor a name that resolves: {error}") from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def listen(host: str, port: int, flag: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=BACKLOG, dualstack_ipv6=host == "::")
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ConfigError(
                f"port {port} on {host} is already in use; free it, or pick another with {flag}"
            ) from None
        cause = os.strerror(error.errno) if error.errno else error
        raise ConfigError(f"cannot listen on {join(host, port)}: {cause}; check --host and {flag}") from None


def allow_many_connections() -> None:
    """Each HTTP stream is an open file, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def check_api_key(key: str) -> str:
    if not isinstance(key, str) or not re.fullmatch(r"[!-~]{1,1024}", key):
        raise ConfigError("api_key must be 1 to 1024 ASCII characters, with no spaces or line breaks")
    return key


def trusting(path: str | os.PathLike[str], name: str = "ca_file") -> ssl.SSLContext:
    """A client's context that trusts the certificates in one file."""
    context, text = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), _read_pem(name, path).decode("ascii", errors="ignore")
    try:
        context.load_verify_locations(cadata=text)
    except (ssl.SSLError, ValueError):
        raise ConfigError(f"{name} {path} holds no PEM certificate") from None
    return context


def read_certificates(name: str, path: str | os.PathLike[str]) -> bytes:
    trusting(path, name)
    return _read_pem(name, path)


def read_identity(certfile: str | None, keyfile: str | None, of: str = "ssl") -> tuple[bytes, bytes] | None:
    """A private key and its certificate chain, known to belong together. `of` begins the names of the two settings."""
    if certfile is None and keyfile is None:
        return None
    if certfile is None or keyfile is None:
        raise ConfigError(f"TLS needs both {of}_certfile and {of}_keyfile; only one is set")
    certfile, keyfile = os.path.expanduser(certfile), os.path.expanduser(keyfile)
    chain, key = read_certificates(f"{of}_certfile", certfile), _read_pem(f"{of}_keyfile", keyfile)

    def no_password() -> NoReturn:
        raise ConfigError(f"{of}_keyfile {keyfile} is encrypted; give a key without a password")

    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certfile, keyfile, password=no_password)
    except ssl.SSLError as error:
        cause = error.reason or "it holds no PEM key"
        raise ConfigError(f"{of}_keyfile {keyfile} is not the private key of {certfile}: {cause}") from None
    return key, chain


def _read_pem(name: str, path: str | os.PathLike[str]) -> bytes:
    try:
        return Path(os.path.expanduser(path)).read_bytes().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise ConfigError(f"cannot read {name} {path}: {error.strerror}") from None
