"""Recipes for a model's arrays. A freshly built model holds these; loading replaces each with a sharded array."""

from dataclasses import dataclass

from jaxserve.models.shards import Spans
from jaxserve.models.storage import Stored


class Source:
    """A checkpoint tensor, and the rows of it that each shard takes. `{}` in the name stands for the layer."""

    def __init__(self, stored: Stored | str, rows: Spans) -> None:
        self.stored, self.rows = Stored(stored) if isinstance(stored, str) else stored, rows


@dataclass(frozen=True)
class Matrix:
    """`[layers, outputs, inputs]` in the kernels' packed form. Each shard's rows are its sources', end to end."""

    sources: tuple[Source, ...]
    columns: Spans
    layers: int
    axes: tuple[str, str]  # the logical names of outputs and inputs
    gated: bool = False
    experts: int = 0  # if there are any, they are the second axis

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
    offset: float = 0.0  # added to what the checkpoint holds
    experts: int = 0


def stacked(recipe: Matrix | Vector) -> tuple[int, ...]:
    """The sizes of its leading axes."""
    return (recipe.layers, recipe.experts) if recipe.experts else (recipe.layers,)
