"""Triton's mixture-of-experts dispatch at sizes that only a GPU can run."""

import pytest

from tests.pallas_kernels.arrays import BF16, assert_same_bits
from tests.pallas_kernels.test_moe import Experts, triton_ops


@pytest.mark.parametrize(("experts", "top_k", "hidden", "intermediate"), [(128, 8, 512, 256), (8, 2, 1024, 1536)])
def test_a_token_has_the_same_bits_in_every_tier_of_tiles(experts, top_k, hidden, intermediate):
    ops, layer = triton_ops(), Experts(BF16, experts, hidden, intermediate)
    batch = layer.tokens(5000, top_k)
    together = layer.apply(ops, *batch)
    layer.check(ops, *(a[:4] for a in batch))
    for count in (4, 32 * experts // top_k):
        assert_same_bits(layer.apply(ops, *(a[:count] for a in batch)), together[:count])
    order = layer.rng.permutation(5000)
    assert_same_bits(layer.apply(ops, *(a[order] for a in batch)), together[order])
