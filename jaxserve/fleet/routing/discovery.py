"""Turns the listed sources into addresses. A `dns:///` name, such as a headless service's, is looked up anew."""

import asyncio
import logging
import socket
from collections.abc import Sequence
from typing import NamedTuple

from jaxserve.api import network
from jaxserve.fleet.policy import Source

SCHEME = "dns:///"
LOOKUP_SECONDS = 5.0

logger = logging.getLogger("jaxserve")


class Place(NamedTuple):
    region: str
    name: str  # that it was found under, and that its certificate has


class Discovery:
    def __init__(self) -> None:
        self._last: dict[str, list[str]] = {}

    async def addresses(self, sources: Sequence[Source]) -> dict[str, Place]:
        found = await asyncio.gather(*(self._resolve(source.address) for source in sources))
        return {
            address: Place(source.region, network.host_of(source.address) * source.address.startswith(SCHEME))
            for source, addresses in zip(sources, found, strict=True)
            for address in addresses
        }

    async def _resolve(self, source: str) -> list[str]:
        """If the resolver itself fails, the last answer holds."""
        if not source.startswith(SCHEME):
            return [source]
        host, port = network.host_of(source), int(source.rpartition(":")[2])
        try:
            async with asyncio.timeout(LOOKUP_SECONDS):
                entries = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            if getattr(error, "errno", None) not in (socket.EAI_NONAME, socket.EAI_NODATA):
                return self._last.get(source, [])
            entries = []
        family = min((entry[0] for entry in entries), default=None)  # or a dual-stack replica would count twice
        addresses = sorted({network.join(str(entry[4][0]), port) for entry in entries if entry[0] == family})
        if not addresses and self._last.get(source) != []:
            logger.warning("%s has no address now", host)
        self._last[source] = addresses
        return addresses
