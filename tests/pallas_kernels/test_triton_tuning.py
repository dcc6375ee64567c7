"""How the tuning command chooses among its measurements."""

import pytest

from pallas_kernels.moe.tiles import HOPPER, choose_tiles
from pallas_kernels.triton_support.target import Target

tune = pytest.importorskip("benchmarks.gpu.tune")
FAST, SLOW, WRONG = [16, 32, 256, 4, 8], [64, 64, 128, 4, 3], [16, 16, 256, 2, 6]


def test_the_fastest_matmul_tiles_win_unless_they_change_a_bit():
    def result(tiles, rows, us, bits):
        return {"matrix": [64, 32, "plain"], "tiles": tiles, "rows": rows, "us": us, "bits": bits}

    results = [
        result("default", 32, 9, {"16": 1, "32": 2}),
        result(WRONG, 16, 1, {"16": 7}),
        result(FAST, 16, 3, {"16": 1}),
        result(SLOW, 16, 4, {"16": 1}),
        result(FAST, 32, 2, {"16": 1, "32": 7}),
        result(SLOW, 32, 5, {"16": 1, "32": 2}),
        result("xla", 16, 3, {"16": 8}),
        result("xla", 32, 4, {"16": 8, "32": 8}),
        {"matrix": [64, 32, "plain"], "tiles": WRONG, "error": "out of shared memory"},
    ]
    assert tune.choose(results, {}) == {"matmul": {"64x32": {"16": FAST, "32": SLOW}}, "xla_is_faster": {"64x32": [32]}}


def test_attention_tiles_must_keep_every_bit_in_every_case():
    def results(part, tiles, us, changed=None):
        trial = {"head_dim": 128, "order": [64, 512], "part": part, "tiles": tiles, "us": us}
        cases = tune.DECODE if part == "narrow" else tune.PREFILL
        return [trial | {"case": case, "bits": {"1": case == changed}} for case in cases]

    measured = [
        *results("narrow", "default", 9),
        *results("narrow", [16, 1, 3], 1, changed=tune.DECODE[-1]),
        *results("narrow", [64, 4, 3], 5),
        *results("wide", "default", 9),
        *results("wide", [64, 4, 3], 8),
        *results("wide", [128, 8, 3], 7),
    ]
    chosen = {"keys": 64, "split": 512, "narrow": (64, 4, 3), "wide": (128, 8, 3)}
    assert tune.choose(measured, {}) == {"attention": {"128": chosen}}


def test_expert_tiles_are_saved_as_the_kernel_reads_them_and_need_the_defaults_bits():
    fast, slow = ([[16, columns, 128, 4, 4]] * 2 for columns in (32, 64))

    def result(tiles, us, bits):
        return {"layer": [8, 2, 256, 128], "tiles": tiles, "rows": 16, "us": us, "bits": {"16": bits}}

    results = [result(fast, 1, 7), result(slow, 2, 1), result("default", 3, 1)]
    target = Target(90, 132, True, None, tune.choose(results, {}))
    assert choose_tiles(target, 32, (1, 8, 256, 128), 2)[0].columns == 64
    assert choose_tiles(target, 33, (1, 8, 256, 128), 2) == HOPPER[1][1:]
    assert tune.choose(results[:2], {}) == {"experts": {"8x256x128": {}}}
