"""From an `EngineConfig` to a compiled encoder."""

import hashlib
import json
import logging
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import jaxlib
import numpy as np

import pallas_kernels
import sharding
from jaxserve.engine import layouts
from jaxserve.engine.config import EngineConfig
from jaxserve.engine.source import Unloaded
from jaxserve.engine.startup import NUMERICS_VERSION, nothing_left_behind
from jaxserve.models import hub, loading
from jaxserve.models.checkpoint import WEIGHT_FILES
from jaxserve.models.decoder import split_model
from jaxserve.models.encoders import families, heads
from jaxserve.models.encoders.checkpoint import EncoderCheckpoint
from jaxserve.models.encoders.model import Encoder
from jaxserve.protocol import ConfigError, ModelInfo
from jaxserve.runner import devices, kernels, restart
from jaxserve.runner.encoder import EncoderRunner
from jaxserve.runner.memory import gigabytes
from jaxserve.runner.versions import default_settings
from jaxserve.text.encoder_tokenizer import ENCODER_TOKENIZER_FILES, EncoderTokenizer, load_encoder_tokenizer
from pallas_kernels import Kernels
from sharding import Layout

logger = logging.getLogger("jaxserve")

# Any other setting is about generating, and must be left at its default.
SETTINGS = frozenset(
    {"model", "revision", "served_model_name", "load_format", "dtype", "kernels", "determinism", "step_timeout"}
    | {"max_model_len", "max_num_seqs", "max_num_batched_tokens", "max_queued_tokens", "gpu_memory_utilization"}
    | {"max_background_tokens", "restart_cache", "restart_cache_gb"}
    | {"mesh", "tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"}  # if they make one device
)
TRIAL_ERROR = 0.05  # the most that an accelerator's kernels may differ from the reference, as a share of its norm


@dataclass(frozen=True)
class EncoderParts:
    info: ModelInfo
    head: heads.Head
    tokenizer: EncoderTokenizer
    runner: EncoderRunner


@default_settings()
@nothing_left_behind()
def start_encoder(config: EngineConfig, found: Unloaded) -> EncoderParts:
    """Whatever can be refused cheaply is refused before the weights are downloaded."""
    began, layout, dummy = time.monotonic(), _place(config), config.load_format == "dummy"
    model, dtype = families.configure(found.settings), _dtype(config.dtype, found.settings)

    def fetch(patterns: Any) -> Any:
        return hub.fetch(config.model, config.revision, patterns)

    folder = fetch([*heads.HEAD_FILES, *ENCODER_TOKENIZER_FILES])
    head = heads.read_head(folder, found.settings, model, fetch)
    tokenizer = load_encoder_tokenizer(folder, lower_case=head.lower_case, prompt=head.prompt, required=not dummy)
    device = layout.mesh.devices.flat[0]
    length, max_tokens, max_inputs = _sizes(config, model, head, tokenizer, on_cpu=device.platform == "cpu")
    chosen = kernels.choose(config.kernels, layout.mesh, layout.exact, 0)
    recipes, assemble = split_model(Encoder(model, head))
    needed, free = (
        loading.bytes_per_device(recipes, dtype),
        devices.free_bytes(layout.mesh, config.gpu_memory_utilization),
    )
    if needed > free:
        raise ConfigError(
            f"the weights of {config.model} need {gigabytes(needed)} as {dtype}, but {gigabytes(free)} is free "
            "(an engine holds its memory until its close() is called)"
        )
    checkpoint, kept = None, restart.open_cache(config.restart_cache, config.restart_cache_gb)
    if not dummy:
        fetch([*WEIGHT_FILES, *(f"{dense.folder}/model.safetensors" for dense in head.dense if dense.folder)])
        loading.check_checkpoint(recipes, checkpoint := EncoderCheckpoint(folder, model, head))

    def build(ops: Kernels, max_tokens: int = max_tokens) -> EncoderRunner:
        read = None if checkpoint is None else loading.reader(checkpoint)
        load = partial(loading.load_weights, recipes, read, layout, ops, dtype)
        arrays = kept.weights(load, layout.mesh) if read else load()
        try:
            sizes = {"max_tokens": max_tokens, "max_inputs": max_inputs, "padding_id": model.padding_id}
            return EncoderRunner(assemble, arrays, layout, ops, kept, **sizes)  # type: ignore[arg-type]
        except BaseException:  # closures in a traceback that a notebook keeps would hold the weights
            for array in arrays:
                array.delete()
            raise

    def check(ops: Kernels) -> str:
        """Random weights are made in packed form, so two back ends' are not the same."""
        logger.info("Comparing the %s kernels with the reference", ops.name)
        return (
            ""
            if dummy
            else _difference(*(_trial(build(k, 64), model) for k in (ops, pallas_kernels.load("reference"))))
        )

    logger.info("Loading %s as %s on %s", config.model, dtype, device.device_kind)
    with ThreadPoolExecutor(1) as pool:
        hashing = pool.submit(kept.value, checkpoint.identity if checkpoint else lambda: "dummy")
        runner = kernels.with_fallback(chosen, check, build)
    ops = runner.kernels
    arithmetic = [NUMERICS_VERSION, jaxlib.__version__, ops.name, ops.numerics, devices.device_identity(device)]
    content = [
        hashing.result(),
        tokenizer.identity,
        asdict(model),
        asdict(head),
        str(dtype),
        length,
        config.determinism,
    ]
    info = ModelInfo(
        model=config.served_model_name or config.model,
        fingerprint=hashlib.sha256(json.dumps([arithmetic, content]).encode()).hexdigest()[:32],
        max_model_len=length,
        vocab_size=model.vocab_size,
        eos_token_ids=(),
        dtype=str(dtype),
        kernels=ops.name,
        determinism=config.determinism,
        mesh=sharding.describe(layout.mesh),
        device=device.device_kind,
        page_size=0,
        num_pages=0,
        max_num_seqs=max_inputs,
        prefix_caching=False,
        tasks=head.tasks,
        labels=head.labels,
        embedding_size=0 if head.labels else head.keep or head.width,
    )
    logger.info("Loaded in %.1f s, to %s", time.monotonic() - began, " and ".join(head.tasks))
    return EncoderParts(info, head, tokenizer, runner)


