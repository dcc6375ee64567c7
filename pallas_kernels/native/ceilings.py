"""This CPU's ceilings, measured on the kernels' threads by the loops in ceilings.h."""

import functools
import time
from collections.abc import Callable

import numpy as np

from pallas_kernels.native.library import INSTRUCTION_SETS, instruction_sets, library, thread_count

BUFFER_BYTES = 1 << 29  # well beyond any cache; numpy asks for huge pages at this size


@functools.cache
def _buffer() -> np.ndarray:
    return np.ones(BUFFER_BYTES // 4 + 16, np.float32)


def _best_time(run: Callable[[int], float], passes: int) -> float:
    isa, times = INSTRUCTION_SETS.index(instruction_sets()[-1]), []
    for _ in range(passes):
        start = time.perf_counter()
        run(isa)
        times.append(time.perf_counter() - start)
    return min(times)


def read_bandwidth(passes: int = 30) -> float:
    """Bytes per second read from memory by all cores together, in the best pass."""
    start = -(-_buffer().ctypes.data // 64) * 64
    return BUFFER_BYTES / _best_time(lambda isa: library().pallas_read_memory(isa, start, BUFFER_BYTES // 4), passes)


def multiply_add_peak(passes: int = 250) -> float:
    """Float32 operations per second on all cores together, in the best pass, counting a multiply-add as two."""
    count = 12_000_000  # of 16 lanes, on each thread
    seconds = _best_time(lambda isa: library().pallas_multiply_in_registers(isa, count), passes)
    return 32 * count * thread_count() / seconds
