"""The one table from logical axes to mesh axes. No layer names a mesh axis."""

from collections.abc import Mapping
from types import MappingProxyType

from jax.sharding import Mesh, PartitionSpec

RULES: Mapping[str, str | None] = MappingProxyType(
    {
        "layers": None,
        "hidden": None,
        "heads": "tensor",
        "kv_heads": "tensor",
        "mlp": "tensor",
        "experts": None,
        "choices": None,  # the router's outputs, one per expert
        "vocabulary": "tensor",
        "pages": None,
    }
)


def partition_spec(*axes: str | None) -> PartitionSpec:
    """The sharding of an array whose leading axes have these logical names. `None` is an axis that is never split."""
    return PartitionSpec(*(axis and RULES[axis] for axis in axes))


def shard_count(mesh: Mesh, axis: str) -> int:
    """Into how many parts `mesh` splits a logical axis."""
    return mesh.shape[mesh_axis] if (mesh_axis := RULES[axis]) else 1
