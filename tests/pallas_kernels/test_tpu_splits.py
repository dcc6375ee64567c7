"""TPU attention on chips with two cores, where a long decode's splits run apart. Short splits keep it quick."""

import functools
from unittest import mock

import jax
import numpy as np
import pytest
from jax._src.pallas.mosaic.interpret import interpret_pallas_call as interpreter

from pallas_kernels import RaggedBatch
from pallas_kernels.attention.tpu_plan import AttentionTiles, plan_attention
from pallas_kernels.backends import tpu
from tests.pallas_kernels.arrays import BF16, F32, assert_close, assert_same_bits
from tests.pallas_kernels.back_ends import running
from tests.pallas_kernels.paged import PagedSequences

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the interpreter sets the number of cores")
SHORT = {"attention": {"keys": 32, "split": 64}}


def attend(sequences, chunks, window, cores):
    detectors, new_detector = [], interpreter.RaceDetectionState  # each kernel call gets its own

    def kept(*arguments, **settings):
        detectors.append(new_detector(*arguments, **settings))
        return detectors[-1]

    with running("tpu", cores), mock.patch.object(interpreter, "RaceDetectionState", kept):
        outs = sequences.attend(chunks, 32, window, slots=6)
    assert cores == 1 or [detector.races_found for detector in detectors] == [False, False]
    return outs


def on_two_cores(sizes, dtype, heads, kv_heads, page_size, long, window, extras):
    """A prefill and three decodes, the first at the prefill's end. A window leaves splits empty, their pages freed."""
    lengths, settings = [long, long // 2, 9], {"soft_cap": 20.0 * extras, "sinks": extras}
    two = PagedSequences(tpu.build(sizes, cores=2), lengths, dtype, heads, kv_heads, 128, page_size, 3, **settings)
    chunks = [(0, long - 12, long), *((i, n - 1, n) for i, n in enumerate(lengths))]
    for sequence, length in enumerate([long - 12, long // 2 - 1] * bool(window)):
        two.forget_before(sequence, max(length - window, 0))
    outs = attend(two, chunks, window, 2)
    for chunk, out in zip(chunks, outs, strict=True):
        assert_close(out, two.expected(*chunk, window), dtype, roundings=2)
    return two, chunks, outs


@pytest.mark.slow
def test_a_split_decode_has_the_bits_of_prefill():
    """In float32, which hides no difference in a rounding."""
    *_, (prefill, decode, _, _) = on_two_cores(SHORT, F32, 3, 1, 32, 200, 110, True)
    assert_same_bits(decode, prefill[-1:])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "dtype", "heads", "kv_heads", "page_size", "long", "window", "extras"),
    [
        (SHORT, F32, 18, 2, 16, 257, 0, True),
        (None, BF16, 8, 2, 128, 3080, 0, True),
        (None, F32, 8, 2, 128, 3080, 700, False),
    ],
)
def test_no_bit_depends_on_the_number_of_cores(sizes, dtype, heads, kv_heads, page_size, long, window, extras):
    sequences, chunks, outs = on_two_cores(sizes, dtype, heads, kv_heads, page_size, long, window, extras)
    assert_same_bits(outs[1], outs[0][-1:])
    assert_same_bits(attend(sequences, chunks[-1:], window, 2)[0], outs[-1])  # a core with no work, and no merge
    sequences.kernels = tpu.build(sizes)
    assert_same_bits(np.concatenate(attend(sequences, chunks, window, 1)), np.concatenate(outs))


@functools.cache
def planner(cores):
    shapes = {"tokens": 96, "heads": 32, "cache_shape": (1, 1, 8, 2, 128, 128)}
    return jax.jit(functools.partial(plan_attention, AttentionTiles(), cores, **shapes))


@pytest.mark.parametrize(
    ("cores", "counts", "lengths", "splits"),
    [
        (2, [1, 0, 0, 0, 0, 0], [32_768, 0, 0, 0, 0, 0], 32),
        (2, [1, 33, 1, 0, 1, 1], [20_000, 1500, 1100, 7, 9000, 30], 20 + 9),
        (2, [1, 64, 1, 1, 1, 1], [1025, 30_000, 2000, 3000, 2000, 3000], 0),
        (2, [1, 1, 1, 1, 0, 0], [30_000] * 4 + [0, 0], 60),  # there are slots for two
        (1, [1, 0, 0, 0, 0, 0], [32_768, 0, 0, 0, 0, 0], 0),
    ],
)
def test_the_plan_covers_every_key_once_and_evens_out_the_cores(cores, counts, lengths, splits):
    starts = np.cumsum([0, *counts], dtype=np.int32)
    plan = jax.device_get(planner(cores)(RaggedBatch(starts, np.int32(lengths), np.zeros((6, 256), np.int32))))
    items = plan.items
    assert plan.splits == splits
    assert not items.end[plan.real :].any()
    for sequence, row in ((i, row) for i in range(6) for row in range(starts[i], starts[i + 1])):
        (tile, place), position = plan.places[:, row], lengths[sequence] - (starts[sequence + 1] - row)
        own = np.flatnonzero(items.tile[: plan.real] == tile)
        assert {(items.sequence[i], items.position[i] + place) for i in own} == {(sequence, position)}
        assert list(items.start[own]) == [0, *items.end[own[:-1]]]
        assert position < items.end[own[-1]] <= lengths[sequence]
        assert len(own) == 1 or set(plan.merged_rows[plan.merges[own]]) == {row}
    work = [(items.end - items.start)[core : plan.real : cores].sum() for core in range(cores)]
    assert max(work) < 1.15 * min(work)
