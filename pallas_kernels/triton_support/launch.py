"""Turns a `Launch` into the XLA custom call that jax-triton's runtime, which ships in JAX's CUDA plugin, executes.

`jax_triton.triton_call` is not used. In 0.3.1 it passes no tensor descriptors and calls an entry point that XLA cannot
record in a CUDA graph, and 0.4.1's does not lower on JAX 0.12.1. The compiler and the runtime beneath it are the same
in both.
"""

import functools
import zlib
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax_triton import triton_lib
from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST
from triton.compiler import ASTSource

from pallas_kernels.triton_support import compiler, overlap
from pallas_kernels.triton_support.compiler import Variant
from pallas_kernels.triton_support.target import DTYPE_NAMES, Launch, Read, Update, Window, Write

runtime = triton_lib.triton_kernel_call_lib
PASSES_DESCRIPTORS = hasattr(runtime, "create_tma_descriptor_parameter")  # not in jaxlib 0.10
options = compiler.options


def source(launch: Launch) -> ASTSource:
    """The kernel with its argument types and constants, as Triton's compiler takes it."""
    return _variant(launch, 0, False).source()


class _Call(NamedTuple):
    variant: Variant
    grid: tuple[int, ...]
    parameters: tuple[int | Window | None, ...]  # None is a pointer
    results: tuple[jax.ShapeDtypeStruct, ...]
    aliases: tuple[tuple[int, int], ...]


def run(launch: Launch, capability: int, *, overlap: bool = False) -> list[Array]:
    # The runtime hands out buffers in order, inputs first. Aliases of inputs go last, where no parameter takes them.
    inputs = [a for a in launch.arguments if isinstance(a, Read | Update)]
    updated = [i for i, a in enumerate(inputs) if isinstance(a, Update)]
    written = [a for a in launch.arguments if isinstance(a, Write)]
    made: list[Any] = [*written, *(inputs[i].array for i in updated)]
    call = _Call(
        _variant(launch, capability, overlap),
        launch.grid,
        tuple(a if isinstance(a, int) else _window(a) for a in launch.arguments),
        tuple(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in made),
        tuple((i, len(written) + n) for n, i in enumerate(updated)),
    )
    compiler.start(call.variant)  # only lowering waits for it, so all of a program's kernels compile at once
    results = _call_p.bind(*(a.array for a in inputs), call=call)
    return [*results[len(written) :], *results[: len(written)]]


def _lower(context: Any, *operands: Any, call: _Call) -> Any:
    handler, attributes = _overlapped(call) if call.variant.overlap else _through_jax_triton(call)
    return jax.ffi.ffi_lowering(handler, operand_output_aliases=dict(call.aliases))(context, *operands, **attributes)


_call_p = Primitive("triton_launch")
_call_p.multiple_results = True
_call_p.def_abstract_eval(lambda *_, call: [jax.core.ShapedArray(r.shape, r.dtype) for r in call.results])
_call_p.def_impl(jax.jit(_call_p.bind, static_argnames="call"))
mlir.register_lowering(_call_p, _lower, platform="cuda")


@functools.cache
def _overlapped(call: _Call) -> tuple[str, dict[str, Any]]:
    binary = compiler.start(call.variant).result()
    return overlap.HANDLER, {"call": np.int64(overlap.register(binary, call.variant.warps, call.grid, call.parameters))}


@functools.cache
def _through_jax_triton(call: _Call) -> tuple[str, dict[str, Any]]:
    variant, binary = call.variant, compiler.start(call.variant).result()
    parameters, layouts = [], iter(binary.layouts)
    for parameter in call.parameters:
        if parameter is None:
            parameters.append(runtime.create_array_parameter(0, 16))
        elif isinstance(parameter, Window):
            parameters += _descriptor_parameters(parameter, next(layouts))
        else:
            parameters.append(runtime.create_scalar_parameter(int(parameter), "i32"))
    kernel = runtime.TritonKernel(
        binary.name, variant.warps, 1, binary.shared_bytes, binary.code, "", variant.capability
    )
    described = runtime.TritonKernelCall(kernel, *(*call.grid, 1, 1)[:3], parameters)
    return "triton_kernel_call_ffi", {"opaque": zlib.compress(described.to_proto(binary.name, b""), 1)}


def _descriptor_parameters(window: Window, layout: dict[str, Any]) -> list[Any]:
    descriptor = runtime.create_tma_descriptor_parameter(
        elem_type=TMA_DTYPE_DEVICE_TO_HOST[layout["elem_type"]],
        swizzle=layout["swizzle"],
        shape=window.shape,
        strides=window.strides,
        block_shape=layout["block_size"],
        oob_fill=0,
    )
    sizes = [runtime.create_scalar_parameter(size, "i32") for size in window.shape]
    return [descriptor, *sizes, *(runtime.create_scalar_parameter(stride, "i64") for stride in window.strides)]


def _variant(launch: Launch, capability: int, overlap: bool) -> Variant:
    constants = tuple(launch.constants.items())
    return Variant(launch.kernel, _types(launch), constants, launch.warps, launch.stages, capability, overlap)


def _types(launch: Launch) -> tuple[str, ...]:
    def name(argument: Read | Update | Write | int) -> str:
        if isinstance(argument, int):
            return "i32"
        element = DTYPE_NAMES[np.dtype(argument.dtype if isinstance(argument, Write) else argument.array.dtype)]
        window = _window(argument)
        return f"tensordesc<{element}[{','.join(map(str, window.block))}]>" if window else f"*{element}"

    return tuple(map(name, launch.arguments))


def _window(argument: Read | Update | Write) -> Window | None:
    return None if isinstance(argument, Update) else argument.window
