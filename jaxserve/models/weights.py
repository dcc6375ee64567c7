"""Recipes for a model's arrays. A freshly built model holds these; loading replaces each with a sharded array."""

from dataclasses import dataclass
from typing import NamedTuple

from jaxserve.models.shards import Spans


class Source(NamedTuple):
    """A checkpoint tensor, and the rows of it that each shard takes. `{}` in the name stands for the layer."""

    name: str
    rows: Spans


@dataclass(frozen=True)
class Matrix:
    """`[layers, outputs, inputs]` in the kernels' packed form. Each shard's rows are its sources', end to end."""

    sources: tuple[Source, ...]
    columns: Spans
    layers: int
    axes: tuple[str, str]  # the logical names of outputs and inputs
    gated: bool = False

    @property
    def rows(self) -> int:
        """Per shard."""
        return sum(source.rows[0].size for source in self.sources)


@dataclass(frozen=True)
class Vector:
    """float32 `[layers, features]`. Each shard's features are its sources', end to end."""

    sources: tuple[Source, ...]
    layers: int
    axis: str | None
    neutral: float  # the value that changes nothing, which dummy weights take
