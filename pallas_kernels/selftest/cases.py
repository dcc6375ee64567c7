"""A call of every op, on seeded inputs that any back end can be given."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels import Kernels, RaggedBatch
from pallas_kernels.low_rank.reference import Bank, group_tokens
from pallas_kernels.quantized.form import BITS, Quantized, Scheme


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """A model's shape, and the steps to try on it."""

    dtype: np.dtype  # of the weights
    cache_dtype: str = ""  # if it is another
    page_size: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    experts: int = 0
    top_k: int = 1
    expert_mlp: int = 0
    activation: str = "silu"
    window: int = 0  # attention is tried with it and without
    soft_cap: float = 0.0
    sinks: bool = False
    biases: bool = False
    head_norms: bool = False
    latent: int = 0  # for latent attention: the part of `head_dim` that does not turn. There is then one KV head.
    latent_head_dim: int = 0  # what each head makes of it
    groups: int = 0  # for routing by group
    top_groups: int = 0
    adapter_rank: int = 0  # for low-rank terms
    schemes: tuple[Scheme, ...] = ()  # the matmul and the experts are also tried with weights in each of these
    rows: tuple[int, ...]  # a case of each op for each of these
    batches: tuple[tuple[tuple[int, int], ...], ...]  # for attention: each sequence's new tokens and its length
    footprint: int = 0  # weights and cache are stacked up to this many bytes, to outgrow the device's caches


class Call(NamedTuple):
    """`function(layer, state, *arguments)` returns its results and the state, which it may change in place."""

    function: Callable[..., tuple[Any, Any]]
    arguments: tuple[Any, ...]
    layers: int = 1
    state: Any = ()


class Case(NamedTuple):
    op: str
    shape: str
    operations: float  # in products, counting a multiply-add as two
    bytes: float  # the fewest that it can move
    prepare: Callable[[Kernels], Call]
    slack: float = 0.0  # a further error that it may have, where a back end may round the activations


def all_cases(sizes: Sizes, activations: np.dtype) -> Iterator[Case]:
    rotary = (_per_head, _rotary_of_latents) if sizes.latent else (_rotary,)
    for make in (
        _matmul,
        _norm,
        *rotary,
        *[_route, _experts] * bool(sizes.experts),
        *[_low_rank] * bool(sizes.adapter_rank),
        _sample,
    ):
        yield from (make(sizes, activations, rows) for rows in sizes.rows)
    for scheme, product in itertools.product(sizes.schemes, (_matmul, *[_experts] * bool(sizes.experts))):
        yield from (product(sizes, activations, rows, scheme) for rows in sizes.rows)
    yield from (_attention(sizes, activations, batch) for batch in sizes.batches)


def _normal(shape: tuple[int, ...], dtype: Any, seed: int, scale: float = 1.0) -> np.ndarray:
    """A long array repeats a prime number of values, which is quick and keeps its rows distinct."""
    values = np.random.default_rng(seed).standard_normal(min(int(np.prod(shape)), 1_000_003), np.float32)
    return np.resize((values * scale).astype(dtype), shape)


def _packed(
    kernels: Kernels, sizes: Sizes, scheme: Scheme | None, shape: tuple[int, int], seed: int, gated: bool
) -> Any:
    if not scheme:
        return kernels.pack(_normal(shape, sizes.dtype, seed, shape[1] ** -0.5), gated=gated)
    spread, per_group = 2 ** (BITS[scheme.codes] - 1) / 6, (shape[0], scheme.groups(shape[1]))  # six sigmas fit
    codes, zeros = _normal(shape, scheme.code_dtype, seed, spread), _normal(per_group, np.int8, seed + 1, spread)
    scales = _normal(per_group, scheme.scales, seed + 2, shape[1] ** -0.5 / spread)
    return kernels.quantized.pack(Quantized(codes, scales, zeros if scheme.zeros else None, scheme), gated=gated)


def _inputs(shape: tuple[int, int], dtype: np.dtype, seed: int, scheme: Scheme | None) -> np.ndarray:
    """For quantized weights they are -1, 0 or 1, which rounding to 8 bits keeps."""
    return (
        np.rint(_normal(shape, np.float32, seed)).clip(-1, 1).astype(dtype) if scheme else _normal(shape, dtype, seed)
    )


def _bytes(sizes: Sizes, scheme: Scheme | None, outputs: int, inputs: int) -> int:
    return outputs * (scheme.row_bytes(inputs) if scheme else inputs * sizes.dtype.itemsize)


def _stack(one: Any, layers: int) -> Any:
    """The last layer is the one that is checked. The others are its negative, or if quantized are in another order."""
    if isinstance(one, Quantized):
        return jax.tree.map(lambda part: jnp.stack([jnp.roll(part, 1, axis=0)] * (layers - 1) + [part]), one)
    return jnp.stack([-jnp.asarray(one)] * (layers - 1) + [one])


