"""Launches a plan on the devices without waiting for it.

A plan numbers the slots of all data shards in one sequence, and its chunks come in the order of their shards. All
shards step together, in the largest bucket that any needs.

On a pipeline, one launch moves every step in flight on by a stage, and the step that leaves the last stage is sampled.
"""

import functools
import operator
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array

from jaxserve.protocol.step import FROM_HIDDEN, FROM_SLOT, NO_ADAPTER, Admission, StepPlan
from jaxserve.runner import packing, rows
from jaxserve.runner.executor import Executor
from jaxserve.runner.expert_load import ExpertLoad
from jaxserve.runner.launched import Launched, Masks, Sampled
from jaxserve.runner.packing import Places, Seating
from jaxserve.runner.programs import LOOP_ROWS, PAGE_BATCH, PAGE_UPDATES, Key
from jaxserve.runner.rows import COLUMN, OFF
from jaxserve.runner.shapes import fit


class Runner:
    """One thread at a time may call it."""

    def __init__(self, executor: Executor) -> None:
        self.executor, self.shapes = executor, (shapes := executor.shapes)
        self.expert_load = ExpertLoad(executor)
        self._seating = functools.lru_cache(2 * shapes.stages)(functools.partial(Seating, shapes))
        self._row_buckets = {extras: shapes.row_buckets(extras) for extras in (False, True)}
        self._padding = {size: rows.padding(shapes, size) for sizes in self._row_buckets.values() for size in sizes}
        self._slot_rows = np.zeros((shapes.shards * shapes.max_sequences, len(COLUMN)), np.int32)
        self._prompt_logprobs = [OFF] * len(self._slot_rows)
        self._slot_adapters: dict[int, int] = {}
        self._slots_with_extras: set[int] = set()
        self._pipeline: deque[Launched | None] = deque([None] * (shapes.stages - 1))  # newest first

    def max_repeats(self, slots: Sequence[Any]) -> int:
        """How many decode steps of these slots, which are one data shard's, one launch can run."""
        plain = len(slots) <= LOOP_ROWS and self._slots_with_extras.isdisjoint(slots)
        return self.shapes.max_repeats if plain else 1

    def launch(self, plan: StepPlan, masks: Masks | None = None) -> Launched:
        """Queues a step. `masks` is called once the forward pass is under way, so the host's work overlaps it."""
        for admission in plan.admissions:
            self._admit(admission)
        slots, _, token_ids, _, _, samples, _, _, drafts, _ = zip(*plan.chunks, strict=True)
        draws = tuple(map(operator.add, samples, drafts))
        step = Launched(plan, self._seating(slots, tuple(map(len, token_ids)), draws), draws, masks, self._advance)
        if plan.repeats > 1:
            places = step.seating.drawn_places
            arguments = self._pack(step, LOOP_ROWS), self._padded(self._drawing(step), places, LOOP_ROWS)
            drawn = self.executor.run(("decode_loop", LOOP_ROWS), *arguments, np.int32(plan.repeats))
            step.drawn = Sampled(drawn, places, [OFF] * len(slots))
            return step
        while self._needs_a_token_from_the_pipeline(plan):
            self._advance()
        self._advance(step)
        return step

    def read_pages(self, pages: Sequence[int], shard: int = 0) -> list[tuple[Array, ...]]:
        """Copies of pages, each an array per segment. No step that is still inside a pipeline may write them."""
        batches = self._page_batches("read_pages", pages)
        return [copy for key, own, _ in batches for copy in self.executor.run(key, np.int32(shard), own)]

    def write_pages(self, pages: Sequence[int], contents: list[tuple[Any, ...]], shard: int = 0) -> None:
        """No step that is still inside a pipeline may use them."""
        for key, own, part in self._page_batches("write_pages", pages):
            self.executor.run(key, np.int32(shard), own, contents[part])

    def read_taps(self, places: Sequence[int] | np.ndarray, shard: int = 0) -> Array:
        """float32 `[bucket, taps * hidden]`, a row for each `page * page_size + offset`. It does not wait."""
        padded = np.zeros(fit(self.shapes.token_buckets, len(places)), np.int32)
        padded[: len(places)] = places
        return self.executor.run(("read_taps", len(padded)), np.int32(shard), padded)

    def renew(self) -> None:
        """An empty KV pool, slots and banks. No step may be in flight."""
        self.executor.renew_state()
        self._slot_adapters.clear()

    def close(self) -> None:
        self.executor.close()

    def _page_batches(self, program: str, pages: Sequence[int]) -> Iterator[tuple[Key, np.ndarray, slice]]:
        for page in pages:
            if not 0 <= page < self.shapes.num_pages:
                raise IndexError(f"page {page} is out of range: the pool has {self.shapes.num_pages} pages")
        start = 0
        for size in [PAGE_BATCH] * (len(pages) // PAGE_BATCH) + [1] * (len(pages) % PAGE_BATCH):
            part, start = slice(start, start + size), start + size
            yield (program, size), np.array(pages[part], np.int32), part

    def _admit(self, admission: Admission) -> None:
        slot, row = admission.slot, rows.sampling_row(admission)
        shard, own = divmod(slot, self.shapes.max_sequences)
        self._slot_rows[slot] = rows.encode(row._replace(slot=own))
        self._prompt_logprobs[slot] = admission.sampling.prompt_logprobs or 0
        if self.shapes.adapters and self._slot_adapters.get(slot, NO_ADAPTER) != admission.adapter:
            self._slot_adapters[slot] = admission.adapter
            self.executor.run(("choose_adapter", 1), np.int32(shard), np.int32(own), np.int32(admission.adapter))
        self._slots_with_extras.discard(slot)
        if row.has_history or row.logprobs != OFF:
            self._slots_with_extras.add(slot)
        if row.has_history:
            self.executor.run(("set_history", 1), np.int32(shard), np.int32(own), *rows.history(admission, self.shapes))

    def _needs_a_token_from_the_pipeline(self, plan: StepPlan) -> bool:
        coming = {chunk.slot for step in self._pipeline if step for chunk in step.plan.chunks if chunk.samples}
        return bool(coming) and any(chunk.start == FROM_SLOT and chunk.slot in coming for chunk in plan.chunks)

    def _advance(self, entering: Launched | None = None) -> None:
        tokens = max([step.seating.bucket for step in (entering, *self._pipeline) if step])
        batch = self._pack(entering, tokens) if entering else packing.no_step(self.shapes, tokens)
        if self.shapes.images and entering and any(chunk.supplied for chunk in entering.plan.chunks):
            self._supply(entering, batch, tokens)
        self.executor.run(("forward", tokens), batch)
        self._pipeline.appendleft(entering)
        if step := self._pipeline.pop():
            step.scored = self._score_prompts(step)
            step.drawn = self._draw(step)

    def _supply(self, step: Launched, batch: np.ndarray, tokens: int) -> None:
        """Sends the step's supplied embeddings, and marks their tokens in `batch`, which begins with the ids."""
        rows = np.zeros((self.shapes.shards, tokens, self.executor.hidden.shape[1]), np.float32)
        for chunk, end in zip(step.plan.chunks, step.seating.ends, strict=True):
            for each in chunk.supplied:
                where = (
                    chunk.slot // self.shapes.max_sequences,
                    end - len(chunk.token_ids) + each.positions - chunk.start,
                )
                rows[where], batch[where] = each.rows, FROM_HIDDEN
        self.executor.run(("set_inputs", tokens), rows)

    def _draw(self, step: Launched) -> Sampled:
        drawing, places, slots = self._drawing(step), step.seating.drawn_places, step.seating.drawn_slots
        masks: dict[int, np.ndarray] = {}
        if step.masks:
            kept, masks = step.limit_to(step.masks())
            if len(kept) < len(slots):
                drawing, slots = drawing[kept], slots[kept]
                places = packing.places(slots, self.shapes)
        extras = bool(masks) or not self._slots_with_extras.isdisjoint(slots.tolist())
        return self._sample(drawing, places, extras, masks)

    def _pack(self, step: Launched, tokens: int) -> np.ndarray:
        updates = packing.page_updates(step.plan.chunks, self.shapes)
        while updates.size and updates.shape[1] > packing.page_update_room(self.shapes, tokens):
            part, updates = updates[:, :PAGE_UPDATES], updates[:, PAGE_UPDATES:]
            part = np.pad(part, ((0, 0), (0, PAGE_UPDATES - part.shape[1])), mode="edge")
            self.executor.run(("set_pages", PAGE_UPDATES), part)
        return step.seating.pack(step.plan.chunks, updates, tokens)

    def _drawing(self, step: Launched) -> np.ndarray:
        drawing = self._slot_rows.take(step.seating.drawn_slots, axis=0)
        drawing[:, COLUMN.hidden_row] = step.seating.drawn_rows
        if max(step.draws) > 1:
            rows.note_drafts(drawing, step.plan.chunks)
        return drawing

    def _score_prompts(self, step: Launched) -> list[Sampled]:
        """In tiles, so that a long prompt's logits never exist all at once."""
        scored = [(chunk, step.seating.ends[i]) for i, chunk in enumerate(step.plan.chunks) if chunk.targets]
        if not scored:
            return []
        parts = [
            rows.scoring_rows(
                end - len(c.token_ids) + c.first_scoring_row, c.targets, self._prompt_logprobs[c.slot], self.shapes
            )
            for c, end in scored
        ]
        scoring, size = np.concatenate(parts), self._row_buckets[True][-1]
        slots = np.repeat([chunk.slot for chunk, _ in scored], [len(part) for part in parts])
        tiles = (slice(start, start + size) for start in range(0, len(scoring), size))
        return [self._sample(scoring[tile], packing.places(slots[tile], self.shapes), True, {}) for tile in tiles]

    def _sample(self, packed: np.ndarray, places: Places, extras: bool, masks: Mapping[int, np.ndarray]) -> Sampled:
        size = fit(self._row_buckets[extras], max(places[1].tolist(), default=0) + 1)
        arguments = [self._padded(packed, places, size)]
        if masks:
            arguments.append(rows.all_allowed(self.shapes, size))
            for row, words in masks.items():
                arguments[1][places[0][row], places[1][row]] = words
        result = self.executor.run(("sample_with_extras" if extras else "sample", size), *arguments)
        result.copy_to_host_async()
        return Sampled(result, places, packed[:, COLUMN.logprobs].tolist())

    def _padded(self, packed: np.ndarray, places: Places, size: int) -> np.ndarray:
        padded = self._padding[size].copy()
        padded[places] = packed
        return padded
