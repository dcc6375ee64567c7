"""Holds one process's share of the device state, and runs compiled programs on it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxserve.models.staged import Staged
from jaxserve.runner import packing, rows
from jaxserve.runner.programs import PAGE_TRANSFERS, Key, Programs

Mirror = Callable[[Key, Sequence[np.ndarray]], None]


class Executor:
    """A call is a key and NumPy arrays. Other hosts stay in step by making the same calls in the same order."""

    def __init__(self, programs: Programs, *, page_transfers: bool = False, warm: bool = True) -> None:
        """Without `warm` it runs no collective, and so waits for no other host."""
        self.programs, self.shapes = programs, programs.shapes
        self.compiled = programs.compile(programs.keys() + PAGE_TRANSFERS * page_transfers)
        self.mirror: Mirror | None = None  # is told of each call before it is made
        self._weights, self._new_state = programs.model.weights, programs.allocator()
        self._state = self._new_state()
        everywhere = programs.model.layout.sharding()
        masks = [rows.all_allowed(self.shapes, size) for size in self.shapes.row_buckets(extras=True)]
        self._all_allowed = {
            m.shape[1]: jax.make_array_from_callback(m.shape, everywhere, m.__getitem__) for m in masks
        }
        if warm:
            self.warm_up()

    def run(self, key: Key, *arguments: Any) -> Any:
        """Queues a program, and returns its result if it has one. Without a mask, the sampler allows every token."""
        if self.mirror:
            self.mirror(key, arguments)
        if key[0] == "sample_with_extras" and len(arguments) == 1:
            arguments += (self._all_allowed[key[1]],)
        self._state, result = self.compiled[key](self._state, self._weights, *arguments)
        return result

    @property
    def hidden(self) -> jax.Array:
        """What the last forward pass gave the head, a row per token. It is valid until the next call."""
        return self._state.hidden

    def wait(self) -> None:
        """Until every call so far has run. Raises if one has failed."""
        jax.block_until_ready(self._state)

    def free_state(self) -> None:
        """Gives up the KV pool and the slots, until `renew_state`."""
        for array in jax.tree.leaves(self._state):
            array.delete()

    def renew_state(self) -> None:
        self.free_state()
        self._state = self._new_state()

    def copy_weights(self) -> list[Any]:
        return jax.tree.map(Staged.copy_of, self._weights)

    def free_weights(self) -> None:
        for array in jax.tree.leaves(self._weights):
            array.delete()

    def place_weights(self, staged: Sequence[Any]) -> None:
        """In the model's own list, so that whoever has the model has the new ones."""
        for index, each in enumerate(staged):
            self._weights[index] = jax.block_until_ready(jax.tree.map(Staged.place, each))

    def close(self) -> None:
        """Frees the device's memory now, whoever still holds a reference."""
        for array in jax.tree.leaves((self._state, self._weights, self._all_allowed)):
            array.delete()
        self.compiled.clear()

    def warm_up(self) -> None:
        """Runs every bucket on no rows: kernels load, and the largest step proves that its memory is there."""
        for name, size in self.compiled:
            if name == "forward":
                self.run((name, size), packing.no_step(self.shapes, size))
            elif name.startswith("sample"):
                self.run((name, size), rows.padding(self.shapes, size))
        self.wait()
