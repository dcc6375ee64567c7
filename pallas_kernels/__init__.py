"""Batch-invariant kernels for LLM inference, usable without the engine.

Each op has a folder. Its `reference.py` documents the signature and computes it in plain JAX; the other files are
back ends. `load(name)` returns one back end's ops as a `Kernels`.

Rules that every op keeps:

- A row's result depends, bit for bit, on that row alone: not on the other rows, their number, or the padded shape.
- `rows` counts the real rows. Input rows past it may hold anything, NaN included; output rows past it are unspecified.
- Per-layer weights and the cache are passed as the whole stack with a `layer` index, since a slice would be a copy.
"""

from pallas_kernels.attention.reference import RaggedBatch
from pallas_kernels.backends import BACKENDS, PLATFORMS, Kernels, Unavailable, load

__all__ = ["BACKENDS", "PLATFORMS", "Kernels", "RaggedBatch", "Unavailable", "load"]
