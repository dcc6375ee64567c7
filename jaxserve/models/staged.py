"""Weights that are packed and sharded, but held in host memory: they are one copy away from serving."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Sharding


@dataclass(frozen=True)
class Staged:
    shape: tuple[int, ...]
    sharding: Sharding
    shards: list[tuple[np.ndarray, list[Any]]]  # each once, with the devices that hold it

    @classmethod
    def copy_of(cls, array: Array) -> "Staged":
        """On a CPU it shares the array's memory, which outlasts the array."""
        shards: dict[Any, tuple[np.ndarray, list[Any]]] = {}
        for shard in array.addressable_shards:
            if (corner := tuple(part.start or 0 for part in shard.index)) not in shards:
                shards[corner] = np.asarray(shard.data), []
            shards[corner][1].append(shard.device)
        return cls(array.shape, array.sharding, list(shards.values()))

    def place(self) -> Array:
        buffers = [jax.device_put(shard, device) for shard, devices in self.shards for device in devices]
        return jax.make_array_from_single_device_arrays(self.shape, self.sharding, buffers)
