"""Writing to a terminal. Text from a user, a file, a server or a model is shown, and never obeyed."""

import io
import logging
import os
import re
import sys

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spells out control characters, but for tabs and line feeds."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def write(text: str) -> None:
    """A file or pipe gets the exact text."""
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return prefix + printable(super().format(record))


def set_up() -> None:
    """Sends the log to standard error, and keeps a terminal's narrow encoding from ending a command."""
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # or gRPC's core logs every failed handshake, in its own format
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logger = logging.getLogger("jaxserve")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
