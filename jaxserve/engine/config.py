"""The engine's settings, defined once: each is an `LLM` keyword, a flag, a YAML key and a line of the reference."""

import difflib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from jaxserve.engine.tiers import settings as tiers
from jaxserve.protocol import ConfigError
from jaxserve.protocol.settings import check_settings, setting

SHORT_FOR = {f"{axis}_parallel_size": axis for axis in ("data", "pipeline", "tensor")}  # vLLM's names for mesh axes
# Each pair of groups says one thing in two ways.
ALTERNATIVES = ((("mesh",), tuple(SHORT_FOR)), (("rules",), ("enable_expert_parallel",)))
# A name or an IPv4 address, or an IPv6 address; but not the two that mean "any", at which no host can be reached.
ADDRESS = r"(?!(0\.0\.0\.0|\[?::\]?)$)(([\w-]{1,63}\.)*[\w-]{1,63}\.?|\[?([0-9A-Fa-f]*:){2,7}[0-9A-Fa-f.]*\]?)"


@dataclass(frozen=True)
class EngineConfig:
    model: str
    revision: str | None = setting(None, str, "Branch, tag or commit of a hub model.")
    served_model_name: str | None = setting(None, str, "The model's name in replies and metrics. Default: MODEL.")
    chat_template: str | None = setting(None, str, "A Jinja chat template, or a file with one, to replace the model's.")
    tool_call_parser: str = setting(
        "auto",
        str,
        "The form in which the model writes tool calls. `auto` reads it off the chat template.",
        choices=("auto", "hermes", "llama3_json", "mistral", "granite", "openai"),
    )
    reasoning_parser: str = setting(
        "auto",
        str,
        "The form in which the model writes its reasoning. `auto` reads it off the chat template.",
        choices=("auto", "none", "qwen3", "deepseek_r1", "granite", "mistral", "openai_gptoss"),
    )
    enable_auto_tool_choice: bool = setting(
        True, bool, "Let the model choose whether to call a tool. Off, `tool_choice` `auto` with tools is refused."
    )
    load_format: str = setting(
        "auto", str, "`dummy` makes random weights from the config alone.", choices=("auto", "safetensors", "dummy")
    )
    dtype: str = setting(
        "auto",
        str,
        "Type of the weights and the KV cache. `auto` keeps a 16-bit checkpoint's and gives a float32 one bfloat16. "
        "An encoder keeps float32 too.",
        choices=("auto", "bfloat16", "float16", "float32"),
    )
    quantization: str | None = setting(
        None,
        str,
        "Round the weights to 8 or 4 bits as they load. Default: as in the checkpoint.",
        choices=("int8", "int4", "fp8"),
    )
    kv_cache_dtype: str = setting(
        "auto",
        str,
        "Type of the KV cache. `auto` is `--dtype`. `fp8`, or `fp8_e4m3`, holds twice the tokens, less exactly.",
        choices=("auto", "fp8", "fp8_e4m3"),
    )
    mesh: Any = setting(
        None,
        str,
        "Sizes of the axes `data`, `pipeline`, `expert` and `tensor`, such as `data=2,tensor=4`. "
        "In Python, also a `jax.sharding.Mesh`, or a `sharding.Layout` with its rules.",
        also=lambda value: hasattr(value, "axis_names"),
    )
    tensor_parallel_size: int | None = setting(None, int, "Short for `--mesh tensor=N`.")
    pipeline_parallel_size: int | None = setting(None, int, "Short for `--mesh pipeline=N`.")
    data_parallel_size: int | None = setting(None, int, "Short for `--mesh data=N`.")
    rules: Any = setting(
        None,
        str,
        "Overrides of the table from logical axes to mesh axes, such as `experts=data+expert,vocabulary=tensor`.",
        also=lambda value: isinstance(value, Mapping),
    )
    enable_expert_parallel: bool = setting(False, bool, "Short for `--rules experts=data+expert+tensor`.")
    expert_dispatch: str = setting(
        "auto",
        str,
        "How tokens reach experts on other devices. `auto` is `all_to_all` if they are split over data shards.",
        choices=("auto", "all_to_all", "replicated"),
    )
    overlap_collectives: bool = setting(
        False, bool, "In steps of 512 tokens or more, sum one piece of a product while the next is multiplied."
    )
    kernels: str = setting(
        "auto",
        str,
        "Kernel back end. `auto` picks by device.",
        choices=("auto", "cpu", "triton", "mosaic", "tpu", "reference"),
    )
    determinism: str = setting(
        "exact", str, "`fast` gives up same request, same tokens for the fastest kernels.", choices=("exact", "fast")
    )
    max_model_len: int | None = setting(
        None, int, "Most tokens in a prompt and its output. Default: the model's, or what the KV cache holds.", low=2
    )
    max_num_seqs: int | None = setting(
        None, int, "Most sequences running at once on a data shard. Default: 64 on a CPU, else 512.", high=2**16
    )
    max_num_batched_tokens: int | None = setting(
        None, int, "Most tokens in a data shard's step. Default: 512 on a CPU, else 8192.", high=2**20
    )
    max_background_tokens: int | None = setting(
        None, int, "Most tokens of batch jobs in a step of a server. Default: an eighth of a step.", high=2**20
    )
    max_queued_tokens: int | None = setting(
        None,
        int,
        "Most prompt tokens and reply entries of unfinished requests. More are told to retry. "
        "Default: two whole contexts per sequence, and at least 8,000,000.",
    )
    block_size: int | None = setting(
        None, int, "Tokens in a KV cache page. Default: what suits the kernels.", choices=(16, 32, 64, 128, 256)
    )
    num_pages: int | None = setting(None, int, "Pages in a data shard's KV cache. Default: from the free memory.")
    gpu_memory_utilization: float = setting(
        0.9, float, "Share of an accelerator's memory for weights, KV cache and the largest step.", low=0.01, high=1
    )
    enable_prefix_caching: bool = setting(True, bool, "Reuse the KV cache of prompts that start alike.")
    kv_offloading_size: float | None = setting(
        None,
        float,
        f"GiB of host memory for evicted KV cache pages. Default: none, or {tiers.HOST_GIB} with `--kv-store`.",
        low=1e-6,
        high=10**6,
    )
    kv_store: str | None = setting(
        None,
        str,
        "A directory or a `redis://` URL in which evicted pages outlast the process.",
        also=lambda value: isinstance(value, os.PathLike),
        secret=True,
    )
    kv_role: str | None = setting(
        None,
        str,
        "Behind a gateway: compute only prompts and hand their pages on, or take such pages. Default: neither.",
        choices=("prefill", "decode"),
    )
    kv_store_size: float | None = setting(
        None, float, f"Most GiB in `--kv-store`. Default: {tiers.STORE_GIB}.", low=1e-6, high=10**6
    )
    pinned_prefixes: Any = setting(
        None,
        str,
        "Texts or lists of chat messages by name, computed at start-up and never evicted. As a flag, in JSON.",
        also=lambda value: isinstance(value, Mapping),
    )
    enable_lora: bool = setting(False, bool, "Make room for LoRA adapters, which can then be loaded with no compile.")
    lora_modules: Any = setting(
        None,
        list,
        "An adapter to load at the start, as `NAME=PATH`. Can be repeated, and implies `--enable-lora`.",
        also=lambda value: isinstance(value, Mapping | tuple),
    )
    max_loras: int = setting(8, int, "Most adapters loaded at once. Any of them can share a step.", high=1024)
    max_lora_rank: int = setting(16, int, "Highest rank of an adapter.", high=512)
    max_decode_steps: int = setting(16, int, "Most decode steps in one call to the device.", high=256)
    speculate: str | None = setting(
        None,
        str,
        "Draft tokens and check several in one step: `ngram` looks them up in the sequence, and an EAGLE-3 head or a "
        "smaller model of the same vocabulary draws them. It changes no token.",
        also=lambda value: isinstance(value, os.PathLike),
    )
    num_speculative_tokens: int = setting(
        15, int, "Most draft tokens for a sequence in one step. The engine drafts as many as pay.", high=63
    )
    step_timeout: float = setting(300.0, float, "Seconds after which a step counts as hung.", low=0.01, high=10**9)
    restart_cache: Any = setting(
        None,
        str,
        "Folder that keeps compiled programs and packed weights for the next start, or `off`. "
        "Default: `$JAXSERVE_RESTART_CACHE`, or else `~/.cache/jaxserve/restart`.",
        also=lambda value: isinstance(value, os.PathLike),
    )
    restart_cache_gb: float = setting(32.0, float, "Most gigabytes in the restart cache.", low=0.001, high=10**6)
    nnodes: int | None = setting(
        None, int, "Hosts that the mesh spans, with one process on each. Default: 1.", high=4096
    )
    node_rank: int | None = setting(
        None, int, "This host's number, from 0. Host 0 schedules and serves. Default: 0.", low=0
    )
    master_addr: str | None = setting(None, str, "Host 0's address, as the others reach it. Default: 127.0.0.1.")
    master_port: int = setting(29501, int, "Port on which host 0 waits for the others.", high=65535)
    join_timeout: float = setting(
        300.0, float, "Seconds that hosts wait for each other to start.", low=0.01, high=10**9
    )

    def __post_init__(self) -> None:
        if not isinstance(self.model, str | os.PathLike) or not os.fspath(self.model):
            raise ConfigError(f"model must be a hub id or a folder, got {self.model!r}")
        object.__setattr__(self, "model", os.fspath(self.model))
        check_settings(self)
        tiers.check(self)
        for (name,), others in ALTERNATIVES:
            if getattr(self, name) is not None and (both := [other for other in others if getattr(self, other)]):
                raise ConfigError(f"{name} and {both[0]} both set the {name}; give one of them")
        if (self.node_rank or 0) >= (self.nnodes or 1):
            raise ConfigError(
                f"node_rank={self.node_rank} needs nnodes of at least {(self.node_rank or 0) + 1}, got "
                f"{self.nnodes or 'none'}; hosts are numbered from 0"
            )
        if self.master_addr is not None and not re.fullmatch(ADDRESS, self.master_addr, re.ASCII):
            raise ConfigError(
                f"master_addr must be host 0's name or IP address, with no port; got {self.master_addr!r}"
            )

    @property
    def serves_adapters(self) -> bool:
        return self.enable_lora or bool(self.lora_modules)

    @property
    def axis_sizes(self) -> dict[str, int]:
        return {axis: getattr(self, name) or 1 for name, axis in SHORT_FOR.items()}

    @classmethod
    def from_keywords(cls, model: str | os.PathLike[str], **settings: Any) -> "EngineConfig":
        """Like the constructor, but a misspelt setting is refused with the nearest name, and `mesh` can be a layout."""
        known = [spec.name for spec in fields(cls)]
        for name in settings.keys() - set(known):
            nearest = difflib.get_close_matches(name, known, n=1)
            hint = f"did you mean {nearest[0]}?" if nearest else f"the settings are {', '.join(known[1:])}"
            raise ConfigError(f"unknown setting {name!r}; {hint}")
        if hasattr(layout := settings.get("mesh"), "keywords"):  # a `Layout`, whose module would load JAX
            if twice := [name for name in ("rules", "expert_dispatch", "overlap_collectives") if name in settings]:
                raise ConfigError(f"the layout {layout} has its own {twice[0]}; give it alone, or give its mesh")
            own = layout.keywords()  # type: ignore[union-attr]
            if "determinism" in own and settings.get("determinism", "fast") != "fast":
                raise ConfigError(f"the layout {layout} has its own determinism; give it alone, or give its mesh")
            settings |= own
        return cls(model, **settings)  # type: ignore[arg-type]
