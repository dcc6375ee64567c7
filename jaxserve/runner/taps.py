"""Hidden states from inside the model, kept for a drafter. They have the KV cache's pages, so a cached prefix has them.

A tensor shard keeps a slice of each. They are stored as integers, since XLA on a CPU widens a whole 16-bit array.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxserve.protocol import ConfigError
from jaxserve.runner.shapes import Shapes
from sharding import Layout
from sharding.collectives import gather

AXES = ("batch", "heads")


def refuse_pipeline(layout: Layout) -> None:
    if layout.count("layers") > 1:
        raise ConfigError(
            f"mesh {layout} is a pipeline, which keeps no hidden states for an EAGLE-3 head; use a mesh without one"
        )


def store_shape(shapes: Shapes, hidden: int, layout: Layout) -> tuple[int, int]:
    """Per device."""
    if shapes.taps:
        refuse_pipeline(layout)
    return shapes.num_pages * shapes.page_size, -(-len(shapes.taps) * hidden // layout.count("heads"))


def bits(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"uint{8 * dtype.itemsize}")


def write(layout: Layout, store: Array, tapped: Sequence[Array], destinations: Array) -> Array:
    joined, width = jnp.concatenate(tapped, axis=1), store.shape[1]
    joined = jnp.pad(joined, ((0, 0), (0, width * layout.count("heads") - joined.shape[1])))
    own = lax.dynamic_slice_in_dim(joined, layout.index("heads") * width, width, axis=1).astype(_floats(store))
    places = jnp.where(destinations >= 0, destinations, len(store))
    return store.at[places].set(lax.bitcast_convert_type(own, store.dtype), mode="drop")


def read(layout: Layout, store: Array, shard: Array, places: Array, width: int) -> Array:
    """float32 `[len(places), width]` of one data shard."""
    whole = gather(store[places], layout.axes("heads"), axis=1)[None, :, :width]
    return lax.bitcast_convert_type(gather(whole, layout.axes("batch"))[shard], _floats(store)).astype(jnp.float32)


def _floats(store: Array) -> np.dtype:
    """Hidden states outgrow float16."""
    return jnp.dtype(jnp.float32 if store.dtype.itemsize == 4 else jnp.bfloat16)
