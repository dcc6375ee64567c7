"""What a message names and does not hold: an uploaded file, or an image at a URL."""

import asyncio
import hashlib
from collections.abc import Mapping
from typing import Any

import httpx

from jaxserve.api.http.errors import Refusal
from jaxserve.api.http.responses.items import Json
from jaxserve.assistant.config import Images
from jaxserve.assistant.context import Recent, digest
from jaxserve.assistant.fetching import FetchFailed, fetch
from jaxserve.batch.service.routes import Batches
from jaxserve.media import documents
from jaxserve.protocol import Chat, InvalidRequest, checks, images, limits

FETCH_SECONDS, MAX_REDIRECTS = 10.0, 3
READ_SECONDS = 120.0  # a caller waits for it
KEPT_CHARS = 2**25


class Attachments:
    def __init__(self, settings: Images, files: Batches) -> None:
        self._settings, self._files = settings, files
        self._texts: Recent[str] = Recent(KEPT_CHARS, len)  # by content, so that no turn reads a scan again
        self._reading = asyncio.Semaphore(2)

    async def image(self, part: Json) -> Json:
        if part.get("file_id"):
            _, data = await self._files.content(part["file_id"], limits.MAX_IMAGE_BYTES)
            return images.as_part(data, part["detail"])
        url, detail = images.source_of("an image", part)
        if not images.is_remote(url):
            return part
        return images.as_part(await self._fetch("an image", url, limits.MAX_IMAGE_BYTES), detail)

    async def document(self, part: Json) -> str:
        if part.get("file_id"):
            record, data = await self._files.content(part["file_id"], documents.MAX_BYTES)
            name = record["filename"]
        else:
            given, name = part["file_data"], part["filename"] or "file"
            data = images.bytes_of("file_data", given if given.startswith("data:") else f"data:;base64,{given}")
        key = digest(name, (await asyncio.to_thread(hashlib.sha256, data)).hexdigest())
        if (text := self._texts.get(key)) is None:
            async with self._reading:
                pages = await documents.read(data, name, READ_SECONDS)
            texts = (f"[page {number}]\n{text}" if number else text for number, text in pages)
            text = self._texts.put(key, "\n\n".join([f"The file {name}:", *texts, "End of the file."]))
        return text

    async def fetch_images(self, chat: Chat) -> Chat:
        """The chat with each image's bytes, and with the server's own detail where none is asked for."""
        if not (parts := checks.items("the chat's images", images.parts_of(chat), limits.MAX_IMAGES)):
            return chat
        fetched: dict[str, bytes] = {}
        for name, part in parts:
            if images.is_remote(url := images.source_of(name, part)[0]) and url not in fetched:
                fetched[url] = await self._fetch(name, url, limits.MAX_IMAGE_BYTES - sum(map(len, fetched.values())))

        def complete(part: Mapping[str, Any]) -> Mapping[str, Any]:
            url, detail = images.source_of("", part)
            detail = self._settings.detail if detail == "auto" else detail
            return (
                images.as_part(fetched[url], detail)
                if url in fetched
                else {"type": "image", "url": url, "detail": detail}
            )

        return images.with_parts(chat, complete)

    async def _fetch(self, name: str, given: str, most: int) -> bytes:
        try:
            url: httpx.URL | None = httpx.URL(given)
            for _ in range(MAX_REDIRECTS + 1):
                assert url
                if not self._is_allowed(url):
                    message = (
                        f"{name} is at a host that is not in the server's images.allowed_hosts; send it as a data: URL"
                    )
                    raise Refusal(message, code="image_url_not_allowed")
                data, url = await fetch(url, most, FETCH_SECONDS)
                if not url:
                    return data
            raise FetchFailed(f"it redirects over {MAX_REDIRECTS} times")
        except (FetchFailed, httpx.InvalidURL, UnicodeError) as error:
            raise InvalidRequest(f"{name} could not be fetched: {error}") from None

    def _is_allowed(self, url: httpx.URL) -> bool:
        """A host that is listed without a port has its scheme's usual one."""
        place = url.netloc.decode().lower()
        listed = (each.lower() for each in self._settings.allowed_hosts)
        named = any(place == each or (each.startswith("*.") and place.endswith(each[1:])) for each in listed)
        return named and url.scheme in ("http", "https") and not url.userinfo
