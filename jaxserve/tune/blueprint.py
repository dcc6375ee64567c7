"""A module's weights as a flat mapping of whole, unpacked arrays: reading, drawing and naming them."""

from collections.abc import Iterator, Mapping
from typing import Any, Generic

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxserve.models import loading
from jaxserve.models.decoder import Model, split_model
from jaxserve.models.weights import Matrix, Source, Vector, logical_axes, shard_shape
from jaxserve.tune import placement
from sharding import Layout
from sharding.spans import extent

Weights = dict[str, Array]


class Blueprint(Generic[Model]):
    """Of a module that was built for one device. A weight is named by its path, such as `segments.0.mlp.up.weight`."""

    def __init__(self, module: Model) -> None:
        self.leaves, self._assemble = split_model(module)
        self._names = [".".join(map(str, path)) for path, _ in nnx.to_flat_state(nnx.state(module))]
        self.recipes: dict[str, Matrix | Vector] = {
            name: leaf for name, leaf in zip(self._names, self.leaves, strict=True) if not isinstance(leaf, np.ndarray)
        }

    def assemble(self, weights: Mapping[str, Any]) -> Model:
        """A weight that is not given is None."""
        leaves = zip(self._names, self.leaves, strict=True)
        return self._assemble([weights.get(n) if n in self.recipes else jnp.asarray(leaf) for n, leaf in leaves])

    def load(self, read: loading.Read, layout: Layout, dtype: Any) -> Weights:
        """Matrices get `dtype`. The host holds one stack at a time."""
        return {name: _placed(self.stack(name, read, dtype), recipe, layout) for name, recipe in self.recipes.items()}

    def stack(self, name: str, read: loading.Read, dtype: Any = np.float32) -> np.ndarray:
        recipe = self.recipes[name]
        values = np.empty(shard_shape(recipe), dtype if isinstance(recipe, Matrix) else np.float32)
        for source, place, index, where in _parts(recipe):
            values[where] = read(recipe, source, place, index)
        return values

    def random(self, seed: int, deviation: float, layout: Layout, dtype: Any = np.float32) -> Weights:
        """As transformers starts a model: normal matrices, and neutral norms and biases. The same on any mesh."""
        generator = np.random.default_rng(seed)

        def stack(recipe: Matrix | Vector) -> np.ndarray:
            if isinstance(recipe, Vector):
                return np.full(shard_shape(recipe), recipe.neutral, np.float32)
            return (generator.standard_normal(shard_shape(recipe), np.float32) * deviation).astype(dtype, copy=False)

        return {name: _placed(stack(recipe), recipe, layout) for name, recipe in self.recipes.items()}

    def tensors(self, weights: Mapping[str, Any], *, offsets: bool = True) -> dict[str, np.ndarray]:
        """In float32, under a checkpoint's names and in its shapes. Gradients have no `offsets` to take off."""
        given = {name: recipe for name, recipe in self.recipes.items() if name in weights}
        blank = _Views({name: np.zeros(shape, np.float32) for name, shape, _ in loading.tensors([*given.values()])})
        for name, recipe in given.items():
            values, offset = np.asarray(weights[name]), recipe.offset if isinstance(recipe, Vector) and offsets else 0
            for source, place, index, where in _parts(recipe):
                view = source.stored.read(blank, place, index, index[0].stop)  # type: ignore[arg-type]
                view[...] = values[where] - offset if offset else values[where]
        return blank.tensors


class _Views:
    """A checkpoint whose parts can be assigned to, so that writing needs no second account of how each is stored."""

    def __init__(self, tensors: dict[str, np.ndarray]) -> None:
        self.tensors = tensors

    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        return self.tensors[name][index]


def layers_of(recipe: Matrix | Vector) -> range | None:
    """None if it belongs to no layer."""
    return extent(recipe.stack[0].spans) if recipe.stack[0].name == "layers" else None


def _parts(recipe: Matrix | Vector) -> Iterator[tuple[Source, tuple[int, ...], tuple[slice, ...], tuple[Any, ...]]]:
    """What a `Read` takes for each matrix or vector of a stack, and where in the stack that lies."""
    shape, first_layer, row = shard_shape(recipe), recipe.stack[0].spans[0].start, 0
    columns = (slice(0, shape[-1]),) if isinstance(recipe, Matrix) else ()
    for source in recipe.sources:
        size = source.rows[0].size
        for at in np.ndindex(*shape[: len(recipe.stack)]):
            yield source, (first_layer + at[0], *at[1:]), (slice(0, size), *columns), (*at, slice(row, row + size))
        row += size


def _placed(values: np.ndarray, recipe: Matrix | Vector, layout: Layout) -> Array:
    if isinstance(recipe, Vector):
        return jax.device_put(values, layout.sharding())
    return jax.device_put(values, placement.matrix_sharding(layout, values.shape, logical_axes(recipe)))
