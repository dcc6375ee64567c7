"""The served `EagleHead`, run so that it can be differentiated, on its own outputs as when it drafts."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxserve.models.config import ModelConfig
from jaxserve.models.decoder import AttentionSpec
from jaxserve.models.eagle import EagleConfig, EagleHead
from jaxserve.models.layers import Pass
from jaxserve.models.weights import shard_shape
from jaxserve.tune.attention import turned, visible
from jaxserve.tune.batches import NO_TARGET, Batch
from jaxserve.tune.blueprint import Blueprint, Weights
from jaxserve.tune.method import Sums
from jaxserve.tune.ops import einsum
from pallas_kernels.attention.reference import MASKED
from pallas_kernels.norm.reference import normalize

DEPTH = 4  # draft tokens that are trained. Each is reached about half as often as the last, and has half its positions.
FIRST_LOGITS = 2.0  # their deviation in a new head


class Lesson(NamedTuple):
    text: Batch  # a token with a target is one after which the model's own logits are to be learnt
    states: Any  # [rows, length, (taps + 1) * hidden]: the head's inputs, and then the last layer's output
    candidates: Any  # [rows, count]: the token ids over which each row's logits are compared

    @property
    def examples(self) -> Any:
        return self.text.examples


class Frozen(NamedTuple):
    embedding: Array  # [vocabulary, hidden]
    table: Array  # the same shape: the model's own head, whose rows the draft head takes
    norm: Array  # [hidden], before that
    scales: Array  # [taps * hidden]: one over the size of each input
    common: Array  # the same shape: the direction of the scaled inputs' mean


class HeadNetwork:
    def __init__(self, config: EagleConfig, model: ModelConfig, run: Pass, length: int) -> None:
        self.config, self.model, self.run = config, model, run
        self.blueprint = Blueprint(EagleHead(config, length + DEPTH))

    def initial(self, seed: int, embedded: np.ndarray, table: np.ndarray) -> dict[str, np.ndarray]:
        """Given some rows of the model's two tables.

        The newest token reaches the head's output only through attention. With keys that equal queries a position
        attends to itself from the start, which would otherwise take a long time to learn.
        """
        draw, layer, weights = np.random.default_rng(seed), self.config.layer, dict[str, np.ndarray]()
        for name in sorted(self.blueprint.recipes.keys() - {"head.weight"}):
            _, *shape = shard_shape(self.blueprint.recipes[name])
            matrix = draw.standard_normal(shape, np.float32) / shape[-1] ** 0.5
            weights[name] = matrix if len(shape) == 2 else np.ones(shape, np.float32)
        qkv, common = weights["attention.qkv.weight"], direction(embedded.mean(axis=0))
        qkv[:, : len(common)] -= np.outer(qkv[:, : len(common)] @ common, common)
        queries, keys, values = np.split(
            qkv, [layer.heads * layer.head_dim, len(qkv) - layer.kv_heads * layer.head_dim]
        )
        by_head = keys.reshape(layer.kv_heads, layer.head_dim, -1)
        queries[:] = by_head.repeat(layer.heads // layer.kv_heads, axis=0).reshape(queries.shape)
        values[:, len(common) :] = 0
        weights["norm.weight"] *= FIRST_LOGITS / (self.model.logits_scale * table.var(axis=0).sum() ** 0.5)
        return {name: value[None] for name, value in weights.items()}

    def served(self, trained: Weights, frozen: Frozen) -> Weights:
        """Hidden states have a few huge features and a large mean. What is trained is `fc` for inputs with neither."""
        fc = trained["fc.weight"]
        along = (fc * frozen.common).sum(axis=-1, keepdims=True)
        return trained | {"fc.weight": (fc - along * frozen.common) * frozen.scales}

    def loss(self, trained: Weights, frozen: Frozen, lesson: Lesson) -> Sums:
        """The KL divergence of the head's guesses from the model's logits, per position."""
        text, model = lesson.text, self.model
        table = frozen.table[lesson.candidates]
        last = lesson.states[..., -model.hidden_size :].astype(jnp.float32)
        last = normalize(last, frozen.norm, model.norm_eps).astype(self.dtype)
        logits = einsum("rth,rch->rtc", last, table) * model.logits_scale
        wanted = jax.nn.log_softmax(
            model.logits_cap * jnp.tanh(logits / model.logits_cap) if model.logits_cap else logits
        )
        sums: Sums = {"loss": jnp.float32(0)}
        for depth, output in enumerate(self.outputs(trained, frozen, lesson)):
            guessed = jax.nn.log_softmax(einsum("rth,rch->rtc", output, table) * model.logits_scale)
            truth, counts = _ahead(wanted, depth), _ahead(text.targets, depth, NO_TARGET) != NO_TARGET
            counts &= _ahead(text.examples, depth) == text.examples[:, :: 2**depth]
            sums["loss"] += jnp.where(counts, (jnp.exp(truth) * (truth - guessed)).sum(axis=2), 0).sum()
            if not depth:
                chosen = jnp.where(truth == truth.max(axis=2, keepdims=True), guessed, -jnp.inf).max(axis=2)
                sums |= {"count": counts.sum(), "agreement": (counts & (chosen == guessed.max(axis=2))).sum()}
        return sums

    def outputs(self, trained: Weights, frozen: Frozen, lesson: Lesson) -> list[Array]:
        """For each depth, the input of the head's logits at every `2 ** depth`-th position: `[rows, those, hidden]`."""
        head, text = self.blueprint.assemble(self.served(trained, frozen)), lesson.text
        (rows, length), size = text.tokens.shape, self.config.layer.hidden_size
        taps = lesson.states[..., : -self.model.hidden_size].astype(self.dtype)
        hidden, cache, outputs = head.combine(self.run, taps.reshape(rows * length, -1)), list[Any](), []
        attend = functools.partial(_attend, head.spec, visible(text, 0, length, 0))
        for depth in range(DEPTH):
            embedded, positions = frozen.embedding[_ahead(text.tokens, depth).ravel()], text.positions[:, :: 2**depth]
            output, hidden, cache = head(self.run, hidden, embedded, positions.ravel() + depth, cache, attend)
            outputs.append(output.reshape(rows, -1, size))
            hidden = hidden.reshape(rows, -1, size)[:, ::2].reshape(-1, size)
        return outputs

    @property
    def dtype(self) -> np.dtype:
        return self.run.kernels.activation_dtype(np.dtype(np.float32))


