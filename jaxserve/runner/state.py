"""What lives on the device between steps. Every program takes it donated and updates it in place."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxserve.models.decoder import AttentionSpec, CausalLM
from jaxserve.protocol import limits
from jaxserve.protocol.step import NO_ADAPTER
from jaxserve.runner import adapters, taps
from jaxserve.runner.shapes import Shapes
from pallas_kernels import Kernels
from sharding import Layout
from sharding.collectives import gather

# A slot's `marks` hold, per token id, these two flags and above them how often the output has it.
IN_PROMPT, STOPS, ONE_OUTPUT = 1, 2, 4
CACHE_AXES = ("layers", "batch", "heads")  # of its layers, pages and KV heads
PAGE_AXES = ("layers", None, "heads")


class Located(NamedTuple):
    """Where a step's tokens belong, settled when it enters the model."""

    positions: Any  # [tokens]
    destinations: Any  # [tokens], as `rotate_and_store` takes them
    slots: Any  # [sequences]
    query_starts: Any  # [sequences + 1]
    kv_lengths: Any  # [sequences]


class State(NamedTuple):
    """One device's view. Each data shard has its own. From `page_table` on, all are indexed by slot."""

    caches: tuple[Array, ...]  # one per segment of the model
    hidden: Array  # [tokens, hidden]: the forward pass leaves its output here for the sampler
    handed_on: Any  # on a pipeline, [tokens, hidden]: what the stage before this one computed last
    in_pipeline: Any  # on a pipeline, a `Located` whose first axis is the steps in flight, newest first
    expert_load: tuple[Array, ...]  # int32 [layers, experts] for each segment whose experts are split
    taps: Any  # if a drafter asks for them, [pages * page size, features]
    banks: adapters.Banks  # empty without LoRA
    page_table: Array
    lengths: Array  # tokens whose keys and values are stored
    last_tokens: Array  # the newest sampled token, which is the next input
    done: Array  # it met EOS or its budget, so the steps already queued skip it
    marks: Array  # [slots, vocabulary]; this and the bias are set only for sequences that use them
    bias_ids: Array
    bias_values: Array
    adapters: Any  # with LoRA, each one's place in the banks


def state_specs(shapes: Shapes, model: CausalLM, layout: Layout) -> Any:
    per_shard, per_stage, staged = layout.spec("batch"), layout.spec(("batch", "layers")), layout.count("layers") > 1
    specs: list[Any] = [
        (layout.spec(*CACHE_AXES),) * len(model.segments),
        per_stage,
        per_stage if staged else None,
        Located(*[per_shard] * len(Located._fields)) if staged else None,
        tuple(layout.spec("layers", "batch") for segment in model.segments if segment.counted_experts),
        layout.spec(*taps.AXES) if shapes.taps else None,
        adapters.bank_specs(model, layout) if shapes.adapters else {},
    ]
    specs += [per_shard] * (len(State._fields) - len(specs))
    return State(*specs)._replace(adapters=per_shard if shapes.adapters else None)


def cache_shape(spec: AttentionSpec, pages: int, page_size: int, kernels: Kernels) -> tuple[int, ...]:
    """Per shard."""
    width = spec.head_dim + -spec.head_dim % kernels.head_alignment
    return (spec.layers, pages, spec.kv_heads, 1 if spec.latent_size else 2, page_size, width)


