"""Mosaic GPU attention at sizes that only a GPU can run."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec

from pallas_kernels import RaggedBatch
from pallas_kernels.attention.mosaic_plan import SPLIT_KEYS
from tests.pallas_kernels import mosaic_interpreter
from tests.pallas_kernels.arrays import BF16, assert_close, assert_same_bits
from tests.pallas_kernels.paged import LAYER, PagedSequences


@pytest.fixture(scope="module")
def hopper():
    return mosaic_interpreter.load()


@pytest.mark.parametrize("window", [0, 1500])
def test_every_token_of_a_long_prompt_has_the_same_bits_when_decoded(hopper, window):
    length, rng = 11 * SPLIT_KEYS + 77, np.random.default_rng(0)
    sequences = PagedSequences(hopper, [length], BF16, 8, 2, 128, page_size=64, spread=3)
    (whole,) = sequences.attend([(0, 0, length)], length, window)
    assert_close(whole[-2:], sequences.expected(0, length - 2, length, window), BF16, roundings=2)
    for count in (1, 7, 100, 512):  # few are split; many are not
        positions = rng.choice(length, count)
        decoded = sequences.attend([(0, at, at + 1) for at in positions], 512, window, slots=512)
        assert_same_bits(np.concatenate(decoded), whole[positions])
    edges = [0, *sorted(rng.choice(length, 40)), length]
    assert_same_bits(
        np.concatenate(sequences.attend([(0, *pair) for pair in itertools.pairwise(edges)], length, window)), whole
    )


def test_a_pool_past_32_bit_offsets_inside_a_scan_and_a_shard_map(hopper):
    sequences = PagedSequences(hopper, [SPLIT_KEYS + 9], BF16, 8, 2, 128, page_size=64)
    small, length = sequences.cache, sequences.lengths[0]
    pages = 2**32 // small[:, 0].size + 100
    table = sequences.page_table + (pages - small.shape[1])
    batch = RaggedBatch(np.array([0, 1], np.int32), np.array([length], np.int32), table)

    def layers(queries, small, batch):
        cache = jnp.pad(small, [(0, 0), (pages - small.shape[1], 0)] + [(0, 0)] * 4)
        plan = hopper.plan_attention(batch, tokens=1, heads=8, cache_shape=cache.shape)
        return lax.map(lambda i: hopper.attention(queries, cache, i, plan, scale=sequences.scale), jnp.arange(2))

    mesh, whole = jax.sharding.Mesh(jax.devices()[:1], ("tensor",)), PartitionSpec()
    sharded = jax.shard_map(layers, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    out = np.asarray(jax.jit(sharded)(sequences.queries[0][-1:], small, batch))
    assert_close(out[LAYER], sequences.expected(0, length - 1, length), BF16, roundings=2)
