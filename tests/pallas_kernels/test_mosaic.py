"""The Mosaic GPU kernels' own edges: on a Hopper GPU if there is one, and otherwise under JAX's interpreter."""

import jax
import numpy as np
import pytest

from pallas_kernels import RaggedBatch
from pallas_kernels.attention.mosaic_plan import SPLIT_KEYS
from tests.pallas_kernels import mosaic_interpreter
from tests.pallas_kernels.arrays import BF16, F16, F32, assert_close, assert_same_bits
from tests.pallas_kernels.back_ends import running
from tests.pallas_kernels.paged import LAYER, PagedSequences

ON_GPU = jax.default_backend() == "gpu"
slow_without_gpu = [] if ON_GPU else [pytest.mark.slow]


@pytest.fixture(scope="module")
def hopper():
    return mosaic_interpreter.load()


@pytest.fixture
def runnable():
    with running("mosaic"):
        yield


def assert_matches_float64(sequences, chunks, tokens, window=0, slots=None):
    outs = sequences.attend(chunks, tokens, window, slots)
    for (sequence, start, end), out in zip(chunks, outs, strict=True):
        if sequence is not None and start < end:
            assert_close(out, sequences.expected(sequence, start, end, window), out.dtype, roundings=2)
    return outs


@pytest.fixture(scope="module")
def long_and_short(hopper):
    return PagedSequences(hopper, [SPLIT_KEYS + 140, 70], BF16, 3, 1, 64, page_size=64)


@pytest.mark.parametrize("window", [pytest.param(window, marks=slow_without_gpu) for window in (0, 100, 200)])
def test_prefill_and_split_decode_match_float64_and_each_other(runnable, long_and_short, window):
    end = SPLIT_KEYS + 140
    chunks = [(0, end - 30, end), (1, 30, 30), (None, 0, 2), (1, 0, 50), (0, end - 1, end)]
    prefill, *_, decode = assert_matches_float64(long_and_short, chunks, 96, window, slots=8)
    assert_same_bits(decode[0], prefill[-1])


def test_pages_before_the_window_are_not_needed(runnable, hopper):
    sequences = PagedSequences(hopper, [SPLIT_KEYS + 140, 70], BF16, 3, 1, 64, page_size=64)
    first = SPLIT_KEYS + 70
    sequences.cache = sequences.cache.at[LAYER, sequences.page_table[0, first // 64], :, :, : first % 64].set(np.nan)
    sequences.page_table[0, : first // 64] = 2**30
    assert_matches_float64(sequences, [(0, first + 59, first + 70), (0, first + 59, first + 60)], 96, 60, slots=8)


@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "head_dim", "page_size"),
    [
        pytest.param(*shape, marks=slow_without_gpu)
        for shape in [
            (BF16, 8, 2, 128, 128),
            (F16, 14, 2, 128, 16),
            (BF16, 2, 2, 128, 256),
            (F16, 16, 1, 64, 32),
            (BF16, 4, 2, 256, 128),
        ]
    ],
    ids=str,
)
def test_other_shapes_at_the_edges_of_pages_blocks_and_splits(
    runnable, hopper, dtype, heads, kv_heads, head_dim, page_size
):
    lengths = [1, 16, 17, 127, 128, 129, 257, SPLIT_KEYS, SPLIT_KEYS + 1, 2 * SPLIT_KEYS + 50]
    sequences = PagedSequences(hopper, lengths, dtype, heads, kv_heads, head_dim, page_size, spread=3)
    chunks = [(6, 0, 257), (9, lengths[9] - 70, lengths[9]), *((i, n - 1, n) for i, n in enumerate(lengths))]
    for window in (0, 300):
        short, long, *decoded = assert_matches_float64(sequences, chunks, 512, window, slots=16)
        assert_same_bits(decoded[6][0], short[-1])
        assert_same_bits(decoded[9][0], long[-1])


@pytest.mark.parametrize(
    ("tokens", "heads", "kv_heads", "head_dim"),
    [
        (8192, 32, 8, 128),
        pytest.param(16, 9, 3, 64, marks=pytest.mark.slow),
        pytest.param(512, 8, 4, 256, marks=pytest.mark.slow),
    ],
)
def test_lowers_for_cuda_at_production_shapes(hopper, tokens, heads, kv_heads, head_dim):
    def attend(queries, cache, batch, layer, window):
        plan = hopper.plan_attention(batch, tokens=tokens, heads=heads, cache_shape=cache.shape)
        return hopper.attention(queries, cache, layer, plan, scale=0.1, window=window)

    sequences, shaped = min(tokens, 512), jax.ShapeDtypeStruct
    batch = RaggedBatch(*(shaped(shape, np.int32) for shape in [(sequences + 1,), (sequences,), (sequences, 1024)]))
    arrays = shaped((tokens, heads, head_dim), BF16), shaped((32, 3500, kv_heads, 2, 128, head_dim), BF16)
    text = jax.jit(attend).trace(*arrays, batch, 0, 0).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @mosaic_gpu") == 2


@pytest.mark.parametrize(
    ("dtype", "heads", "page_size", "head_dim", "message"),
    [
        (F32, 4, 64, 64, "got float32"),
        (BF16, 4, 64, 96, "head size .* got 96"),
        (BF16, 4, 8, 64, "page size .* got 8"),
        (BF16, 5, 64, 64, "got 5 over 2"),
    ],
)
def test_unsupported_shapes_are_refused(hopper, dtype, heads, page_size, head_dim, message):
    queries, cache = np.zeros((1, heads, head_dim), dtype), np.zeros((1, 1, 2, 2, page_size, head_dim), dtype)
    with pytest.raises(ValueError, match=message):
        hopper.attention(queries, cache, 0, None, scale=1.0)


@pytest.mark.parametrize(
    ("experts", "top_k", "hidden", "intermediate", "tokens", "biased"),
    [(128, 8, 2048, 768, 8192, False), pytest.param(32, 4, 2880, 2880, 16, True, marks=pytest.mark.slow)],
)
def test_the_experts_lower_for_cuda_at_production_shapes(hopper, experts, top_k, hidden, intermediate, tokens, biased):
    def apply(biases, *arrays):
        return hopper.apply_experts(*arrays, biases=biases if biased else None, activation="clamped")

    shaped, shapes = (
        jax.ShapeDtypeStruct,
        [(24, experts, 2 * intermediate, hidden), (24, experts, hidden, intermediate)],
    )
    routing = shaped((tokens, top_k), np.int32), shaped((tokens, top_k), F32)
    biases, weights = tuple(shaped(s[:3], F32) for s in shapes), [shaped(s, BF16) for s in shapes]
    traced = jax.jit(apply).trace(biases, shaped((tokens, hidden), BF16), *routing, *weights, 0, 0)
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("custom_call @mosaic_gpu") == 2
