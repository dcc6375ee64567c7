"""Every program that the engine will ever run, compiled ahead of time so that no request waits for a compile."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding
from jax.stages import Compiled

from jaxserve.models.decoder import CausalLM
from jaxserve.models.layers import Pass
from jaxserve.models.weights import Target
from jaxserve.protocol import limits
from jaxserve.runner import adapters, forward, packing, sampler, taps
from jaxserve.runner import state as slots
from jaxserve.runner.restart import OFF, RestartCache
from jaxserve.runner.rows import COLUMN
from jaxserve.runner.shapes import MIN_BUCKET, Shapes
from jaxserve.runner.state import State
from jaxserve.runner.versions import compiler_options
from pallas_kernels import Kernels
from sharding import Layout
from sharding.collectives import gather

LOOP_ROWS = MIN_BUCKET  # with more sequences a step is long enough to hide the host's work behind it
PAGE_UPDATES = 1024  # in one call of the `set_pages` program
PAGE_BATCH = 8  # pages in one copy between the device and the host
PAGE_TRANSFERS = [(name, size) for name in ("read_pages", "write_pages") for size in (1, PAGE_BATCH)]

Key = tuple[str, int]  # a program's name and its bucket


@dataclass(frozen=True)
class LoadedModel:
    """A model split once into its structure and a few large arrays, which is all that a step is passed."""

    assemble: Callable[[Sequence[Any]], CausalLM]
    weights: list[Any]  # arrays; or, to look at the programs without running them, their shapes and shardings
    layout: Layout
    kernels: Kernels
    dtype: np.dtype
    restart_cache: RestartCache = OFF

    @cached_property
    def structure(self) -> CausalLM:
        return self.assemble(self.weights)

    @property
    def platform(self) -> str:
        return self.layout.mesh.devices.flat[0].platform


class Programs:
    """The programs of one model at one set of shapes.

    Each takes the state, the weights and arrays from the host, and returns the state and a result. Every device gets
    the host's arrays whole and picks its data shard's part, and has the whole result. So any one host can drive them.
    """

    def __init__(self, model: LoadedModel, shapes: Shapes) -> None:
        self.model, self.shapes, self.layout = model, shapes, model.layout
        self._state_specs = slots.state_specs(shapes, model.structure, model.layout)
        state = model.restart_cache.value(self._state_shapes, arguments=True)
        self.state = jax.tree.map(self._placed, state, self._state_specs)

    def allocator(self) -> Compiled:
        """The program that makes an empty state."""

        def build(_: object) -> dict[str, Compiled]:
            return {"new_state": self._allocation().lower().compile()}

        return self.model.restart_cache.programs(self, ["new_state"], build, self.layout.mesh)["new_state"]

    def keys(self) -> list[Key]:
        shapes = self.shapes
        return [
            *(("forward", tokens) for tokens in shapes.token_buckets),
            *([("decode_loop", LOOP_ROWS)] if shapes.max_repeats > 1 else []),
            *(("sample_with_extras", rows) for rows in shapes.row_buckets(extras=True)),
            *(("sample", rows) for rows in shapes.row_buckets(extras=False)),
            ("set_pages", PAGE_UPDATES),
            ("set_history", 1),
            *([("read_load", 1)] if self.state.expert_load else []),
            *([("set_adapter", 1), ("choose_adapter", 1)] if shapes.adapters else []),
            *(("read_taps", tokens) for tokens in shapes.token_buckets if shapes.taps),
            *(("set_inputs", tokens) for tokens in shapes.token_buckets if shapes.images),
        ]

    def compile(self, keys: Sequence[Key]) -> dict[Key, Compiled]:
        """Or loads what an earlier start compiled. Every attribute of this object is part of a program's name there."""
        return self.model.restart_cache.programs(self, keys, self._compile, self.layout.mesh)

    def _compile(self, keys: Sequence[Key]) -> dict[Key, Compiled]:
        """Traces in this thread while others compile, which needs no GIL."""
        platform = self.model.platform
        traced: Iterable[tuple[Key, Any]] = ((key, self.trace(*key)) for key in keys)
        if platform == "gpu":  # tracing starts the kernels' own compiles, and lowering waits for them
            traced = list(traced)
        options = {key: compiler_options(platform, key[0]) | dict(self.model.kernels.compiler_options) for key in keys}
        pool = ThreadPoolExecutor(os.cpu_count())
        try:
            futures = {key: pool.submit(each.lower().compile, options[key]) for key, each in traced}
            return {key: future.result() for key, future in futures.items()}
        finally:
            pool.shutdown(cancel_futures=True)  # so Ctrl-C waits only for the compiles under way

    def trace(self, name: str, size: int) -> Any:
        shapes, layout, everywhere, bias = self.shapes, self.layout, self.layout.spec(), limits.MAX_LOGIT_BIAS_ENTRIES

        def host(*shape: int, dtype: Any = np.int32) -> jax.ShapeDtypeStruct:
            return self._placed(jax.ShapeDtypeStruct(shape, dtype), everywhere)

        def changing(function: Callable[..., State]) -> Callable[..., Any]:
            return lambda state, _, *arguments: (function(layout, state, *arguments), None)

        batch, rows = host(shapes.shards, packing.packed_size(shapes, size)), host(shapes.shards, size, len(COLUMN))
        mask = host(shapes.shards, size, -(-shapes.vocab_size // 32), dtype=np.uint32)
        history = host(shapes.vocab_size), host(bias), host(bias, dtype=np.float32)
        embeddings = host(shapes.shards, size, self.state.hidden.shape[1], dtype=np.float32)
        page_spec = layout.spec(*slots.PAGE_AXES)
        page = [self._placed(c.update(shape=(c.shape[0], 1, *c.shape[2:])), page_spec) for c in self.state.caches]
        layer = (adapters.layer_shapes(target, shapes.adapter_rank) for target in self._targets().values())
        adapter_layer = [host(*shape, dtype=dtype) for arrays in layer for shape, dtype in arrays]
        programs: dict[str, tuple[Any, list[Any], Any]] = {
            "forward": (partial(self._forward, size), [batch], None),
            "decode_loop": (self._decode_loop, [batch, rows, host()], everywhere),
            "sample": (self._sample, [rows], everywhere),
            "sample_with_extras": (self._sample, [rows, mask], everywhere),
            "set_pages": (changing(slots.set_pages), [host(4, size)], None),
            "set_history": (changing(slots.set_history), [host(), host(), *history], None),
            "set_inputs": (changing(slots.set_inputs), [embeddings], None),
            "set_adapter": (self._set_adapter, [host(), *adapter_layer], None),
            "choose_adapter": (changing(slots.choose_adapter), [host(), host(), host()], None),
            "read_taps": (self._read_taps, [host(), host(size)], everywhere),
            "read_load": (lambda state, _: slots.read_load(layout, state), [], everywhere),
            "read_pages": (lambda s, _, *at: (s, slots.read_pages(layout, s, *at)), [host(), host(size)], page_spec),
            "write_pages": (changing(slots.write_pages), [host(), host(size), [tuple(page)] * size], None),
        }
        function, arguments, result = programs[name]
        inputs = (self.state, self.model.weights, *arguments)
        specs = jax.tree.map(lambda array: array.sharding.spec, inputs)
        program = self._on_mesh(function, specs, (self._state_specs, result))
        program.__name__ = f"{name}_{size}"  # as a profile shows it
        return jax.jit(program, donate_argnums=0).trace(*inputs)

    def _allocation(self) -> Any:
        model = self.model
        allocate = partial(slots.new_state, self.shapes, model.structure, model.layout, model.kernels, model.dtype)
        return jax.jit(self._on_mesh(allocate, (), self._state_specs))

    def _state_shapes(self) -> State:
        return jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype), self._allocation().eval_shape())

    def _on_mesh(self, function: Any, inputs: Any, outputs: Any) -> Any:
        return jax.shard_map(function, mesh=self.layout.mesh, in_specs=inputs, out_specs=outputs, check_vma=False)

    def _placed(self, array: Any, spec: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=NamedSharding(self.layout.mesh, spec))

    def _own(self, array: Array) -> Array:
        return array[self.layout.index("batch")]

    def _from_all(self, array: Array) -> Array:
        return gather(array[None], self.layout.axes("batch"))

    def _enter(self, state: State, packed: Array, tokens: int) -> tuple[State, packing.Batch, Pass]:
        batch = packing.unpack(self._own(packed), self.shapes, tokens)
        run = Pass(self.model.kernels, batch.query_starts[-1], self.layout)
        return slots.set_pages(self.layout, state, batch.page_updates), batch, run

    def _forward(self, tokens: int, state: State, weights: list[Array], packed: Array) -> Any:
        state, batch, run = self._enter(state, packed, tokens)
        return forward.forward(self.model.assemble(weights), run, state, batch, self.shapes), None

    def _targets(self) -> dict[str, Target]:
        return adapters.targets(self.model.structure) if self.shapes.adapters else {}

    def _set_adapter(self, state: State, _: object, *arguments: Array) -> Any:
        return state._replace(banks=adapters.set_layer(self.layout, self._targets(), state.banks, *arguments)), None

    def _read_taps(self, state: State, _: object, shard: Array, places: Array) -> Any:
        width = len(self.shapes.taps) * self.model.structure.hidden_size
        return state, taps.read(self.layout, state.taps, shard, places, width)

    def _sample(self, state: State, weights: list[Array], rows: Array, *allowed: Array) -> Any:
        model, run = self.model.assemble(weights), Pass(self.model.kernels, 0, self.layout)
        with jax.named_scope("sampler"):
            state, result = sampler.sample(model, run, state, self._own(rows), self.shapes, *map(self._own, allowed))
            return state, self._from_all(result)

    def _decode_loop(self, state: State, weights: list[Array], packed: Array, rows: Array, repeats: Array) -> Any:
        """Up to `repeats` decode steps, ending early when every sequence has. Tokens are `[rows, max_repeats]`."""
        (state, batch, run), model, rows = (
            self._enter(state, packed, LOOP_ROWS),
            self.model.assemble(weights),
            self._own(rows),
        )
        in_step = tuple(axis for axis in self.layout.axes("experts") if axis in self.layout.axes("batch"))

        def unfinished(carry: tuple[Array, State, Array]) -> Array:
            step, state, _ = carry
            running = jnp.sum(~state.done[batch.slots] & (batch.slots != self.shapes.spare_slot))
            return (step < repeats) & (lax.psum(running, in_step) > 0)  # a shard's experts serve the others too

        def decode(carry: tuple[Array, State, Array]) -> tuple[Array, State, Array]:
            step, state, tokens = carry
            state = forward.forward(model, run, state, batch, self.shapes)
            with jax.named_scope("sampler"):
                state, drawn = sampler.sample(model, run, state, rows, self.shapes)
            return step + 1, state, lax.dynamic_update_slice_in_dim(tokens, drawn, step, axis=1)

        tokens = jnp.full((LOOP_ROWS, self.shapes.max_repeats), sampler.SKIPPED, jnp.int32)
        _, state, tokens = lax.while_loop(unfinished, decode, (jnp.int32(0), state, tokens))
        return state, self._from_all(tokens)
