"""A model's tokenizer and chat template."""

import functools
import hashlib
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tokenizers

from jaxserve.protocol import Chat, InvalidRequest, TokenizerInfo, checks, limits
from jaxserve.protocol.images import Image, images_of
from jaxserve.text.literal import CUT, Markup
from jaxserve.text.pieces import Pieces
from jaxserve.text.template import ChatTemplate
from jaxserve.text.turns import DETECTED, Parsers, Turns


class ImagePlaces(NamedTuple):
    token: str  # that the template writes for an image
    prompt: Callable[[Image], str]  # what then takes its place
    identity: str


class Tokenizer:
    """Made by `load_tokenizer`. Any thread can call it. With no `encoder`, it refuses text and decodes to nothing."""

    def __init__(
        self,
        encoder: tokenizers.Tokenizer | None,
        template: ChatTemplate,
        eos_token_ids: frozenset[int] = frozenset(),
        parsers: Parsers = DETECTED,
        images: ImagePlaces | None = None,
    ) -> None:
        self._images = images
        self._encoder = encoder
        self._template = template
        self.pieces = Pieces(encoder)
        self.eos_token_ids = eos_token_ids
        self.turns = Turns(self.pieces, template, parsers)
        digest = hashlib.sha256(
            json.dumps([template.sources, template.tokens, self.turns.names], sort_keys=True).encode()
        )
        digest.update(b"" if encoder is None else encoder.to_str().encode())
        digest.update(images.identity.encode() if images else b"")
        self.identity = digest.hexdigest()

    def info(self) -> TokenizerInfo:
        return TokenizerInfo(dict(self._template.tokens), self._template.sources.get("default"))

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        encoder = self._require_encoder()
        checks.text("the prompt", text, limits.MAX_PROMPT_CHARS)
        checks.flag("add_special_tokens", add_special_tokens)
        # The batch call releases the GIL, and its fast form skips the offsets.
        return encoder.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def encode_chat(self, chat: Chat) -> list[int]:
        """A chat gets the special tokens that its template writes and no others."""
        self._require_encoder()

        def adapt(variables: dict[str, Any]) -> None:
            if checks.flag("literal", chat.literal):
                given = {*chat.chat_template_kwargs, "messages", "tools"}
                variables |= {name: self._markup.cut(variables[name]) for name in given}
            self.turns.history.adapt(variables)

        text = self._with_images(self._template.render(chat, adapt), chat)
        if not chat.literal or CUT not in text:
            return self.encode(text, add_special_tokens=False)
        pieces = self._require_encoder().encode_batch_fast(text.split(CUT), add_special_tokens=False)
        return [token for piece in pieces for token in piece.ids]

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        """The inverse of `encode`. Bytes that are not UTF-8 become U+FFFD, and ids beyond the vocabulary nothing."""
        ids = checks.token_ids("token_ids", ids, limits.MAX_PROMPT_CHARS)
        skipped = self.pieces.special_ids if checks.flag("skip_special_tokens", skip_special_tokens) else ()
        text = b"".join([self.pieces[token] for token in ids if token not in skipped]).decode(errors="replace")
        return text.removeprefix(" ") if self.pieces.adds_first_space else text

    def token_text(self, token_id: int) -> str:
        """One token as it reads inside a text, with its leading space. Part of a character is U+FFFD."""
        return self.pieces[token_id].decode(errors="replace")

    @functools.cached_property
    def _markup(self) -> Markup:
        return Markup(self.pieces)

    def _with_images(self, text: str, chat: Chat) -> str:
        if not self._images or not (images := images_of(chat)):
            return text
        first, *rest = text.split(self._images.token)
        if len(rest) != len(images):
            raise InvalidRequest(
                f"the chat has {len(images)} images, and {len(rest)} places for them once it is rendered; "
                f"its text must not hold {self._images.token}"
            )
        return first + "".join(self._images.prompt(image) + after for image, after in zip(images, rest, strict=True))

    def _require_encoder(self) -> tokenizers.Tokenizer:
        if self._encoder is None:
            raise InvalidRequest("this model was loaded without a tokenizer; send token ids instead of text")
        return self._encoder
