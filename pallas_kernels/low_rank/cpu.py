"""Low-rank terms on a CPU. The kernel is in cpu.h, and sorts the tokens itself."""

import numpy as np
from jax import Array

from pallas_kernels.low_rank.reference import Bank, Groups, check_low_rank
from pallas_kernels.matmul.cpu import activation_code
from pallas_kernels.native.library import call, like


def add_low_rank(
    y: Array,
    x: Array,
    bank: Bank,
    layer: Array | int,
    groups: Groups,
    rows: Array | int,
    *,
    widths: tuple[int, ...],
    activation: str = "",
    isa: str,
) -> Array:
    check_low_rank(y, x, bank, widths, activation)
    result, code = like(x, (len(x), widths[0] if activation else sum(widths))), activation_code(activation or "silu")
    arrays, aliases = (y, x, *bank, groups.choices, np.array(widths, np.int32)), None if activation else {0: 0}
    return call(
        "add_low_rank", result, arrays, (layer, rows), isa=isa, aliases=aliases, gated=bool(activation), activation=code
    )
