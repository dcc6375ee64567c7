"""All that differs among the JAX releases we support and their users' settings, or rests on JAX's private parts."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
from jax._src import xla_bridge
from jax._src.lib import xla_client


def jax_has_started() -> bool:
    return xla_bridge.backends_are_initialized()


@functools.lru_cache(maxsize=2)
def cpu_devices(count: int) -> list[Any]:
    """Devices to compile for, of a client that the rest of JAX does not know, so it can be made at any time."""
    client: Any = xla_client.make_cpu_client(num_devices=count)
    return client.devices()


def compiler_options(platform: str, program: str = "") -> dict[str, Any]:
    """Only the newer code generator writes a page without a pass over the pool."""
    if platform == "cpu" and jax.__version_info__ < (0, 11) and program not in ("write_pages", "set_adapter"):
        return {"xla_cpu_use_fusion_emitters": False}  # the older code generator takes half the time
    return {}


@contextlib.contextmanager
def default_settings() -> Iterator[None]:
    """Programs are traced under these, whatever the rest of the user's process has chosen."""
    with (
        jax.enable_x64(False),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.set_mesh(None),
    ):
        yield
