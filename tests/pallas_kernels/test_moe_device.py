"""Mixture-of-experts dispatch at sizes that only a GPU can run."""

import pytest

from tests.pallas_kernels.arrays import BF16, assert_same_bits
from tests.pallas_kernels.back_ends import IN_PALLAS, back_end
from tests.pallas_kernels.experts import Experts


@pytest.mark.parametrize("name", ["triton", *IN_PALLAS])
@pytest.mark.parametrize(("experts", "top_k", "hidden", "intermediate"), [(128, 8, 512, 256), (8, 2, 1024, 1536)])
def test_a_token_has_the_same_bits_in_every_tier_of_tiles(name, experts, top_k, hidden, intermediate):
    layer = Experts(back_end(name), BF16, experts, hidden, intermediate)
    batch = layer.tokens(5000, top_k)
    together = layer.apply(*batch)
    layer.check(*(a[:4] for a in batch))
    for count in (4, 32 * experts // top_k):
        assert_same_bits(layer.apply(*(a[:count] for a in batch)), together[:count])
    order = layer.rng.permutation(5000)
    assert_same_bits(layer.apply(*(a[order] for a in batch)), together[order])
