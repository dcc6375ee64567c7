"""The self-test passes right kernels, and names wrong ones."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

import pallas_kernels
from jaxserve.cli.selftest import selftest as command
from jaxserve.protocol import ConfigError
from pallas_kernels import load, selftest
from pallas_kernels.selftest import cases
from tests.pallas_kernels.arrays import BF16
from tests.pallas_kernels.back_ends import back_end, cpu_paths

SHAPES = {"hidden": 64, "mlp": 48, "heads": 4, "kv_heads": 2, "head_dim": 16, "vocabulary": 100, "expert_mlp": 32}
EXTRAS = {"experts": 5, "top_k": 2, "window": 20, "soft_cap": 5.0, "sinks": True, "biases": True, "head_norms": True}
SIZES = selftest.Sizes(dtype=BF16, page_size=16, **SHAPES, **EXTRAS, rows=(3,), batches=(((1, 40), (5, 7)),))


@pytest.mark.parametrize("name", [cpu_paths()[-1], pytest.param("triton", marks=pytest.mark.slow)])
def test_every_op_of_right_kernels_passes(name):
    results = list(selftest.check(back_end(name), dataclasses.replace(SIZES, adapter_rank=8)))
    assert [r.op for r in results] == ["matmul", "norm", "rotary", "route", "experts", "lora", "sampling", "attention"]
    assert [r for r in results if r.failure] == []


@pytest.mark.parametrize("fault", ["", "matmul_per_head", "route_by_group", "rotate_and_store_latent"])
@pytest.mark.slow
def test_a_wrong_op_of_deepseeks_fails_the_case_that_shows_it(fault):
    right = back_end(cpu_paths()[-1])

    def wrong(*arguments, **settings):
        *others, last = jax.tree.leaves(getattr(right, fault)(*arguments, **settings))
        return (*others, last * 2) if others else last * 2

    sizes = dataclasses.replace(SIZES, kv_heads=1, latent=10, latent_head_dim=7, experts=6, groups=3, top_groups=2)
    ops, kernels = (
        ["matmul", "rotary", "route", "attention"],
        dataclasses.replace(right, **{fault: wrong} if fault else {}),
    )
    shown = {
        "": [],
        "matmul_per_head": ["matmul"],
        "route_by_group": ["route"],
        "rotate_and_store_latent": ["attention"],
    }
    assert [result.op for result in selftest.check(kernels, sizes, ops=ops) if result.failure] == shown[fault]


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        pytest.param(name, scheme, marks=[] if (name, scheme.codes) == ("triton", "fp8") else pytest.mark.slow)
        for name in (cpu_paths()[-1], "triton")
        for scheme in selftest.SCHEMES
    ],
)
def test_quantized_products_pass_unless_they_read_the_wrong_layer(name, scheme, monkeypatch):
    def failures(kernels):
        return [r.op for r in selftest.check(kernels, dataclasses.replace(SIZES, mlp=80)) if r.failure]

    def only_quantized(sizes, dtype):
        return [product(sizes, dtype, 3, scheme) for product in (cases._matmul, cases._experts)]

    monkeypatch.setattr(selftest, "all_cases", only_quantized)

    right = back_end(name)
    wrong = dataclasses.replace(
        right.quantized,
        matmul=lambda x, weights, _, *rest, **settings: right.quantized.matmul(x, weights, 0, *rest, **settings),
        apply_experts=lambda *a, **settings: right.quantized.apply_experts(*a[:5], 0, a[6], **settings),
    )
    assert failures(right) == []
    assert failures(dataclasses.replace(right, quantized=wrong)) == ["matmul", "experts"]


def test_each_scheme_adds_a_case_of_both_products():
    found = cases.all_cases(dataclasses.replace(SIZES, schemes=selftest.SCHEMES[:2]), BF16)
    added = [(case.op, case.shape.split()[-1]) for case in found if case.slack]
    assert added == [("matmul", "int8"), ("experts", "int8"), ("matmul", "int4"), ("experts", "int4")]


def broken(fault):
    right = load("reference")

    def route(*arguments, **settings):
        choices, gates = right.route(*arguments, **settings)
        return {"id": (choices.at[2, 1].add(1), gates), "nan": (choices, gates.at[2, 1].set(jnp.nan))}[fault]

    return dataclasses.replace(right, route=route)


@pytest.mark.parametrize(("fault", "cause"), [("id", "differs"), ("nan", "differs"), ("raises", "KeyError")])
def test_a_wrong_id_a_nan_or_an_exception_is_a_failure(fault, cause):
    (result,) = selftest.check(broken(fault), SIZES, ops=["route"])
    assert cause in result.failure


@pytest.mark.parametrize("ignored", ["layer", "window"])
def test_attention_that_ignores_an_argument_is_a_failure(ignored):
    right = back_end(cpu_paths()[-1])

    def attention(queries, cache, layer, plan, *, window, **settings):
        layer, window = (0, window) if ignored == "layer" else (layer, 0)
        return right.attention(queries, cache, layer, plan, window=window, **settings)

    (result,) = selftest.check(dataclasses.replace(right, attention=attention), SIZES, ops=["attention"])
    assert "differs" in result.failure


def test_the_command_leaves_out_a_back_end_that_does_not_take_the_dtype(monkeypatch):
    narrow = dataclasses.replace(load("reference"), dtypes=("bfloat16", "float16"))
    monkeypatch.setattr(pallas_kernels, "load", lambda *_, **__: narrow)
    with pytest.raises(ConfigError, match="the cpu kernels take bfloat16 or float16, not float32"):
        command("cpu", "float32")
