"""What every back end's `add_low_rank` must do."""

import functools
import itertools

import jax
import numpy as np
import pytest

from pallas_kernels.low_rank.reference import Bank, group_tokens
from tests.pallas_kernels.arrays import BF16, F16, F32, activated, assert_close, assert_same_bits, normal, padded, wide
from tests.pallas_kernels.back_ends import back_end, cpu_paths

ADAPTERS, UNUSED, LAYER = 4, 2, 1


class Terms:
    """Ranks differ and include 0. The other layer, and an adapter that nobody chooses, are NaN."""

    def __init__(self, kernels, dtype, inputs, widths, rank=24, activation=""):
        self.rng, self.widths, self.activation = np.random.default_rng(inputs), widths, activation
        self.dtype, self.inputs, self.edges = kernels.activation_dtype(dtype), inputs, np.cumsum([0, *widths])
        down = normal(self.rng, (2, ADAPTERS, len(widths), rank, inputs), dtype, inputs**-0.5)
        up = normal(self.rng, (2, ADAPTERS, rank, sum(widths)), dtype, rank**-0.5)
        ranks = np.resize(np.array([rank, 3, rank - 7, 0, 1], np.int32), down.shape[:3])
        for (layer, adapter, part), own in np.ndenumerate(ranks):
            down[layer, adapter, part, own:] = up[layer, adapter, own:, slice(*self.edges[part : part + 2])] = 0
        down[0] = up[0] = down[:, UNUSED] = up[:, UNUSED] = np.nan
        self.bank = Bank(down, up, ranks)
        add = functools.partial(kernels.add_low_rank, widths=widths, activation=activation)
        self._add = jax.jit(lambda y, x, bank, c, rows: add(y, x, bank, LAYER, group_tokens(c, rows, ADAPTERS), rows))

    def tokens(self, count):
        y, x = normal(self.rng, (count, sum(self.widths)), F32), normal(self.rng, (count, self.inputs), self.dtype)
        return y, x, self.rng.choice(np.array([-1, 0, 0, 0, 0, 1, 3], np.int32), count)

    def run(self, y, x, choices, bucket):
        arrays = padded(y, bucket), padded(x, bucket), self.bank, padded(choices, bucket, UNUSED)
        return np.asarray(self._add(*arrays, len(x)))[: len(x)]

    def expected(self, y, x, choices):
        y, down, up = wide(y), wide(self.bank.down[LAYER]), wide(self.bank.up[LAYER])
        for token in np.flatnonzero(choices >= 0):
            for part, (start, stop) in enumerate(itertools.pairwise(self.edges)):
                y[token, start:stop] += down[choices[token], part] @ wide(x[token]) @ up[choices[token], :, start:stop]
        return activated(y, self.activation) if self.activation else y


@pytest.mark.parametrize(
    ("dtype", "inputs", "widths", "activation"),
    [
        (BF16, 72, (136, 40, 24), ""),
        (F32, 1061, (21, 21), "gelu"),
        pytest.param(F16, 37, (150,), "", marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_it_matches_float64_and_a_token_has_the_same_bits_in_any_company(kernels, dtype, inputs, widths, activation):
    terms = Terms(kernels, dtype, inputs, widths, activation=activation)
    tokens = terms.tokens(37)
    together = terms.run(*tokens, 48)
    assert_close(together, terms.expected(*tokens), terms.dtype, roundings=2)
    few = [36, 5, 20]
    assert_same_bits(terms.run(*(each[few] for each in tokens), 16), together[few])
    if not activation:
        assert_same_bits(together[tokens[2] < 0], tokens[0][tokens[2] < 0].astype(terms.dtype))


def test_a_bank_of_another_shape_is_refused():
    terms = Terms(back_end(cpu_paths()[-1]), F32, 20, (8, 8))
    terms.bank = terms.bank._replace(up=terms.bank.up[..., :-1])
    with pytest.raises(ValueError, match="must have shapes"):
        terms.run(*terms.tokens(3), 16)
