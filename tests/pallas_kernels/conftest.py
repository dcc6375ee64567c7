"""The fixtures `kernels` and `any_kernels`: the back ends that can run here, in turn."""

import jax
import pytest

from pallas_kernels.backends.mosaic import OLDEST_JAX
from tests.pallas_kernels.back_ends import IN_PALLAS, WITH_EVERY_OP, back_end, running


@pytest.fixture(scope="session", params=WITH_EVERY_OP)
def kernels(request):
    return back_end(request.param)


@pytest.fixture(params=WITH_EVERY_OP + IN_PALLAS)
def any_kernels(request):
    ops = back_end(request.param)
    with running(ops.name):
        yield ops


def pytest_ignore_collect(collection_path):
    """Files named `test_*_device.py` are collected only where there is a GPU, and Mosaic GPU needs a recent JAX."""
    if collection_path.stem in ("test_mosaic", "test_mosaic_device") and jax.__version_info__ < OLDEST_JAX:
        return True
    return (collection_path.name.endswith("_device.py") and jax.default_backend() != "gpu") or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Thousands of bisections take Triton's interpreter half a minute."""
    for item in items:
        if "chi_squared" in item.name and item.name.endswith("[triton-cut]") and jax.default_backend() != "gpu":
            item.add_marker(pytest.mark.slow)
