"""Compiles a kernel with jax-triton, in background threads, and keeps the result on disk.

Products and sums are never contracted by the compiler, so that two builds of one expression round alike.
"""

import contextlib
import functools
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import triton
from jax_triton import triton_lib
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.compiler import ASTSource

THREADS = ThreadPoolExecutor(os.cpu_count(), "triton")  # the compiler's passes release the GIL
# An overlapped kernel lets the next one start, and touches no memory until the one before it has ended.
RELEASE, WAIT = "griddepcontrol.launch_dependents;", "griddepcontrol.wait;"


class Variant(NamedTuple):
    """All that a kernel's machine code depends on."""

    kernel: Any
    types: tuple[str, ...]
    constants: tuple[tuple[str, Any], ...]
    warps: int
    stages: int
    capability: int
    overlap: bool

    def source(self) -> ASTSource:
        names = [parameter.name for parameter in self.kernel.params]
        signature = dict(zip(names, self.types + ("constexpr",) * len(self.constants), strict=True))
        aligned = {(i,): [["tt.divisibility", 16]] for i, name in enumerate(self.types) if name.startswith("*")}
        return ASTSource(self.kernel, signature, dict(self.constants), aligned)


class Binary(NamedTuple):
    name: str
    code: str  # PTX, or with `overlap` a cubin in hexadecimal
    shared_bytes: int
    layouts: list[dict[str, Any]]  # of each descriptor's blocks in shared memory


def options(warps: int, stages: int) -> dict[str, Any]:
    return {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": False}


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "pallas_kernels", "triton")


@functools.cache
def start(variant: Variant) -> Future[Binary]:
    """The source is parsed in this thread: early releases of Python 3.11 and 3.12 fail if two parse at once."""
    source = variant.source()
    identity: tuple[Any, ...] = (source.hash(), options(variant.warps, variant.stages), variant.capability)
    identity += (triton.__version__, variant.overlap and RELEASE + WAIT)
    path = cache_folder() / f"{hashlib.sha256(repr(identity).encode()).hexdigest()}.json"
    with contextlib.suppress(OSError, ValueError, TypeError):  # absent or damaged
        binary = Binary(*json.loads(path.read_text()))
        return THREADS.submit(lambda: binary)
    return THREADS.submit(_compile_and_keep, _parse(variant), path)


def _compile_and_keep(compile_parsed: Callable[[], Binary], path: Path) -> Binary:
    binary = compile_parsed()
    with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            json.dump(binary, file)
        os.replace(file.name, path)
    return binary


class _Backend(CUDABackend):
    """Keeps the descriptors' layouts, which jax-triton 0.3.1 drops."""

    def make_ttgir(self, module: Any, metadata: dict[str, Any], *settings: Any) -> Any:
        module = super().make_ttgir(module, metadata, *settings)
        self.layouts = metadata["tensordesc_meta"]
        return module


def _parse(variant: Variant) -> Callable[[], Binary]:
    """Returns the rest of the compilation."""
    backend, context = _Backend(GPUTarget("cuda", variant.capability, 32)), ir.context()
    settings = backend.parse_options(options(variant.warps, variant.stages))
    ir.load_dialects(context)
    backend.load_dialects(context)
    module = variant.source().make_ir(
        backend.target, settings, backend.get_codegen_implementation(settings), backend.get_module_map(), context
    )

    def rest(context: Any = context) -> Binary:  # the module must not outlive its context
        built = triton_lib.compile_ttir_to_ptx_inplace(module, backend, settings, variant.capability)
        code = built.binary
        if variant.overlap:
            code = backend.make_cubin(with_overlap(code), {}, settings, variant.capability).hex()
        return Binary(built.name, code, built.shared_mem_bytes, backend.layouts)

    return rest


def with_overlap(ptx: str) -> str:
    """Opens the kernel with the release, and with the wait unless it has placed its own."""
    opening = RELEASE if WAIT in ptx else RELEASE + WAIT
    patched, count = re.subn(r"(\.entry [^{]*\{)", rf"\1\n{opening}", ptx)
    assert count == 1, f"expected one kernel in the PTX, found {count}"
    return patched
