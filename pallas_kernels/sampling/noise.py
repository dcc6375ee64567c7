"""The keyed Gumbel noise that defines sampling. Every back end computes these same integers.

    mix(x)  = x ^= x >> 16; x *= 0x7FEB352D; x ^= x >> 15; x *= 0x846CA68B; x ^= x >> 16     (32-bit, wrapping)
    key     = (a, b), from (0x243F6A88, 0x85A308D3), after absorbing the seed's low and high words, the sample index
              and the output position; absorbing w is  a = mix(a ^ w) + b;  b = mix(b + a)
    bits    = mix(mix(token id + a) ^ b)
    v       = min((float32(bits >> 1) + 0.5) * 2**-31, 1 - 2**-24)
    noise   = -log(-log1p(-v))

Small `v` is large noise, and floats are dense near zero, so rare tokens keep their true chance down to about 1e-9.
"""

import jax.numpy as jnp
from jax import Array

MAX_NOISE = 22.2  # the noise of v = 2**-32, rounded up


def mix(x: Array) -> Array:
    x = (x ^ (x >> 16)) * jnp.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * jnp.uint32(0x846CA68B)
    return x ^ (x >> 16)


def noise_keys(
    seeds: Array,  # uint32 [rows, 2]: low word, high word
    sample_indices: Array,  # [rows]
    positions: Array,  # [rows]: how many tokens the sample has produced before this one
) -> Array:  # uint32 [rows, 2]
    a, b = jnp.uint32(0x243F6A88), jnp.uint32(0x85A308D3)
    for word in (seeds[:, 0], seeds[:, 1], sample_indices, positions):
        a = mix(a ^ word.astype(jnp.uint32)) + b
        b = mix(b + a)
    return jnp.stack([a, b], axis=1)


def noise_bits(keys: Array, vocabulary: int) -> Array:  # uint32 [rows, vocabulary]
    return mix(mix(jnp.arange(vocabulary, dtype=jnp.uint32) + keys[:, :1]) ^ keys[:, 1:])


def gumbel(keys: Array, vocabulary: int) -> Array:  # float32 [rows, vocabulary]
    v = ((noise_bits(keys, vocabulary) >> 1).astype(jnp.float32) + 0.5) * 2.0**-31
    return -jnp.log(-jnp.log1p(-jnp.minimum(v, 1 - 2.0**-24)))
