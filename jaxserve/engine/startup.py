"""From an `EngineConfig` to the parts that the loop joins: download, load, size the cache, compile."""

import contextlib
import gc
import hashlib
import json
import logging
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jaxlib

import sharding
from jaxserve.engine import layouts
from jaxserve.engine.config import EngineConfig
from jaxserve.engine.source import ModelSource, Weights, open_source
from jaxserve.engine.tiers import settings as tiers
from jaxserve.models import loading, resident
from jaxserve.models.config import ModelConfig
from jaxserve.models.decoder import CausalLM, split_model
from jaxserve.protocol import ConfigError, ModelInfo
from jaxserve.runner import adapters, devices, kernels, memory, restart
from jaxserve.runner.executor import Executor
from jaxserve.runner.programs import LoadedModel, Programs
from jaxserve.runner.runner import Runner
from jaxserve.runner.shapes import Shapes
from jaxserve.runner.versions import default_settings
from jaxserve.scheduler import DataShards, PagePool, Scheduler
from jaxserve.text import Tokenizer, grammar
from pallas_kernels import Kernels
from pallas_kernels.low_rank.reference import RANK_MULTIPLE
from sharding import Layout

if TYPE_CHECKING:
    from jaxserve.engine.hosts.group import Group

logger = logging.getLogger("jaxserve")

NUMERICS_VERSION = 4  # part of the fingerprint: raise it with any change that can alter a bit of any result


@dataclass(frozen=True)
class Parts:
    info: ModelInfo
    tokenizer: Tokenizer
    scheduler: DataShards
    runner: Runner
    resident: ModelSource | None = None  # the same model, with its weights read from the devices
    recipes: Sequence[loading.Recipe] = ()
    identity: str = ""  # of the weights


class Alone:
    """What `start` asks of a `Group`, for a host that has no other to wait for."""

    all_or_none = trial_steps = contextlib.nullcontext

    def agree(self, facts: Callable[[], Mapping[str, Any]]) -> None:
        pass

    def least(self, number: int) -> int:
        return number

    def any_failure(self, own: str) -> str:
        return own


ALONE = Alone()


@contextlib.contextmanager
def nothing_left_behind() -> Iterator[None]:
    """A notebook keeps the last traceback, whose frames would keep the arrays of an engine that failed to start."""
    try:
        yield
    except BaseException as error:
        cause: BaseException | None = error
        while cause:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        gc.collect()
        raise


