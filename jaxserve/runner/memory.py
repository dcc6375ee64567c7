"""Sizes the KV pool so that the largest legal step still has its memory."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp

from jaxserve.protocol import ConfigError
from jaxserve.runner import adapters, taps
from jaxserve.runner.programs import LoadedModel, Programs
from jaxserve.runner.shapes import Shapes
from jaxserve.runner.state import cache_shape

CPU_POOL_SHARE = 0.25  # of free memory, which other programs need too. Pages take none until they are used.
DRIFT = 1.5  # free memory never repeats, and programs are compiled for one pool: the last start's stays, this near
SCRATCH_COPIES = 2  # a step in flight and the one queued behind it


def page_bytes(model: LoadedModel, shapes: Shapes) -> int:
    """Of one page, on each device."""
    segments = model.structure.segments
    entries = sum(math.prod(cache_shape(s.spec, 1, shapes.page_size, model.kernels)) for s in segments)
    tapped = math.prod(taps.store_shape(replace(shapes, num_pages=1), model.structure.hidden_size, model.layout))
    return entries * jnp.dtype(shapes.cache_dtype or model.dtype).itemsize + tapped * model.dtype.itemsize


def count_pages(model: LoadedModel, shapes: Shapes, free: int, wanted: int | None) -> int:
    """`wanted` if that many pages fit in `free` bytes beside the largest step, or by default a number that does."""
    per_page = page_bytes(model, shapes)
    on_cpu = model.platform == "cpu"
    step = _estimate_step(model, shapes) if on_cpu else _measure_step(model, shapes)
    most = min((free - step) // per_page, (2**31 - 1) // shapes.page_size)
    if most < (wanted or 1):
        asked, advice = (f"num_pages={wanted}", f"use at most {most}") if wanted else ("one page", "")
        if most < 1:
            advice = "lower max_num_batched_tokens and max_num_seqs, or use more devices"
        raise ConfigError(
            f"a KV cache of {asked} needs {gigabytes((wanted or 1) * per_page)} and the largest step "
            f"{gigabytes(step)}, but {gigabytes(free)} is free on each device; {advice}. "
            "Any earlier engine in this process holds its memory until its close()"
        )
    if wanted or not on_cpu:
        return wanted or most
    comfortable = min(int(most * CPU_POOL_SHARE), shapes.max_sequences * shapes.max_pages)
    pages = max(comfortable, min(shapes.max_pages, most // 2), 1)

    def will_do(earlier: int) -> bool:
        same_context = min(earlier, shapes.max_pages) == min(pages, shapes.max_pages)
        return same_context and pages / DRIFT <= earlier <= min(pages * DRIFT, most)

    return model.restart_cache.steady((model, shapes), pages, will_do)


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.2f} GB"


def _measure_step(model: LoadedModel, shapes: Shapes) -> int:
    """The compiler's own figure for the largest programs, compiled over a pool of one page, and their state."""
    programs = Programs(model, replace(shapes, num_pages=1))
    largest = [("forward", shapes.token_buckets[-1]), ("sample_with_extras", shapes.row_buckets(extras=True)[-1])]
    compiled = programs.compile(largest)
    analyses = [compiled[key].memory_analysis() for key in largest]
    return SCRATCH_COPIES * sum(a.temp_size_in_bytes for a in analyses) + max(a.output_size_in_bytes for a in analyses)  # type: ignore[union-attr]


def _estimate_step(model: LoadedModel, shapes: Shapes) -> int:
    """An upper bound, for a CPU, where memory is looser than start-up time and a second compile is not worth it."""
    structure = model.structure
    widest = max(segment.scratch_per_token for segment in structure.segments)
    activations = shapes.token_buckets[-1] * (2 * widest + 8 * structure.hidden_size)
    logits = 8 * shapes.row_buckets(extras=True)[-1] * shapes.vocab_size
    shards = [weight.sharding.shard_shape(weight.shape) for weight in jax.tree.leaves(model.weights)]
    widened = max(math.prod(shape[1:]) for shape in shards)  # the reference widens a matrix to float32
    banks = jax.eval_shape(lambda: adapters.new_banks(structure, shapes, model.dtype)) if shapes.adapters else {}
    held = sum(each.size * each.dtype.itemsize for each in jax.tree.leaves(banks))
    page_table = (shapes.max_sequences + 1) * shapes.max_pages
    return 4 * (SCRATCH_COPIES * (activations + logits) + widened + page_table) + held