def direction(vector: np.ndarray) -> np.ndarray:
    return vector / max(np.linalg.norm(vector), 1e-20)


def _ahead(values: Array, depth: int, fill: int = 0) -> Array:
    """For each position that this depth has, the value at the token which the head has just been given."""
    padding = [(0, 0), (0, depth + 1)] + [(0, 0)] * (values.ndim - 2)
    return jnp.pad(values, padding, constant_values=fill)[:, depth + 1 :: 2**depth]


def _attend(spec: AttentionSpec, seen: Array, qkv: Array, cache: Any, _: Array, *, rotation: Array, **__: Any) -> Any:
    """A guess sees the text up to where its draft began, and the guesses of that draft. `cache` has each depth's."""
    depth, rows = len(cache), len(seen)
    q, k, v = jnp.split(qkv.reshape(len(qkv), -1, spec.head_dim), [spec.heads, spec.heads + spec.kv_heads], axis=1)
    q, k = (turned(x, rotation).astype(v.dtype) for x in (q, k))
    q = q.reshape(rows, -1, spec.kv_heads, spec.heads // spec.kv_heads, spec.head_dim).transpose(0, 2, 3, 1, 4)
    k, v = (x.reshape(rows, -1, *x.shape[1:]).swapaxes(1, 2) for x in (k, v))
    (keys, values), *earlier = cache = [*cache, (k, v)]
    own = [[x[:, :, None, :: 2 ** (depth - at)] for x in pair] for at, pair in enumerate(earlier, 1)]
    scores = jnp.where(seen[:, None, None, :: 2**depth], einsum("rhgqd,rhkd->rhgqk", q, keys) * spec.scale, MASKED)
    further = [(q.astype(jnp.float32) * key).sum(axis=-1, keepdims=True) * spec.scale for key, _ in own]
    peak = jax.lax.stop_gradient(functools.reduce(jnp.maximum, further, scores.max(axis=-1, keepdims=True)))
    weights, more = jnp.exp(scores - peak), [jnp.exp(score - peak) for score in further]
    out = einsum("rhgqk,rhkd->rhgqd", weights.astype(v.dtype), values)
    out += sum(weight * value for weight, (_, value) in zip(more, own, strict=True))
    out /= weights.sum(axis=-1, keepdims=True) + sum(more)
    return out.transpose(0, 3, 1, 2, 4).reshape(len(qkv), -1).astype(v.dtype), cache
