"""A back end whose tokens depend on the model, the prompt, the seed, the sample and the position, as an engine's do.

Run as a module it is the real `jaxserve` command, where MODEL is the seconds that a token takes. A prompt with POISON
kills that process.
"""

import asyncio
import os
import secrets
import sys
import threading
import zlib
from collections import Counter
from dataclasses import replace
from pathlib import Path

from jaxserve.protocol import AdapterInfo, ConfigError, Event, MessageDelta, NotFound, Stats, Timing, Unavailable
from tests.scripted import BOS, INFO, ScriptedBackend, logprobs_of, wait_until


def answer(prompt, seed, count, index=0, fingerprint="f00d"):
    """`prompt` is a text or ids. A greedy request has the seed None."""
    ids = [BOS, *prompt.encode()] if isinstance(prompt, str) else list(prompt)
    start = zlib.crc32(repr((ids, seed, index, fingerprint)).encode())
    return "".join(chr(97 + zlib.crc32(b"%d" % position, start) % 26) for position in range(count))


class Drawn(ScriptedBackend):
    def __init__(self, model="m", *, fingerprint="f00d", slots=64, delay=0.0, info=None, **settings):
        info = replace(INFO, model=model, fingerprint=fingerprint, max_num_seqs=slots, **info or {})
        super().__init__(info=info, delay=delay, **settings)

    async def _events(self, request, fingerprint=None):
        sampling, prompt = request.sampling, request.prompt_token_ids
        fingerprint = fingerprint or self.model_info.fingerprint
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


class Changing(Drawn):
    """A `LiveBackend`. A folder's file `weights` holds its fingerprint, to which an adapter adds `+` and its own.

    `adapters` maps the names of the first ones to their tenants. `update_weights` waits for `loaded`.
    """

    def __init__(self, *arguments, adapters=None, **settings):
        super().__init__(*arguments, **settings)
        self._adapters = {name: (name, tenant) for name, tenant in (adapters or {}).items()}
        self._running, self.loaded = Counter(), threading.Event()
        self.asleep = self.updating = False
        self.loaded.set()

    def adapters(self):
        base = self.model_info.fingerprint
        return tuple(AdapterInfo(name, f"{base}+{own}", 8, tenant) for name, (own, tenant) in self._adapters.items())

    def load_adapter(self, name, source, *, tenant="", replace=False):
        self._adapters = self._adapters | {name: (_read(source), tenant or self._adapters.get(name, ("", ""))[1])}
        return next(each for each in self.adapters() if each.name == name)

    def unload_adapter(self, name):
        self._adapters = {other: each for other, each in self._adapters.items() if other != name}
        wait_until(lambda: not self._running[name])

    def update_weights(self, weights):
        fingerprint, self.updating = _read(weights), True
        wait_until(lambda: self.loaded.is_set() and not self._running.total())
        self.model_info, self.updating = replace(self.model_info, fingerprint=fingerprint), False
        return fingerprint

    def sleep(self):
        self.asleep = True
        wait_until(lambda: not self._running.total())

    def wake(self):
        self.asleep = False
        if self.model_info.fingerprint == "unfit":
            self.model_info = replace(self.model_info, fingerprint="old")
            raise ConfigError("the old ones stay")

    async def _events(self, request):
        while self.updating:
            await asyncio.sleep(0.005)
        if self.asleep:
            raise Unavailable("the engine is asleep")
        own = {each.name: each.fingerprint for each in self.adapters() if each.tenant in ("", request.tenant)}
        if request.adapter and request.adapter not in own:
            raise NotFound(f"no adapter {request.adapter!r}")
        self._running[request.adapter] += 1
        try:
            async for event in super()._events(request, own.get(request.adapter)):
                yield event
        finally:
            self._running[request.adapter] -= 1


def _read(folder):
    if not (file := Path(folder, "weights")).exists():
        raise ConfigError(f"{folder} has no weights")
    return file.read_text()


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
