"""Images in a chat. Its tokens only hold their places, so a `Request` carries them as the files that they came as."""

import base64
import binascii
import io
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote_to_bytes

from jaxserve.protocol import checks, limits
from jaxserve.protocol.errors import InvalidRequest

if TYPE_CHECKING:
    from jaxserve.protocol.backend import Chat

KINDS = ("image_url", "input_image", "image", "image_pil")  # OpenAI's two, transformers' and vLLM's
DETAILS = ("auto", "low", "high", "original")


@dataclass(frozen=True)
class Image:
    data: bytes = field(repr=False)
    low_detail: bool = False  # it is seen once, small, and not in tiles too


def is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(kind := part.get("type"), str) and kind in KINDS


def parts_of(chat: "Chat") -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Each image's part and its name. Whatever is malformed is left for the template to refuse."""
    for index, message in enumerate(chat.messages if isinstance(chat.messages, list | tuple) else ()):
        if isinstance(message, Mapping) and isinstance(content := message.get("content"), list | tuple):
            yield from ((f"messages[{index}].content[{i}]", part) for i, part in enumerate(content) if is_image(part))


def source_of(name: str, part: Mapping[str, Any]) -> tuple[Any, str]:
    """A URL, a file's bytes or a Pillow image, and the detail that is asked for."""
    source = next((part[key] for key in ("image_url", "image", "image_pil", "url") if part.get(key) is not None), None)
    holder = source if isinstance(source, Mapping) else part
    source, detail = source.get("url") if isinstance(source, Mapping) else source, holder.get("detail") or "auto"
    if not isinstance(source, str | bytes) and not hasattr(source, "getexif"):
        checks.refuse(name, "like {'type': 'image_url', 'image_url': {'url': 'data:image/png;base64,...'}}", source)
    if not isinstance(detail, str) or detail not in DETAILS:
        checks.refuse(f"the detail of {name}", f"one of {', '.join(DETAILS)}", detail)
    return source, detail


def is_remote(source: Any) -> bool:
    return isinstance(source, str) and source[:5].lower() != "data:"


def images_of(chat: "Chat") -> tuple[Image, ...]:
    """Those that it holds. One at a URL is refused when the chat is rendered, unless a server has fetched it."""
    sources = [(name, *source_of(name, part)) for name, part in parts_of(chat)]
    checks.items("the chat's images", sources, limits.MAX_IMAGES)
    held = (Image(bytes_of(name, each), detail == "low") for name, each, detail in sources if not is_remote(each))
    return check_images(held)


def check_images(given: Any) -> tuple[Image, ...]:
    images = checks.items("images", given, limits.MAX_IMAGES)
    if not all(isinstance(image, Image) and isinstance(image.data, bytes) for image in images):
        checks.refuse("images", "a list of Images", given)
    if (size := sum(len(image.data) for image in images)) > limits.MAX_IMAGE_BYTES:
        raise InvalidRequest(f"the images have {size} bytes; the limit is {limits.MAX_IMAGE_BYTES} for one request")
    return images


def bytes_of(name: str, source: Any) -> bytes:
    if isinstance(source, bytes):
        return source
    if not isinstance(source, str):
        pixels = source if source.mode in ("RGB", "RGBA", "L", "LA", "P", "I;16") else source.convert("RGB")
        pixels.save(file := io.BytesIO(), "PNG", compress_level=1, exif=source.getexif())
        return file.getvalue()
    head, comma, body = source.partition(",")
    try:
        if comma and head.lower().endswith(";base64"):
            plain = unquote_to_bytes(body).translate(bytes.maketrans(b"-_", b"+/"), b" \r\n\t").rstrip(b"=")
            return base64.b64decode(plain + b"=" * (-len(plain) % 4), validate=True)
    except (binascii.Error, UnicodeError):
        pass
    raise InvalidRequest(f"{name} is not a data URL in base64, such as `data:image/png;base64,iVBOR...`")


def as_part(data: bytes, detail: str) -> dict[str, Any]:
    return {
        "type": "image_url",
        "image_url": {"url": f"data:;base64,{base64.b64encode(data).decode()}", "detail": detail},
    }


def with_parts(chat: "Chat", change: Callable[[Mapping[str, Any]], Mapping[str, Any]]) -> "Chat":
    """The chat, with each image's part changed. It must have one."""

    def changed(message: Any) -> Any:
        if not isinstance(message, Mapping) or not isinstance(content := message.get("content"), list | tuple):
            return message
        return {**message, "content": [change(part) if is_image(part) else part for part in content]}

    return replace(chat, messages=[changed(message) for message in chat.messages])


def inlined(chat: "Chat") -> "Chat":
    """With bytes and Pillow images as data URLs, which any back end can be sent."""

    def inline(part: Mapping[str, Any]) -> Mapping[str, Any]:
        source, detail = source_of("an image", part)
        return part if isinstance(source, str) else as_part(bytes_of("an image", source), detail)

    return with_parts(chat, inline) if any(parts_of(chat)) else chat
