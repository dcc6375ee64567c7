"""Registers compiled kernels with `native/cuda.cc`, whose launches overlap the end of the kernel before them.

A program names a launch by a hash of its content, so its text does not depend on the order of compilation.
"""

import ctypes
import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import jax
from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

from pallas_kernels.native.library import library
from pallas_kernels.triton_support.compiler import Binary
from pallas_kernels.triton_support.target import Window

HANDLER = "pallas_kernels_cuda_launch"
VALUE, BUFFER, WINDOW = range(3)
SCRATCH_POINTERS = 2  # Triton appends these to every kernel; none of ours uses them


class Parameter(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int32) for name in ("kind", "element_type", "swizzle", "rank")),
        ("value", ctypes.c_int64),
        ("shape", ctypes.c_uint64 * 5),
        ("strides", ctypes.c_uint64 * 5),
        ("block", ctypes.c_uint32 * 5),
    )


@functools.cache
def launcher() -> ctypes.CDLL:
    """Raises `Unavailable` if the native library was not built."""
    native, number, text, pointer = library(), ctypes.c_int64, ctypes.c_char_p, ctypes.c_void_p
    native.pallas_cuda_add_kernel.argtypes = [number, text, text, ctypes.c_size_t, ctypes.c_uint32, ctypes.c_uint32]
    native.pallas_cuda_add_call.argtypes = [number, number, pointer, pointer, ctypes.c_size_t]
    jax.ffi.register_ffi_target(HANDLER, jax.ffi.pycapsule(native.pallas_cuda_launch), platform="CUDA")
    return native


def register(binary: Binary, warps: int, grid: tuple[int, ...], parameters: Sequence[int | Window | None]) -> int:
    """Returns the handler's `call` attribute. A parameter of None is a pointer."""
    cubin = bytes.fromhex(binary.code)
    kernel = _identity(cubin)
    launcher().pallas_cuda_add_kernel(kernel, binary.name.encode(), cubin, len(cubin), 32 * warps, binary.shared_bytes)
    listed, layouts = [], iter(binary.layouts)
    for parameter in (*parameters, *[0] * SCRATCH_POINTERS):
        if isinstance(parameter, Window):
            listed.append(_window(parameter, next(layouts)))
            listed += [Parameter(VALUE, value=size) for size in (*parameter.shape, *parameter.strides)]
        else:
            listed.append(Parameter(BUFFER) if parameter is None else Parameter(VALUE, value=parameter))
    packed, extents = (Parameter * len(listed))(*listed), (ctypes.c_uint32 * 3)(*(*grid, 1, 1)[:3])
    call = _identity(kernel.to_bytes(8) + bytes(extents) + bytes(packed))
    launcher().pallas_cuda_add_call(call, kernel, extents, packed, len(packed))
    return call


def _window(window: Window, layout: dict[str, Any]) -> Parameter:
    return Parameter(
        WINDOW,
        element_type=TMA_DTYPE_DEVICE_TO_HOST[layout["elem_type"]],
        swizzle=layout["swizzle"],
        rank=len(window.shape),
        shape=window.shape[::-1],
        strides=tuple(stride * layout["elem_size"] for stride in window.strides[-2::-1]),
        block=tuple(layout["block_size"][::-1]),
    )


def _identity(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8]) >> 1