@default_settings()
@nothing_left_behind()
def start(
    config: EngineConfig, source: ModelSource | None = None, hosts: "Group | Alone" = ALONE, taps: tuple[int, ...] = ()
) -> Parts:
    """Whatever can be refused cheaply is refused before the weights are downloaded. Every host runs all of this."""
    began, wanted = time.monotonic(), layouts.wanted_layout(config)
    devices.reserve(config.gpu_memory_utilization)
    if isinstance(hosts, Alone) and jax.process_count() > 1:
        raise ConfigError(
            f"this process's devices span {jax.process_count()} hosts, but it is in no group; start a new process on "
            "each, with nnodes, node_rank and master_addr"
        )
    source = source or open_source(config)
    model_config, dtype = source.config, source.dtype
    described = {f"the model's {name}": value for name, value in asdict(model_config).items()}
    hosts.agree(lambda: described | {"dtype": dtype, "the EOS ids": source.eos_token_ids})
    layout = layouts.place(wanted, config, model_config, dtype)
    layer_bytes = model_config.active_per_layer * dtype.itemsize // layout.count("heads")
    chosen = kernels.choose(config.kernels, layout.mesh, layout.exact, layer_bytes)
    device = layout.mesh.devices.flat[0]
    hosts.agree(lambda: _hardware(layout, chosen))
    shapes = choose_shapes(config, model_config, layout, chosen.page_size, on_cpu=device.platform == "cpu")
    shapes = replace(shapes, eos_token_ids=source.eos_token_ids, taps=taps, images=bool(source.open_sight))
    recipes, assemble = split_model(CausalLM(model_config, layout, shapes.max_model_len))
    recipes = adapters.ungated(recipes) if shapes.adapters else recipes
    weights, kept = source.open_weights(recipes), restart.open_cache(config.restart_cache, config.restart_cache_gb)

    def check(ops: Kernels) -> str:
        logger.info("Comparing the %s kernels with the reference", ops.name)
        with hosts.all_or_none():
            failure = kernels.first_failure(ops, model_config, layout, dtype, shapes)
        return hosts.any_failure(failure)

    def build(ops: Kernels) -> Runner:
        arrays = []
        try:
            with hosts.all_or_none():
                load = partial(loading.load_weights, recipes, weights.read, layout, ops, dtype)
                arrays = kept.weights(load, layout.mesh) if weights.read else load()
            hosts.agree(lambda: _hardware(layout, ops) | {"the content of the weights": hashing.result()})
            return _new_runner(LoadedModel(assemble, arrays, layout, ops, dtype, kept), shapes, config, hosts)
        except BaseException:  # closures in a traceback that a notebook keeps would hold the weights
            for array in jax.tree.leaves(arrays):
                array.delete()
            raise

    logger.info("Loading %s as %s on %s, mesh %s", config.model, dtype, device.device_kind, layout)
    with ThreadPoolExecutor(1) as pool:
        hashing = pool.submit(kept.value, weights.identity)
        runner = kernels.with_fallback(chosen, check, build)
    # Random weights differ with the layout that they were made for.
    identity = hashing.result() if weights.read else f"{hashing.result()} {layout}"
    info = _describe(config, source, runner.executor.programs, identity)
    tokens = info.num_pages * info.page_size
    logger.info("Loaded in %.1f s, with a KV cache for %s tokens", time.monotonic() - began, f"{tokens:,}")
    parts = Parts(info, source.tokenizer, new_scheduler(runner, config), runner, source, recipes)
    return with_identity(parts, config, identity)


def with_identity(parts: Parts, config: EngineConfig, identity: str) -> Parts:
    """The parts, once their runner has weights of this content."""
    assert parts.resident is not None
    recipes, programs = parts.recipes, parts.runner.executor.programs

    def from_devices(_: object) -> Weights:
        return Weights(resident.reader(recipes, programs.model.weights, programs.model.kernels), lambda: identity)

    source = replace(parts.resident, open_weights=from_devices)
    return replace(parts, info=_describe(config, source, programs, identity), resident=source, identity=identity)


def _new_runner(model: LoadedModel, shapes: Shapes, config: EngineConfig, hosts: "Group | Alone") -> Runner:
    with hosts.all_or_none():
        free = devices.free_bytes(model.layout.mesh, config.gpu_memory_utilization)
        pages = memory.count_pages(model, shapes, free, config.num_pages)
    programs = Programs(model, _with_pool(shapes, hosts.least(pages), config))
    logger.info("Compiling or loading programs for the %s kernels (%s)", model.kernels.name, model.kernels.numerics)
    with hosts.all_or_none():  # it also keeps a quick host from timing out in its first collective
        runner = Runner(Executor(programs, page_transfers=tiers.wanted(config), warm=False))
    with hosts.trial_steps(config.step_timeout):
        runner.executor.warm_up()
        failure = _try_a_request(runner) if model.kernels.fallback else ""
    if failure := hosts.any_failure(failure):
        raise FloatingPointError(failure)
    return runner


def _try_a_request(runner: Runner) -> str:
    """A bad result leaves no host inside a collective, so unlike other errors it need not end a group."""
    try:
        kernels.try_a_request(runner)
    except FloatingPointError as error:
        runner.close()
        return str(error)
    return ""


def _hardware(layout: Layout, ops: Kernels) -> dict[str, Any]:
    return {
        "the kind of device": devices.device_identity(layout.mesh.local_devices[0]),
        "the order of the mesh's devices": layout.mesh.device_ids.ravel().tolist(),
        "the kernels": f"{ops.name} ({ops.numerics})",
    }


