"""The compiled parts of a step: gradients of a batch, their sum, and the optimizer's update."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxserve.protocol import ConfigError
from jaxserve.tune.batches import Batch
from jaxserve.tune.blueprint import Weights
from jaxserve.tune.method import Method, Sums
from jaxserve.tune.settings import TuneSettings


class State(NamedTuple):
    """All the arrays that a checkpoint holds."""

    weights: Weights
    optimizer: Any


class Gradient(NamedTuple):
    sums: Weights | None  # None if there was no batch
    divisor: float
    measured: dict[str, float]


class Stepper:
    def __init__(self, method: Method, weights: Weights, steps: int) -> None:
        self.layout, self.schedule = method.start.layout, _schedule(method.settings, steps)
        optimizer, limit = _optimizer(method.settings, self.schedule), method.settings.max_grad_norm
        whole, homes = self.layout.sharding(), {name: array.sharding for name, array in weights.items()}

        def like(path: tuple[Any, ...], leaf: Any) -> jax.ShapeDtypeStruct:
            """What has a weight's name and shape lies as that weight does."""
            name = getattr(path[-1], "key", None)
            home = homes[name] if name in weights and weights[name].shape == leaf.shape else whole
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=home)

        def loss(weights: Weights, frozen: Any, batch: Batch) -> tuple[Array, Sums]:
            sums = method.loss(weights, frozen, batch)
            return sums["loss"], sums

        def update(state: State, sums: Weights, factor: Array) -> State:
            changes, after = optimizer.update(jax.tree.map(lambda g: g * factor, sums), state.optimizer, state.weights)
            return State(optax.apply_updates(state.weights, changes), after)

        self.like: State = jax.tree.map_with_path(like, State(weights, jax.eval_shape(optimizer.init, weights)))
        placed = jax.tree.map(lambda leaf: leaf.sharding, self.like)
        self._limit = limit or math.inf
        self._initial = jax.jit(optimizer.init, out_shardings=placed.optimizer)
        self._sums = jax.jit(method.loss, out_shardings=whole)
        self._gradient = jax.jit(jax.grad(loss, has_aux=True), out_shardings=(homes, whole))
        self._add = jax.jit(lambda total, new: jax.tree.map(jnp.add, total, new), donate_argnums=0)
        self._norm = jax.jit(optax.tree.norm)
        self._update = jax.jit(update, donate_argnums=0, out_shardings=placed)

    def initial(self, weights: Weights) -> State:
        return State(weights, self._initial(weights))

    def measure(self, weights: Weights, frozen: Any, batches: Sequence[Batch]) -> dict[str, float]:
        return _means([jax.device_get(self._sums(weights, frozen, self._placed(batch))) for batch in batches])[1]

    def gradient(self, weights: Weights, frozen: Any, batches: Sequence[Batch]) -> Gradient:
        total, each = None, []
        for batch in batches:
            new, sums = self._gradient(weights, frozen, self._placed(batch))
            total = new if total is None else self._add(total, new)
            del new
            each.append(jax.device_get(sums))  # waiting here keeps the gradients of later batches from piling up
        count, measured = _means(each)
        return Gradient(total, count, measured | ({"grad_norm": float(self._norm(total)) / count} if total else {}))

    def update(self, state: State, gradient: Gradient) -> State:
        """It consumes `state`. Without a gradient the optimizer still steps, so that its schedule keeps time."""
        norm = gradient.measured.get("grad_norm", 0)
        factor = (self._limit / norm if norm > self._limit else 1) / gradient.divisor
        sums = gradient.sums or jax.tree.map(jnp.zeros_like, state.weights)
        return jax.block_until_ready(self._update(state, sums, factor))

    def _placed(self, batch: Batch) -> Batch:
        return jax.device_put(batch, self.layout.sharding("batch"))


def _means(each: Sequence[dict[str, Any]]) -> tuple[float, dict[str, float]]:
    values = {name: [float(sums[name]) for sums in each] for name in (each[0] if each else ())}
    count = sum(values.pop("count", ())) or 1
    return count, {name: max(own) if name.startswith("max_") else sum(own) / count for name, own in values.items()}


def _schedule(settings: TuneSettings, steps: int) -> optax.Schedule:
    """No step has a rate of zero."""
    peak, warm = settings.peak_rate, min(round(settings.warmup * steps), steps - 1)
    falling = {
        "cosine": optax.cosine_decay_schedule(peak, steps - warm),
        "linear": optax.linear_schedule(peak, 0, steps - warm),
        "constant": optax.constant_schedule(peak),
    }
    return optax.join_schedules([lambda step: peak * (step + 1) / (warm + 1), falling[settings.schedule]], [warm])


def _optimizer(settings: TuneSettings, schedule: optax.Schedule) -> optax.GradientTransformation:
    def matrices(weights: Weights) -> dict[str, bool]:
        return {name: array.ndim > 2 and "bias" not in name for name, array in weights.items()}

    if settings.optimizer == "adamw":
        return optax.adamw(schedule, weight_decay=settings.weight_decay, mask=matrices)
    if settings.optimizer == "adafactor":  # a scale would be a whole stack's, and that of a new adapter's B is zero
        return optax.adafactor(schedule, multiply_by_parameter_scale=False)
    try:
        made = optax.sgd(schedule) if settings.optimizer == "sgd" else settings.optimizer(schedule)
    except TypeError as error:
        raise ConfigError(f"optimizer is called with the schedule alone, as optax.lion can be: {error}") from error
    if not isinstance(made, optax.GradientTransformation):
        raise ConfigError(f"optimizer must return an Optax transformation, as optax.lion does; got {made!r:.80}")
    return made
