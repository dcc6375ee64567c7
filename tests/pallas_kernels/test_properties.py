"""Seeded random cases of attention and the experts, which every back end must pass. `-m slow` has more seeds."""

import itertools

import jax
import numpy as np
import pytest

from tests.pallas_kernels.arrays import BF16, F16, F32, assert_close, assert_same_bits
from tests.pallas_kernels.experts import Experts
from tests.pallas_kernels.paged import PagedLatents, PagedSequences

slow_without_device = [pytest.mark.slow] * (jax.default_backend() == "cpu")
SEEDS = [1, *(pytest.param(seed, marks=slow_without_device) for seed in (0, 2, 3, 4, 5))]


@pytest.mark.parametrize("seed", SEEDS)
def test_attention_matches_float64_and_no_bit_depends_on_the_batch(any_kernels, seed):
    """Pages are shuffled, and all that a sequence does not hold is NaN. Odd seeds cross every back end's split."""
    rng = np.random.default_rng(seed)
    page_size, head_dim = (16, 128, 32, 64, 256, 64)[seed], (64, 128, 128, 256, 64, 128)[seed]
    kv_heads, group = (2, 1, 1, 2, 3, 1)[seed], (2, 3, 7, 2, 1, 8)[seed]
    long = 1024 + rng.integers(1, 20) if seed % 2 else 256 + rng.integers(1, 20)
    edges = [max(page_size * rng.integers(1, 3) + offset, 30) for offset in rng.permutation([-1, 0, 1])[:2]]
    extras = {"soft_cap": 2.5 * (seed % 3 != 1), "sinks": seed % 4 < 2}
    lengths, window = [long, *edges, 1], (0, 150, 7, 0, 40, 1000)[seed]
    sequences = PagedSequences(
        any_kernels, lengths, (BF16, F16)[seed // 3], kv_heads * group, kv_heads, head_dim, page_size, 2, **extras
    )
    check_attention(sequences, window, rng)


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=slow_without_device) for seed in range(5)])
def test_latent_attention_does_too(any_kernels, seed):
    """Seed 1 has DeepSeek-V3's sizes, and more heads than fit a tile. Seeds from 1 on cross every back end's split."""
    rng = np.random.default_rng(seed)
    heads, latent, rotary = ((3, 40, 10), (64, 512, 64), (37, 21, 4), (16, 136, 16), (1, 16, 32))[seed]
    page_size, dtype, window = (64, 128, 16, 32, 256)[seed], (BF16, BF16, F32, F16, BF16)[seed], 150 * (seed == 3)
    lengths = [(1024 if seed else 256) + rng.integers(1, 20), max(page_size - 1, 30), 2 * page_size + 1, 1]
    sequences = PagedLatents(any_kernels, lengths, dtype, heads, latent, rotary, page_size, 2)
    if any_kernels.latent_attention:
        return check_attention(sequences, window, rng)
    with pytest.raises(ValueError, match="cannot read a cache of latents"):
        sequences.attend([(3, 0, 1)], 1)


def check_attention(sequences, window, rng):
    long, *edges, _ = lengths = sequences.lengths
    sequences.forget_before(0, long - 24 - window if window else 0)
    mixed = [(0, long - 24, long), (None, 0, 2), (1, 5, 5), *((i, lengths[i] - 1, lengths[i]) for i in (1, 2, 3))]
    outs = sequences.attend(mixed, 48, window, slots=8)
    for (sequence, start, end), out in zip(mixed, outs, strict=True):
        if sequence is not None and start < end:
            assert_close(out, sequences.expected(sequence, start, end, window), out.dtype, roundings=2)

    cuts = [long - 24, long - rng.integers(2, 24), long - 1, long]
    pieces = [(1, edges[0] - 18, edges[0]), *((0, *pair) for pair in itertools.pairwise(cuts))]
    chunk, *rest = sequences.attend(pieces, 48, window, slots=8)
    assert_same_bits(np.concatenate(rest), outs[0])
    assert_same_bits(chunk[-1:], outs[3])
    assert_same_bits(sequences.attend([(0, long - 1, long)], 1, window)[0], outs[0][-1:])


@pytest.mark.parametrize("seed", SEEDS)
def test_experts_match_float64_and_no_bit_depends_on_the_batch(any_kernels, seed):
    """Experts that nobody chose are NaN, as is the padding. Odd seeds send every token to one expert."""
    rng = np.random.default_rng(seed)
    experts, (hidden, intermediate) = rng.integers(4, 7), 64 * rng.integers(1, (3, 2) if seed < 2 else (6, 6))
    used = rng.permutation(experts)[: 1 if seed % 2 else 3].tolist()
    settings = {"biased": seed % 4 < 2, "activation": ("clamped", "gelu", "silu")[seed % 3]}
    layer = Experts(
        any_kernels, (BF16, F16)[seed // 3], experts, hidden, intermediate, {*range(experts)} - {*used}, **settings
    )
    count = 128 + rng.integers(1, 4) if seed % 2 else rng.integers(5, 40)
    batch = layer.tokens(count, 1, used) if seed % 2 else layer.tokens(count, 3, [*used, -1, experts])

    together = layer.check(*batch, tokens=320 if seed % 2 else 48)
    picked = rng.permutation(count)[:3]
    assert_same_bits(layer.apply(*(a[picked] for a in batch), 4), together[picked])