def _layers(sizes: Sizes, size: float) -> int:
    return min(max(int(sizes.footprint / size), 2), 16)


def _matmul(sizes: Sizes, dtype: np.dtype, rows: int, scheme: Scheme | None = None) -> Case:
    entries = 2 * sizes.mlp * sizes.hidden
    size = _bytes(sizes, scheme, 2 * sizes.mlp, sizes.hidden)

    def prepare(kernels: Kernels) -> Call:
        def function(layer: Array, state: Any, x: Array, weights: Any) -> Any:
            settings = {"features": sizes.mlp, "gated": True, "activation": sizes.activation}
            return (kernels.quantized if scheme else kernels).matmul(x, weights, layer, rows, **settings), state

        weight = _packed(kernels, sizes, scheme, (2 * sizes.mlp, sizes.hidden), 0, True)
        layers = _layers(sizes, size)
        return Call(function, (_inputs((rows, sizes.hidden), dtype, 1, scheme), _stack(weight, layers)), layers)

    shape = f"{rows} x {sizes.hidden} -> {sizes.mlp}, gated" + (f", {scheme.codes}" if scheme else "")
    return Case("matmul", shape, 2 * rows * entries, size, prepare, 0.01 if scheme else 0.0)


def _per_head(sizes: Sizes, dtype: np.dtype, rows: int) -> Case:
    heads, features, inputs = shape = sizes.heads, sizes.latent_head_dim, sizes.latent
    size = heads * features * inputs * sizes.dtype.itemsize

    def prepare(kernels: Kernels) -> Call:
        def function(layer: Array, state: Any, x: Array, weights: Array) -> Any:
            return kernels.matmul_per_head(x, weights, layer, rows, features=features), state

        weights = np.stack([kernels.pack(weight) for weight in _normal(shape, sizes.dtype, 0, inputs**-0.5)])
        layers = _layers(sizes, size)
        return Call(function, (_normal((rows, heads, inputs), dtype, 1), _stack(weights, layers)), layers)

    operations = 2 * rows * heads * features * inputs
    return Case("matmul", f"{rows} x {inputs} -> {features}, for each of {heads} heads", operations, size, prepare)


def _norm(sizes: Sizes, dtype: np.dtype, rows: int) -> Case:
    def prepare(kernels: Kernels) -> Call:
        x, residual = (_normal((rows, sizes.hidden), dtype, seed) for seed in (0, 1))
        weights = _normal((2, sizes.hidden), np.float32, 2)
        return Call(lambda at, state, *a: (kernels.rms_norm(*a, at, rows, eps=1e-5), state), (x, residual, weights), 2)

    return Case("norm", f"{rows} x {sizes.hidden}", 0, 4 * rows * sizes.hidden * dtype.itemsize, prepare)


def _empty_cache(sizes: Sizes, layers: int, pages: int) -> Array:
    planes = 1 if sizes.latent else 2
    shape = (layers, pages, sizes.kv_heads, planes, sizes.page_size, sizes.head_dim)
    return jnp.full(shape, jnp.nan, sizes.cache_dtype or sizes.dtype)


