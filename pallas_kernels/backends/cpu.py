"""The C++ back end for CPUs."""

from pallas_kernels.backends import Kernels, Unavailable


def instruction_sets() -> tuple[str, ...]:
    raise Unavailable("the CPU kernels are not built")


def load(*, exact: bool = True, isa: str | None = None) -> Kernels:
    raise Unavailable("the CPU kernels are not built")
