"""The triton back end on a real GPU, at production shapes: only there does the hardware's order of sums show."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.gpu.timing import normal
from pallas_kernels import RaggedBatch, load
from tests.pallas_kernels.arrays import BF16, F16, F32, assert_close, assert_same_bits, compiled, wide
from tests.pallas_kernels.paged import PagedSequences


@pytest.fixture(scope="module")
def triton():
    return load("triton")


@pytest.mark.parametrize(
    ("outputs", "inputs", "kind", "dtype"),
    [
        (6144, 4096, "plain", BF16),
        (4096, 4096, "plain", F16),
        (28672, 4096, "gated", BF16),
        (4096, 14336, "plain", BF16),
        (128256, 4096, "head", BF16),
        (151936, 896, "head", BF16),
        (4608, 3584, "bias", BF16),
        (5120, 960, "gated", BF16),
        (960, 576, "plain", F32),
    ],
)
def test_matmul_is_right_and_has_the_same_bits_at_every_row_count(triton, outputs, inputs, kind, dtype):
    gated, most = kind == "gated", 512 if kind == "head" else 8192
    x = np.asarray(normal((most, inputs), dtype))
    weights = normal((2, outputs, inputs), dtype, 1, inputs**-0.5)
    bias = normal((2, outputs), F32, 2) if kind == "bias" else None
    out_dtype = F32 if kind == "head" else dtype
    op = compiled(triton.matmul, features=outputs // (1 + gated), gated=gated, out_dtype=out_dtype)
    whole = np.asarray(op(x, weights, 1, most, bias=bias))

    some = np.arange(0, outputs // (1 + gated), 37)
    picked = np.stack([2 * some, 2 * some + 1]) if gated else some[None]  # gate and up rows alternate when packed
    products = wide(x[::61]) @ wide(weights[1, picked]).swapaxes(1, 2)
    expected = products[0] / (1 + np.exp(-products[0])) * products[1] if gated else products[0]
    assert_close(
        whole[::61, some],
        expected + (0 if bias is None else wide(bias)[1, some]),
        out_dtype,
        64 if out_dtype == F32 else 1,
    )
    for tokens in (16, 32, 64, 128, 256, 512, 1024, 2048):
        if tokens < most:
            rows = tokens - 3
            assert_same_bits(np.asarray(op(x[5 : 5 + tokens], weights, 1, rows, bias=bias))[:rows], whole[5 : 5 + rows])


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "page_size", "dtype", "window"),
    [
        (32, 8, 128, 128, BF16, 0),
        (32, 8, 128, 16, BF16, 0),
        (28, 4, 128, 256, F16, 700),
        (15, 5, 64, 128, BF16, 0),
        (4, 4, 256, 64, BF16, 1024),
        (8, 2, 96, 128, BF16, 0),
        (9, 3, 64, 128, F32, 0),
    ],
)
def test_attention_is_right_and_has_the_same_bits_in_prefill_and_decode(
    triton, heads, kv_heads, head_dim, page_size, dtype, window
):
    sequences = PagedSequences(triton, [2300, 700], dtype, heads, kv_heads, head_dim, page_size, spread=2.0)
    whole = sequences.attend([(0, 0, 2300), (1, 0, 700)], 4096, window, slots=512)
    for start, end in [(0, 2), (511, 514), (2298, 2300)]:
        assert_close(whole[0][start:end], sequences.expected(0, start, end, window), dtype, 2)
    decodes = [(0, position, position + 1) for position in (*range(0, 2300, 7), 127, 512, 1023, 1024, 2299)]
    for chunks, tokens in [
        ([(1, 699, 700), (0, 2299, 2300), (0, 1020, 1030)], 16),
        ([*decodes, (1, 333, 444)], 512),
        ([(0, 1001, 2222), *decodes], 4096),
    ]:
        results = sequences.attend(chunks, tokens, window, slots=min(tokens, 512))
        for (sequence, start, end), out in zip(chunks, results, strict=True):
            assert_same_bits(out, whole[sequence][start:end])


def test_a_pool_past_two_to_the_32_elements_is_written_in_place_and_read_at_its_end(triton):
    heads, kv_heads, dim, page, tokens = 32, 8, 128, triton.page_size, 1024
    qkv, rotation = normal((tokens, (heads + 2 * kv_heads) * dim)), normal((tokens, dim), F32, 1, 0.7)

    @functools.partial(jax.jit, donate_argnums=0)
    def attend(cache):
        first = cache.shape[1] - tokens // page
        queries, cache = triton.rotate_and_store(qkv, rotation, cache, 1, first * page + jnp.arange(tokens), tokens)
        batch = RaggedBatch(jnp.array([0, tokens]), jnp.array([tokens]), first + jnp.arange(tokens // page)[None])
        plan = triton.plan_attention(batch, tokens=tokens, heads=heads, cache_shape=cache.shape)
        return triton.attention(queries, cache, 1, plan, scale=dim**-0.5), cache

    small, large = (
        jax.jit(functools.partial(triton.allocate, (2, pages, kv_heads, 2, page, dim), BF16))()
        for pages in (tokens // page, 2**20 // page + 100)
    )
    assert large.size > 2**32
    assert attend.lower(large).compile().memory_analysis().temp_size_in_bytes < large.nbytes // 50
    assert_same_bits(attend(large)[0], attend(small)[0])


def test_decodes_that_overflow_the_scratch_buffer_keep_their_bits(triton):
    sequences = PagedSequences(triton, [9000], BF16, 8, 2, 128, triton.page_size)
    chunks = [(0, position, position + 1) for position in range(8488, 9000)]
    assert_same_bits(np.concatenate(sequences.attend(chunks, 512)), sequences.attend([(0, 8488, 9000)], 512)[0])


@pytest.mark.parametrize("vocabulary", [128256, 151936])
def test_sampling_agrees_with_the_reference_and_has_the_same_bits_at_every_row_count(triton, vocabulary):
    rng, rows = np.random.default_rng(0), 512
    arguments = (
        np.asarray(normal((rows, vocabulary), F32, 0, 4.0)),
        rng.choice([0, 0.5, 1], rows).astype(F32),
        rng.choice([0, 1, 50, 5000], rows).astype(np.int32),
        rng.choice([1, 0.5, 0.9], rows).astype(F32),
        rng.choice([0, 0.01], rows).astype(F32),
        rng.integers(0, 2**32, (rows, 2), np.uint32),
    )

    def draw(kernels, start, end):
        logits, *settings = (x[start:end] for x in arguments)
        sampled = compiled(kernels.sample)(logits, end - start, *settings)
        return [np.asarray(x) for x in (*sampled, compiled(kernels.logsumexp)(logits, end - start))]

    whole, expected = draw(triton, 0, rows), draw(load("reference"), 0, 64)
    np.testing.assert_array_equal(whole[0][:64], expected[0])
    np.testing.assert_allclose(whole[1][:64], expected[1], atol=0.01)  # rounding may move a top-p cut by one token
    np.testing.assert_allclose(whole[2][:64], expected[2], rtol=1e-6)
    for start, end in [(7, 8), (100, 116)]:
        for part, full in zip(draw(triton, start, end), whole, strict=True):
            assert_same_bits(part, full[start:end])
