"""Recipes for a model's arrays. A freshly built model holds these; loading replaces each with a sharded array."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from jaxserve.models.storage import Stored
from pallas_kernels.quantized.form import Scheme
from sharding.spans import Spans, whole


class Axis(NamedTuple):
    """One axis of an array: its logical name, or None if it is never split, and the part that each shard holds."""

    name: str | None
    spans: Spans


Stack = tuple[Axis, ...]  # the leading axes: layers, and then perhaps experts
ONCE: Stack = (Axis(None, whole(1)),)  # for what belongs to no layer


class Source:
    """A checkpoint tensor, and the rows of it that each shard takes. `{}` in the name stands for the layer."""

    def __init__(self, stored: Stored | str, rows: Spans) -> None:
        self.stored, self.rows = Stored(stored) if isinstance(stored, str) else stored, rows


@dataclass(frozen=True)
class Matrix:
    """`[*stack, outputs, inputs]` in the kernels' packed form. Each shard's rows are its sources', end to end."""

    sources: tuple[Source, ...]
    columns: Spans
    stack: Stack
    axes: tuple[str | None, str | None]  # the logical names of outputs and inputs
    gated: bool = False
    packed: bool = True  # a table that is only looked up stays as it is
    scheme: Scheme | None = None  # if it is quantized. Groups count from the whole matrix's first column.

    @property
    def shard_scheme(self) -> Scheme:
        """Where a shard begins inside a group, every shard repeats its scales over smaller groups."""
        assert self.scheme is not None
        starts = (span.start for span in self.columns if span.start < span.stop)
        return replace(self.scheme, group=self.scheme.group and math.gcd(self.scheme.group, *starts))


@dataclass(frozen=True)
class Vector:
    """float32 `[*stack, features]`. Each shard's features are its sources', end to end."""

    sources: tuple[Source, ...]
    stack: Stack
    axis: str | None
    neutral: float  # the value that changes nothing, which dummy weights take
    offset: float = 0.0  # added to what the checkpoint holds


@dataclass(frozen=True)
class Target:
    """What an adapter must know of a layer's matrix, which outlasts its recipe."""

    modules: tuple[str, ...]  # that it joins, with `{}` for the layer
    rows: tuple[Spans, ...]  # of each
    columns: Spans
    layers: Axis
    axes: tuple[str | None, str | None]


def target_of(recipe: Matrix) -> Target | None:
    """LoRA adapts the projections of layers: neither tables nor routers, nor the stacks of experts."""
    modules = tuple(source.stored.name.removesuffix(".weight") for source in recipe.sources)
    if len(recipe.stack) > 1 or not all("{}" in name and "_proj" in name for name in modules):
        return None
    return Target(
        modules, tuple(source.rows for source in recipe.sources), recipe.columns, recipe.stack[0], recipe.axes
    )


def rows_of(recipe: Matrix | Vector) -> int:
    """Per shard."""
    return sum(source.rows[0].size for source in recipe.sources)


def shard_shape(recipe: Matrix | Vector) -> tuple[int, ...]:
    """Before packing."""
    columns = (recipe.columns[0].size,) if isinstance(recipe, Matrix) else ()
    return (*(axis.spans[0].size for axis in recipe.stack), rows_of(recipe), *columns)


def shard_counts(recipe: Matrix | Vector) -> tuple[int, ...]:
    columns = (len(recipe.columns),) if isinstance(recipe, Matrix) else ()
    return (*(len(axis.spans) for axis in recipe.stack), len(recipe.sources[0].rows), *columns)


def logical_axes(recipe: Matrix | Vector) -> tuple[str | None, ...]:
    return (*(axis.name for axis in recipe.stack), *(recipe.axes if isinstance(recipe, Matrix) else (recipe.axis,)))
