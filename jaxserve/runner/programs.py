"""Every program that the engine will ever run, compiled ahead of time so that no request waits for a compile."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding
from jax.stages import Compiled

from jaxserve.models.decoder import CausalLM
from jaxserve.models.layers import Pass
from jaxserve.protocol import limits
from jaxserve.runner import forward, sampler
from jaxserve.runner.rows import COLUMN
from jaxserve.runner.shapes import MIN_BUCKET, Shapes
from jaxserve.runner.state import State, new_state, read_page, set_history, set_pages, state_specs, write_page
from jaxserve.runner.versions import compiler_options
from pallas_kernels import Kernels
from sharding import RULES, ordered_sum, partition_spec

LOOP_ROWS = MIN_BUCKET  # with more sequences a step is long enough to hide the host's work behind it
PAGE_UPDATES = 1024  # in one call of the `set_pages` program

Key = tuple[str, int]  # a program's name and its bucket


@dataclass(frozen=True)
class LoadedModel:
    """A model split once into its structure and a few large arrays, which is all that a step is passed."""

    assemble: Callable[[Sequence[Any]], CausalLM]
    weights: list[Array]
    mesh: Mesh
    kernels: Kernels
    dtype: np.dtype
    exact: bool

    def run(self, rows: Array | int) -> Pass:
        total = ordered_sum if self.exact else lax.psum
        return Pass(self.kernels, rows, lambda x, axis: total(x, RULES[axis]))  # type: ignore[arg-type]


class Programs:
    """The programs of one model at one set of shapes."""

    def __init__(self, model: LoadedModel, shapes: Shapes) -> None:
        self.model, self.shapes = model, shapes
        structure = model.assemble(model.weights)
        specs = [segment.spec for segment in structure.segments]
        self._state_specs = state_specs(len(specs))
        allocate = partial(new_state, shapes, specs, structure.hidden_size, model.kernels, model.dtype)
        self.new_state = jax.jit(self._on_mesh(allocate, (), self._state_specs))
        self._state = jax.tree.map(self._placed, jax.eval_shape(self.new_state), self._state_specs)

    def keys(self) -> list[Key]:
        shapes = self.shapes
        return [
            *(("forward", tokens) for tokens in shapes.token_buckets),
            *([("decode_loop", LOOP_ROWS)] if shapes.max_repeats > 1 else []),
            *(("sample_with_extras", rows) for rows in shapes.row_buckets(extras=True)),
            *(("sample", rows) for rows in shapes.row_buckets(extras=False)),
            ("set_pages", PAGE_UPDATES),
            ("set_history", 1),
        ]

    def compile(self, keys: Sequence[Key]) -> dict[Key, Compiled]:
        """Traces in this thread while others compile, which needs no GIL."""
        platform = self.model.mesh.devices.flat[0].platform
        traced: Iterable[tuple[Key, Any]] = ((key, self._trace(*key)) for key in keys)
        if platform == "gpu":  # tracing starts the kernels' own compiles, and lowering waits for them
            traced = list(traced)
        options = compiler_options(platform) | dict(self.model.kernels.compiler_options)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            futures = {key: pool.submit(each.lower().compile, options) for key, each in traced}
            return {key: future.result() for key, future in futures.items()}

    def _trace(self, name: str, size: int) -> Any:
        shapes, weights, state, replicated = self.shapes, self.model.weights, self._state, partition_spec()

        def host(*shape: int, dtype: Any = np.int32) -> jax.ShapeDtypeStruct:
            return self._placed(jax.ShapeDtypeStruct(shape, dtype), replicated)

        batch, rows, bias = (
            host(forward.packed_size(shapes, size)),
            host(size, len(COLUMN)),
            limits.MAX_LOGIT_BIAS_ENTRIES,
        )
        page = tuple(self._placed(c.update(shape=(c.shape[0], 1, *c.shape[2:])), c.sharding.spec) for c in state.caches)
        with_result = (self._state_specs, replicated)
        function, arguments, outputs = {
            "forward": (partial(self._forward, size), (weights, batch), self._state_specs),
            "decode_loop": (self._decode_loop, (weights, batch, rows, host()), with_result),
            "sample": (self._sample, (weights, rows), with_result),
            "sample_with_extras": (
                self._sample,
                (weights, rows, host(size, -(-shapes.vocab_size // 32), dtype=np.uint32)),
                with_result,
            ),
            "set_pages": (set_pages, (host(3, size),), self._state_specs),
            "set_history": (
                set_history,
                (host(), host(shapes.vocab_size), host(bias), host(bias, dtype=np.float32)),
                self._state_specs,
            ),
            "read_page": (
                lambda state, page: (state, read_page(state.caches, page)),
                (host(),),
                (self._state_specs, self._state_specs.caches),
            ),
            "write_page": (write_page, (host(), page), self._state_specs),
        }[name]
        inputs = jax.tree.map(lambda array: array.sharding.spec, (state, *arguments))
        program = self._on_mesh(function, inputs, outputs)
        program.__name__ = f"{name}_{size}"  # as a profile shows it
        return jax.jit(program, donate_argnums=0).trace(state, *arguments)

    def _on_mesh(self, function: Any, inputs: Any, outputs: Any) -> Any:
        return jax.shard_map(function, mesh=self.model.mesh, in_specs=inputs, out_specs=outputs, check_vma=False)

    def _placed(self, array: Any, spec: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=NamedSharding(self.model.mesh, spec))

    def _forward(self, tokens: int, state: State, weights: list[Array], packed: Array) -> State:
        batch = forward.unpack(packed, self.shapes, tokens)
        state, run = set_pages(state, batch.page_updates), self.model.run(batch.query_starts[-1])
        return forward.forward(self.model.assemble(weights), run, state, batch, self.shapes.page_size)

    def _sample(self, state: State, weights: list[Array], rows: Array, allowed: Array | None = None) -> Any:
        return sampler.sample(self.model.assemble(weights), self.model.run(0), state, rows, self.shapes, allowed)

    def _decode_loop(self, state: State, weights: list[Array], packed: Array, rows: Array, repeats: Array) -> Any:
        """Up to `repeats` decode steps, ending early when every sequence has. Tokens are `[rows, max_repeats]`."""
        batch = forward.unpack(packed, self.shapes, LOOP_ROWS)
        model, run = self.model.assemble(weights), self.model.run(batch.query_starts[-1])

        def unfinished(carry: tuple[Array, State, Array]) -> Array:
            step, state, _ = carry
            return (step < repeats) & jnp.any(~state.done[batch.slots] & (batch.slots != self.shapes.spare_slot))

        def decode(carry: tuple[Array, State, Array]) -> tuple[Array, State, Array]:
            step, state, tokens = carry
            state = forward.forward(model, run, state, batch, self.shapes.page_size)
            state, drawn = sampler.sample(model, run, state, rows, self.shapes)
            return step + 1, state, lax.dynamic_update_slice_in_dim(tokens, drawn, step, axis=1)

        tokens = jnp.full((LOOP_ROWS, self.shapes.max_repeats), sampler.SKIPPED, jnp.int32)
        return lax.while_loop(unfinished, decode, (jnp.int32(0), set_pages(state, batch.page_updates), tokens))[1:]
