"""Sampling and its normalizer over 128,256 tokens, beside XLA's argmax, Gumbel draw and logsumexp.

`peaked` logits fall off as a power of their rank, as a trained model's do. `flat` ones are the worst case for top-p.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.gpu.timing import Record, Timed, beside, measure, normal
from pallas_kernels import load
from pallas_kernels.sampling.noise import gumbel

VOCABULARY = 128256
SETTINGS = {  # temperature, top-k, top-p
    "greedy": (0, 0, 1),
    "temperature 1": (1, 0, 1),
    "top-k 50 and top-p 0.9": (1, 50, 0.9),
    "top-p 0.9": (1, 0, 0.9),
    "top-p 0.9, flat": (1, 0, 0.9),
}


def run(record: Record) -> None:
    kernels, cases = load("triton"), {}
    falling = (-1.5 * np.log(1 + np.random.default_rng(0).permutation(VOCABULARY))).astype(np.float32)

    def sample(settings: tuple[Array, ...], logits: Array) -> tuple[Array, Array]:
        return kernels.sample(logits, len(logits), *settings)

    def draw(keys: Array, logits: Array) -> Array:
        return (logits + gumbel(keys, VOCABULARY)).argmax(axis=1)

    for rows in (1, 512):
        flat = [normal((rows, VOCABULARY), jnp.float32, seed) for seed in range(16 if rows < 512 else 2)]
        peaked = [logits + falling for logits in flat]
        keys = jax.device_put(np.arange(2 * rows, dtype=np.uint32).reshape(rows, 2))
        for name, values in SETTINGS.items():
            columns = [np.full(rows, v, t) for v, t in zip((*values, 0), ("f4", "i4", "f4", "f4"), strict=True)]
            settings = jax.device_put((*columns, keys))
            cases[f"{name}, {rows} rows"] = {"triton": Timed(sample, (settings,), flat if "flat" in name else peaked)}
        cases[f"greedy, {rows} rows"]["xla"] = Timed(lambda x: x.argmax(axis=1), (), peaked)
        cases[f"temperature 1, {rows} rows"]["xla"] = Timed(draw, (keys,), peaked)
        cases[f"logsumexp, {rows} rows"] = {
            "triton": Timed(lambda x: kernels.logsumexp(x, len(x)), (), peaked),
            "xla": Timed(lambda x: jax.nn.logsumexp(x, axis=1), (), peaked),
        }
    for name, times in measure(cases, record):
        record(name, **beside(times))
