"""What the loop asks of a method: its data, its parameters, its loss and its export."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxserve.models.peft import write_adapter
from jaxserve.protocol import ConfigError
from jaxserve.tune import export
from jaxserve.tune.batches import Batch, Example, dealt, pack, to_batches
from jaxserve.tune.blueprint import Weights
from jaxserve.tune.data import Data, TooLong, read_dataset
from jaxserve.tune.lora import Lora
from jaxserve.tune.start import Start

# Sums over a batch. The loop divides each by `count`, which is the step's total over all its batches, and minimizes
# `loss`. So accumulating gives what one larger batch would. Of a name that starts with `max_` it keeps the largest.
Sums = dict[str, Array]


class Draw(NamedTuple):
    batches: Sequence[Batch]
    measured: Mapping[str, float] = {}  # while making them


class Method(ABC):
    """The loop calls `read`, `parameters`, then `draw` and `loss` for each step, `export`, and always `close`."""

    headline = "loss"  # the measurement that is plotted

    def __init__(self, start: Start) -> None:
        self.start, self.settings, self.network = start, start.settings, start.network
        shards = start.layout.count("batch")
        self.batch_size = self.settings.batch_size or shards
        if self.batch_size % shards:
            raise ConfigError(f"batch_size={self.batch_size} must be a multiple of the mesh's {shards} data shards")

    @abstractmethod
    def examples(self, row: dict[str, Any]) -> Sequence[Any]:
        """What one line of the data gives. Raises `InvalidRequest` with what is wrong in it."""

    @abstractmethod
    def parameters(self) -> tuple[Weights, Any]:
        """The float32 arrays to train, and a tree of others that `loss` needs. All lie on the mesh."""

    @abstractmethod
    def loss(self, trained: Weights, frozen: Any, batch: Batch) -> Sums:
        """It is traced."""

    @abstractmethod
    def export(self, trained: Weights, frozen: Any, folder: Path) -> None:
        """Fills an empty folder."""

    def read(self, data: Data) -> str:
        """Returns a hash of the data."""
        dataset = read_dataset(data, self.examples, self.settings)
        self.training, self.held = self.arrange(dataset.training), self.arrange(dataset.held_out)
        self.counts = len(dataset.training), len(dataset.held_out)
        return dataset.digest

    def arrange(self, examples: list[Any]) -> list[Any]:
        """Into the items that are dealt out to steps."""
        return pack(examples, self.start.length, packing=self.settings.packing)

    @property
    def items_per_step(self) -> int:
        return self.batch_size * self.settings.accumulation

    def items(self, step: int) -> list[Any]:
        return [self.training[i] for i in dealt(len(self.training), step, self.items_per_step, self.settings.seed)]

    def draw(self, step: int, trained: Weights, frozen: Any) -> Draw:
        """It must depend on its arguments alone, or a resumed run would differ."""
        return Draw(self.batches(self.items(step)))

    def draw_held_out(self, trained: Weights, frozen: Any) -> Draw:
        return Draw(self.batches(self.held))

    def batches(self, rows: Sequence[Sequence[Example]]) -> list[Batch]:
        return to_batches(rows, self.batch_size, self.start.length)

    def fitting(self, example: Example, what: str = "the example") -> Example:
        if len(example.tokens) > self.start.length:
            raise TooLong(len(example.tokens), self.start.length, what)
        return example

    def close(self) -> None:  # noqa: B027
        pass


class Policy(Method):
    """Trains the model itself: all its weights, or an adapter. `frozen` holds the weights that it started with."""

    needs_reference = False

    def __init__(self, start: Start) -> None:
        super().__init__(start)
        rank, alpha, modules = self.settings.lora_rank, self.settings.lora_alpha, self.settings.lora_modules
        self.lora = Lora(self.network.blueprint, rank, alpha, modules) if rank else None

    def parameters(self) -> tuple[Weights, Weights]:
        """An adapter learns over the weights as they are served. A reference must equal the model at its start."""
        start = self.start
        if self.lora:
            return self.lora.initial(self.settings.seed, start.layout), start.load(start.frozen_dtype)
        return start.load(np.float32), start.load(start.lossless_dtype) if self.needs_reference else {}

    def logprobs(self, trained: Weights, frozen: Weights, batch: Batch, temperature: float = 1.0) -> Array:
        return self.network.logprobs(frozen | trained, batch, self.lora, temperature)

    def tensors(self, trained: Weights, frozen: Weights) -> dict[str, Any]:
        """The whole model under Hugging Face's names, with any adapter added to the checkpoint's own values."""
        tensors = export.plain_blueprint(self.start).tensors(self.start.on_host(frozen) if self.lora else trained)
        for module, (a, b, scale) in (self.lora.adapter(trained).matrices if self.lora else {}).items():
            tensors[f"{module}.weight"] += scale * b @ a
        return tensors

    def export(self, trained: Weights, frozen: Weights, folder: Path) -> None:
        if self.lora and not self.settings.merge:
            write_adapter(self.lora.adapter(trained), folder, export.base_name(self.start))
            export.write_tokenizer(self.start, folder)
        else:
            export.write_model(self.start, export.plain_settings(self.start), self.tensors(trained, frozen), folder)
