"""What `jaxserve selftest` checks, with the reference's time beside each kernel's."""

import contextlib

from benchmarks.gpu.timing import Record
from pallas_kernels import Kernels, Unavailable, load
from pallas_kernels.selftest import check_all


def run(record: Record) -> None:
    back_ends: list[tuple[Kernels, tuple[str, ...] | None]] = [(load("triton"), None)]
    with contextlib.suppress(Unavailable):
        back_ends.append((load("mosaic"), ("attention", "experts")))
    for kernels, ops in back_ends:
        for result in check_all(kernels, "bfloat16", ops):
            name = f"{kernels.name} {result.op}, {result.shape}"
            figures: dict[str, object] = {"error": result.failure} if result.failure else {"difference": result.error}
            if result.seconds and result.reference_seconds:
                figures |= {"us": result.seconds * 1e6, "share_of_roofline": result.roofline}
                figures["speed_vs_reference"] = result.reference_seconds / result.seconds
            record(name, **figures)