def new_scheduler(runner: Runner, config: EngineConfig) -> DataShards:
    shapes, windows = runner.shapes, [s.spec.window for s in runner.executor.programs.model.structure.segments]
    schedulers = [
        Scheduler(
            PagePool(shapes.num_pages, shapes.page_size, caching=config.enable_prefix_caching),
            max_sequences=shapes.max_sequences,
            max_tokens=shapes.max_tokens,
            window=max(windows) if all(windows) else 0,
            stages=shapes.stages,
            first_slot=shard * shapes.max_sequences,
            max_background_tokens=config.max_background_tokens,
        )
        for shard in range(shapes.shards)
    ]
    return DataShards(schedulers)


def _describe(config: EngineConfig, source: ModelSource, programs: Programs, weights_identity: str) -> ModelInfo:
    ops, layout, shapes = programs.model.kernels, programs.layout, programs.shapes
    device = layout.mesh.devices.flat[0]
    arithmetic = [NUMERICS_VERSION, jaxlib.__version__, ops.name, ops.numerics, devices.device_identity(device)]
    splits = [sharding.describe(layout.mesh), {name: layout.axes(name) for name in layout.rules}, layout.dispatch]
    sizes = [str(source.dtype), shapes.cache_dtype, shapes.page_size, shapes.max_model_len, config.determinism]
    sizes += [shapes.adapter_rank] if shapes.adapters else []
    content = [weights_identity, source.tokenizer.identity, asdict(source.config), source.eos_token_ids]
    content.append(grammar.version())  # masks decide tokens
    return ModelInfo(
        model=config.served_model_name or config.model,
        fingerprint=hashlib.sha256(json.dumps([arithmetic, splits, sizes, content]).encode()).hexdigest()[:32],
        max_model_len=shapes.max_model_len,
        vocab_size=shapes.vocab_size,
        eos_token_ids=source.eos_token_ids,
        dtype=str(source.dtype),
        kernels=ops.name,
        determinism=config.determinism,
        mesh=sharding.describe(layout.mesh),
        device=device.device_kind,
        page_size=shapes.page_size,
        num_pages=shapes.shards * shapes.num_pages,
        max_num_seqs=shapes.shards * shapes.max_sequences,
        prefix_caching=config.enable_prefix_caching,
        sees_images=shapes.images,
    )


def choose_shapes(config: EngineConfig, model: ModelConfig, layout: Layout, page_size: int, on_cpu: bool) -> Shapes:
    """All but the pool's size and the EOS ids."""
    if (config.max_model_len or 0) > model.max_positions:
        raise ConfigError(
            f"max_model_len={config.max_model_len} is more than the {model.max_positions} positions of {config.model}"
        )
    max_tokens = config.max_num_batched_tokens or max(512 if on_cpu else 8192, config.max_num_seqs or 0)
    return Shapes(
        max_sequences=min(config.max_num_seqs or (64 if on_cpu else 512), max_tokens),
        max_tokens=max_tokens,
        max_model_len=config.max_model_len or model.max_positions,
        max_repeats=config.max_decode_steps if layout.count("layers") == 1 else 1,
        page_size=config.block_size or page_size,
        num_pages=0,
        vocab_size=model.vocab_size,
        eos_token_ids=(),
        coarse=on_cpu,
        shards=layout.count("batch"),
        stages=layout.count("layers"),
        max_draft=config.num_speculative_tokens if config.speculate else 0,
        cache_dtype="" if config.kv_cache_dtype == "auto" else "float8_e4m3fn",
        adapters=config.max_loras + 1 if config.serves_adapters else 0,  # the spare is for replacing one that is in use
        adapter_rank=-(-config.max_lora_rank // RANK_MULTIPLE) * RANK_MULTIPLE if config.serves_adapters else 0,
    )


def _with_pool(shapes: Shapes, pages: int, config: EngineConfig) -> Shapes:
    shapes = replace(shapes, num_pages=pages)
    if shapes.num_pages >= shapes.max_pages:  # so no request is too large for the pool
        return shapes
    tokens = shapes.num_pages * shapes.page_size
    if config.max_model_len:
        raise ConfigError(
            f"max_model_len={config.max_model_len} is more than the {tokens} tokens that the KV cache holds; "
            "lower it, or raise num_pages"
        )
    logger.warning("The KV cache limits max_model_len to %d; raise num_pages for more", tokens)
    return replace(shapes, max_model_len=tokens)
