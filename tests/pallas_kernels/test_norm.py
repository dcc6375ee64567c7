"""What every back end's `rms_norm` must do."""

import numpy as np
import pytest

from tests.pallas_kernels.arrays import BF16, F16, F32, assert_close, assert_same_bits, compiled, normal, padded, wide


@pytest.mark.parametrize(
    ("dtype", "hidden", "tokens", "rows", "scale"),
    [(BF16, 576, 20, 17, 1), (F16, 37, 4, 3, 300), (F32, 1, 1, 1, 1), (F32, 130, 8, 8, 1e-3)],
    ids=str,
)
def test_rms_norm_matches_float64(kernels, dtype, hidden, tokens, rows, scale):
    rng, activation = np.random.default_rng(hidden), kernels.activation_dtype(dtype)
    x, residual = normal(rng, (2, rows, hidden), activation, scale)
    weights = normal(rng, (3, hidden), F32)

    out, total = compiled(kernels.rms_norm, eps=1e-5)(padded(x, tokens), padded(residual, tokens), weights, 2, rows)

    expected = (x.astype(F32) + residual.astype(F32)).astype(activation)
    assert (out.shape, out.dtype) == (total.shape, total.dtype) == ((tokens, hidden), activation)
    assert_same_bits(np.asarray(total)[:rows], expected)
    size = np.sqrt(np.mean(wide(expected) ** 2, axis=1, keepdims=True) + 1e-5)
    assert_close(np.asarray(out)[:rows], wide(expected) / size * weights[2], activation)


def test_a_row_of_zeros_stays_zero(kernels):
    zeros = np.zeros((1, 40), F32)
    out, _ = compiled(kernels.rms_norm, eps=1e-5)(zeros, zeros, np.ones((1, 40), F32), 0, 1)
    np.testing.assert_array_equal(out, zeros)


def test_a_row_has_the_same_bits_in_any_batch(kernels):
    rng = np.random.default_rng(1)
    x, residual = normal(rng, (2, 70, 300), kernels.activation_dtype(BF16))
    weights, norm = normal(rng, (1, 300), F32), compiled(kernels.rms_norm, eps=1e-5)
    together = np.asarray(norm(x, residual, weights, 0, 70)[0])

    for tokens, rows in [(1, 1), (16, 1), (16, 5), (70, 33)]:
        chosen = rng.permutation(70)[:rows]
        out, _ = norm(padded(x[chosen], tokens), padded(residual[chosen], tokens), weights, 0, rows)
        assert_same_bits(np.asarray(out)[:rows], together[chosen])