def new_state(shapes: Shapes, model: CausalLM, layout: Layout, kernels: Kernels, dtype: np.dtype) -> State:
    slots, tokens, staged = shapes.max_sequences + 1, shapes.token_buckets[-1], shapes.stages > 1
    hidden = jnp.zeros((tokens, model.hidden_size), kernels.activation_dtype(dtype))
    sizes = (tokens, tokens, (sequences := shapes.sequences(tokens)), sequences + 1, sequences)
    caches = (cache_shape(segment.spec, shapes.num_pages, shapes.page_size, kernels) for segment in model.segments)
    loads = ((s.mlp_stages[0].size, s.counted_experts) for s in model.segments if s.counted_experts)
    tapped = taps.store_shape(shapes, model.hidden_size, layout)
    return State(
        caches=tuple(kernels.allocate(shape, jnp.dtype(shapes.cache_dtype or dtype)) for shape in caches),
        hidden=hidden,
        handed_on=hidden if staged else None,
        in_pipeline=Located(*(jnp.zeros((shapes.stages, size), jnp.int32) for size in sizes)) if staged else None,
        expert_load=tuple(jnp.zeros(shape, jnp.int32) for shape in loads),
        taps=kernels.allocate(tapped, taps.bits(dtype)) if shapes.taps else None,
        banks=adapters.new_banks(model, shapes, dtype) if shapes.adapters else {},
        page_table=jnp.zeros((slots, shapes.max_pages), jnp.int32),
        lengths=jnp.zeros(slots, jnp.int32),
        last_tokens=jnp.zeros(slots, jnp.int32),
        done=jnp.zeros(slots, bool),
        marks=jnp.zeros((slots, shapes.vocab_size), jnp.int32),
        bias_ids=jnp.zeros((slots, limits.MAX_LOGIT_BIAS_ENTRIES), jnp.int32),
        bias_values=jnp.zeros((slots, limits.MAX_LOGIT_BIAS_ENTRIES), jnp.float32),
        adapters=jnp.full(slots, NO_ADAPTER, jnp.int32) if shapes.adapters else None,
    )


def set_pages(layout: Layout, state: State, updates: Array) -> State:
    """Applies int32 `[4, n]`: data shards, slots there, places in their page tables, and pages."""
    shards, slots, places, pages = updates
    return state._replace(page_table=state.page_table.at[_own(layout, state, shards, slots), places].set(pages))


def set_history(
    layout: Layout, state: State, shard: Array, slot: Array, marks: Array, bias_ids: Array, bias_values: Array
) -> State:
    slot = _own(layout, state, shard, slot)
    return state._replace(
        marks=state.marks.at[slot].set(marks),
        bias_ids=state.bias_ids.at[slot].set(bias_ids),
        bias_values=state.bias_values.at[slot].set(bias_values),
    )


def set_inputs(layout: Layout, state: State, rows: Array) -> State:
    """Takes `[data shards, tokens, hidden]` for the next forward pass. The sampler is done with `hidden` by then."""
    own = rows[layout.index("batch")].astype(state.hidden.dtype)
    return state._replace(hidden=lax.dynamic_update_slice_in_dim(state.hidden, own, 0, 0))


def choose_adapter(layout: Layout, state: State, shard: Array, slot: Array, place: Array) -> State:
    return state._replace(adapters=state.adapters.at[_own(layout, state, shard, slot)].set(place))


def read_pages(layout: Layout, state: State, shard: Array, pages: Array) -> list[tuple[Array, ...]]:
    def read(cache: Array, page: Array) -> Array:
        return _page(gather(_page(cache, page), layout.axes("batch"), axis=1), shard)

    return [tuple(read(cache, page) for cache in state.caches) for page in pages]


def write_pages(layout: Layout, state: State, shard: Array, pages: Array, contents: list[tuple[Array, ...]]) -> State:
    """As integers, one page to a turn of a loop: else XLA on a CPU passes over the whole of a bfloat16 pool."""

    def bits(array: Array) -> Array:
        return lax.bitcast_convert_type(array, f"uint{8 * array.dtype.itemsize}")

    def write(cache: Array, *new: Array) -> Array:
        stacked = jnp.stack([bits(each) for each in new])

        def one(index: Array, cache: Array) -> Array:
            written = lax.dynamic_update_slice_in_dim(bits(cache), stacked[index], pages[index], axis=1)
            return lax.bitcast_convert_type(written, cache.dtype)

        return lax.fori_loop(0, jnp.where(shard == layout.index("batch"), len(new), 0), one, cache)

    return state._replace(caches=tuple(map(write, state.caches, *contents)))


def read_load(layout: Layout, state: State) -> tuple[State, Array]:
    """Every stage's counts since the last reading, summed over the data shards."""
    loads = [gather(lax.psum(load, layout.axes("batch")), layout.axes("layers")) for load in state.expert_load]
    return state._replace(expert_load=tuple(map(jnp.zeros_like, state.expert_load))), jnp.concatenate(loads)


def _page(cache: Array, page: Array) -> Array:
    return lax.dynamic_slice_in_dim(cache, page, 1, axis=1)


def _own(layout: Layout, state: State, shard: Array, slot: Array) -> Array:
    """What is meant for another data shard goes to the spare slot."""
    return jnp.where(shard == layout.index("batch"), slot, len(state.done) - 1)
