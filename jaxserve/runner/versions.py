"""All that differs among the JAX releases we support, or that rests on JAX's private parts."""

from typing import Any

import jax
from jax._src import xla_bridge


def jax_has_started() -> bool:
    return xla_bridge.backends_are_initialized()


def compiler_options(platform: str) -> dict[str, Any]:
    if platform == "cpu" and jax.__version_info__ < (0, 11):
        return {"xla_cpu_use_fusion_emitters": False}  # the older code generator takes half the time
    return {}
