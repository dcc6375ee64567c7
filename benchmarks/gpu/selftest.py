"""What `jaxserve selftest` checks, with the reference's time beside each kernel's."""

import contextlib

from benchmarks.gpu.timing import Record
from pallas_kernels import Kernels, Unavailable, load
from pallas_kernels.selftest import check, standard_sizes


def run(record: Record) -> None:
    back_ends: list[tuple[Kernels, tuple[str, ...] | None]] = [(load("triton"), None)]
    with contextlib.suppress(Unavailable):
        back_ends.append((load("mosaic"), ("attention", "experts")))
    for kernels, ops in back_ends:
        for result in check(kernels, standard_sizes(kernels, "bfloat16"), timed=True, ops=ops):
            name = f"{kernels.name} {result.op}, {result.shape}"
            if result.failure or not (result.seconds and result.reference_seconds):
                record(name, error=result.failure)
                continue
            times = {"us": result.seconds * 1e6, "speed_vs_reference": result.reference_seconds / result.seconds}
            record(name, difference=result.error, **times, share_of_roofline=result.roofline)
