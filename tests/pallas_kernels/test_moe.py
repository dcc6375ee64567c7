"""What every back end's `route` and `apply_experts` must do."""

import importlib.util

import jax
import numpy as np
import pytest

from pallas_kernels.moe import tiles
from tests.pallas_kernels.arrays import BF16, F16, F32, assert_close, assert_same_bits, compiled, normal, padded, wide
from tests.pallas_kernels.back_ends import back_end
from tests.pallas_kernels.experts import Experts

slow_without_gpu = [] if jax.default_backend() == "gpu" else [pytest.mark.slow]


def softmax(x):
    weights = np.exp(x - x.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize(("experts", "top_k", "dtype"), [(8, 2, F32), (128, 8, BF16), (40, 3, F32)], ids=str)
def test_routing_matches_float64(kernels, experts, top_k, dtype, renormalize):
    logits = normal(np.random.default_rng(experts), (7, experts), dtype, 3)
    logits[1] += 500
    logits[2] = np.resize([-0.0, 0.0], experts)
    logits[3, 1:] = -np.inf
    choices, gates = compiled(kernels.route, top_k=top_k, renormalize=renormalize)(padded(logits, 10), 7)

    best = np.argsort(-wide(logits), axis=1, kind="stable")[:, :top_k]
    expected = np.take_along_axis(softmax(wide(logits)), best, axis=1)
    np.testing.assert_array_equal(choices[:7], best)
    assert_close(gates[:7], expected / expected.sum(axis=1, keepdims=True) if renormalize else expected, F32)


def test_routing_has_the_same_bits_alone_and_in_a_batch(kernels):
    logits, route = normal(np.random.default_rng(0), (21, 40), F32), compiled(kernels.route, top_k=3, renormalize=False)
    _, together = route(logits, 21)
    for row in (0, 6, 20):
        assert_same_bits(route(logits[row : row + 1], 1)[1][0], together[row])


@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_a_nan_logit_spoils_only_its_own_token_and_picks_real_experts(kernels):
    logits = normal(np.random.default_rng(0), (10, 8), F32)
    logits[2], logits[4, 5] = np.nan, np.nan
    choices, gates = map(np.asarray, compiled(kernels.route, top_k=2, renormalize=True)(logits, 10))
    assert ((choices >= 0) & (choices < 8)).all()
    assert np.flatnonzero(np.isnan(gates).any(axis=1)).tolist() == [2, 4]


@pytest.mark.parametrize(
    ("dtype", "experts", "top_k", "hidden", "intermediate"),
    [
        (BF16, 8, 2, 128, 192),
        (F16, 12, 8, 72, 40),
        (F32, 3, 1, 50, 21),
        pytest.param(BF16, 3, 2, 36, 17, marks=slow_without_gpu),
    ],
    ids=str,
)
def test_experts_match_float64_with_nan_padding(kernels, dtype, experts, top_k, hidden, intermediate):
    layer = Experts(kernels, dtype, experts, hidden, intermediate)
    layer.check(*layer.tokens(9, top_k), tokens=16)


def test_experts_that_nobody_chose_are_not_read(kernels):
    layer = Experts(kernels, BF16, 8, 64, 32, unused=(0, 2, 3, 7))
    layer.check(*layer.tokens(11, 2, among=[1, 4, 5, 6]), tokens=16)


@pytest.mark.parametrize("count", [127, 128])
def test_no_token_is_dropped_when_all_choose_one_expert(kernels, count):
    layer = Experts(kernels, BF16, 8, 64, 32, unused=range(7))
    layer.check(*layer.tokens(count, 1, among=[7]), tokens=129)


def test_choices_on_another_shard_add_nothing(kernels):
    layer = Experts(kernels, BF16, 8, 64, 32)
    x, choices, gates = layer.tokens(11, 2, among=list(range(-4, 12)))
    choices[3], gates[3] = (-1, 8), np.nan
    layer.check(x, choices, gates, tokens=16)


def test_float32_tokens_use_16_bit_weights(kernels):
    layer = Experts(kernels, BF16, 4, 64, 32)
    x, choices, gates = layer.tokens(5, 2)
    layer.check(x.astype(F32), choices, gates)


@pytest.mark.parametrize("dtype", [BF16, pytest.param(F32, marks=slow_without_gpu)], ids=str)
def test_a_token_has_the_same_bits_in_any_batch(kernels, dtype):
    layer = Experts(kernels, dtype, 4, 96, 80)
    batch = layer.tokens(70, 3)
    together = layer.apply(*batch, tokens=256)
    for picked, tokens in (([69], 1), ([3], 1), (layer.rng.permutation(70)[:13], 16)):
        assert_same_bits(layer.apply(*(a[picked] for a in batch), tokens), together[picked])


def test_no_tuned_tile_size_changes_a_bit():
    layer = Experts(back_end("triton"), BF16, 2, 320, 136)
    batch = layer.tokens(20, 2)
    pairs = [*(pair for _, *pair in tiles.HOPPER), (tiles.SMALL, tiles.SMALL)]
    first, *others = (layer.apply(*batch, tiles=tuple(pair)) for pair in pairs)
    for other in others:
        assert_same_bits(other, first)


def test_sorting_and_banding_span_several_blocks(monkeypatch):
    small = tiles.Tiles(16, 64, 32, 4, 2, transposed=True, band=2)
    layer = Experts(back_end("triton"), BF16, 3, 96, 48)
    batch = layer.tokens(100, 2)
    expected = layer.apply(*batch)
    monkeypatch.setattr("pallas_kernels.moe.triton.SORT_BLOCK", 128)
    assert_same_bits(layer.apply(*batch, tiles=(small, small)), expected)


def test_wrong_shapes_are_refused(kernels):
    layer = Experts(kernels, BF16, 4, 64, 32)
    x, choices, gates = layer.tokens(5, 2)
    with pytest.raises(ValueError, match=r"top_k <= experts, got \(5, 4\), 5"):
        kernels.route(np.zeros((5, 4), F32), 5, top_k=5)
    with pytest.raises(ValueError, match=r"got \(5, 64\), \(4, 2\)"):
        kernels.apply_experts(x, choices[:4], gates[:4], *layer.packed, 0, 5)
    with pytest.raises(ValueError, match="unknown activation 'relu'"):
        kernels.apply_experts(x, choices, gates, *layer.packed, 0, 5, activation="relu")
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="gate_up must"):
        np.asarray(kernels.apply_experts(x, choices, gates, layer.packed[0][:, :, :2], layer.packed[1], 0, 5))


@pytest.mark.parametrize(
    ("layers", "experts", "top_k", "hidden", "intermediate", "tokens"),
    [(48, 128, 8, 2048, 768, 16), pytest.param(32, 8, 2, 4096, 14336, 8192, marks=pytest.mark.slow)],
)
def test_triton_compiles_for_hopper_at_production_shapes(layers, experts, top_k, hidden, intermediate, tokens):
    if not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
        pytest.skip("lowering a Triton call needs JAX's CUDA plugin")
    from pallas_kernels.moe import triton as ops
    from pallas_kernels.triton_support import launch
    from pallas_kernels.triton_support.target import Target

    target = Target(90, 132, launch.PASSES_DESCRIPTORS, launch.run)

    def dispatch(x, logits, gate_up, down, layer, rows):
        return ops.apply_experts(target, x, *ops.route(target, logits, rows, top_k=top_k), gate_up, down, layer, rows)

    stack = (layers, experts)
    shapes = (tokens, hidden), (tokens, experts), (*stack, 2 * intermediate, hidden), (*stack, hidden, intermediate)
    traced = jax.jit(dispatch).trace(*(jax.ShapeDtypeStruct(shape, BF16) for shape in shapes), 0, 0)
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("custom_call @triton") == 5
