"""The paths of the Triton kernels that the op suites' small shapes do not reach, and their refusals."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from pallas_kernels import RaggedBatch
from pallas_kernels.backends.triton import build
from pallas_kernels.triton_support.tile_sizes import MatmulTiles
from tests.pallas_kernels import triton_interpreter
from tests.pallas_kernels.arrays import BF16, F32, assert_close, assert_same_bits, normal, padded, wide
from tests.pallas_kernels.paged import PagedSequences

matmul = pytest.importorskip("pallas_kernels.matmul.triton")


@pytest.fixture(scope="module")
def target():
    return triton_interpreter.target()


@pytest.mark.parametrize("kind", ["bias", "gated"])
def test_every_kind_of_tile_and_xla_give_the_product(target, kind):
    rng, gated, features = np.random.default_rng(0), kind == "gated", 136
    weights, x = normal(rng, (2, features * (1 + gated), 72), BF16, 0.2), normal(rng, (131, 72), BF16)
    bias, packed = normal(rng, (2, features), F32), np.stack([matmul.pack(w, gated=gated) for w in weights])
    expected = wide(x) @ wide(weights[1]).T
    gate, up = expected[:, :features], expected[:, features:]
    expected = gate / (1 + np.exp(-gate)) * up if gated else expected + bias[1]

    def product(op, **settings):
        op = jax.jit(functools.partial(op, features=features, gated=gated, **settings))
        return np.asarray(op(padded(x, 300), packed, 1, len(x), bias=None if gated else bias))[: len(x)]

    plain = product(functools.partial(matmul.matmul, target))
    assert_close(plain, expected, BF16)
    assert_close(product(matmul.xla_matmul), expected, BF16, 3)
    for tiles in (
        MatmulTiles(128, 256, 64, 8, 3, persistent=True),
        MatmulTiles(128, 128, 64, 8, 3, persistent=True, copy_engine=False),
        MatmulTiles(32, 128, 128, 4, 3, transposed=True),
    ):
        assert_same_bits(product(functools.partial(matmul.matmul, target), tiles=tiles), plain)


def test_tiles_cover_more_than_one_band_of_rows(target):
    rng = np.random.default_rng(1)
    weights, x = normal(rng, (1, 24, 16), BF16), normal(rng, (16 * 18 - 5, 16), BF16)
    out = matmul.matmul(target, x, weights, 0, len(x), features=24, tiles=MatmulTiles(16, 16, 16, 1, 2))
    assert_close(out, wide(x) @ wide(weights[0]).T, BF16)


def test_splits_have_the_same_bits_in_parallel_in_turn_and_past_the_scratch_buffer(target, monkeypatch):
    monkeypatch.setattr("pallas_kernels.attention.triton_plan.SCRATCH_SLOTS", 7)
    sizes = {"keys": 32, "split": 64, "narrow": (64, 4, 2, 2), "wide": (128, 8, 2, 1)}
    kernels = build(dataclasses.replace(target, tuned={"attention": {"32": sizes}}))
    sequences = PagedSequences(kernels, [140], BF16, 2, 1, 32, page_size=32)
    decodes = [(0, position, position + 1) for position in (139, 127, 128, 120, 130)]  # two fit the buffer

    for window in (0, 70):
        (whole,) = sequences.attend([(0, 120, 140)], 32, window, slots=5)
        assert_close(whole, sequences.expected(0, 120, 140, window), BF16, 2)
        assert_same_bits(np.concatenate(sequences.attend(decodes, 32, window)), whole[[19, 7, 8, 0, 10]])


@pytest.mark.parametrize(
    ("heads", "page_size", "head_dim", "message"),
    [(3, 16, 64, "3 query heads are not a multiple of 2"), (2, 24, 64, "page size 24"), (2, 16, 512, "head size 512")],
)
def test_attention_refuses_what_it_cannot_do(target, heads, page_size, head_dim, message):
    batch = RaggedBatch(np.array([0, 1]), np.array([1]), np.zeros((1, 1), np.int32))
    with pytest.raises(ValueError, match=message):
        build(target).plan_attention(batch, tokens=1, heads=heads, cache_shape=(1, 1, 2, 2, page_size, head_dim))


def test_matmul_refuses_weights_of_another_shape_and_integers(target):
    with pytest.raises(ValueError, match=r"expected \[layers, 8, 4\]"):
        matmul.matmul(target, np.ones((1, 4), F32), np.ones((1, 4, 8), F32), 0, 1, features=8)
    with pytest.raises(ValueError, match="x has dtype int32"):
        matmul.matmul(target, np.ones((1, 4), np.int32), np.ones((1, 8, 4), F32), 0, 1, features=8)
