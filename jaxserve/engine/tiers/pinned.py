"""Computes the config's named prefixes on every data shard, and keeps their pages on the device."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from jaxserve.engine.generation import Generation
from jaxserve.engine.startup import Parts
from jaxserve.engine.tiers.cache import Tiers
from jaxserve.engine.tiers.settings import Prefix
from jaxserve.protocol import ConfigError, InvalidRequest, Request, SamplingParams
from jaxserve.scheduler import Sequence
from jaxserve.text import Tokenizer

logger = logging.getLogger("jaxserve")


def pin(prefixes: list[Prefix], parts: Parts, tiers: Tiers | None) -> dict[str, int]:
    """While no loop drives `parts`. Returns the tokens pinned for each name, which are those of its whole pages."""
    if not prefixes:
        return {}
    size, schedulers = parts.info.page_size, parts.scheduler.schedulers
    copies = {prefix.name: [_sequence(prefix, parts) for _ in schedulers] for prefix in prefixes}
    names = {name: [s.page_name(i, size) for i in range(s.length // size)] for name, (s, *_) in copies.items()}
    pages, pool = len({page for each in names.values() for page in each}), schedulers[0].pool
    if pages + (context := pool.pages_for(parts.info.max_model_len)) > pool.num_pages:
        raise ConfigError(
            f"the pinned prefixes take {pages} pages and a request of max_model_len={parts.info.max_model_len} takes "
            f"{context}, but the KV cache has {pool.num_pages}; raise num_pages, or lower max_model_len"
        )
    for name, sequences in copies.items():
        if not names[name]:
            logger.warning("Prefix %r is shorter than a page of %d tokens, so nothing of it is pinned", name, size)
            continue
        _compute(name, sequences, parts, tiers)
        for scheduler in schedulers:
            scheduler.pool.pin(names[name])
            scheduler.cache_queries = scheduler.cache_hits = 0  # no request asked
        logger.info("Pinned %d tokens of prefix %r", len(names[name]) * size, name)
    return {name: len(each) * size for name, each in names.items()}


def _sequence(prefix: Prefix, parts: Parts) -> Sequence:
    """The prefix's whole pages and one token more, since a prompt's last token never comes from a cache."""
    info = parts.info
    try:
        ids = _tokens(prefix, parts.tokenizer)
        ids = [*ids[: len(ids) // info.page_size * info.page_size], 0]
        sampling = SamplingParams(max_tokens=1, temperature=0)
        request = Request(ids, sampling, cache_salt=prefix.cache_salt, tenant=prefix.tenant)
        request.check_fits(info.vocab_size, info.max_model_len)
    except InvalidRequest as error:
        raise ConfigError(f"pinned prefix {prefix.name!r}: {error}") from None
    return Generation(request, info, parts.tokenizer).samples[0].sequence


def _tokens(prefix: Prefix, tokenizer: Tokenizer) -> list[int]:
    """A template may render messages otherwise once a user's follows, so this is what two such chats share."""
    if isinstance(chat := prefix.prompt, str):
        return tokenizer.encode(chat)
    if chat.messages[-1].get("role") == "user":
        return tokenizer.encode_chat(chat)
    longer = (replace(chat, messages=[*chat.messages, {"role": "user", "content": text}]) for text in "a1")
    one, other = map(tokenizer.encode_chat, longer)
    return one[: next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), len(one))]


def _compute(name: str, sequences: list[Sequence], parts: Parts, tiers: Tiers | None) -> None:
    if tiers:
        with ThreadPoolExecutor(1) as thread:  # the caller's may be running an event loop
            thread.submit(asyncio.run, tiers.fetch(sequences[0])).result()
    for shard, sequence in enumerate(sequences):
        sequence.shard = shard
        parts.scheduler.schedulers[shard].add(sequence)
    while step := parts.scheduler.schedule(lambda _: 1):
        if tiers:
            tiers.transfer()
        results = parts.runner.launch(step.plan).result()
        if not all(result.finite for _, result in parts.scheduler.record(step, results)):
            raise ConfigError(f"the model gave NaN or infinity for pinned prefix {name!r}; try another dtype")
    for sequence in sequences:
        parts.scheduler.finish(sequence)
