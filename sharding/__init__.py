"""Device meshes, and the one table that maps an array's logical axes onto them. Usable without the engine."""

from sharding.collectives import ordered_sum
from sharding.mesh import AXES, MeshError, describe, make_mesh, simulate_devices
from sharding.rules import RULES, partition_spec, shard_count

__all__ = [
    "AXES",
    "RULES",
    "MeshError",
    "describe",
    "make_mesh",
    "ordered_sum",
    "partition_spec",
    "shard_count",
    "simulate_devices",
]
