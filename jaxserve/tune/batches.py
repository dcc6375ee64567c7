"""Examples as tokens, and how they are packed into rows and dealt out to steps."""

import bisect
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

NO_TARGET = -1
PADDING = -1  # its number among a row's examples


class Branch(NamedTuple):
    """A sequence that follows a prompt, whose `tokens` it includes. Those from `start` on are to be predicted."""

    tokens: Sequence[int]
    start: int
    weight: float = 1.0
    sampled: Sequence[float] = ()  # the log-probability with which each of those was drawn


class Example(NamedTuple):
    """A trunk of tokens, and then any branches, each of which continues the trunk and cannot see the others."""

    tokens: np.ndarray
    targets: np.ndarray  # what should follow each token, or `NO_TARGET`
    branches: tuple[tuple[int, float], ...] = ()  # the length and weight of each
    sampled: np.ndarray | None = None

    @classmethod
    def of_sequence(cls, tokens: Sequence[int], spans: Sequence[tuple[int, int]]) -> "Example":
        """The tokens in `spans`, which ascend, are the targets."""
        ids = np.array(tokens[: spans[-1][1]], np.int32)
        targets = np.full(len(ids) - 1, NO_TARGET, np.int32)
        for start, stop in spans:
            targets[start - 1 : stop - 1] = ids[start:stop]
        return cls(ids[:-1], targets)

    @classmethod
    def of_branches(cls, branches: Sequence[Branch]) -> "Example":
        """What their prompts share is computed once."""
        trunk = min(min(shared_length(branches[0].tokens, each.tokens), each.start - 1) for each in branches)
        tokens, targets, sampled = [*branches[0].tokens[:trunk]], [NO_TARGET] * trunk, [0.0] * trunk
        for each in branches:
            unscored = each.start - 1 - trunk
            tokens += each.tokens[trunk:-1]
            targets += [NO_TARGET] * unscored + [*each.tokens[each.start :]]
            sampled += [0.0] * unscored + [*each.sampled]
        shapes = tuple((len(each.tokens) - 1 - trunk, each.weight) for each in branches)
        drawn = np.array(sampled, np.float32) if branches[0].sampled else None
        return cls(np.array(tokens, np.int32), np.array(targets, np.int32), shapes, drawn)


class Batch(NamedTuple):
    """Each is `[rows, length]`."""

    tokens: Any
    targets: Any
    positions: Any
    examples: Any  # counts from 0 in each row
    branches: Any  # 0 in a trunk, and then from 1
    weights: Any  # float32: of the token's branch
    sampled: Any  # float32


def per_example(batch: Batch, values: Array) -> Array:  # [rows, length], and the same: by an example's number
    rows = jnp.arange(len(values))[:, None]
    return jnp.zeros_like(values).at[rows, batch.examples].add(values, mode="drop", wrap_negative_indices=False)


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    return next(
        (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )


def pack(examples: Sequence[Example], length: int, *, packing: bool = True) -> list[list[Example]]:
    """Longest first, each into the fullest row that has room for it."""
    if not packing:
        return [[example] for example in examples]
    rows: list[list[Example]] = []
    with_room: dict[int, list[list[Example]]] = {}
    rooms: list[int] = []  # its keys, in order
    for example in sorted(examples, key=lambda example: -len(example.tokens)):
        if (at := bisect.bisect_left(rooms, len(example.tokens))) < len(rooms):
            room = rooms[at]
            row = with_room[room].pop()
            if not with_room[room]:
                del with_room[rooms.pop(at)]
        else:
            room, row = length, []
            rows.append(row)
        row.append(example)
        if (room := room - len(example.tokens)) not in with_room:
            bisect.insort(rooms, room)
        with_room.setdefault(room, []).append(row)
    return rows


def to_batches(rows: Sequence[Sequence[Example]], size: int, length: int) -> list[Batch]:
    """The last is filled up with empty rows."""
    return [_batch(rows[first : first + size], size, length) for first in range(0, len(rows), size)]


def dealt(count: int, step: int, each: int, seed: int) -> list[int]:
    """A step's share of `count` items, which are shuffled anew for every epoch. It depends on nothing else."""
    return [int(_order(count, seed, i // count)[i % count]) for i in range(step * each, (step + 1) * each)]


@functools.lru_cache(maxsize=2)
def _order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def _batch(rows: Sequence[Sequence[Example]], size: int, length: int) -> Batch:
    whole = (np.full((size, length), fill, np.int32) for fill in (0, NO_TARGET, 0, PADDING, 0))
    batch = Batch(*whole, *np.zeros((2, size, length), np.float32))
    for row, examples in enumerate(rows):
        at = 0
        for number, example in enumerate(examples):
            own = row, slice(at, at + len(example.tokens))
            batch.tokens[own], batch.targets[own], batch.examples[own] = example.tokens, example.targets, number
            batch.sampled[own] = 0 if example.sampled is None else example.sampled
            trunk = len(example.tokens) - sum(count for count, _ in example.branches)
            for branch, (count, weight) in enumerate([(trunk, 0.0), *example.branches]):
                part = row, slice(at, at + count)
                batch.positions[part] = np.arange(count) + (trunk if branch else 0)
                batch.branches[part], batch.weights[part] = branch, weight
                at += count
    return batch
