"""Launches a plan on the device without waiting for it, and later reads its tokens."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxserve.protocol.step import Admission, ChunkResult, Score, StepPlan
from jaxserve.runner import forward, rows, sampler
from jaxserve.runner.programs import LOOP_ROWS, PAGE_UPDATES, Key, Programs
from jaxserve.runner.rows import COLUMN, OFF, Rows
from jaxserve.runner.shapes import fit

Masks = Callable[[], Mapping[int, np.ndarray]]  # by slot: uint32 words with a bit set for each allowed token


@dataclass(frozen=True)
class Launched:
    """A step in flight."""

    plan: StepPlan
    drawn: Array  # a row for each chunk that samples
    drawn_logprobs: list[int]  # how many each of those rows asked for
    scored: list[Array]  # tiles with a row for each target
    scored_logprobs: list[int]

    def result(self) -> list[ChunkResult]:
        """Waits for the step."""
        drawn = np.asarray(self.drawn)[: len(self.drawn_logprobs)]
        tokens = iter(drawn[:, : self.plan.repeats].tolist())
        scores = iter(_scores(drawn, self.drawn_logprobs))
        prompt_scores = iter(_scores(np.concatenate(self.scored), self.scored_logprobs) if self.scored else ())
        results = []
        for chunk in self.plan.chunks:
            ids, own = (next(tokens), next(scores)) if chunk.samples else ([], ())
            if sampler.SKIPPED in ids:
                ids, own = ids[: ids.index(sampler.SKIPPED)], ()
            results.append(ChunkResult(ids, own, [next(prompt_scores)[0] for _ in chunk.targets]))
        return results


def _scores(result: np.ndarray, wanted: list[int]) -> list[tuple[Score, ...]]:
    def score(row: np.ndarray, count: int) -> Score:
        floats = row.view(np.float32)
        ids = [i for i in row[sampler.TOP_IDS : sampler.TOP_IDS + count].tolist() if i >= 0]  # the rest were masked
        logprob = float(floats[sampler.LOGPROB]) if row[sampler.TOKEN] >= 0 else float("nan")
        return Score(logprob, int(row[sampler.RANK]), ids, floats[sampler.TOP_LOGPROBS :][: len(ids)].tolist())

    return [() if count == OFF else (score(result[i], count),) for i, count in enumerate(wanted)]


class Runner:
    """Owns the device state. One thread at a time may call it."""

    def __init__(self, programs: Programs, *, page_transfers: bool = False) -> None:
        self.shapes = shapes = programs.shapes
        self.compiled = programs.compile(programs.keys() + [("read_page", 1), ("write_page", 1)] * page_transfers)
        self._weights, self._state = programs.model.weights, programs.new_state()
        self._token_buckets = shapes.token_buckets
        self._row_buckets = {extras: shapes.row_buckets(extras) for extras in (False, True)}
        self._padding_row = rows.encode(Rows(slot=shapes.spare_slot))
        self._slot_rows = np.tile(self._padding_row, (shapes.max_sequences, 1))
        self._prompt_logprobs = [OFF] * shapes.max_sequences
        self._slots_with_extras: set[int] = set()
        self._all_allowed = {
            size: jax.device_put(self._mask(size), self._state.done.sharding) for size in self._row_buckets[True]
        }
        self._warm_up()

    def max_repeats(self, slots: Sequence[Any]) -> int:
        """How many decode steps of these slots one launch can run."""
        plain = len(slots) <= LOOP_ROWS and self._slots_with_extras.isdisjoint(slots)
        return self.shapes.max_repeats if plain else 1

    def launch(self, plan: StepPlan, masks: Masks | None = None) -> Launched:
        """Queues a step. `masks` is called once the forward pass is under way, so the host's work overlaps it."""
        for admission in plan.admissions:
            self._admit(admission)
        ends = np.cumsum([len(chunk.token_ids) for chunk in plan.chunks])
        tokens = fit(self._token_buckets, ends[-1])
        batch = self._pack(plan, tokens)
        sampling = [i for i, chunk in enumerate(plan.chunks) if chunk.samples]
        drawing = self._slot_rows[[plan.chunks[i].slot for i in sampling]]
        drawing[:, COLUMN.hidden_row] = ends[sampling] - 1
        scored: list[Array] = []
        scored_logprobs: list[int] = []
        if plan.repeats > 1:
            arguments = (batch, self._padded(drawing, LOOP_ROWS), np.int32(plan.repeats))
            self._state, drawn = self.compiled["decode_loop", LOOP_ROWS](self._state, self._weights, *arguments)
        else:
            self._state = self.compiled["forward", tokens](self._state, self._weights, batch)
            scored, scored_logprobs = self._score_prompts(plan, ends)
            drawn = self._sample(drawing, masks() if masks else {})
        return Launched(plan, drawn, drawing[:, COLUMN.logprobs].tolist(), scored, scored_logprobs)

    def read_page(self, page: int) -> tuple[Array, ...]:
        """A copy of a page as the steps launched so far leave it: one array per segment."""
        self._state, content = self.compiled["read_page", 1](self._state, self._checked(page))
        return content

    def write_page(self, page: int, content: tuple[Any, ...]) -> None:
        self._state = self.compiled["write_page", 1](self._state, self._checked(page), content)

    def close(self) -> None:
        """Frees the device's memory now, whoever still holds a reference."""
        for array in jax.tree.leaves((self._state, self._weights, self._all_allowed)):
            array.delete()
        self.compiled.clear()

    def _checked(self, page: int) -> np.int32:
        if not 0 <= page < self.shapes.num_pages:
            raise IndexError(f"page {page} is out of range: the pool has {self.shapes.num_pages} pages")
        return np.int32(page)

    def _admit(self, admission: Admission) -> None:
        slot, row = admission.slot, rows.sampling_row(admission)
        self._slot_rows[slot] = rows.encode(row)
        self._prompt_logprobs[slot] = admission.sampling.prompt_logprobs or 0
        self._slots_with_extras.discard(slot)
        if row.has_history or row.logprobs != OFF:
            self._slots_with_extras.add(slot)
        if row.has_history:
            history = rows.history(admission, self.shapes)
            self._state = self.compiled["set_history", 1](self._state, np.int32(slot), *history)

    def _pack(self, plan: StepPlan, tokens: int) -> np.ndarray:
        updates = forward.page_updates(plan.chunks, self.shapes)
        while updates.shape[1] > forward.page_update_room(self.shapes, tokens):
            part, updates = updates[:, :PAGE_UPDATES], updates[:, PAGE_UPDATES:]
            part = np.pad(part, ((0, 0), (0, PAGE_UPDATES - part.shape[1])), mode="edge")
            self._state = self.compiled["set_pages", PAGE_UPDATES](self._state, part)
        return forward.pack(plan.chunks, updates, self.shapes, tokens)

    def _score_prompts(self, plan: StepPlan, ends: np.ndarray) -> tuple[list[Array], list[int]]:
        """In tiles, so that a long prompt's logits never exist all at once."""
        parts = [
            rows.scoring_rows(
                end - len(chunk.token_ids) + chunk.first_scoring_row,
                chunk.targets,
                self._prompt_logprobs[chunk.slot],
                self.shapes,
            )
            for chunk, end in zip(plan.chunks, ends.tolist(), strict=True)
            if chunk.targets
        ]
        if not parts:
            return [], []
        scoring, tile = np.concatenate(parts), self._row_buckets[True][-1]
        tiles = [self._sample(scoring[start : start + tile], {}) for start in range(0, len(scoring), tile)]
        return tiles, scoring[:, COLUMN.logprobs].tolist()

    def _sample(self, packed: np.ndarray, masks: Mapping[int, np.ndarray]) -> Array:
        extras = bool(masks or packed[:, COLUMN.has_history].any() or (packed[:, COLUMN.logprobs] != OFF).any())
        size = fit(self._row_buckets[extras], len(packed))
        key: Key = ("sample_with_extras" if extras else "sample", size)
        allowed: list[Any] = [self._all_allowed[size]] if extras else []
        if masks:
            allowed = [self._mask(size)]
            for row, slot in enumerate(packed[:, COLUMN.slot].tolist()):
                allowed[0][row] = masks.get(slot, 0xFFFFFFFF)
        self._state, result = self.compiled[key](self._state, self._weights, self._padded(packed, size), *allowed)
        result.copy_to_host_async()
        return result

    def _mask(self, size: int) -> np.ndarray:
        return np.full((size, -(-self.shapes.vocab_size // 32)), 0xFFFFFFFF, np.uint32)

    def _padded(self, packed: np.ndarray, size: int) -> np.ndarray:
        padded = np.empty((size, len(COLUMN)), np.int32)
        padded[: len(packed)], padded[len(packed) :] = packed, self._padding_row
        return padded

    def _warm_up(self) -> None:
        """Runs every bucket on no rows: kernels load, and the largest step proves that its memory is there."""
        nothing, no_updates = self._slot_rows[:0], np.zeros((3, 0), np.int32)
        for (name, size), program in self.compiled.items():
            if name == "forward":
                self._state = program(self._state, self._weights, forward.pack([], no_updates, self.shapes, size))
            elif name.startswith("sample"):
                allowed = [self._all_allowed[size]] if name == "sample_with_extras" else []
                self._state, _ = program(self._state, self._weights, self._padded(nothing, size), *allowed)
        jax.block_until_ready(self._state)
