"""Runs an EAGLE-3 head on one device. One call reads what is new in some sequences, and draws their whole drafts."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.stages import Compiled

from jaxserve.models.eagle import EagleHead
from jaxserve.models.layers import Linear, Pass
from jaxserve.runner import rows as sampling
from jaxserve.runner.forward import paged_attention
from jaxserve.runner.restart import RestartCache
from jaxserve.runner.rows import COLUMN, FIRST_FLOAT, Rows
from jaxserve.runner.shapes import Shapes
from jaxserve.runner.state import cache_shape
from jaxserve.runner.versions import compiler_options, default_settings
from pallas_kernels import Kernels, RaggedBatch
from pallas_kernels.sampling.noise import gumbel, noise_keys
from pallas_kernels.tiles import map_row_tiles
from sharding import Layout

LARGEST_TAP = 1e9  # a page that the model did not compute holds anything, and NaN would spoil every later position


class Drafting(nnx.Module):
    """A head, with the way into it from the model's token ids, and the way back."""

    def __init__(self, head: EagleHead, embedding: Linear, target_ids: np.ndarray) -> None:
        self.head, self.embedding, self.target_ids = head, embedding, nnx.Variable(target_ids)

    def __call__(self, run: Pass, hidden: Array, ids: Array, *where: Any) -> tuple[Array, Array, Any]:
        table = self.embedding.weight.get_value()
        return self.head(run, hidden, run.ops_for(table).take_rows(table, ids, features=hidden.shape[1]), *where)


class Reading(NamedTuple):
    """One sequence's part of a call."""

    start: int  # the position of its first hidden state
    token_ids: Sequence[int]  # the token after each
    pages: Sequence[int]  # all of its own in the head's pool, with room for the draft
    row: np.ndarray  # the request's settings and seed, as the sampler takes them
    length: int  # of the draft that follows; 0 only reads


class Call(NamedTuple):
    """Views of the one int32 array that carries a call to the device."""

    token_ids: Any  # [tokens]
    owners: Any  # [tokens]: the sequence of each
    query_starts: Any  # [sequences + 1]
    kv_lengths: Any  # [sequences], once the tokens are read
    lengths: Any  # [sequences], of the drafts
    rows: Any  # [sequences, columns]
    page_table: Any  # [sequences, pages]


