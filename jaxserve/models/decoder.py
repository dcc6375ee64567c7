"""A causal language model: embed, scanned segments, head."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jaxserve.models.config import ModelConfig
from jaxserve.models.experts import Experts
from jaxserve.models.latent import AttendLatents, LatentAttention
from jaxserve.models.layers import Attend, Attention, GatedMLP, Linear, Pass, RMSNorm
from jaxserve.models.quantization import quantized
from jaxserve.models.rotary import rotation_table
from jaxserve.models.weights import ONCE, Axis, Matrix, Source
from sharding import Layout, collectives, spans
from sharding.experts import NOBODY

Model = TypeVar("Model", bound=nnx.Module)


@dataclass(frozen=True)
class AttentionSpec:
    """What a segment asks of the attention and the cache that it is given. Layers and heads are counted per shard."""

    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    soft_cap: float
    norm_eps: float
    window: int  # no layer looks further back, so older pages can be freed; 0 keeps them all
    latent_size: int = 0  # if set, it asks for `AttendLatents`, and a cache without values of their own


class Output(NamedTuple):
    hidden: Array  # [tokens, hidden], normalized for the head
    residual: Array  # the same before that norm, which is what a pipeline stage hands on
    caches: list[Any]
    tapped: list[Array]  # the hidden state after each layer that was asked for
    choices: list[Array | None]  # per segment with experts: int32 [layers that have them, tokens, top_k]


class Segment(nnx.Module):
    """A run of layers with one attention and one cache, scanned so that compile time does not depend on depth.

    Every stage runs as many layers. One with fewer is padded with layers of zeros, which add nothing to the residual.

    Dense layers before those with experts are a scan of their own over a second stack of MLPs. Stages then differ in
    how many they have of each kind, so they skip their padding, and only the MLPs' stacks are padded for it.
    """

    def __init__(self, config: ModelConfig, layout: Layout, positions: int, stages: spans.Spans) -> None:
        prefix, layers = "model.layers.{}", (Axis("layers", stages),)
        self.attention_norm = RMSNorm(f"{prefix}.input_layernorm", config, layers)
        self.attention: Any = (
            LatentAttention(f"{prefix}.self_attn", config, config.latent, layers, layout.count("heads"))
            if config.latent
            else Attention(f"{prefix}.self_attn", config, layers, layout.count("heads"))
        )
        before_mlp = "pre_feedforward" if config.output_norms else "post_attention"
        self.mlp_norm = RMSNorm(f"{prefix}.{before_mlp}_layernorm", config, layers)
        self.dense_stages = _within(stages, 0, config.dense_layers)
        self.mlp_stages = _within(stages, config.dense_layers, config.layers)

        def dense(size: int, stages: spans.Spans) -> GatedMLP:
            return GatedMLP(f"{prefix}.mlp", config, size, (Axis("layers", stages),), layout.count("mlp"))

        self.dense_mlp = dense(config.dense_mlp_size, self.dense_stages) if config.dense_layers else None
        self.mlp = (
            Experts(config, config.experts, (Axis("layers", self.mlp_stages),), layout)
            if config.experts
            else dense(config.mlp_size, self.mlp_stages)
        )
        widest = max(mlp.scratch_per_token for mlp in (self.dense_mlp, self.mlp) if mlp is not None)
        self.scratch_per_token = self.attention.scratch_per_token + widest
        self.counted_experts = config.experts.count if config.experts and layout.count("experts") > 1 else 0
        after = ("post_attention", "post_feedforward") if config.output_norms else ()
        self.output_norms = nnx.List([RMSNorm(f"{prefix}.{name}_layernorm", config, layers) for name in after])
        self.residual_scale = config.residual_scale
        rotaries = list(dict.fromkeys(config.rotaries))
        self.rotation_tables = nnx.Variable(np.stack([rotation_table(rotary, positions) for rotary in rotaries]))
        self.table_of_layer = tuple(rotaries.index(rotary) for rotary in config.rotaries)
        self.windows, self.stages = config.windows, tuple((stage.start, stage.stop) for stage in stages)
        self.spec = AttentionSpec(
            layers=stages[0].size,
            heads=self.attention.heads,
            kv_heads=self.attention.kv_heads,
            head_dim=config.head_dim,
            scale=config.attention_scale or config.head_dim**-0.5,
            soft_cap=config.soft_cap,
            norm_eps=(config.latent or config).norm_eps,
            window=max(config.windows) if all(config.windows) else 0,
            latent_size=config.latent.rank if config.latent else 0,
        )

    def __call__(
        self, run: Pass, x: Array, residual: Array, positions: Array, cache: Any, attend: Any, taps: Sequence[int]
    ) -> tuple[Array, Array, Any, list[Array], Array | None]:
        """The hidden state is `x + residual` throughout: each norm does the addition that precedes it."""
        rotations, stage = self.rotation_tables.get_value()[:, positions], run.layout.index("layers")
        first = _entry([start for start, _ in self.stages], stage)

        def block(mlp: Any, carry: Any, layer: Array, own: Array, real: Array | bool) -> tuple[Any, Array | None]:
            return self.block(run, mlp, carry, rotations, attend, taps, first + layer, layer, own, real)

        def scan(mlp: Any, stages: spans.Spans, carry: Any) -> tuple[Any, Array | None]:
            counts, size = [span.stop - span.start for span in stages], stages[0].size
            before = [span.start - start for span, (start, _) in zip(stages, self.stages, strict=True)]

            def step(carry: Any, own: Any) -> tuple[Any, Array | None]:
                layer = own + _entry(before, stage) if any(before) else own
                real = min(counts) == size or own < _entry(counts, stage)
                if real is True or self.dense_mlp is None:
                    return block(mlp, carry, layer, own, real)
                # A loop that runs once or never, since XLA may copy the cache for a conditional.
                skipped = carry, jnp.full((len(x), mlp.top_k), NOBODY) if isinstance(mlp, Experts) else None
                return lax.fori_loop(0, jnp.int32(real), lambda _, last: block(mlp, last[0], layer, own, True), skipped)

            return lax.scan(step, carry, np.arange(size, dtype=np.int32), unroll=len(x) <= run.kernels.unrolled_tokens)

        carry = (x, residual, cache, [x] * len(taps))
        if self.dense_mlp is not None:
            carry, _ = scan(self.dense_mlp, self.dense_stages, carry)
        (x, residual, cache, tapped), choices = scan(self.mlp, self.mlp_stages, carry)
        return x, residual, cache, tapped, choices

    def block(
        self,
        run: Pass,
        mlp: Any,
        carry: Any,  # x, residual, cache, and a hidden state for each of `taps`
        rotations: Any,  # the tokens' rows of `rotation_tables`
        attend: Any,
        taps: Sequence[int],
        number: Array,  # counts from the model's first layer,
        layer: Array,  # this from the stage's,
        own: Array,  # and this from the stage's first with this kind of MLP
        real: Array | bool = True,
    ) -> tuple[Any, Array | None]:
        """One layer. Training has a loop of its own around it."""

        def finish(x: Array, which: int) -> Array:
            if len(self.output_norms):
                x, _ = self.output_norms[which](run, x, jnp.zeros_like(x), layer)
            return _times(x, self.residual_scale)

        (x, residual, cache, tapped), choices = carry, None
        rotation, window = rotations[_entry(self.table_of_layer, number)], _entry(self.windows, number)
        x, residual = self.attention_norm(run, x, residual, layer)
        with jax.named_scope("attention"):
            x, cache = self.attention(run, x, cache, layer, attend, rotation, window)
        x, residual = self.mlp_norm(run, finish(x, 0), residual, layer)
        with jax.named_scope("experts" if isinstance(mlp, Experts) else "mlp"):
            x, choices = mlp(run, x, own, real) if isinstance(mlp, Experts) else (mlp(run, x, own), None)
        x = finish(x, 1)
        tapped = [jnp.where(number == tap, x + residual, old) for tap, old in zip(taps, tapped, strict=True)]
        return (x, residual, cache, tapped), choices


class CausalLM(nnx.Module):
    """Built from a config it holds recipes, which `load_weights` turns into arrays."""

    def __init__(self, config: ModelConfig, layout: Layout, positions: int) -> None:
        vocabulary = spans.split(config.vocab_size, layout.count("vocabulary"))

        def table(name: str) -> Linear:
            recipe = Matrix((Source(name, vocabulary),), spans.whole(config.hidden_size), ONCE, ("vocabulary", None))
            return Linear(quantized(recipe, config.quantization, table=True))

        self.embedding = table("model.embed_tokens.weight")
        stages = spans.stages(0, config.layers, layout.count("layers"))
        self.segments = nnx.List([Segment(config, layout, positions, stages)])
        self.norm = RMSNorm("model.norm", config, ONCE)
        self.head = None if config.tied_head else table("lm_head.weight")
        self.vocab_size, self.hidden_size = config.vocab_size, config.hidden_size
        self.embedding_scale, self.logits_scale = config.embedding_scale, config.logits_scale
        self.logits_cap = config.logits_cap

    @jax.named_scope("embedding")
    def embed(self, run: Pass, ids: Array) -> Array:  # [tokens] -> [tokens, hidden]
        weight, per_shard = self.embedding.weight.get_value(), self.embedding.features
        local = ids - run.layout.index("vocabulary") * per_shard
        x = run.ops_for(weight).take_rows(weight, jnp.clip(local, 0, per_shard - 1), features=self.hidden_size)
        x = jnp.where(((local >= 0) & (local < per_shard))[:, None], x, 0)
        x = x.astype(run.kernels.activation_dtype(jnp.dtype(weight.dtype)))
        return _times(collectives.total(run.layout, x, run.layout.axes("vocabulary")), self.embedding_scale)

    def __call__(
        self,
        run: Pass,
        x: Array,  # [tokens, hidden], from `embed` or from elsewhere
        positions: Array,  # [tokens]
        caches: Sequence[Any],  # one per segment
        attention: Callable[[AttentionSpec, Any], Attend | AttendLatents],  # makes a segment's, given its cache
        taps: Sequence[int] = (),
    ) -> Output:
        """Runs this device's layers: all of them, or on a pipeline its own stage's."""
        residual, updated, tapped, chosen = jnp.zeros_like(x), [], [], []
        for segment, cache in zip(self.segments, caches, strict=True):
            own = [tap for tap in taps if any(start <= tap < stop for start, stop in segment.stages)]
            x, residual, cache, states, choices = segment(
                run, x, residual, positions, cache, attention(segment.spec, cache), own
            )
            updated.append(cache)
            chosen.append(choices)
            tapped += states
        return Output(*self.norm(run, x, residual, 0), updated, tapped, chosen)

    @jax.named_scope("head")
    def logits(self, run: Pass, hidden: Array) -> Array:  # [rows, hidden] -> float32 [rows, vocab_size]
        head = self.embedding if self.head is None else self.head
        logits = collectives.gather(head(run, hidden, 0, jnp.float32), run.layout.axes("vocabulary"), axis=1)
        logits = _times(logits[:, : self.vocab_size], self.logits_scale)
        return _times(jnp.tanh(logits / self.logits_cap), self.logits_cap) if self.logits_cap else logits


def split_model(model: Model) -> tuple[list[Any], Callable[[Sequence[Any]], Model]]:
    """A model's leaves, and the function that builds it around other leaves."""
    graph, state = nnx.split(model)
    leaves, structure = jax.tree.flatten(state)
    return leaves, lambda arrays: nnx.merge(graph, jax.tree.unflatten(structure, arrays))


def _within(stages: spans.Spans, first: int, stop: int) -> spans.Spans:
    """Each stage's share of layers `first` up to `stop`, padded to the largest."""
    edges = [[min(max(edge, first), stop) for edge in (stage.start, stage.stop)] for stage in stages]
    return tuple(spans.Span(start, end, max(b - a for a, b in edges)) for start, end in edges)


def _entry(values: Sequence[int], index: Array | int) -> Any:
    """`values[index]`, or past the end the last. When all agree it is a constant, and a loop needs no look-up."""
    return values[0] if len(set(values)) == 1 else jnp.asarray(np.array(values, np.int32)).at[index].get(mode="clip")


def _times(x: Array, factor: float) -> Array:
    return x if factor == 1 else _unfused_product(x, factor)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _unfused_product(x: Array, factor: float) -> Array:
    """The select keeps XLA from fusing the product into a later sum, which it does in some buckets only."""
    return jnp.where(x != 0, x.astype(jnp.float32) * factor, 0).astype(x.dtype)


@_unfused_product.defjvp
def _product_rule(factor: float, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """The select's own derivative is zero at zero, so a weight of zero would never move."""
    return _unfused_product(primals[0], factor), tangents[0] * factor
