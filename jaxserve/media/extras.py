"""Packages that only some features need."""

import importlib.util
import os
from typing import Any

from jaxserve.protocol import ConfigError


def require(module: str, extra: str, purpose: str, *, load: bool = True) -> Any:
    """Without `load` it is only looked for, since a worker will use it."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or ONNX Runtime reports to its makers
    try:
        return None if not load and importlib.util.find_spec(module) else importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f'{purpose} needs {module} ({error}); in the checkout, run: pip install ".[{extra}]"'
        ) from None