def check_settings(config: EngineConfig) -> None:
    """Refuses what does not apply to an encoder. It touches no device."""
    harmless = {
        "enable_prefix_caching": False,
        "enable_auto_tool_choice": False,
        "nnodes": 1,
        "node_rank": 0,
    }  # they say what an encoder does anyway
    for spec in fields(config):
        value = getattr(config, spec.name)
        if spec.name not in SETTINGS and value not in (spec.default, harmless.get(spec.name, spec.default)):
            raise ConfigError(f"{spec.name} does not apply to {config.model}, which is an encoder; leave it out")
    layout = layouts.wanted_layout(config)
    if layout.mesh.size > 1 or devices.hosts_joined() > 1:
        raise ConfigError(
            f"{config.model} is an encoder, which runs on one device of one host, so it cannot use mesh {layout}; "
            "leave the mesh out, and start a server per device for more speed"
        )


def _place(config: EngineConfig) -> Layout:
    check_settings(config)
    devices.reserve(config.gpu_memory_utilization)
    layout = layouts.wanted_layout(config)
    return replace(layout, mesh=sharding.make_mesh(layout.mesh))


def _dtype(name: str, settings: Mapping[str, Any]) -> np.dtype:
    """`auto` keeps float32 too: an encoder is small, and its results are compared with stored ones."""
    stored = str(settings.get("dtype") or settings.get("torch_dtype"))
    return jnp.dtype(name if name != "auto" else stored if stored in ("bfloat16", "float16") else "float32")


def _sizes(
    config: EngineConfig, model: families.EncoderConfig, head: heads.Head, tokenizer: EncoderTokenizer, on_cpu: bool
) -> tuple[int, int, int]:
    """The most tokens in an input, and the most tokens and inputs in a step."""
    if tokenizer.size > model.vocab_size:
        raise ConfigError(
            f"the tokenizer has {tokenizer.size} tokens, but config.json's vocab_size is {model.vocab_size}"
        )
    if (config.max_model_len or 0) > model.max_tokens:
        raise ConfigError(
            f"max_model_len={config.max_model_len} is more than the {model.max_tokens} positions of {config.model}"
        )
    length = config.max_model_len or min(head.max_tokens or tokenizer.max_tokens or model.max_tokens, model.max_tokens)
    max_tokens = config.max_num_batched_tokens or max(512 if on_cpu else 8192, length)
    if max_tokens < length:
        raise ConfigError(
            f"an encoder takes an input in one step, and max_num_batched_tokens={max_tokens} is less than "
            f"max_model_len={length}; raise the one or lower the other"
        )
    return length, max_tokens, min(config.max_num_seqs or (64 if on_cpu else 512), max_tokens)


def _trial(runner: EncoderRunner, model: families.EncoderConfig) -> np.ndarray:
    try:
        ids = [index * 37 % model.vocab_size for index in range(min(40, model.max_tokens))]
        return np.asarray(runner.launch([(ids, None)]))[0]
    finally:
        runner.close()


def _difference(ours: np.ndarray, reference: np.ndarray) -> str:
    error = np.linalg.norm(ours - reference) / max(float(np.linalg.norm(reference)), 1)
    return (
        ""
        if error <= TRIAL_ERROR
        else f"a trial input's result differs from the reference's by {error:.2g} of its norm"
    )
