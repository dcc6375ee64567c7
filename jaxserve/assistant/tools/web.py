"""Asks the operator's search provider. No page that it lists is ever fetched."""

import html
import json
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from jaxserve.assistant.books import Json
from jaxserve.assistant.config import WebSearch
from jaxserve.assistant.fetching import FetchFailed, fetch

MAX_REPLY_BYTES, MAX_QUERY_CHARS, MAX_SNIPPET_CHARS = 4 * 2**20, 400, 600


async def search(settings: WebSearch, query: str, domains: Sequence[str], seconds: float) -> list[Json]:
    brave, params = settings.provider == "brave", {"q": query[:MAX_QUERY_CHARS]}
    key = {"x-subscription-token": settings.api_key} if brave else {"authorization": f"Bearer {settings.api_key}"}
    headers = {"accept": "application/json"} | (key if settings.api_key else {})
    params |= {"count": "20"} if brave else {"format": "json"}
    body, _ = await fetch(settings.url, MAX_REPLY_BYTES, seconds, params=params, headers=headers)
    try:
        reply = json.loads(body)
        listed = reply.get("web", {"results": []})["results"] if brave else reply["results"]
        return [
            {"type": "text_result", "url": each["url"], "title": _plain(each.get("title"))}
            | {"snippet": _plain(each.get("description" if brave else "content"))}
            for each in listed
            if _is_within(each.get("url"), domains)
        ][: settings.results]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise FetchFailed(f"its reply is not {settings.provider}'s JSON") from None


def _plain(text: Any) -> str:
    text = html.unescape(re.sub(r"<[^<>]{0,200}>", "", str(text or "")[: 4 * MAX_SNIPPET_CHARS]))
    return " ".join(text.encode(errors="replace").decode().split())[:MAX_SNIPPET_CHARS]


def _is_within(url: Any, domains: Sequence[str]) -> bool:
    if not isinstance(url, str) or not re.fullmatch(r"https?://[!-~]{1,2000}", url):
        return False
    host = f".{urlsplit(url).hostname}"
    return not domains or any(host.endswith(f".{domain.lower()}") for domain in domains)
