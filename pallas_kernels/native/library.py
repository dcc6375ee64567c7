"""Loads the compiled kernels, and calls their handlers from JAX."""

import ctypes
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.backends import Unavailable
from pallas_kernels.native.cores import usable_cores

PATH = Path(__file__).with_name("libkernels.so")
INSTRUCTION_SETS = ("portable", "avx2", "avx512")  # slowest first; `kernels_for` in host.cc counts the same way
HANDLERS = (
    *("matmul", "take_rows", "route", "apply_experts", "rms_norm", "rotate_and_store", "attention"),
    *("matmul_per_head", "route_by_group", "rotate_and_store_latent", "sample", "logsumexp", "allocate"),
    *("layer_norm", "pointwise", "bidirectional_attention", "pool", "add_low_rank"),
    *("quantized_matmul", "quantized_experts", "quantized_take_rows"),
)
MAX_THREADS = 64


@functools.cache
def library() -> ctypes.CDLL:
    """The library, with its handlers registered and its threads counted. Raises `Unavailable` if there is none."""
    remedy = "install a C++17 compiler (g++ or clang++), then reinstall jaxserve with pip's --no-cache-dir"
    if not PATH.exists():
        raise Unavailable(f"the CPU kernels were not built when jaxserve was installed; {remedy}")
    try:
        native = ctypes.CDLL(str(PATH))
        handlers = {name: getattr(native, f"pallas_{name}") for name in HANDLERS}
    except (OSError, AttributeError) as error:
        raise Unavailable(f"the CPU kernels do not load ({error}); {remedy}") from error
    for name, handler in handlers.items():
        jax.ffi.register_ffi_target(f"pallas_kernels_{name}", jax.ffi.pycapsule(handler), platform="cpu")

    pointer, size, number, flag = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int, ctypes.c_bool
    native.pallas_pack.argtypes = [pointer, size, size, size, number, flag, flag, pointer]
    native.pallas_read_memory.argtypes = [number, pointer, size]
    native.pallas_multiply_in_registers.argtypes = [number, size]
    native.pallas_read_memory.restype = native.pallas_multiply_in_registers.restype = ctypes.c_float
    native.pallas_set_thread_count(usable_cores())
    return native


def instruction_sets() -> tuple[str, ...]:
    """The paths that this CPU can run, slowest first."""
    return tuple(name for index, name in enumerate(INSTRUCTION_SETS) if library().pallas_supports(index))


def thread_count() -> int:
    return library().pallas_thread_count()


def set_thread_count(count: int) -> None:
    """Sets how many threads the kernels use in this process, from the next call on. No result depends on it."""
    if not 1 <= count <= MAX_THREADS:
        raise ValueError(f"the thread count must be from 1 to {MAX_THREADS}, got {count}")
    library().pallas_set_thread_count(count)


def call(
    handler: str,
    results: Any,  # one `ShapeDtypeStruct`, or several
    arrays: Sequence[Array | np.ndarray],
    scalars: Sequence[Array | int] = (),
    *,
    isa: str | None = None,
    aliases: dict[int, int] | None = None,
    **attributes: Any,
) -> Any:
    """Calls a handler in handlers.cc, whose arguments are `arrays` and then `scalars` as int32."""
    if isa is not None:
        attributes["isa"] = np.int64(INSTRUCTION_SETS.index(isa))
    function = jax.ffi.ffi_call(f"pallas_kernels_{handler}", results, input_output_aliases=aliases)
    return function(*arrays, *(jnp.asarray(scalar, jnp.int32) for scalar in scalars), **attributes)


def like(activations: Array, shape: tuple[int, ...] | None = None) -> jax.ShapeDtypeStruct:
    """The type of a result computed from `activations`."""
    if activations.dtype != np.float32:
        raise ValueError(f"the CPU kernels take float32 activations, got {activations.dtype}; cast them first")
    return jax.ShapeDtypeStruct(activations.shape if shape is None else shape, np.float32)
