"""Idefics3's vision tower: patches, a transformer, and squares of patches joined into the decoder's embeddings."""

from dataclasses import dataclass

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxserve.models.config import MAX_LAYERS, Fields
from jaxserve.models.encoders.families import ACTIVATIONS
from jaxserve.models.encoders.model import Table, linear
from jaxserve.models.layers import Pass
from jaxserve.models.towers import Names, Tower, TowerConfig
from jaxserve.models.weights import ONCE
from jaxserve.protocol import ConfigError

_OWN = "model.vision_model"
_NAMES = Names(
    f"{_OWN}.encoder.layers.{{}}", f"{_OWN}.post_layernorm", "layer_norm1", "layer_norm2", "mlp.fc1", "mlp.fc2"
)


@dataclass(frozen=True)
class VisionConfig:
    tower: TowerConfig
    side: int  # pixels
    patch: int
    joined: int  # a square of patches with this side becomes one token
    width: int  # the decoder's

    @property
    def patches(self) -> int:
        """Along a side. Pixels beyond the last whole one are not seen."""
        return self.side // self.patch

    @property
    def tokens(self) -> int:
        return (self.patches // self.joined) ** 2

    @classmethod
    def read(cls, fields: Fields, width: int) -> "VisionConfig":
        own = fields.section("vision_config")
        own.choice("num_channels", 3, (3,))
        tower = TowerConfig(
            own.size("hidden_size", 1152),
            own.size("intermediate_size", 3072),
            own.size("num_attention_heads", 16),
            own.size("num_hidden_layers", 12, high=MAX_LAYERS),
            own.number("layer_norm_eps", 1e-6),
            ACTIVATIONS[own.choice("hidden_act", "gelu_pytorch_tanh", tuple(ACTIVATIONS))],
        )
        side = own.size("image_size", 224, high=4096)
        config = cls(tower, side, own.size("patch_size", 32, high=side), fields.size("scale_factor", 2), width)
        if config.patches % config.joined or tower.hidden_size % tower.heads:
            raise ConfigError("config.json: scale_factor must divide a side's patches, and the heads the hidden size")
        return config


class VisionModel(nnx.Module):
    """Built from a config it holds recipes, which `load_weights` turns into arrays."""

    def __init__(self, config: VisionConfig) -> None:
        hidden, self.config = config.tower.hidden_size, config
        self.patches = linear([f"{_OWN}.embeddings.patch_embedding"], 3 * config.patch**2, hidden, ONCE)
        self.positions = Table(f"{_OWN}.embeddings.position_embedding", config.patches**2, hidden)
        self.tower = Tower(config.tower, _NAMES)
        joined = hidden * config.joined**2
        self.connector = linear(["model.connector.modality_projection.proj"], joined, config.width, ONCE, bias=False)

    def __call__(self, run: Pass, pixels: Array) -> Array:  # [side, side, 3], normalized -> float32 [tokens, width]
        config, dtype = self.config, run.kernels.activation_dtype(self.positions.weight.get_value().dtype)
        count, patch, joined = config.patches, config.patch, config.joined
        x = pixels[: count * patch, : count * patch].reshape(count, patch, count, patch, 3).transpose(0, 2, 4, 1, 3)
        run = Pass(run.kernels, count**2, run.layout)
        x = self.patches(run, x.reshape(count**2, -1).astype(dtype), 0)
        x = self.tower(run, x, self.positions(jnp.arange(count**2)).astype(dtype))
        x = x.reshape(count // joined, joined, count // joined, -1).swapaxes(1, 2).reshape(config.tokens, -1)
        return self.connector(Pass(run.kernels, config.tokens, run.layout), x, 0, jnp.float32)
