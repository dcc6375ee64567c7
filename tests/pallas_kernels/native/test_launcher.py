"""The overlapping GPU launcher, against a mock of the CUDA driver."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

triton = pytest.importorskip("triton")
SCRIPT = """
import ctypes, json
from pallas_kernels.triton_support import overlap
from pallas_kernels.triton_support.compiler import Binary
from pallas_kernels.triton_support.target import Window

layout = {"elem_type": 10, "elem_size": 2, "swizzle": 3, "block_size": [16, 64]}  # Triton's codes for bfloat16 and 128B
binary = Binary("copy", b"\\x7fELF".hex(), 70000, [layout])
call = overlap.register(binary, 4, (5, 6), [Window((100, 256), (256, 1), (16, 64)), None, -7, None])
launch = overlap.launcher().pallas_cuda_launch_now
launch.argtypes, launch.restype = [ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t], ctypes.c_char_p
buffers = (ctypes.c_void_p * 3)(1024, 2048, 4096)
cases = [(call, 9, 3), (call, 9, 3), (call, None, 3), (call + 1, 9, 3)]
print(json.dumps([(launch(call, stream, buffers, count) or b"").decode() for call, stream, count in cases]))
"""


@pytest.mark.skipif(not shutil.which("g++"), reason="g++ is not installed")
def test_the_driver_gets_the_kernel_once_and_its_parameters_in_tritons_order(tmp_path):
    pytest.importorskip("pallas_kernels.triton_support.launch", exc_type=ImportError)
    header, source = (
        Path(triton.__file__).parent / "backends/nvidia/include",
        Path(__file__).with_name("mock_driver.cc"),
    )
    subprocess.run(["g++", "-shared", "-fPIC", f"-I{header}", source, "-o", tmp_path / "libcuda.so.1"], check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment, text=True)
    *calls, errors = map(json.loads, output.splitlines())

    window = {"shape": [256, 100], "stride": 512, "block": [64, 16], "bfloat16": 1, "swizzle_128": 1}
    launch = {"grid": [5, 6, 1], "threads": 128, "shared": 70000, "stream": 9, "early": 1}
    launch["parameters"] = [1024, 100, 256, 256, 1, 2048, -7, 4096, 0, 0]
    assert calls == [window, {"function": "copy"}, {"most_shared": 70000}, launch, window, launch]
    assert errors[:3] == ["", "", "cuStreamGetCtx failed: invalid resource handle"]
    assert "compiled in another process" in errors[3]
