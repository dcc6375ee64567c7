"""A back end whose tokens depend on the model, the prompt, the seed, the sample and the position, as an engine's do.

Run as a module it is the real `jaxserve` command, where MODEL is the seconds that a token takes. A prompt with POISON
kills that process.
"""

import asyncio
import os
import secrets
import sys
import zlib
from dataclasses import replace

from jaxserve.protocol import Event, MessageDelta, Stats, Timing
from tests.scripted import BOS, INFO, ScriptedBackend, logprobs_of


def answer(prompt, seed, count, index=0, fingerprint="f00d"):
    """`prompt` is a text or ids. A greedy request has the seed None."""
    ids = [BOS, *prompt.encode()] if isinstance(prompt, str) else list(prompt)
    start = zlib.crc32(repr((ids, seed, index, fingerprint)).encode())
    return "".join(chr(97 + zlib.crc32(b"%d" % position, start) % 26) for position in range(count))


class Drawn(ScriptedBackend):
    def __init__(self, model="m", *, fingerprint="f00d", slots=64, delay=0.0, info=None, **settings):
        info = replace(INFO, model=model, fingerprint=fingerprint, max_num_seqs=slots, **info or {})
        super().__init__(info=info, delay=delay, **settings)

    async def _events(self, request):
        sampling, prompt, fingerprint = request.sampling, request.prompt_token_ids, self.model_info.fingerprint
        if b"POISON" in bytes(token for token in prompt if token < BOS):
            os._exit(9)
        seed, budget = secrets.randbits(53) if sampling.seed is None else sampling.seed, request.token_budget(4096)
        have = [len(ids) for ids in request.output_token_ids] or [0] * sampling.n
        lengths = [max(budget - 3 * index, 1) for index in range(sampling.n)]  # so that samples end apart
        texts = [answer(prompt, None if sampling.greedy else seed, n, i, fingerprint) for i, n in enumerate(lengths)]
        scored = sampling.prompt_logprobs is not None and not any(have)
        scores = (None, *(logprobs_of(token, 0) for token in prompt[1:])) if scored else None

        def event(index, start, end):
            text = texts[index][start:end]
            return Event(
                index=index,
                offset=start,
                token_ids=tuple(text.encode()),
                text=text,
                logprobs=None if sampling.logprobs is None else tuple(logprobs_of(ord(c), 1) for c in text),
                finish_reason="length" if end == lengths[index] else None,
                prompt_logprobs=scores,
                seed=seed,
                fingerprint=fingerprint,
                message=MessageDelta(content=text) if request.turn else None,
                timing=Timing(0, 0, self.delay * budget) if end == lengths[index] else None,
            )

        for index in range(sampling.n):
            if have[index] == lengths[index]:
                yield event(index, have[index], have[index])
        began = asyncio.get_running_loop().time()
        for position in range(min(have), budget):
            await self._step(request, position, began)
            for index in range(sampling.n):
                if have[index] <= position < lengths[index] and (request.stream or position == lengths[index] - 1):
                    yield event(index, position if request.stream else have[index], position + 1)
                    scores = None

    def stats(self):
        return Stats(running=self.active, generation_tokens=self.tokens)


class Shouting(Drawn):
    """Another vocabulary: it reads a prompt in capitals, and twice."""

    async def tokenize(self, prompt, *, add_special_tokens=True):
        ids = await super().tokenize(prompt, add_special_tokens=add_special_tokens)
        return [ord(chr(token).upper()) if token < 128 else token for token in ids] * 2


if __name__ == "__main__":
    from jaxserve.cli import local, main

    sys.modules["jax"] = None  # importing it now fails
    local.load = lambda config, _: Drawn(delay=float(config.model), slots=config.max_num_seqs or 64)
    main()
