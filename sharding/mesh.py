"""Builds the four-axis mesh that everything runs on. One device is a mesh too."""

import math
import re

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh

AXES = ("data", "pipeline", "expert", "tensor")
MAX_SIMULATED_DEVICES = 1024


class MeshError(ValueError):
    """A mesh cannot be built. The message says what would work."""


def simulate_devices(count: int) -> None:
    """Makes JAX use `count` CPU devices, so that a laptop has a mesh. Call it before JAX first touches a device."""
    if isinstance(count, bool) or not isinstance(count, int) or not 1 <= count <= MAX_SIMULATED_DEVICES:
        raise MeshError(f"the number of simulated devices must be from 1 to {MAX_SIMULATED_DEVICES}, got {count!r}")
    try:
        jax.config.update("jax_num_cpu_devices", count)
        jax.config.update("jax_platforms", "cpu")
    except RuntimeError:  # JAX has started; that is only a fault if it started differently
        pass
    if jax.default_backend() != "cpu" or jax.device_count() != count:
        raise MeshError(
            f"JAX has already started with {jax.device_count()} {jax.default_backend()} device(s); "
            f"restart Python and call simulate_devices({count}) first"
        )


def make_mesh(spec: str | Mesh | None = None) -> Mesh:
    """A mesh with all of `AXES`, from text such as `data=2,tensor=4`, or from a mesh that has some of them."""
    if isinstance(spec, Mesh):
        return _complete(spec)
    sizes = _parse(spec or "")
    shape, devices = [sizes.get(axis, 1) for axis in AXES], jax.devices()
    needed = math.prod(shape)
    if needed > len(devices):
        hint = f"try tensor={len(devices)}"
        if devices[0].platform == "cpu":
            hint += f", or first call jaxserve.simulate_devices({needed}) (--simulate-devices {needed})"
        raise MeshError(f"mesh {spec} needs {needed} devices, found {len(devices)}; {hint}")
    if needed == len(devices):
        return Mesh(mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True), AXES)
    return Mesh(np.array(devices[:needed]).reshape(shape), AXES)


def describe(mesh: Mesh) -> str:
    """The text that `make_mesh` turns into a mesh of this shape."""
    return ",".join(f"{axis}={size}" for axis, size in mesh.shape.items() if size > 1) or "tensor=1"


def _parse(spec: str) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for part in filter(str.strip, spec.split(",")):
        match = re.fullmatch(r"\s*(\w+)\s*=\s*([1-9][0-9]{0,8})\s*", part)
        if not match:
            raise MeshError(f"mesh {spec!r}: expected AXIS=SIZE with a positive size, such as tensor=2; got {part!r}")
        if match[1] not in AXES:
            raise MeshError(f"mesh {spec!r}: unknown axis {match[1]!r}; the axes are {', '.join(AXES)}")
        if match[1] in sizes:
            raise MeshError(f"mesh {spec!r} names {match[1]} twice")
        sizes[match[1]] = int(match[2])
    return sizes


def _complete(mesh: Mesh) -> Mesh:
    if unknown := [axis for axis in mesh.axis_names if axis not in AXES]:
        raise MeshError(f"the mesh has an axis {unknown[0]!r}; name its axes from {', '.join(AXES)}")
    order = [mesh.axis_names.index(axis) for axis in AXES if axis in mesh.axis_names]
    return Mesh(mesh.devices.transpose(order).reshape([mesh.shape.get(axis, 1) for axis in AXES]), AXES)
