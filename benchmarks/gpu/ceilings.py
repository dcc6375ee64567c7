"""What this device can do at best: the bandwidth of a copy, and the rate of a large matmul."""

import functools

from benchmarks.gpu.timing import OPTIONS, Record, Timed, normal
from pallas_kernels.selftest import timing


@functools.cache
def copy_bandwidth() -> float:
    """Bytes read plus bytes written, per second."""
    return timing.copy_bandwidth(normal((2**15, 2**15)))


@functools.cache
def matmul_rate() -> float:
    """bfloat16 operations per second."""
    x, *weights = (normal((8192, 8192), seed=seed) for seed in range(3))
    timed = Timed(lambda a, b: a @ b.T, (x,), weights)
    return 2 * 8192**3 / timed.seconds(timed.trace().lower().compile(OPTIONS))


def run(record: Record) -> None:
    record("copy of 2 GiB", gb_per_s=copy_bandwidth() / 1e9)
    record("cuBLAS bfloat16 8192x8192x8192", tflops=matmul_rate() / 1e12)
