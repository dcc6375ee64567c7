"""A random layer of experts, and its result in float64."""

import numpy as np

from tests.pallas_kernels.arrays import F32, activated, assert_close, compiled, normal, padded, wide

LAYER = 1


class Experts:
    """One real layer between two of NaN. Experts listed as `unused` are NaN too."""

    def __init__(self, kernels, dtype, experts, hidden, intermediate, unused=(), biased=False, activation="silu"):
        self.kernels, self.rng, self.experts, self.activation = (
            kernels,
            np.random.default_rng(hidden),
            experts,
            activation,
        )
        self.hidden, self.dtype = hidden, kernels.activation_dtype(dtype)
        gain = 5 if activation == "clamped" else 1
        self.gate_up = normal(self.rng, (3, experts, 2 * intermediate, hidden), dtype, gain * hidden**-0.5)
        self.down = normal(self.rng, (3, experts, hidden, intermediate), dtype, intermediate**-0.5)
        self.biases = tuple(normal(self.rng, w.shape[:3], F32) for w in (self.gate_up, self.down)) if biased else None
        for stack in (self.gate_up, self.down, *(self.biases or ())):
            stack[[0, 2]] = stack[:, list(unused)] = np.nan
        self.packed = [
            np.array([[kernels.pack(weight, gated=stack is self.gate_up) for weight in layer] for layer in stack])
            for stack in (self.gate_up, self.down)
        ]

    def tokens(self, count, top_k, among=None):
        choices = [self.rng.choice(among or self.experts, top_k, replace=False) for _ in range(count)]
        gates = self.rng.random((count, top_k), F32)
        return normal(self.rng, (count, self.hidden), self.dtype), np.array(choices, np.int32), gates

    def apply(self, x, choices, gates, tokens=None, **static):
        tokens = tokens or len(x)
        inputs = padded(x, tokens), padded(choices, tokens, 0), padded(gates, tokens)
        op = compiled(self.kernels.apply_experts, activation=self.activation, **static)
        out = op(*inputs, *self.packed, LAYER, len(x), biases=self.biases)
        assert (out.shape, out.dtype) == (inputs[0].shape, x.dtype)
        return np.asarray(out)[: len(x)]

    def check(self, x, choices, gates, tokens=None):
        expected = np.zeros(x.shape)
        for (token, rank), expert in np.ndenumerate(choices):
            if 0 <= expert < self.experts:
                first, second = (bias[LAYER, expert] for bias in self.biases) if self.biases else (0, 0)
                inner = activated(wide(self.gate_up[LAYER, expert]) @ wide(x[token]) + first, self.activation)
                expected[token] += gates[token, rank] * (wide(self.down[LAYER, expert]) @ inner + second)
        out = self.apply(x, choices, gates, tokens)
        assert_close(out, expected, x.dtype, roundings=2)
        return out
