"""The first half of a step: prefill and decode together, on one flat token axis."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxserve.models.decoder import AttentionSpec, CausalLM
from jaxserve.models.latent import AttendLatents
from jaxserve.models.layers import Attend, Pass
from jaxserve.protocol.step import FROM_HIDDEN, FROM_SLOT
from jaxserve.runner import adapters, taps
from jaxserve.runner.packing import Batch
from jaxserve.runner.shapes import Shapes
from jaxserve.runner.state import Located, State
from pallas_kernels import RaggedBatch
from pallas_kernels.low_rank.reference import group_tokens
from sharding import Layout


def forward(model: CausalLM, run: Pass, state: State, batch: Batch, shapes: Shapes) -> State:
    """Stores the batch's keys and values, and leaves its last hidden states in `state.hidden`.

    On a pipeline the batch only passes the first stage. Stage `s` works on the batch of `s` calls ago.
    """
    state, ids, located = _locate(state, batch, shapes.page_size)
    x = model.embed(run, ids)
    if shapes.images:
        x = jnp.where((ids == FROM_HIDDEN)[:, None], state.hidden[: len(x)], x)
    if state.in_pipeline:
        state, x, located = _own_stage(run.layout, state, x, located)
    run, destinations = replace(run, rows=located.query_starts[-1]), located.destinations
    ragged = RaggedBatch(located.query_starts, located.kv_lengths, state.page_table[located.slots])
    if shapes.adapters:
        owners = jnp.searchsorted(located.query_starts[1:-1], jnp.arange(len(x)), side="right", method="compare_all")
        groups = group_tokens(state.adapters[located.slots[owners]], run.rows, shapes.adapters)
        run = replace(run, adapters=adapters.Chosen(state.banks, groups))
    out = model(run, x, located.positions, state.caches, paged_attention(run, ragged, destinations), shapes.taps)
    if shapes.taps:
        state = state._replace(taps=taps.write(run.layout, state.taps, out.tapped, destinations))
    if state.in_pipeline:
        onward = [(stage, stage + 1) for stage in range(run.layout.count("layers") - 1)]
        with jax.named_scope("next_stage"):
            arrived = lax.ppermute(out.residual, run.layout.axes("layers"), onward)
        state = state._replace(handed_on=lax.dynamic_update_slice_in_dim(state.handed_on, arrived, 0, 0))
    real = (destinations >= 0) & (jnp.arange(len(x)) < run.rows)
    counted = [c for c, segment in zip(out.choices, model.segments, strict=True) if segment.counted_experts]
    return state._replace(
        caches=tuple(out.caches),
        hidden=lax.dynamic_update_slice_in_dim(state.hidden, out.hidden, 0, 0),
        expert_load=tuple(_count(load, c, real) for load, c in zip(state.expert_load, counted, strict=True)),
    )


def paged_attention(
    run: Pass, ragged: RaggedBatch, destinations: Array
) -> Callable[[AttentionSpec, Array], Attend | AttendLatents]:
    """A model's `attention` argument, for a cache of pages."""

    def for_segment(spec: AttentionSpec, cache: Array) -> Attend | AttendLatents:
        plan = run.kernels.plan_attention(ragged, tokens=len(destinations), heads=spec.heads, cache_shape=cache.shape)

        def attend(
            qkv: Array, cache: Array, layer: Array, *, rotation: Array, head_norms: Array | None, **extras: Any
        ) -> tuple[Array, Array]:
            queries, cache = run.kernels.rotate_and_store(
                qkv, rotation, cache, layer, destinations, run.rows, head_norms=head_norms, eps=spec.norm_eps
            )
            out = run.kernels.attention(queries, cache, layer, plan, scale=spec.scale, soft_cap=spec.soft_cap, **extras)
            return out.reshape(len(out), -1), cache

        def attend_latents(
            queries: Array, turning: Array, latents: Array, cache: Array, layer: Array, **given: Array
        ) -> tuple[Array, Array]:
            where = (cache, layer, destinations, run.rows)
            turned, cache = run.kernels.rotate_and_store_latent(
                turning, latents, given["rotation"], *where, norms=given["norms"], eps=spec.norm_eps
            )
            settings = {"scale": spec.scale, "window": given["window"], "latent_size": spec.latent_size}
            return run.kernels.attention(jnp.concatenate([queries, turned], 2), cache, layer, plan, **settings), cache

        return attend_latents if spec.latent_size else attend

    return for_segment


def _locate(state: State, batch: Batch, page_size: int) -> tuple[State, Array, Located]:
    """Fills in what the host left to the slots, and moves the slots on."""
    counts, resumed = jnp.diff(batch.query_starts), batch.starts == FROM_SLOT
    starts = jnp.where(resumed, state.lengths[batch.slots], batch.starts)
    skipped = (resumed & state.done[batch.slots]) | (counts == 0)
    lengths = jnp.where(skipped, starts, starts + counts)

    row, slot = jnp.arange(len(batch.token_ids)), batch.slots[batch.owners]
    real = (row < batch.query_starts[-1]) & ~skipped[batch.owners]
    positions = jnp.where(real, (starts - batch.query_starts[:-1])[batch.owners] + row, 0)
    pages = state.page_table[slot, positions // page_size]
    destinations = jnp.where(real, pages * page_size + positions % page_size, -1)
    ids = jnp.where(batch.token_ids == FROM_SLOT, state.last_tokens[slot], batch.token_ids)
    state = state._replace(
        lengths=state.lengths.at[batch.slots].set(lengths), done=state.done.at[batch.slots].set(skipped)
    )
    return state, ids, Located(positions, destinations, batch.slots, batch.query_starts, jnp.where(skipped, 0, lengths))


def _own_stage(layout: Layout, state: State, x: Array, entering: Located) -> tuple[State, Array, Located]:
    """Every stage sees each batch enter and remembers it, so only hidden states travel between stages."""

    def push(earlier: Array, new: Array) -> Array:
        return jnp.concatenate([jnp.pad(new, (0, earlier.shape[1] - len(new)), mode="edge")[None], earlier[:-1]])

    in_pipeline, stage = jax.tree.map(push, state.in_pipeline, entering), layout.index("layers")
    located = jax.tree.map(lambda steps, new: steps[stage, : len(new)], in_pipeline, entering)
    return state._replace(in_pipeline=in_pipeline), jnp.where(stage == 0, x, state.handed_on[: len(x)]), located


def _count(load: Array, choices: Any, real: Array) -> Array:
    experts = jnp.where(real[:, None] & (choices >= 0), choices, load.shape[1])
    return load.at[jnp.arange(len(load))[:, None, None], experts].add(1, mode="drop")
