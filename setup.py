"""Builds the CPU kernels. If that fails the install goes on, and the engine runs on the reference kernels."""

import importlib.util
import os
import platform
from concurrent.futures import ThreadPoolExecutor
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

NATIVE = "pallas_kernels/native"
KERNELS = f"{NATIVE}/kernels.cc"
FLAGS = ["-std=c++17", "-O2", "-g0", "-ftree-vectorize", "-fvisibility=hidden", "-fno-math-errno", "-pthread"]
FLAGS += ["-fno-fast-math", "-ffp-contract=off"]  # the source alone decides every rounding
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
# GCC 12 warns about its own AVX-512 header.
X86_SETS = {"avx2": AVX2, "avx512": [*AVX2, "-mavx512f", "-mavx512bw", "-Wno-maybe-uninitialized"]}
INSTRUCTION_SETS = {"portable": [], **(X86_SETS if platform.machine() in ("x86_64", "amd64") else {})}


class BuildKernels(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        """The library is loaded by ctypes and uses nothing of Python's, so its name carries no version."""
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext: Extension) -> None:
        jaxlib = importlib.util.find_spec("jaxlib")
        if jaxlib is None or jaxlib.origin is None:
            raise CompileError("jaxlib, which supplies the FFI headers, is not installed")
        flags = [*FLAGS, "-I.", "-isystem", os.path.join(os.path.dirname(jaxlib.origin), "include")]
        units = [(source, "", []) for source in ext.sources if source != KERNELS]
        units += [(KERNELS, isa, [f"-DISA={isa}", *extra]) for isa, extra in INSTRUCTION_SETS.items()]

        def compile_unit(unit: tuple[str, str, list[str]]) -> str:
            source, folder, extra = unit
            output = os.path.join(self.build_temp, folder)
            return self.compiler.compile([source], output_dir=output, extra_postargs=flags + extra)[0]

        with ThreadPoolExecutor(os.cpu_count()) as threads:
            objects = list(threads.map(compile_unit, units))
        path = self.get_ext_fullpath(ext.name)
        self.compiler.link_shared_object(objects, path, extra_postargs=["-pthread", "-ldl"], target_lang="c++")


setup(
    ext_modules=[Extension("pallas_kernels.native.libkernels", sorted(glob(f"{NATIVE}/*.cc")), optional=True)],
    cmdclass={"build_ext": BuildKernels},
)
