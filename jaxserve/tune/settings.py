"""The settings of a training run. Each is a flag of `jaxserve tune`, a YAML key and a keyword of `train`."""

import difflib
import os
from dataclasses import dataclass, fields
from typing import Any

from jaxserve.batch.settings import InputSettings
from jaxserve.protocol import ConfigError, limits
from jaxserve.protocol.settings import check_settings, setting
from jaxserve.tune.methods import METHODS

USUAL_LENGTH, USUAL_HELD_OUT = 1024, 256
FULL_RATE, LORA_RATE = 2e-5, 2e-4


def _is_path(value: Any) -> bool:
    return isinstance(value, os.PathLike)


@dataclass(frozen=True, kw_only=True)
class TuneSettings:
    method: str = setting("sft", str, "What to learn, and from which kind of data.", choices=tuple(METHODS))
    from_scratch: bool = setting(False, bool, "Start from random weights. MODEL gives the config and the tokenizer.")
    revision: str | None = setting(None, str, "Branch, tag or commit of a hub model.")
    chat_template: Any = setting(
        None, str, "A Jinja template, or a file with one, to replace the model's.", also=_is_path
    )

    lora_rank: int | None = setting(None, int, "Train a LoRA adapter of this rank. Default: all weights.", high=512)
    lora_alpha: float | None = setting(
        None, float, "The adapter is scaled by this over its rank. Default: twice the rank.", low=1e-6, high=10**6
    )
    lora_modules: str | None = setting(
        None, str, "Projections to adapt, such as `q_proj,v_proj`. Default: all of attention and dense MLPs."
    )
    merge: bool = setting(False, bool, "Export a whole model with the adapter added in, and not the adapter.")

    held_out: Any = setting(
        None, str, "Data to measure on. Default: a share of the training data.", also=lambda value: True
    )
    held_out_share: float = setting(
        0.05, float, f"That share, up to {USUAL_HELD_OUT} examples. 0 measures nothing.", low=0, high=0.5
    )
    encoding: str | None = setting(None, str, "Of data that has no byte-order mark. Default: UTF-8.")
    max_length: int | None = setting(
        None, int, f"Tokens in a row. Default: {USUAL_LENGTH}, if the model has room.", low=4, high=2**17
    )
    skip_long: bool = setting(False, bool, "Leave out examples that are longer than a row, and not refuse them.")
    packing: bool = setting(True, bool, "Fill a row with several examples, which cannot see each other.")

    batch_size: int | None = setting(
        None, int, "Rows in one pass, over all devices. Default: one for each data shard.", high=2**16
    )
    accumulation: int = setting(1, int, "Passes whose gradients are added up for one step.", high=2**16)
    epochs: float = setting(1.0, float, "Times to go through the data.", low=1e-6, high=10**6)
    steps: int | None = setting(None, int, "Steps to take, in place of `--epochs`.", high=10**9)
    learning_rate: float | None = setting(
        None, float, f"The peak. Default: {FULL_RATE:g}, or {LORA_RATE:g} with LoRA or from scratch.", low=0, high=1e38
    )
    schedule: str = setting("cosine", str, "How the rate falls to zero.", choices=("cosine", "linear", "constant"))
    warmup: float = setting(0.05, float, "Share of the steps in which the rate rises to its peak.", low=0, high=1)
    optimizer: Any = setting(
        "adamw",
        str,
        "`adamw`, `adafactor` or `sgd`. In Python, also a function from a schedule to an Optax transformation.",
        also=lambda value: True,
    )
    weight_decay: float = setting(0.0, float, "AdamW's, of matrices alone.", low=0, high=1000)
    max_grad_norm: float = setting(1.0, float, "Larger gradients are scaled down to this. 0 is off.", low=0, high=1e30)
    seed: int = setting(0, int, "Of random weights, the order of the data, and samples.", low=0, high=2**31 - 1)

    beta: float | None = setting(
        None, float, "How hard to hold the model near its start. Default: 0.1 for `dpo`, 0 for `grpo`.", low=0, high=1e6
    )
    reward: Any = setting(
        None, str, "For `grpo`: a function, as `FILE.py:NAME` or `MODULE:NAME`. In Python, also itself.", also=callable
    )
    reward_model: Any = setting(None, str, "For `grpo`: a reward model's folder or hub id.", also=_is_path)
    prompts_per_step: int = setting(8, int, "For `grpo`: prompts to sample for in a step.", high=2**16)
    group_size: int = setting(8, int, "For `grpo`: samples of each prompt.", low=2, high=limits.MAX_SAMPLES)
    max_tokens: int = setting(128, int, "For `grpo` and `eagle`: most tokens in a sample.", high=2**17)
    temperature: float = setting(1.0, float, "For `grpo` and `eagle`: of the samples.", low=0.01, high=10)
    draft_vocab_size: int = setting(32_000, int, "For `eagle`: how many of the commonest tokens the head can draft.")
    quantization: str | None = setting(
        None, str, "For `eagle`: of the model, while it answers the prompts.", choices=("int8", "int4", "fp8")
    )
    states: Any = setting(
        None, str, "For `eagle`: a folder that keeps the model's hidden states for other runs.", also=_is_path
    )

    dtype: str = setting(
        "auto",
        str,
        "`auto` keeps frozen weights in 16 bits, and an accelerator computes in bfloat16. Trained weights are float32.",
        choices=("auto", "float32"),
    )
    mesh: Any = setting(
        None,
        str,
        "Sizes of the axes `data`, `expert` and `tensor`, such as `data=2,tensor=4`. In Python, also a `Mesh`.",
        also=lambda value: hasattr(value, "axis_names"),
    )
    remat: bool = setting(True, bool, "Recompute a layer in the backward pass, and keep only its input.")
    eval_every: int | None = setting(None, int, "Steps between held-out measurements. Default: a fifth of the run.")
    save_every: int = setting(100, int, "Steps between checkpoints. The last step is always saved.")
    keep_checkpoints: int = setting(2, int, "How many of the latest to keep.")
    allow_changes: bool = setting(False, bool, "Resume although the data or settings are not those of the checkpoint.")

    @classmethod
    def from_keywords(cls, **values: Any) -> "TuneSettings":
        names = [spec.name for spec in fields(cls)]
        if unknown := [name for name in values if name not in names]:
            near = difflib.get_close_matches(unknown[0][:80].lower(), names, n=1)
            hint = f"did you mean {near[0]}?" if near else "`jaxserve tune --help` lists them"
            raise ConfigError(f"unknown setting {unknown[0]!r:.80}; {hint}")
        return cls(**values)

    def __post_init__(self) -> None:
        check_settings(self)
        InputSettings(encoding=self.encoding)  # refuses an unknown one
        for name in ("chat_template", "held_out", "reward_model"):
            if _is_path(value := getattr(self, name)):
                object.__setattr__(self, name, os.fspath(value))
        if not callable(self.optimizer) and self.optimizer not in ("adamw", "adafactor", "sgd"):
            expected = "adamw, adafactor, sgd, or a function of the schedule such as optax.lion"
            raise ConfigError(f"optimizer must be {expected}, got {self.optimizer!r:.40}")
        if self.weight_decay and self.optimizer != "adamw":
            raise ConfigError("weight_decay is AdamW's; leave it out, or leave out optimizer")
        if not self.lora_rank and (stray := [n for n in ("lora_alpha", "lora_modules", "merge") if getattr(self, n)]):
            raise ConfigError(f"{stray[0]} is for an adapter; give lora_rank too")
        if self.lora_rank and self.from_scratch:
            raise ConfigError("an adapter of random weights is of no use; leave out lora_rank or from_scratch")
        defaults = {spec.name: spec.default for spec in fields(self)}
        for name in {name for entry in METHODS.values() for name in entry.settings} - {*METHODS[self.method].settings}:
            if getattr(self, name) != defaults[name]:
                owners = " or ".join(method for method, entry in METHODS.items() if name in entry.settings)
                raise ConfigError(f"{name} is for method {owners}, and this is {self.method}; leave it out")

    @property
    def peak_rate(self) -> float:
        usual = LORA_RATE if self.lora_rank or self.from_scratch else FULL_RATE
        return usual if self.learning_rate is None else self.learning_rate
