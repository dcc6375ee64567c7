"""A small model beside the engines, on one device: a vision tower, or Whisper."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxserve.models import loading
from jaxserve.models.checkpoint import Checkpoint
from jaxserve.models.decoder import split_model
from jaxserve.models.layers import Pass
from jaxserve.runner import kernels
from jaxserve.runner.versions import compiler_options, default_settings
from pallas_kernels import Kernels
from sharding import Layout, make_mesh

Program = tuple[Callable[..., Any], tuple[Any, ...]]  # it takes the model, a `Pass`, and arguments like these


class Standalone:
    """Loads a model, and compiles and runs each program once. Without a checkpoint, the weights are random."""

    @default_settings()
    def __init__(
        self, model: nnx.Module, checkpoint: Checkpoint | None, dtype: np.dtype, backend: str, **programs: Program
    ) -> None:
        recipes, self._assemble = split_model(model)
        if checkpoint:
            loading.check_checkpoint(recipes, checkpoint)
        self._layout = Layout(make_mesh(Layout().mesh))

        def build(ops: Kernels) -> None:
            read = loading.reader(checkpoint) if checkpoint else None
            self.kernels, self._weights = ops, loading.load_weights(recipes, read, self._layout, ops, dtype)
            self._compiled = {name: self._compile(*program) for name, program in programs.items()}
            for name, (_, arguments) in programs.items():
                jax.block_until_ready(self(name, *arguments))

        kernels.with_fallback(kernels.choose(backend, self._layout.mesh, True, 0), lambda _: "", build)

    def __call__(self, name: str, *arguments: Any) -> Any:
        return self._compiled[name](self._weights, *arguments)

    def close(self) -> None:
        for array in jax.tree.leaves(self._weights):
            array.delete()

    def _compile(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        def program(weights: list[Any], *given: Any) -> Any:
            return function(self._assemble(weights), Pass(self.kernels, 0, self._layout), *given)

        mesh, whole, everywhere = self._layout.mesh, self._layout.spec(), self._layout.sharding()
        like = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=everywhere), arguments)
        mapped = jax.shard_map(program, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
        options = compiler_options(mesh.devices.flat[0].platform) | dict(self.kernels.compiler_options)
        return jax.jit(mapped).lower(self._weights, *like).compile(options)
