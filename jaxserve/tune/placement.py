"""Where training's arrays lie. The model is written for one device, and the compiler divides the work to match."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxserve.protocol import ConfigError
from sharding import Layout, MeshError, make_mesh

# Logical axes that are split, for each of an array's axes. Layers stay whole, since the scan slices them.
Axes = Sequence[str | None]


def open_layout(mesh: Any) -> Layout:
    try:
        layout = Layout(make_mesh(mesh))
    except MeshError as error:
        raise ConfigError(str(error)) from None
    if (stages := layout.mesh.shape["pipeline"]) > 1:
        raise ConfigError(
            f"training has no pipeline stages; give the {stages} devices to data, which splits weights too"
        )
    if jax.process_count() > 1:
        raise ConfigError(f"training runs in one process, and this one's devices span {jax.process_count()} hosts")
    return layout


def sharding(layout: Layout, shape: Sequence[int], *logical: str | None) -> NamedSharding:
    """An axis that its devices do not divide stays whole."""
    wanted = (layout.axes(name) if name and name != "layers" else () for name in logical)
    splits = (
        axes if axes and size % math.prod(layout.mesh.shape[axis] for axis in axes) == 0 else None
        for axes, size in zip(wanted, shape, strict=False)
    )
    return NamedSharding(layout.mesh, PartitionSpec(*splits))


def matrix_sharding(layout: Layout, shape: Sequence[int], logical: Axes) -> NamedSharding:
    """As for serving, and over the data axis too, along the longest of its last two axes that is still whole."""
    free = [axis for axis in (-1, -2) if logical[axis] is None and shape[axis] % layout.count("batch") == 0]
    names = list(logical)
    if free:
        names[max(free, key=shape.__getitem__)] = "batch"
    return sharding(layout, shape, *names)


def constrain(x: Array, layout: Layout, *logical: str | None) -> Array:
    return x if layout.mesh.size == 1 else jax.lax.with_sharding_constraint(x, sharding(layout, x.shape, *logical))
