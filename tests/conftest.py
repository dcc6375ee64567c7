import functools
import gc
import glob
import os
import signal
import tempfile
from pathlib import Path

import pytest

from tests import tiny

# Through the environment, so that a test which needs no JAX does not load it, and subprocesses inherit it.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
# A start that loaded its programs would miss a test's patches. The restart cache's own tests name a folder.
os.environ["JAXSERVE_RESTART_CACHE"] = "off"
# A server under test must not take up the user's own batches.
os.environ["XDG_STATE_HOME"] = f"{tempfile.gettempdir()}/jaxserve-state-{os.urandom(8).hex()}"
if not glob.glob("/dev/accel*") and not glob.glob("/dev/vfio/[0-9]*"):  # no TPU, so libtpu has nothing to ask a cloud
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")

# A tiny model takes far longer to optimize than to run. So in these folders the quick tests skip LLVM's optimizer,
# but for those of the promise, of real models, and of what another process must match.
UNOPTIMIZED = {"api", "encoders", "engine", "evaluation", "models", "tune"}
OPTIMIZED = {"test_same_tokens", "test_quantization", "test_real_models", "test_references", "test_restart"}


@pytest.fixture(autouse=True)
def ctrl_c_interrupts():
    """A background job starts with SIGINT ignored, as would the processes that it starts."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """JAX's caches grow to millions of objects, which each full collection would take a second to walk."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True, scope="module")
def quick_compiles(request):
    folder, quick = (
        request.path.relative_to(Path(__file__).parent).parts[0],
        "not slow" in request.config.option.markexpr,
    )
    if not quick or folder not in UNOPTIMIZED or request.path.stem in OPTIMIZED:
        yield
        return
    import jax

    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A tiny family's folder, written once. Copy it before changing it."""

    @functools.cache
    def folder(name, **options):
        return tiny.write_checkpoint(name, tmp_path_factory.mktemp(name), **options)

    return folder
