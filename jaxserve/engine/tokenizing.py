"""The calls of a decoder's `Backend` that need no weights."""

import asyncio
from collections.abc import Sequence

from jaxserve.protocol import Chat, Encoded, EncodeRequest, InvalidRequest, ModelInfo, TokenizerInfo, checks, limits
from jaxserve.text import Tokenizer


class Tokenizing:
    _info: ModelInfo
    _tokenizer: Tokenizer

    async def info(self) -> ModelInfo:
        return self._info

    async def tokenizer_info(self) -> TokenizerInfo:
        return self._tokenizer.info()

    async def tokenize(self, prompt: str | Chat, *, add_special_tokens: bool = True) -> list[int]:
        if isinstance(prompt, Chat):
            return await asyncio.to_thread(self._tokenizer.encode_chat, prompt)
        return await asyncio.to_thread(self._tokenizer.encode, prompt, add_special_tokens=add_special_tokens)

    async def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        def decode() -> str:
            ids = checks.token_ids("token_ids", token_ids, limits.MAX_REPLY_ENTRIES)
            checks.within_vocabulary("token_ids", ids, self._info.vocab_size)
            return self._tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)

        return await asyncio.to_thread(decode)

    async def encode(self, request: EncodeRequest) -> Encoded:
        raise InvalidRequest(f"model {self._info.model!r} generates text, and cannot {request.task}; load an encoder")
