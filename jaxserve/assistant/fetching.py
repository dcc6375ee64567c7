"""One bounded GET, for a search provider or an image."""

import asyncio
from typing import Any

import httpx

from jaxserve.api import network


class FetchFailed(Exception):
    """Its text names no URL, which could hold a key."""


async def fetch(url: str | httpx.URL, most: int, seconds: float, **options: Any) -> tuple[bytes, httpx.URL | None]:
    """The body; or, for a redirect, where it leads."""
    headers, body = {"accept-encoding": "identity"} | options.pop("headers", {}), bytearray()
    try:
        client = await asyncio.to_thread(
            httpx.AsyncClient, timeout=None, trust_env=not network.is_loopback(httpx.URL(url).host)
        )
        async with asyncio.timeout(seconds), client, client.stream("GET", url, headers=headers, **options) as reply:
            if reply.next_request:
                return b"", reply.next_request.url
            if reply.status_code != 200:
                raise FetchFailed(f"it answered with the status {reply.status_code}")
            async for part in reply.aiter_raw():  # as it was sent, so that nothing unpacks past the limit
                body += part
                if len(body) > most:
                    raise FetchFailed(f"it has over {most} bytes")
            return bytes(body), None
    except TimeoutError:
        raise FetchFailed(f"it took over {seconds:g} s") from None
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise FetchFailed(f"it cannot be reached ({type(error).__name__})") from None
