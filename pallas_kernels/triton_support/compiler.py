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
import threading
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
PARSING = threading.Lock()  # early releases of Python 3.11 and 3.12 can fail when two threads parse at once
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
    with PARSING:
        source = variant.source().hash()
    identity: tuple[Any, ...] = (source, options(variant.warps, variant.stages), variant.capability, triton.__version__)
    identity += (variant.overlap and RELEASE + WAIT,)
    return THREADS.submit(_read_or_compile, variant, hashlib.sha256(repr(identity).encode()).hexdigest())


def _read_or_compile(variant: Variant, key: str) -> Binary:
    path = cache_folder() / f"{key}.json"
    with contextlib.suppress(OSError, ValueError, TypeError):  # absent or damaged
        return Binary(*json.loads(path.read_text()))
    binary = _compile(variant)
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


def _compile(variant: Variant) -> Binary:
    backend, context = _Backend(GPUTarget("cuda", variant.capability, 32)), ir.context()
    settings = backend.parse_options(options(variant.warps, variant.stages))
    ir.load_dialects(context)
    backend.load_dialects(context)
    with PARSING:
        module = variant.source().make_ir(
            backend.target, settings, backend.get_codegen_implementation(settings), backend.get_module_map(), context
        )
    built = triton_lib.compile_ttir_to_ptx_inplace(module, backend, settings, variant.capability)
    code = built.binary
    if variant.overlap:
        code = backend.make_cubin(with_overlap(code), {}, settings, variant.capability).hex()
    return Binary(built.name, code, built.shared_mem_bytes, backend.layouts)


def with_overlap(ptx: str) -> str:
    """Opens the kernel with the release, and with the wait unless it has placed its own."""
    opening = RELEASE if WAIT in ptx else RELEASE + WAIT
    patched, count = re.subn(r"(\.entry [^{]*\{)", rf"\1\n{opening}", ptx)
    assert count == 1, f"expected one kernel in the PTX, found {count}"
    return patched
