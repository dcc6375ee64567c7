"""How the op suites make inputs, call an op and compare its results."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

BF16, F16, F32 = np.dtype(jnp.bfloat16), np.dtype(np.float16), np.dtype(np.float32)


def normal(rng, shape, dtype, scale=1.0):
    return (rng.standard_normal(shape) * scale).astype(np.float32).astype(dtype)


def wide(x):
    return np.asarray(x).astype(np.float64)


def padded(x, rows, fill=np.nan):
    """`x` with rows of junk after it, up to `rows`."""
    return np.concatenate([x, np.full((rows - len(x), *x.shape[1:]), fill).astype(x.dtype)])


@functools.cache
def compiled(op, **static):
    """`op` under jit, as the engine calls it: layer and row count are run-time values."""
    return jax.jit(functools.partial(op, **static))


def assert_close(actual, expected, dtype, roundings=1):
    """Allows `roundings` roundings to `dtype` and float32 summation error, at the scale of the largest value."""
    tolerance = roundings * float(jnp.finfo(dtype).eps) + 4e-6
    assert np.isfinite(expected).all()
    assert actual.shape == expected.shape
    np.testing.assert_allclose(wide(actual), expected, rtol=0, atol=tolerance * np.abs(expected).max())


def assert_same_bits(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.dtype == expected.dtype
    assert not np.isnan(wide(expected)).any()
    unsigned = f"u{actual.itemsize}"
    np.testing.assert_array_equal(actual.view(unsigned), expected.view(unsigned))


def activated(both, activation):
    """The gates' half of the last axis, and then the other, by the textbook formulas."""
    gate, up = np.split(both, 2, axis=-1)
    if activation == "gelu":
        return gate / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) * up
    if activation == "clamped":
        gate = np.minimum(gate, 7)
        return gate / (1 + np.exp(-1.702 * gate)) * (np.clip(up, -7, 7) + 1)
    return gate / (1 + np.exp(-gate)) * up
