"""EAGLE-3 heads as they are published: by the EAGLE authors and SpecForge, and in the `speculators` format."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxserve.models import hub, loading
from jaxserve.models.checkpoint import INDEX, WEIGHT_FILES, Checkpoint, Safetensors
from jaxserve.models.config import Fields, ModelConfig
from jaxserve.models.eagle import LAYER, EagleConfig
from jaxserve.models.families import llama
from jaxserve.models.torch_file import TorchFile
from jaxserve.protocol import ConfigError

PICKLED = "pytorch_model.bin"
EMBEDDING = "embed_tokens.weight"
TAPS = "eagle_aux_hidden_state_layer_ids"
MAX_TAPS = 16
UNUSED = re.compile(r"t2d|d2t|verifier_.*|.*\.inv_freq")  # by the layers; t2d says no more than d2t


def is_head(settings: Mapping[str, Any]) -> bool:
    named = "eagle3" in str(settings.get("architectures")).lower()
    return named or "draft_vocab_size" in settings or "speculators_model_type" in settings


def usual_taps(layers: int) -> tuple[int, ...]:
    """The inputs of the third layer, the middle one and the third from the end."""
    return 1, layers // 2 - 1, layers - 4


def configure(settings: Mapping[str, Any], target: ModelConfig) -> EagleConfig:
    """The head that a `config.json` describes, if it fits the model."""
    fields = Fields(settings)
    fields.choice("speculators_model_type", None, ("eagle3",))
    nested = "transformer_layer_config" in settings
    own = fields.section("transformer_layer_config") if nested else fields
    own.choice("num_hidden_layers", 1, (1,))
    layer = llama.configure(own.with_values(num_hidden_layers=1))
    if nested:
        window = own.size("sliding_window") if own.values.get("layer_types") == ["sliding_attention"] else 0
        layer = replace(layer, head_norms=own.values.get("model_type") == "qwen3", windows=(window,))
    tap_size = fields.size("target_hidden_size", layer.hidden_size)
    if (tap_size, layer.vocab_size) != (target.hidden_size, target.vocab_size):
        raise ConfigError(
            f"it is for a model with a hidden size of {tap_size} and {layer.vocab_size} tokens, but this one has "
            f"{target.hidden_size} and {target.vocab_size}; use a head that was trained for it"
        )
    flags = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
    extra = fields.section("eagle_config")
    extra.choice("use_aux_hidden_state", True, (True,))
    return EagleConfig(
        layer,
        fields.size("draft_vocab_size", layer.vocab_size, high=layer.vocab_size),
        _taps(fields, target.layers),
        tap_size,
        **{name: fields.flag(name, extra.flag(name)) for name in flags},
    )


def describe(target: ModelConfig, draft_vocab_size: int) -> dict[str, Any]:
    """The `config.json` of a new head, in SpecForge's form. It names its layers under both meanings of the key."""
    taps = usual_taps(target.layers) if target.layers >= 8 else (0, (target.layers - 1) // 2, target.layers - 1)
    heads, head_dim = (max(target.hidden_size // 64, 1), 64) if target.latent else (target.heads, target.head_dim)
    return {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "vocab_size": target.vocab_size,
        "draft_vocab_size": draft_vocab_size,
        "hidden_size": target.hidden_size,
        "intermediate_size": 4 * target.hidden_size if target.experts else target.mlp_size,
        "hidden_act": "silu",
        "num_attention_heads": heads,
        # All that it learns of the newest token passes through its values, so those must not be few.
        "num_key_value_heads": max(n for n in range(1, heads + 1) if heads % n == 0 and n <= max(1024 // head_dim, 1)),
        "head_dim": head_dim,
        "max_position_embeddings": target.max_positions,
        "rope_theta": 500_000.0,
        "rms_norm_eps": target.norm_eps,
        "tie_word_embeddings": False,
        "torch_dtype": "float32",
        "eagle_config": {TAPS: list(taps)},
        TAPS: [tap + 1 for tap in taps],
    }


def _taps(fields: Fields, layers: int) -> tuple[int, ...]:
    """One key has two meanings: SpecForge's, in `eagle_config`, names layers' outputs, and vLLM's their inputs."""
    for section, first in ((fields.section("eagle_config"), 0), (fields, 1)):
        numbers = range(first, layers + first)

        def valid(value: Any, numbers: range = numbers) -> bool:
            listed = isinstance(value, list) and 0 < len(value) <= MAX_TAPS
            return listed and all(type(number) is int and number in numbers for number in value)

        if named := section.get(
            TAPS, None, valid, f"up to {MAX_TAPS} of this model's layers, {first} to {numbers[-1]}"
        ):
            return tuple(number - first for number in named)
    if min(usual_taps(layers)) < 0:
        raise ConfigError(f"config.json has no {TAPS}, which a model of only {layers} layers needs")
    return usual_taps(layers)


class HeadFiles(Checkpoint):
    """A head's tensors, under the names of the EAGLE authors' format."""

    def __init__(self, head: str) -> None:
        folder = hub.fetch(head, None, WEIGHT_FILES)
        if any(folder.glob("[!.]*.safetensors")) or (folder / INDEX).exists():
            self._stored: Checkpoint = Safetensors(folder)
        elif (path := hub.fetch(head, None, [PICKLED]) / PICKLED).exists():
            self._stored = TorchFile(path)
        else:
            raise ConfigError(f"{folder} has neither model.safetensors nor {PICKLED}")
        stored = self._stored.entries
        self._names = {re.sub(r"^layers\.0\.", f"{LAYER}.", name.removeprefix("model.")): name for name in stored}
        super().__init__(folder, {name: stored[stored_name] for name, stored_name in self._names.items()})

    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        return self._stored.read(self._names[name], index)

    def identity(self) -> str:
        return self._stored.identity()

    def check_against(self, recipes: Sequence[loading.Recipe]) -> None:
        """A tensor that nothing reads means a variant whose arithmetic is another."""
        expected = {tensor[0]: tensor for tensor in loading.tensors(recipes)}
        for tensor in expected.values():
            self.check(*tensor)
        if unused := [name for name in self.entries if name not in expected and not UNUSED.fullmatch(name)]:
            raise ConfigError(
                f"the weights in {self.folder} hold {unused[0]!r:.80}, which config.json does not call for"
            )

    def target_ids(self, config: EagleConfig) -> np.ndarray:
        """The model's id of each of the head's tokens. `d2t` holds the difference."""
        ids, vocab_size = np.arange(config.draft_vocab_size), config.layer.vocab_size
        if len(ids) < vocab_size:
            self.check("d2t", ids.shape, ("I64", "I32"))
            ids += self.read("d2t", ())
        if len(wrong := np.flatnonzero((ids < 0) | (ids >= vocab_size))):
            raise ConfigError(
                f"d2t in {self.folder} maps token {wrong[0]} to {ids[wrong[0]]}, but the model has {vocab_size} tokens"
            )
        return ids.astype(np.int32)