def _rotary(sizes: Sizes, dtype: np.dtype, rows: int) -> Case:
    """Its writes to the cache are checked by attention, which reads them."""
    width = (sizes.heads + 2 * sizes.kv_heads) * sizes.head_dim

    def prepare(kernels: Kernels) -> Call:
        def function(layer: Array, cache: Array, qkv: Array, rotation: Array, places: Array, norms: Any) -> Any:
            return kernels.rotate_and_store(qkv, rotation, cache, layer, places, rows, head_norms=norms)

        qkv, rotation = _normal((rows, width), dtype, 0), _normal((rows, sizes.head_dim), np.float32, 1)
        norms = _normal((2, 2, sizes.head_dim), np.float32, 2) if sizes.head_norms else None
        cache = _empty_cache(sizes, 2, -(-rows // sizes.page_size))
        return Call(function, (qkv, rotation, np.arange(rows, dtype=np.int32), norms), 2, cache)

    return Case("rotary", f"{rows} x {width}", 0, 2 * rows * width * dtype.itemsize, prepare)


def _rotary_of_latents(sizes: Sizes, dtype: np.dtype, rows: int) -> Case:
    rotary = sizes.head_dim - sizes.latent

    def prepare(kernels: Kernels) -> Call:
        def function(layer: Array, cache: Array, norms: Array, places: Array, *arrays: Array) -> Any:
            return kernels.rotate_and_store_latent(*arrays, cache, layer, places, rows, norms=norms)

        heads, latents = _normal((rows, sizes.heads + 1, rotary), dtype, 0), _normal((rows, sizes.latent), dtype, 1)
        rotation, norms = _normal((rows, rotary), np.float32, 2), _normal((2, sizes.latent), np.float32, 3)
        cache = _empty_cache(sizes, 2, -(-rows // sizes.page_size))
        return Call(function, (norms, np.arange(rows, dtype=np.int32), heads, latents, rotation), 2, cache)

    width = sizes.heads * rotary + sizes.head_dim
    return Case("rotary", f"{rows} x {width}, with a latent", 0, 2 * rows * width * dtype.itemsize, prepare)


def _route(sizes: Sizes, dtype: np.dtype, rows: int) -> Case:
    def prepare(kernels: Kernels) -> Call:
        logits = _normal((rows, sizes.experts), np.float32, 0)
        if not sizes.groups:
            return Call(lambda _, state, x: (kernels.route(x, rows, top_k=sizes.top_k), state), (logits,))
        groups = {"groups": sizes.groups, "top_groups": sizes.top_groups}
        route = functools.partial(kernels.route_by_group, top_k=sizes.top_k, scale=2.5, **groups)
        biases = _normal((2, sizes.experts), np.float32, 1, 0.2)
        return Call(lambda layer, state, *arrays: (route(*arrays, layer, rows), state), (logits, biases), 2)

    shape = f"{rows} x top {sizes.top_k} of {sizes.experts}" + f", in {sizes.groups} groups" * bool(sizes.groups)
    return Case("route", shape, 0, 4 * rows * sizes.experts, prepare)


def _experts(sizes: Sizes, dtype: np.dtype, rows: int, scheme: Scheme | None = None) -> Case:
    hidden, inner, count = sizes.hidden, sizes.expert_mlp, sizes.experts
    choices = np.argsort(_normal((rows, count), np.float32, 0))[:, : sizes.top_k].astype(np.int32)
    each = _bytes(sizes, scheme, 2 * inner, hidden) + _bytes(sizes, scheme, hidden, inner)

    def prepare(kernels: Kernels) -> Call:
        def function(layer: Array, state: Any, biases: Any, *arrays: Array) -> Any:
            quantized = functools.partial(kernels.quantized.apply_experts, intermediate=inner)
            apply = quantized if scheme else kernels.apply_experts
            return apply(*arrays, layer, rows, biases=biases, activation=sizes.activation), state

        def stack(outputs: int, inputs: int, gated: bool) -> Any:
            few = [_packed(kernels, sizes, scheme, (outputs, inputs), seed, gated) for seed in range(3)]
            return _stack(jax.tree.map(lambda *parts: jnp.stack(parts)[np.arange(count) % 3], *few), layers)

        layers = min(_layers(sizes, each * len(np.unique(choices))), _layers(sizes, each * count / 8))
        biases = tuple(_stack(_normal((count, size), np.float32, 3), layers) for size in (2 * inner, hidden))
        tokens = _inputs((rows, hidden), dtype, 4, scheme), choices, _normal(choices.shape, np.float32, 5)
        weights = stack(2 * inner, hidden, True), stack(hidden, inner, False)
        return Call(function, (biases if sizes.biases else None, *tokens, *weights), layers)

    shape = f"{rows} x {hidden} -> {inner}, top {sizes.top_k} of {count}" + (f", {scheme.codes}" if scheme else "")
    slack = 0.0 if not scheme else 0.08 if scheme.codes == "fp8" else 0.03  # for the second product's activations
    return Case("experts", shape, 6 * choices.size * hidden * inner, each * len(np.unique(choices)), prepare, slack)


def _low_rank(sizes: Sizes, dtype: np.dtype, rows: int) -> Case:
    adapters, rank, hidden, inner = 8, sizes.adapter_rank, sizes.hidden, sizes.mlp
    entries = 2 * rank * (hidden + inner)

    def prepare(kernels: Kernels) -> Call:
        def function(layer: Array, state: Any, y: Array, x: Array, bank: Bank, choices: Array) -> Any:
            settings = {"widths": (inner, inner), "activation": sizes.activation}
            groups = group_tokens(choices, rows, adapters)
            return kernels.add_low_rank(y, x, bank, layer, groups, rows, **settings), state

        down = _normal((2, adapters, 2, rank, hidden), sizes.dtype, 0, hidden**-0.5)
        up = _normal((2, adapters, rank, 2 * inner), sizes.dtype, 1, rank**-0.5)
        bank = Bank(*map(jnp.asarray, (down, up, np.full((2, adapters, 2), rank, np.int32))))
        tokens = _normal((rows, 2 * inner), np.float32, 2), _normal((rows, hidden), dtype, 3)
        return Call(function, (*tokens, bank, np.arange(rows, dtype=np.int32) % (adapters + 1)), 2)

    size = min(rows, adapters) * entries * sizes.dtype.itemsize + rows * inner * (8 + dtype.itemsize)
    return Case("lora", f"{rows} x {hidden} -> rank {rank} -> {inner}, gated", 2 * rows * entries, size, prepare)


def _sample(sizes: Sizes, dtype: np.dtype, rows: int) -> Case:
    rows = min(rows, 64)

    def prepare(kernels: Kernels) -> Call:
        def function(_: Array, state: Any, logits: Array, *settings: Array) -> Any:
            return (kernels.sample(logits, rows, *settings)[0], kernels.logsumexp(logits, rows)), state

        choices = (([0, 1, 0.7], "f4"), ([0, 20], "i4"), ([1, 1, 1, 1, 0.9], "f4"), ([0], "f4"))
        settings = [np.resize(np.array(values, kind), rows) for values, kind in choices]
        keys = np.arange(2 * rows, dtype=np.uint32).reshape(rows, 2)
        return Call(function, (_normal((rows, sizes.vocabulary), np.float32, 0, 4), *settings, keys))

    return Case("sampling", f"{rows} x {sizes.vocabulary}", 0, 4 * rows * sizes.vocabulary, prepare)


def _attention(sizes: Sizes, dtype: np.dtype, sequences: tuple[tuple[int, int], ...]) -> Case:
    counts, lengths = np.array(sequences, np.int32).T
    tokens, page, dim = int(counts.sum()), sizes.page_size, sizes.head_dim
    held = np.arange(0, lengths.max(), page) < lengths[:, None]
    table = np.zeros(held.shape, np.int32)
    table[held] = np.random.default_rng(0).permutation(held.sum())
    batch = RaggedBatch(*map(jnp.asarray, (np.cumsum([0, *counts], dtype=np.int32), lengths, table)))
    places = np.concatenate(
        [(row[:, None] * page + np.arange(page)).ravel()[:n] for row, n in zip(table, lengths, strict=True)]
    )
    size = len(places) * (1 if sizes.latent else 2) * sizes.kv_heads * dim * sizes.dtype.itemsize
    rotary = dim - sizes.latent

    def prepare(kernels: Kernels) -> Call:
        @functools.partial(jax.jit, compiler_options=dict(kernels.compiler_options) or None)
        def fill(qkv: Array, rotation: Array, places: Array) -> Array:
            where = (rotation, _empty_cache(sizes, 1, int(held.sum())), 0, places, len(places))
            if not sizes.latent:
                return _stack(kernels.rotate_and_store(qkv, *where)[1][0], layers)
            heads, latents = qkv[:, : 2 * rotary].reshape(-1, 2, rotary), jnp.sign(qkv[:, -sizes.latent :])
            norms = _normal((1, sizes.latent), jnp.dtype(sizes.cache_dtype or sizes.dtype), 3)
            norms = norms.astype(np.float32)  # times a sign, they need no rounding
            return _stack(kernels.rotate_and_store_latent(heads, latents, *where, norms=norms)[1][0], layers)

        def function(layer: Array, state: Any, queries: Array, cache: Array, plan: Any, sinks: Any) -> Any:
            settings = {"scale": dim**-0.5, "soft_cap": sizes.soft_cap, "sinks": sinks, "latent_size": sizes.latent}
            windows = sorted({0, sizes.window})
            return [kernels.attention(queries, cache, layer, plan, window=w, **settings) for w in windows], state

        layers = _layers(sizes, size)
        quarter_turn = np.repeat(np.array([0, 1], "f4"), rotary // 2)  # which rounds nothing
        qkv = _normal((len(places), (1 + 2 * sizes.kv_heads) * dim), sizes.dtype, 0).astype(dtype)
        cache = fill(qkv, np.tile(quarter_turn, (len(places), 1)), places.astype(np.int32))
        planner = functools.partial(kernels.plan_attention, tokens=tokens, heads=sizes.heads, cache_shape=cache.shape)
        sinks = _stack(_normal((sizes.heads,), np.float32, 1, 3), layers) if sizes.sinks else None
        queries = _normal((tokens, sizes.heads, dim), dtype, 2, 2)
        return Call(function, (queries, cache, jax.jit(planner)(batch), sinks), layers)

    pairs = sum(count * length - count * (count - 1) // 2 for count, length in sequences)
    shape = f"{tokens} on {len(lengths)} x {lengths.max()} keys, {sizes.heads}/{sizes.kv_heads} heads of {dim}"
    shape += ", extras" * bool(sizes.window or sizes.soft_cap or sizes.sinks)
    return Case("attention", shape, 2 * pairs * sizes.heads * (dim + (sizes.latent or dim)), size, prepare)
