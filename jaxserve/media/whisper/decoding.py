"""One window, from its spectrogram to its tokens, as one program."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxserve.models.layers import Pass
from jaxserve.models.whisper import Whisper

DETECT = -1  # in place of the language's token


@dataclass(frozen=True)
class Vocabulary:
    """The tokens that have a meaning. Those after `untimed` are timestamps, 20 ms apart."""

    start: int
    end: int
    earlier: int  # opens a prompt
    untimed: int
    languages: dict[str, int]  # empty for an English-only model
    tasks: dict[str, int]
    never: tuple[int, ...]
    never_first: tuple[int, ...]
    latest_first: int  # how many steps late the first timestamp may be

    @property
    def zero(self) -> int:
        return self.untimed + 1


class Order(NamedTuple):
    tokens: Any  # int32 [written], beginning with the prompt
    start: Any  # where in it the start token is
    given: Any  # its length
    limit: Any  # the most tokens in all
    timed: Any
    temperature: Any


class Written(NamedTuple):
    tokens: Any
    length: Any
    logprob: Any  # the sum over the new tokens
    silence: Any  # the probability that nobody speaks


def transcribe(words: Vocabulary, model: Whisper, run: Pass, frames: Array, order: Order) -> Written:
    heard, ids = model.listen(run, frames), np.arange(model.config.vocab_size)

    def feed(position: Array, tokens: Array, cache: Array) -> tuple[Array, Array]:
        return model.step(run, tokens[position], position, cache, heard)

    def feed_all(first: Any, stop: Array, tokens: Array, cache: Array) -> Array:
        return lax.fori_loop(first, stop, lambda position, cache: feed(position, tokens, cache)[1], cache)

    tokens, cache = order.tokens, feed_all(0, order.start, order.tokens, model.new_cache(run, len(order.tokens)))
    hidden, cache = feed(order.start, tokens, cache)
    logits = model.logits(run, hidden)
    likeliest = jnp.argmax(jnp.where(np.isin(ids, [*words.languages.values()]), logits, -jnp.inf))
    tokens, silence = jnp.where(tokens == DETECT, likeliest, tokens), jax.nn.softmax(logits)[words.untimed - 1]
    cache = feed_all(order.start + 1, order.given - 1, tokens, cache)

    def unfinished(carry: tuple[Written, Array]) -> Array:
        so_far = carry[0]
        return (so_far.length < order.limit) & (so_far.tokens[so_far.length - 1] != words.end)

    def write(carry: tuple[Written, Array]) -> tuple[Written, Array]:
        (tokens, length, logprob, _), cache = carry
        hidden, cache = feed(length - 1, tokens, cache)
        banned = np.isin(ids, words.never) | (np.isin(ids, words.never_first) & (length == order.given))
        logits = jnp.where(banned, -jnp.inf, model.logits(run, hidden))
        logits = lax.cond(order.timed, lambda: _timed(words, logits, tokens, order.given, length), lambda: logits)

        def draw() -> Array:
            return jax.random.categorical(jax.random.key(length, impl="threefry2x32"), logits / order.temperature)

        token = lax.cond(order.temperature > 0, draw, lambda: jnp.argmax(logits))
        logprob += logits[token] - jax.nn.logsumexp(logits)
        return Written(tokens.at[length].set(token), length + 1, logprob, silence), cache

    return lax.while_loop(unfinished, write, (Written(tokens, order.given, jnp.float32(0), silence), cache))[0]


def _timed(words: Vocabulary, logits: Array, tokens: Array, given: Array, length: Array) -> Array:
    """Timestamps open and close each segment, and never go back."""
    ids, places, count = jnp.arange(len(logits)), jnp.arange(len(tokens)), length - given
    is_time = ids >= words.zero
    after_time = (count > 0) & (tokens[length - 1] >= words.zero)
    closed = after_time & (count > 1) & (tokens[length - 2] < words.zero)
    latest = jnp.max(jnp.where((places >= given) & (places < length), tokens, 0))
    banned = (ids == words.untimed) | (is_time & (ids < latest + ~closed))
    banned |= jnp.where(closed, ids < words.end, after_time & is_time)
    banned |= (count == 0) & (~is_time | (ids > words.zero + words.latest_first))
    logits = jnp.where(banned, -jnp.inf, logits)
    due = jax.nn.logsumexp(logits[words.zero :]) > logits[: words.zero].max()
    return jnp.where(due & ~is_time, -jnp.inf, logits)
