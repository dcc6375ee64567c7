"""The `kernels` fixture: every back end that can run here, in turn."""

import importlib

import jax
import pytest

from pallas_kernels import Unavailable, load
from pallas_kernels.backends import cpu
from pallas_kernels.backends.mosaic import OLDEST_JAX


def cpu_paths():
    try:
        return [f"cpu-{isa}" for isa in cpu.instruction_sets()]
    except Unavailable:
        return ["cpu-portable"]  # reported as skipped, with the reason


@pytest.fixture(scope="session", params=["reference", *cpu_paths(), "triton"])
def kernels(request):
    name, _, isa = request.param.partition("-")
    try:
        if name == "cpu":
            if jax.default_backend() != "cpu":
                pytest.skip("the default device is not a CPU")
            return cpu.load(isa=isa)
        if name == "triton":
            pytest.importorskip("triton")
            return importlib.import_module("tests.pallas_kernels.triton_interpreter").load()
        return load(name)
    except Unavailable as error:
        pytest.skip(str(error))


def pytest_ignore_collect(collection_path):
    """Files named `test_*_device.py` are collected only where there is a GPU, and Mosaic GPU needs a recent JAX."""
    if collection_path.stem in ("test_mosaic_attention", "test_mosaic_device") and jax.__version_info__ < OLDEST_JAX:
        return True
    return (collection_path.name.endswith("_device.py") and jax.default_backend() != "gpu") or None
