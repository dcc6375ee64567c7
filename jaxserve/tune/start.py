"""The model that a run starts from."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxserve.engine.config import EngineConfig
from jaxserve.engine.source import Unloaded, open_source
from jaxserve.models import loading
from jaxserve.models.checkpoint import DTYPES, Checkpoint
from jaxserve.models.config import Fields
from jaxserve.models.families import idefics
from jaxserve.protocol import ConfigError
from jaxserve.tune.blueprint import Weights
from jaxserve.tune.network import Network
from jaxserve.tune.settings import USUAL_LENGTH, TuneSettings
from jaxserve.tune.turns import Turns
from sharding import Layout


class Start:
    """Only its small files are read, until `load` is called. A quantized checkpoint is widened."""

    def __init__(self, name: str, files: Unloaded, settings: TuneSettings, layout: Layout) -> None:
        self.name, self.files, self.settings, self.layout = name, files, settings, layout
        idefics.refuse(files.settings, "training")
        described = EngineConfig(name, chat_template=settings.chat_template, dtype=settings.dtype, load_format="dummy")
        source = open_source(described, files)
        self.config, self.tokenizer = replace(source.config, quantization=None), source.tokenizer
        self.frozen_dtype, self.eos_token_ids = source.dtype, source.eos_token_ids
        self.length = settings.max_length or min(USUAL_LENGTH, self.config.max_positions)
        if self.length > self.config.max_positions:
            raise ConfigError(
                f"max_length={self.length} is more than the {self.config.max_positions} positions of {name}"
            )
        self.turns = Turns(self.tokenizer, self.eos_token_ids, self.config.vocab_size)
        self.network = Network(self.config, layout, self.length, settings.dtype, settings.remat)
        self._checkpoint: Checkpoint | None = None

    @property
    def checkpoint(self) -> Checkpoint:
        self._checkpoint = self._checkpoint or self.files.open_checkpoint(self.network.blueprint.leaves)
        return self._checkpoint

    @property
    def deviation(self) -> float:
        """Of a new matrix."""
        return Fields(self.files.settings).number("initializer_range", 0.02)

    def identity(self) -> Mapping[str, Any]:
        weights = "random" if self.settings.from_scratch else self.checkpoint.identity()[:16]
        return {"the model's weights": weights, "the tokenizer or chat template": self.tokenizer.identity[:16]}

    @property
    def lossless_dtype(self) -> Any:
        """The frozen weights' dtype, unless that would round them."""
        entries = () if self.settings.from_scratch else self.checkpoint.entries.values()
        stored = {DTYPES.get(entry.type) for entry in entries if len(entry.shape) > 1}
        return self.frozen_dtype if stored == {np.dtype(self.frozen_dtype)} else jnp.float32

    def on_host(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        """In float32."""
        return {name: self.network.blueprint.stack(name, loading.reader(self.checkpoint)) for name in names}

    def load(self, dtype: Any) -> Weights:
        """A fresh copy."""
        blueprint = self.network.blueprint
        if self.settings.from_scratch:
            return blueprint.random(self.settings.seed, self.deviation, self.layout, dtype)
        return blueprint.load(loading.reader(self.checkpoint), self.layout, dtype)
