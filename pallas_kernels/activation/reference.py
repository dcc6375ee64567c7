"""The gated activations, in plain JAX. Each is `gate * sigmoid(slope) * up`, so kernels need only an exponential."""

import jax.numpy as jnp
from jax import Array

ACTIVATIONS = ("silu", "gelu", "clamped")  # `Activation` in native/calls.h counts the same way
GELU_LINEAR, GELU_CUBIC = 1.5957691216, 0.0713548163  # twice sqrt(2 / pi), and 0.044715 times that
CLAMP, CLAMPED_SLOPE = 7.0, 1.702


def activate(gate: Array, up: Array, activation: str) -> Array:
    """`gelu` is the tanh form. `clamped` is GPT-OSS's: it limits both halves, and adds 1 to the second."""
    slope = gate
    if check_activation(activation) == "gelu":
        slope = gate * (GELU_LINEAR + GELU_CUBIC * gate * gate)
    elif activation == "clamped":
        gate, up = jnp.minimum(gate, CLAMP), jnp.minimum(jnp.maximum(up, -CLAMP), CLAMP) + 1
        slope = gate * CLAMPED_SLOPE
    return gate / (1 + jnp.exp(-slope)) * up


def check_activation(activation: str) -> str:
    if activation not in ACTIVATIONS:
        raise ValueError(f"unknown activation {activation!r}; choose from {', '.join(ACTIVATIONS)}")
    return activation
