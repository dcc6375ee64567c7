"""Chooses the kernels for the devices at hand, checks an accelerator's, and falls back from those that fail."""

import gc
import logging
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

import pallas_kernels
from jaxserve.models.config import ModelConfig
from jaxserve.protocol import ConfigError, JaxserveError, SamplingParams
from jaxserve.protocol.step import FROM_SLOT, Admission, Chunk, StepPlan
from jaxserve.runner.runner import Runner
from jaxserve.runner.shapes import Shapes
from pallas_kernels import Kernels, selftest
from sharding import Layout, spans

logger = logging.getLogger("jaxserve")
T = TypeVar("T")

VERIFIED = {"cpu": "cpu", "gpu": "triton"}  # the fastest back end that has been run on each kind of device
REFERENCE_COST = "Using the reference kernels, which are right but decode several times slower"


def choose(name: str, mesh: Mesh, exact: bool, layer_bytes: int) -> Kernels:
    kind = mesh.devices.flat[0].platform
    default = VERIFIED.get(kind, "reference")
    if name not in ("auto", "reference") and pallas_kernels.PLATFORMS[name] != kind:
        raise ConfigError(f"the {name} kernels do not run on a {kind} device; use kernels={default}")
    if (name, kind) == ("auto", "tpu"):
        logger.warning("%s: kernels=tpu has been compiled for TPUs, but not yet run on one", REFERENCE_COST)
    try:
        return pallas_kernels.load(default if name == "auto" else name, exact=exact, layer_bytes=layer_bytes)
    except pallas_kernels.Unavailable as error:
        if name != "auto":
            raise ConfigError(f"cannot use the {name} kernels: {error}") from None
        logger.warning("%s: %s", REFERENCE_COST, error)
        return pallas_kernels.load("reference")


def with_fallback(kernels: Kernels, check: Callable[[Kernels], str], build: Callable[[Kernels], T]) -> T:
    """`build(kernels)`, or the same with the next back end if they fail `check` or make `build` raise."""
    while kernels.fallback:
        try:
            if not (failure := check(kernels)):
                return build(kernels)
        except Exception as error:
            if isinstance(error, JaxserveError | MemoryError | OSError) or "Out of memory" in str(error):
                raise
            failure = f"{type(error).__name__}: {error!s:.1000}"
        failed, kernels = kernels, kernels.fallback()
        logger.error(
            "THE %s KERNELS FAILED, so the engine falls back to the %s kernels (%s), with another fingerprint and "
            "perhaps far less speed. `jaxserve selftest` shows more. The cause: %s",
            *(failed.name.upper(), kernels.name, kernels.numerics, failure),
        )
        gc.collect()  # frees the weights that were packed for them
    return build(kernels)


def first_failure(kernels: Kernels, model: ModelConfig, layout: Layout, dtype: np.dtype, shapes: Shapes) -> str:
    """Compares each op with the reference once, with one shard's heads and smaller matrices of the same alignment."""
    heads, kv_heads = (each[0].size for each in spans.split_heads(model.heads, model.kv_heads, layout.count("heads")))
    mlp = spans.split(model.mlp_size, layout.count("expert_mlp" if model.experts else "mlp"))[0].size
    hidden, mlp, vocabulary = (min(size, size % 256 + 512) for size in (model.hidden_size, mlp, model.vocab_size))
    experts, latent = model.experts, model.latent
    groups = experts.groups if experts else None
    sizes = selftest.Sizes(
        dtype=dtype,
        cache_dtype=shapes.cache_dtype,
        page_size=shapes.page_size,
        hidden=hidden,
        mlp=mlp,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=model.head_dim,
        vocabulary=vocabulary,
        experts=experts.count if experts else 0,
        top_k=experts.top_k if experts else 1,
        expert_mlp=mlp,
        biases=bool(experts and experts.biases),
        activation=model.activation,
        window=min(max(model.windows), 100),
        soft_cap=model.soft_cap,
        sinks=model.sinks,
        head_norms=model.head_norms,
        latent=latent.rank if latent else 0,
        latent_head_dim=latent.value_dim if latent else 0,
        groups=groups.count if groups else 0,
        top_groups=groups.chosen if groups else 0,
        adapter_rank=shapes.adapter_rank,
        rows=(16,),
        batches=(((1, min(1100, model.max_positions)), (20, 23)),),  # a decode whose keys are split, and a prefill
    )
    with jax.default_device(layout.mesh.local_devices[0]):
        failures = (result for result in selftest.check(kernels, sizes) if result.failure)
        return next((f"{result.op}, {result.shape}: {result.failure}" for result in failures), "")


def try_a_request(runner: Runner) -> None:
    """Kernels that are right alone can fail together. Raises if a short prompt gives NaN."""
    shapes = runner.shapes
    prompt = [i % shapes.vocab_size for i in range(min(40, shapes.max_tokens, shapes.max_model_len - 1))]
    budget, repeats = min(3, shapes.max_model_len - len(prompt)), min(2, shapes.max_repeats)
    admission = Admission(0, SamplingParams(temperature=0, ignore_eos=True), 0, 0, prompt, (), budget)
    pages = range(-(-(len(prompt) + budget) // shapes.page_size))
    prefill = StepPlan([admission], [Chunk(0, 0, prompt, 0, pages, samples=True)])
    decode = StepPlan([], [Chunk(0, FROM_SLOT, [FROM_SLOT], 0, (), samples=True)], repeats)
    if not all(runner.launch(plan).result()[0].finite for plan in (prefill, decode)):
        raise FloatingPointError("a trial request gave logits that are not finite")
