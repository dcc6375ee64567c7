"""What lives on the device between steps. Every program takes it donated and updates it in place."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxserve.models.decoder import AttentionSpec
from jaxserve.protocol import limits
from jaxserve.runner.shapes import Shapes
from pallas_kernels import Kernels
from sharding import partition_spec

# A slot's `marks` hold, per token id, these two flags and above them how often the output has it.
IN_PROMPT, STOPS, ONE_OUTPUT = 1, 2, 4
CACHE_AXES = ("layers", "pages", "kv_heads")


class State(NamedTuple):
    """All but the first two are indexed by slot."""

    caches: tuple[Array, ...]  # one per segment of the model
    hidden: Array  # [tokens, hidden]: the forward pass leaves its output here for the sampler
    page_table: Array
    lengths: Array  # tokens whose keys and values are stored
    last_tokens: Array  # the newest sampled token, which is the next input
    done: Array  # it met EOS or its budget, so the steps already queued skip it
    marks: Array  # [slots, vocabulary]; this and the bias are set only for sequences that use them
    bias_ids: Array
    bias_values: Array


def state_specs(segments: int) -> Any:
    replicated: Any = partition_spec()
    return State(*[replicated] * len(State._fields))._replace(caches=(partition_spec(*CACHE_AXES),) * segments)  # type: ignore[arg-type]


def cache_shape(spec: AttentionSpec, pages: int, page_size: int, kernels: Kernels) -> tuple[int, ...]:
    """Per shard."""
    return (spec.layers, pages, spec.kv_heads, 2, page_size, spec.head_dim + -spec.head_dim % kernels.head_alignment)


def new_state(
    shapes: Shapes, specs: Sequence[AttentionSpec], hidden_size: int, kernels: Kernels, dtype: np.dtype
) -> State:
    slots = shapes.max_sequences + 1
    return State(
        caches=tuple(
            kernels.allocate(cache_shape(spec, shapes.num_pages, shapes.page_size, kernels), dtype) for spec in specs
        ),
        hidden=jnp.zeros((shapes.token_buckets[-1], hidden_size), kernels.activation_dtype(dtype)),
        page_table=jnp.zeros((slots, shapes.max_pages), jnp.int32),
        lengths=jnp.zeros(slots, jnp.int32),
        last_tokens=jnp.zeros(slots, jnp.int32),
        done=jnp.zeros(slots, bool),
        marks=jnp.zeros((slots, shapes.vocab_size), jnp.int32),
        bias_ids=jnp.zeros((slots, limits.MAX_LOGIT_BIAS_ENTRIES), jnp.int32),
        bias_values=jnp.zeros((slots, limits.MAX_LOGIT_BIAS_ENTRIES), jnp.float32),
    )


def set_pages(state: State, updates: Array) -> State:
    """Applies int32 `[3, n]`: slots, places in their page tables, and pages."""
    return state._replace(page_table=state.page_table.at[updates[0], updates[1]].set(updates[2]))


def set_history(state: State, slot: Array, marks: Array, bias_ids: Array, bias_values: Array) -> State:
    return state._replace(
        marks=state.marks.at[slot].set(marks),
        bias_ids=state.bias_ids.at[slot].set(bias_ids),
        bias_values=state.bias_values.at[slot].set(bias_values),
    )


def read_page(caches: tuple[Array, ...], page: Array) -> tuple[Array, ...]:
    return tuple(lax.dynamic_slice_in_dim(cache, page, 1, axis=1) for cache in caches)


def write_page(state: State, page: Array, content: tuple[Array, ...]) -> State:
    pairs = zip(state.caches, content, strict=True)
    return state._replace(caches=tuple(lax.dynamic_update_slice_in_dim(c, new, page, axis=1) for c, new in pairs))
