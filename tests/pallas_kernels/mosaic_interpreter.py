"""Runs Mosaic GPU kernels under JAX's interpreter, with its race detector, filling its gaps.

It shows a kernel's logic and its use of barriers, not the hardware's order of sums.
"""

import contextlib
import dataclasses
import io
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.pallas.mosaic_gpu import primitives
from jax._src.pallas.mosaic_gpu.interpret.race_detection_state import GPURaceDetectionState
from jax._src.state.primitives import ref_get, ref_set
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import Unavailable
from pallas_kernels.backends import mosaic, reference

REGISTERS = 3  # the interpreter's number for that memory space


def load():
    """Mosaic attention over the reference's other ops. Without a GPU, call it inside `interpreting`."""
    if jax.default_backend() == "gpu":
        try:
            mosaic.load()
        except Unavailable as error:
            pytest.skip(str(error))
    return mosaic.with_mosaic_attention(dataclasses.replace(reference.load(), activation_dtype=np.dtype))


def store_accumulator(accumulator, value):
    ref_set(accumulator, ..., value)


def wgmma(accumulator, a, b):
    """Unlike the interpreter's own, takes `a` from registers too, and shows its reads to the race detector."""
    left, right = (operand[...].astype(jnp.float32) for operand in (a, b))
    plgpu.commit_smem()  # the real instruction reads through the async proxy
    # Not a matrix product, whose bits on a CPU depend on the row.
    store_accumulator(accumulator, ref_get(accumulator, ...) + (left[:, :, None] * right).sum(axis=1))


def ignoring_registers(name):
    """The detector reports races on accumulators, whose registers no other thread has."""
    check = getattr(GPURaceDetectionState, name)

    def check_memory(self, thread, clock, buffer, *args, **kwargs):
        if buffer.memory_space_id != REGISTERS:
            check(self, thread, clock, buffer, *args, **kwargs)

    return mock.patch.object(GPURaceDetectionState, name, check_memory)


@contextlib.contextmanager
def interpreting():
    """Fails on a race, which JAX 0.11 only prints."""
    with (
        mock.patch.object(primitives, "wgmma_accumulator_store", store_accumulator),
        mock.patch.object(plgpu, "wgmma", wgmma),
        ignoring_registers("check_read"),
        ignoring_registers("check_write"),
        # The detector takes any two accesses to a union as overlapping, even to separate warpgroups' rows.
        mock.patch.object(plgpu, "RefUnion", lambda *members: members),
        plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        yield
    assert "RACE DETECTED" not in printed.getvalue()
