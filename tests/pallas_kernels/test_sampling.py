"""What every back end's `sample` and `logsumexp` must do, and the noise that defines them."""

import math

import numpy as np
import pytest
from scipy import special, stats

from pallas_kernels.sampling import noise
from tests.pallas_kernels.arrays import F32, assert_same_bits, compiled, normal, padded, wide

ROWS, VOCABULARY, WORD = 16, 1003, 2**32


def mix(x):
    x = (x ^ x >> 16) * 0x7FEB352D % WORD
    x = (x ^ x >> 15) * 0x846CA68B % WORD
    return x ^ x >> 16


def specified_key(seed, index, position):
    a, b = 0x243F6A88, 0x85A308D3
    for word in (seed % WORD, seed // WORD, index, position):
        a = (mix(a ^ word) + b) % WORD
        b = mix((b + a) % WORD)
    return a, b


def specified_bits(key, token):
    return mix(mix((token + int(key[0])) % WORD) ^ int(key[1]))


def specified_noise(key, token):
    v = min(float(np.float32(specified_bits(key, token) >> 1) + np.float32(0.5)) * 2**-31, 1 - 2**-24)
    return -math.log(-math.log1p(-v))


def keys_for(seed, count):
    return np.array([specified_key(seed, 0, position) for position in range(count)], np.uint32)


def sample(kernels, logits, keys, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, shape=ROWS):
    """Tokens and floors of `logits`, in a batch whose padding is junk."""
    rows = len(logits)
    settings = [(temperature, F32, np.nan), (top_k, np.int32, -7), (top_p, F32, np.nan), (min_p, F32, np.nan)]
    settings = [padded(np.broadcast_to(np.asarray(x, dtype), rows), shape, junk) for x, dtype, junk in settings]
    tokens, floors = compiled(kernels.sample)(padded(logits, shape), rows, *settings, padded(keys, shape, 0))
    assert (tokens.shape, tokens.dtype, floors.shape, floors.dtype) == ((shape,), np.int32, (shape,), F32)
    return np.asarray(tokens)[:rows], np.asarray(floors)[:rows]


def kept_by_sorting(logits, temperature, top_k=0, top_p=1.0, min_p=0.0):
    ranked = np.sort(wide(logits[logits > -np.inf]))[::-1]
    ranked = ranked[np.exp((ranked - ranked[0]) / temperature) >= min_p]
    if 0 < top_k < len(ranked):
        ranked = ranked[ranked >= ranked[top_k - 1]]
    if top_p < 1:
        mass = np.cumsum(np.exp((ranked - ranked[0]) / temperature))
        ranked = ranked[: np.searchsorted(mass, top_p * mass[-1]) + 1]
    return logits >= ranked[-1]


def assert_draws_as_specified(kernels, logits, temperature, **cutoffs):
    keys = keys_for(7, len(logits))
    tokens, floors = sample(kernels, logits, keys, temperature, **cutoffs)
    for i, row in enumerate(logits):
        heat, *limits = (np.broadcast_to(x, len(logits))[i] for x in (temperature, *cutoffs.values()))
        kept = kept_by_sorting(row, heat, **dict(zip(cutoffs, limits, strict=True)))
        np.testing.assert_array_equal((row >= floors[i]) & (row > -np.inf), kept)
        scores = {
            t: (float(row[t]) - row.max()) / heat + specified_noise(keys[i], t) for t in kept.nonzero()[0].tolist()
        }
        assert tokens[i] == max(scores, key=scores.get)


@pytest.mark.parametrize(
    ("seed", "index", "position", "token", "key", "bits", "value"),
    [
        (0, 0, 0, 0, (0x9D2CBC5D, 0x8D4A2C2C), 0xE2F4EC60, -0.7776678),
        (1, 0, 0, 1, (0x66D81211, 0x30BD6A1D), 0xA420FCFD, -0.0244882),
        (42, 3, 17, 49151, (0x77F1C1CE, 0x81D87A5C), 0x927C3700, 0.1635573),
        (2**64 - 1, 255, 100000, 777, (0x15741EF4, 0x727347FE), 0x7F74D471, 0.3726460),
    ],
)
def test_noise_has_its_recorded_values(seed, index, position, token, key, bits, value):
    assert (specified_key(seed, index, position), specified_bits(key, token)) == (key, bits)
    seeds = np.array([[seed % WORD, seed // WORD]], np.uint32)
    keys = noise.noise_keys(seeds, np.array([index]), np.array([position]))
    assert tuple(keys[0].tolist()) == key
    assert int(compiled(noise.noise_bits, vocabulary=50_000)(keys)[0, token]) == bits
    assert float(compiled(noise.gumbel, vocabulary=50_000)(keys)[0, token]) == pytest.approx(value, abs=2e-6)


def test_greedy_takes_the_first_highest_logit_and_ignores_the_other_settings(kernels):
    logits = normal(np.random.default_rng(0), (5, VOCABULARY), F32) - 20
    for row, ties in zip(logits, [[0], [1002], [1002, 17, 16], [999, 1001], range(300, 900)], strict=True):
        row[ties] = -3
    tokens, floors = sample(kernels, logits, keys_for(0, 5), temperature=0, top_k=3, top_p=0.1, min_p=0.5)
    assert tokens.tolist() == [0, 1002, 16, 999, 300]
    assert (floors == -np.inf).all()


@pytest.mark.parametrize(
    "cutoffs",
    [
        {},
        {"top_k": [1, 2, 50, 700, VOCABULARY, 2**31 - 1]},
        {"top_p": [1e-6, 0.1, 0.5, 0.9, 0.95, 0.99]},
        {"min_p": [1e-9, 0.01, 0.05, 0.3, 0.9, 1]},
        {"top_k": [40, 0, 5, 500, 20, 900], "top_p": [0.9, 0.6, 1, 0.8, 0.3, 0.7], "min_p": [0, 0.1, 0.2] * 2},
    ],
    ids=lambda cutoffs: "+".join(cutoffs) or "none",
)
@pytest.mark.parametrize("tied", [False, True], ids=["distinct", "tied"])
def test_cutoffs_match_a_sort_and_the_draw_matches_the_specification(kernels, cutoffs, tied):
    rng = np.random.default_rng(1)
    logits = normal(rng, (6, VOCABULARY), F32, 3) + np.array([[0], [-40], [40], [0], [0], [-9]], F32)
    logits = np.round(logits) if tied else logits
    logits[::2, rng.permutation(VOCABULARY)[:400]] = -np.inf
    assert_draws_as_specified(kernels, logits, [1, 0.7, 1.5, 2, 0.3, 1], **cutoffs)


def test_extreme_temperatures_and_flat_or_lonely_rows(kernels):
    logits = normal(np.random.default_rng(2), (6, VOCABULARY), F32, 3)
    logits[2], logits[3, :-1], logits[4, ::2], logits[5] = 1.5, -np.inf, -3e38, logits[5] * 1e-6
    assert_draws_as_specified(kernels, logits, [1e-6, 1e6, 1, 1, 1, 1], top_k=[9, 9, 9, 9, 600, 9])
    assert_draws_as_specified(kernels, logits, [1e-6, 1e6, 1, 1, 1, 1], top_p=0.85)


@pytest.mark.parametrize("temperature", [0, 1])
def test_an_invalid_row_gives_minus_one_and_disturbs_no_other(kernels, temperature):
    logits = np.zeros((6, VOCABULARY), F32)
    logits[:, 77] = 100
    logits[0, 3], logits[1, -1], logits[3, 500], logits[4] = np.nan, np.nan, np.inf, -np.inf
    tokens, _ = sample(kernels, logits, keys_for(0, 6), temperature, top_k=5, top_p=0.9)
    assert tokens.tolist() == [-1, -1, 77, -1, -1, 77]


@pytest.mark.parametrize("cutoffs", [{}, {"top_k": 9, "top_p": 0.9}], ids=["whole", "cut"])
def test_frequencies_pass_chi_squared_against_the_exact_distribution(kernels, cutoffs):
    draws = 300 if kernels.name == "triton" else 20_000  # the interpreter takes milliseconds a row
    logits = np.random.default_rng(3).permutation(np.linspace(0, 1.6, 13, dtype=F32))
    tokens, _ = sample(kernels, np.tile(logits, (draws, 1)), keys_for(11, draws), 0.8, shape=draws, **cutoffs)
    kept, counts = kept_by_sorting(logits, 0.8, **cutoffs), np.bincount(tokens, minlength=13)
    assert counts[~kept].sum() == 0
    assert stats.chisquare(counts[kept], draws * special.softmax(wide(logits[kept]) / 0.8)).pvalue > 1e-3


def test_a_row_has_the_same_token_floor_and_normalizer_in_any_batch(kernels):
    logits, keys = normal(np.random.default_rng(4), (5, VOCABULARY), F32, 2), keys_for(5, 5)
    tokens, floors = sample(kernels, logits, keys, 0.9, top_p=0.9)
    normalizers = np.asarray(compiled(kernels.logsumexp)(padded(logits, ROWS), 5))
    for i in (0, 4):
        token, floor = sample(kernels, logits[i : i + 1], keys[i : i + 1], 0.9, top_p=0.9, shape=1)
        assert (token[0], floor[0]) == (tokens[i], floors[i])
        assert_same_bits(compiled(kernels.logsumexp)(logits[i : i + 1], 1), normalizers[i : i + 1])


@pytest.mark.parametrize("vocabulary", [3, VOCABULARY, 9000])
def test_logsumexp_matches_float64(kernels, vocabulary):
    logits = normal(np.random.default_rng(5), (4, vocabulary), F32, 4) + np.array([[0], [500], [-500], [0]], F32)
    logits[3, :-2] = -np.inf
    out = compiled(kernels.logsumexp)(padded(logits, ROWS), 4)
    assert (out.shape, out.dtype) == ((ROWS,), F32)
    np.testing.assert_allclose(np.asarray(out)[:4], special.logsumexp(wide(logits), axis=1), rtol=3e-7, atol=3e-6)