@dataclass(frozen=True)
class HeadPrograms:
    """A program for each of the model's token buckets, in which its hidden states arrive."""

    assemble: Callable[[Sequence[Any]], Drafting]
    weights: list[Any]
    layout: Layout
    kernels: Kernels
    dtype: np.dtype
    shapes: Shapes
    tapped: int  # features of a token's hidden states

    def call_shapes(self, tokens: int) -> list[tuple[int, ...]]:
        count, pages = self.shapes.sequences(tokens), self.shapes.max_pages
        return [(tokens,), (tokens,), (count + 1,), (count,), (count,), (count, len(COLUMN)), (count, pages)]

    def no_call(self, tokens: int) -> np.ndarray:
        return np.zeros(sum(map(np.prod, self.call_shapes(tokens))), np.int32)

    def unpack(self, packed: Any, tokens: int) -> Call:
        shapes = self.call_shapes(tokens)
        edges = itertools.pairwise(itertools.accumulate(map(np.prod, shapes), initial=0))
        return Call(*(packed[start:stop].reshape(shape) for (start, stop), shape in zip(edges, shapes, strict=True)))

    def compile(self, buckets: list[int]) -> dict[int, Compiled]:
        """Bucket 0 allocates the cache."""
        shapes, here, spec = self.shapes, self.layout.sharding(), self.assemble(self.weights).head.spec
        shape = cache_shape(spec, shapes.num_pages, shapes.page_size, self.kernels)
        options = compiler_options(self.layout.mesh.devices.flat[0].platform) | dict(self.kernels.compiler_options)

        def lower(tokens: int) -> Any:
            if not tokens:
                return jax.jit(partial(self.kernels.allocate, shape, self.dtype), out_shardings=here).lower()
            cache = jax.ShapeDtypeStruct(shape, self.dtype, sharding=here)
            taps = jax.ShapeDtypeStruct((tokens, self.tapped), np.float32, sharding=here)
            return jax.jit(self.draft, donate_argnums=0).lower(cache, self.weights, taps, self.no_call(tokens))

        return {tokens: lower(tokens).compile(options) for tokens in buckets}

    def draft(self, cache: Array, weights: list[Any], taps: Array, packed: Array) -> tuple[Array, Array]:
        """Returns the cache, and int32 `[sequences, max_draft]` of the model's token ids. -1 ends a draft."""
        model, call, page_size = self.assemble(weights), self.unpack(packed, len(taps)), self.shapes.page_size
        rows = Rows(*call.rows.T[:FIRST_FLOAT], *lax.bitcast_convert_type(call.rows.T[FIRST_FLOAT:], jnp.float32))
        seeds = lax.bitcast_convert_type(jnp.stack([rows.seed_low, rows.seed_high], axis=1), jnp.uint32)
        reading = Pass(self.kernels, call.query_starts[-1], self.layout)
        drawing, each = replace(reading, rows=jnp.sum(call.kv_lengths > 0)), jnp.arange(len(seeds))

        def forward(run: Pass, cache: Array, hidden: Array, ids: Array, owners: Array, ragged: RaggedBatch) -> Any:
            row, lengths = jnp.arange(len(ids)), ragged.kv_lengths[owners]
            real = (row < run.rows) & (lengths > 0)
            positions = jnp.where(real, lengths - ragged.query_starts[owners + 1] + row, 0)
            places = ragged.page_table[owners, positions // page_size] * page_size + positions % page_size
            attend = paged_attention(run, ragged, jnp.where(real, places, -1))(model.head.spec, cache)
            return model(run, hidden, ids, positions, cache, attend)

        def draw(step: Array | int, output: Array) -> Array:
            keys = noise_keys(seeds, rows.sample_index, call.kv_lengths + 1 + step - rows.prompt_length)
            tokens = _sample(drawing, model.head.logits(drawing, output), model.target_ids.get_value(), rows, keys)
            return jnp.where(step < call.lengths, tokens, -1)

        def go_on(carry: Any) -> Any:
            step, cache, hidden, drafts = carry
            last = drafts[:, step - 1]
            lengths = jnp.where((last >= 0) & (step < call.lengths), call.kv_lengths + step, 0)
            ragged = RaggedBatch(jnp.minimum(jnp.arange(len(each) + 1), drawing.rows), lengths, call.page_table)
            output, hidden, cache = forward(drawing, cache, hidden, jnp.maximum(last, 0), each, ragged)
            return step + 1, cache, hidden, drafts.at[:, step].set(jnp.where(lengths > 0, draw(step, output), -1))

        taps = jnp.where(jnp.abs(taps) < LARGEST_TAP, taps, 0).astype(self.kernels.activation_dtype(self.dtype))
        ragged = RaggedBatch(call.query_starts, call.kv_lengths, call.page_table)
        hidden = model.head.combine(reading, taps)
        output, hidden, cache = forward(reading, cache, hidden, call.token_ids, call.owners, ragged)
        last = jnp.maximum(call.query_starts[1:] - 1, 0)
        drafts = jnp.full((len(each), self.shapes.max_draft), -1, jnp.int32).at[:, 0].set(draw(0, output[last]))
        first = (jnp.int32(1), cache, hidden[last], drafts)
        _, cache, _, drafts = lax.while_loop(lambda carry: carry[0] < call.lengths.max(), go_on, first)
        return cache, drafts


def _sample(run: Pass, logits: Array, target_ids: Any, rows: Rows, keys: Array) -> Array:
    """What the model's sampler would draw if these were its only tokens: each has the noise of its id there."""
    likeliest, floors = run.kernels.sample(logits, run.rows, rows.temperature, rows.top_k, rows.top_p, rows.min_p, keys)

    def one_row(logits: Array, token: Array, floor: Array, temperature: Array, key: Array) -> Array:
        def noisy() -> Array:
            ids = target_ids.astype(jnp.uint32)  # an id enters the hash as an addition to the key's first word
            noise = gumbel(key + jnp.stack([ids, jnp.zeros_like(ids)], axis=1), 1).T
            return jnp.where(logits >= floor, logits / temperature + noise, -jnp.inf).argmax(axis=1)

        return lax.cond((temperature[0] > 0) & (token[0] >= 0), noisy, lambda: token)

    tokens = map_row_tiles(one_row, (logits, likeliest, floors, rows.temperature, keys), run.rows, 1)
    return jnp.where(tokens >= 0, target_ids[jnp.maximum(tokens, 0)], -1)


class HeadRunner:
    """Holds a head's weights and KV cache. One thread at a time may call it."""

    def __init__(self, programs: HeadPrograms, restart_cache: RestartCache) -> None:
        self.shapes, self._programs, self._kept = programs.shapes, programs, restart_cache
        self._here, self._compiled = programs.layout.sharding(), dict[int, Compiled]()
        self._cache = self._load([0])[0]()

    def prepare(self, buckets: Sequence[int]) -> None:
        """Compiles those that are new, and runs each once."""
        for tokens in self._load([tokens for tokens in buckets if tokens not in self._compiled]):
            self.launch(jax.device_put(np.zeros((tokens, self._programs.tapped), np.float32), self._here), [])
        self._cache.block_until_ready()

    def launch(self, taps: Array, readings: Sequence[Reading]) -> Array:
        """`taps` has a row for each of their tokens. The result has a row for each reading."""
        packed = self._programs.no_call(len(taps))
        call, end = self._programs.unpack(packed, len(taps)), 0
        call.rows[:] = sampling.encode(Rows())
        for index, (start, token_ids, pages, row, length) in enumerate(readings):
            own = slice(end, end := end + len(token_ids))
            call.token_ids[own], call.owners[own], call.query_starts[index + 1 :] = token_ids, index, end
            call.kv_lengths[index], call.lengths[index], call.rows[index] = start + len(token_ids), length, row
            call.page_table[index, : len(pages)] = pages
        if taps.sharding.device_set != self._here.device_set:
            taps = jax.device_put(taps.addressable_data(0), self._here)
        self._cache, drafts = self._compiled[len(taps)](self._cache, self._programs.weights, taps, packed)
        return drafts

    def close(self) -> None:
        for array in jax.tree.leaves((self._cache, self._programs.weights)):
            array.delete()
        self._compiled.clear()

    @default_settings()
    def _load(self, buckets: list[int]) -> dict[int, Compiled]:
        loaded = self._kept.programs(self._programs, buckets, self._programs.compile, self._programs.layout.mesh)
        self._compiled |= loaded
        return loaded
