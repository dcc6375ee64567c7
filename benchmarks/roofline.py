"""This machine's ceilings on the kernels' threads: `python -m benchmarks.roofline`."""

import time
from collections.abc import Callable

import numpy as np

from pallas_kernels.native.library import INSTRUCTION_SETS, instruction_sets, library, thread_count

BUFFER_BYTES = 1 << 30  # well beyond any cache; numpy asks for huge pages at this size


def _best_time(run: Callable[[int], float], repeats: int) -> float:
    isa, times = INSTRUCTION_SETS.index(instruction_sets()[-1]), []
    for _ in range(repeats):
        start = time.perf_counter()
        run(isa)
        times.append(time.perf_counter() - start)
    return min(times)


def read_bandwidth() -> float:
    """Bytes per second read from memory by all cores together: the best pass in about a second."""
    buffer = np.ones(BUFFER_BYTES // 4 + 16, np.float32)
    start = -(-buffer.ctypes.data // 64) * 64
    return BUFFER_BYTES / _best_time(lambda isa: library().pallas_read_memory(isa, start, BUFFER_BYTES // 4), 30)


def multiply_add_peak() -> float:
    """Float32 operations per second on all cores together, counting a multiply-add as two."""
    count = 12_000_000  # of 16 lanes, on each thread
    return 32 * count * thread_count() / _best_time(lambda isa: library().pallas_multiply_in_registers(isa, count), 250)


if __name__ == "__main__":
    print(f"{instruction_sets()[-1]}, {thread_count()} threads")
    print(f"read bandwidth  {read_bandwidth() / 1e9:6.1f} GB/s")
    print(f"float32 peak    {multiply_add_peak() / 1e9:6.1f} GFLOP/s")
