"""Continuous batching: which sequences run in the next step, and how many of their tokens.

The scheduler runs ahead of the device, so it plans as if every step in flight will produce its tokens, and takes
a sequence's pages and slot back only when its last step has ended. Sequences are served in rank order, and only
lower ranks are preempted, so the first always advances. Background sequences come last, under a cap of their own.
Within a priority, tenants share tokens by their weights: that decides who is admitted, whose prompt goes first, and
who is preempted.
"""

import bisect
import itertools
import math
from collections import abc
from dataclasses import dataclass, field

from jaxserve.protocol.limits import BACKGROUND
from jaxserve.protocol.step import FROM_SLOT, Admission, Chunk, ChunkResult, StepPlan
from jaxserve.scheduler.pages import PagePool
from jaxserve.scheduler.sequence import Sequence
from jaxserve.scheduler.waiting import Waiting

WINDOW_ALIGNMENT = 256  # kernels read whole key blocks, so pages before a window are kept back to such a boundary
BACKGROUND_DIVISOR = 8  # by default background work gets this part of a step; and it leaves this part of the slots
LEAST_SLOTS_TO_SPARE = 4  # with so many, the tenant that has the most leaves the last one to others
COMPANY_TURNS = 2000  # for so long after tenants have met, backlogs are kept to short steps


@dataclass
class Step:
    """A plan for the runner, and the sequence behind each of its chunks."""

    repeats: int
    room: int  # for more prompt tokens
    backlog_room: float = math.inf  # of those, for tenants that have a backlog
    admissions: list[Admission] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    sequences: list[Sequence] = field(default_factory=list)

    @property
    def plan(self) -> StepPlan:
        return StepPlan(self.admissions, self.chunks, self.repeats)


class Scheduler:
    def __init__(
        self,
        pool: PagePool,
        *,
        max_sequences: int,
        max_tokens: int,
        window: int = 0,
        stages: int = 1,
        first_slot: int = 0,
        max_background_tokens: int | None = None,
    ) -> None:
        assert max_sequences <= max_tokens, "every running sequence must be able to decode in every step"
        self.pool, self.stages, self._turn = pool, stages, 0
        self.running: list[Sequence] = []  # in rank order
        self.preemptions = self.cache_queries = self.cache_hits = 0
        self._max_tokens, self._window = max_tokens, window
        self._background_tokens = max_background_tokens or -(-max_tokens // BACKGROUND_DIVISOR)
        spare_slots = -(-max_sequences // BACKGROUND_DIVISOR)  # so that a newcomer need not wait for a preemption
        self._background_slots = max(min(max_sequences - spare_slots, self._background_tokens), 1)
        self._waiting, self._spares = Waiting(max_tokens), max_sequences >= LEAST_SLOTS_TO_SPARE
        self._leaving: set[Sequence] = set()  # finished or preempted, with steps still in flight
        self._slots = list(reversed(range(first_slot, first_slot + max_sequences)))
        self._arrivals, self._company_until = itertools.count(), 0
        self._backlog_tokens = max(-(-max_tokens // BACKGROUND_DIVISOR), max_sequences)

    @property
    def idle(self) -> bool:
        return not self.running and not self._leaving and not self._waiting.count

    @property
    def load(self) -> int:
        """Sequences that run or wait."""
        return len(self.running) + self._waiting.count

    def cached_tokens(self, sequence: Sequence) -> int:
        return len(self._cached_prefix(sequence) or ()) * self.pool.page_size

    def add(self, sequence: Sequence) -> None:
        """Queues a sequence. At its full length it must fit the pool."""
        sequence.rank = (sequence.request.priority, next(self._arrivals))
        self._waiting.add(sequence)

    def finish(self, sequence: Sequence) -> None:
        """Ends a sequence wherever it is."""
        if sequence.finished:
            return
        sequence.finished = True
        self._waiting.finish(sequence)
        if sequence.slot is not None and sequence not in self._leaving:
            self._leave(sequence)

    def schedule(self, max_repeats: int = 1) -> Step | None:
        """The next step, or None if nothing can run until one in flight is recorded."""
        self._waiting.reconsider()
        if not self._slots and not self._leaving and (victim := self._displaced_by(self._waiting.first())):
            self._preempt(victim)  # here too, since decodes alone can fill a step
        self._turn += 1
        decodes = self._micro_batch()
        step, split = Step(self.possible_repeats(max_repeats), self._max_tokens), self._first_background()
        if self._waiting.tenants > 1:
            self._company_until = self._turn + COMPANY_TURNS
        if self._turn < self._company_until:  # a newcomer waits for the steps in flight, however long they are
            step.backlog_room = self._backlog_tokens
        background = self.running[split:]
        background_decodes = len(decodes.intersection(background))
        step.room -= len(decodes) - background_decodes
        fed = self._fill(step, self.running[:split], decodes, BACKGROUND)
        if fed and (background or self._waiting.count) and not self._first_token_waits(step):
            step.room = min(step.room, self._background_tokens) - background_decodes
            if step.room >= 0:
                self._fill(step, background, decodes, math.inf)
        return step if step.chunks else None

    def record(self, step: Step, results: abc.Sequence[ChunkResult]) -> list[tuple[Sequence, ChunkResult]]:
        """Takes in steps in the order in which they were scheduled, and returns the results that count."""
        counted = []
        for sequence, chunk, result in zip(step.sequences, step.chunks, results, strict=True):
            if not (finite := result.finite):
                self._distrust(sequence, chunk)
            sequence.steps_in_flight -= 1
            if given_up := chunk.samples and sequence.unwanted > 0:
                sequence.unwanted -= 1
            elif chunk.samples:
                sequence.tokens_in_flight -= step.repeats
                if chunk.start == FROM_SLOT:
                    sequence.computed -= step.repeats - len(result.token_ids)
            if sequence.void:
                sequence.unscored += len(chunk.targets)
            elif not sequence.finished:
                counted.append((sequence, result))
                if finite and not given_up:
                    sequence.output += result.token_ids
                    committed = sequence.length - 1 if chunk.samples else chunk.start + len(chunk.token_ids)
                    if chunk.drafts:  # the device does not know which of its draws count
                        sequence.computed, sequence.outdated = committed, True
                    self._name_pages(sequence, committed)
                    self._slide_window(sequence, committed)
            if sequence.steps_in_flight == 0 and sequence in self._leaving:
                self._leaving.remove(sequence)
                self._vacate(sequence)
        return counted

    def being_written(self) -> set[int]:
        """Pages of prompts that a step in flight may be computing."""
        writers = (s for s in (*self.running, *self._leaving) if s.steps_in_flight and not s.output)
        return {page for s in writers for page in s.pages[(s.cached_tokens or 0) // self.pool.page_size :]}

    def audit(self) -> None:
        holders = (*self.running, *self._leaving)
        self.pool.audit(page for sequence in holders for page in sequence.pages[sequence.pages_freed :])

    def _first_token_waits(self, step: Step) -> bool:
        """For this step, which background work would lengthen; or for pages, which it can give up only at rest."""
        if (first := self._waiting.first()) and first.rank[0] < BACKGROUND:
            return True
        return any(c.start != FROM_SLOT and not s.output for s, c in zip(step.sequences, step.chunks, strict=True))

    def _fill(self, step: Step, running: list[Sequence], decodes: set[Sequence], ahead_of: float) -> bool:
        """Adds these sequences, and waiting ones ahead of a priority. False if one found no page."""
        starved, waiting, looked_ahead_of = False, self._waiting, None
        for sequence in running:
            contended = waiting.tenants > 1 and not sequence.decoding
            if waiting.count and not starved and (contended or sequence.rank[0] != looked_ahead_of):
                looked_ahead_of = sequence.rank[0]
                self._admit_ahead_of(sequence.rank[0], step, sequence.share.used if contended else -math.inf)
            if sequence.slot is None or sequence in self._leaving or sequence.due == self._turn + self.stages:
                # It was preempted just now, and perhaps admitted again.
                continue
            count = min(step.repeats, sequence.remaining) if sequence in decodes else 0
            if not sequence.decoding:
                room = self._room_beside_others(sequence, step) if contended else self._room_for(sequence, step)
                count = min(room, sequence.length - sequence.computed)
            if self._pages_needed(sequence, count) and (starved or not self._make_room(sequence, count)):
                starved, sequence.due = True, self._turn + self.stages  # or it would take a place in every turn
            elif count:
                self._add_chunk(step, sequence, count)
        if not starved:
            self._admit_ahead_of(ahead_of, step)
        return not starved

    def _distrust(self, sequence: Sequence, chunk: Chunk) -> None:
        """Withdraws the pages of a sequence that met NaN. If it borrowed any, it starts over without the cache.

        Attention weighs a hidden value by zero, and zero times NaN is NaN. So one bad token can spoil pages before it,
        and the fault may belong to the request that computed them. It may also belong to a draft.
        """
        for name in sequence.names:
            self.pool.forget(name)
        if (sequence.borrowed or chunk.drafts) and not sequence.finished:
            sequence.void, sequence.may_borrow, sequence.may_draft = True, False, False
            if sequence not in self._leaving:
                self._leave(sequence)

    def _micro_batch(self) -> set[Sequence]:
        """Those that decode in this turn. On a pipeline it is one stage's share, from those that have left it."""
        decodes = [sequence for sequence in self.running if sequence.decoding and sequence.remaining > 0]
        if self.stages == 1:
            return set(decodes)
        due = (sequence for sequence in decodes if sequence.due <= self._turn and sequence.tokens_in_flight < 2)
        return set(sorted(due, key=lambda sequence: sequence.due)[: -(-len(decodes) // self.stages)])

    def possible_repeats(self, limit: int) -> int:
        """Several decode steps go as one if nothing else waits and the pages are there. None of them is wasted."""
        if limit == 1 or self._waiting.count or self._first_background() < len(self.running):
            return 1
        if not all(sequence.held if sequence.guided else sequence.decoding for sequence in self.running):
            return 1
        active = [sequence for sequence in self.running if sequence.decoding and sequence.remaining > 0]
        repeats = min([limit, *(sequence.remaining for sequence in active)])
        return repeats if sum(self._pages_needed(s, repeats) for s in active) <= self.pool.available else 1

    def _pages_needed(self, sequence: Sequence, count: int) -> int:
        return max(self.pool.pages_for(sequence.computed + count) - len(sequence.pages), 0)

    def _make_room(self, sequence: Sequence, count: int) -> bool:
        while self._pages_needed(sequence, count) > self.pool.available:
            if self._leaving or (victim := self._victim()) is sequence is self.running[-1]:
                return False
            self._preempt(victim)
            if victim is sequence:
                return False
        return True

    def _room_for(self, sequence: Sequence, step: Step) -> int:
        return int(min(step.room, step.backlog_room)) if sequence.share.has_backlog else step.room

    def _room_beside_others(self, sequence: Sequence, step: Step) -> int:
        """What is left for its prompt after the later prompts of tenants that have had less. It always advances."""
        (priority, arrival), used = sequence.rank, sequence.share.used
        later = (s for s in self.running if not s.decoding and s.rank[0] == priority and s.rank[1] > arrival)
        room = self._room_for(sequence, step)
        return max(room - sum(s.length - s.computed for s in later if s.share.used < used), min(room, 1))

    def _victim(self) -> Sequence:
        """Of the lowest priority, the last of the tenant that runs the most for its weight. Never the first of all."""
        last = self.running[-1]
        if self._waiting.tenants < 2:
            return last
        lowest = (sequence for sequence in reversed(self.running[1:]) if sequence.rank[0] == last.rank[0])
        return max(lowest, key=lambda sequence: sequence.share.running / sequence.share.weight, default=last)

    def _displaced_by(self, sequence: Sequence | None) -> Sequence | None:
        """The one whose place it may take: one of lower priority, or of a tenant that would still not have less."""
        if sequence is None or not self.running or sequence.rank[0] > self.running[-1].rank[0]:
            return None
        if sequence.rank[0] < (victim := self._victim()).rank[0]:
            return victim
        own, other = sequence.share, victim.share
        due = not own.running or (own.running + 1) / own.weight < other.running / other.weight
        return victim if due and other.running > 1 else None

    def _preempt(self, sequence: Sequence) -> None:
        self.preemptions += 1
        self._leave(sequence)

    def _first_background(self) -> int:
        """Its place among the running."""
        return bisect.bisect_left(self.running, BACKGROUND, key=lambda sequence: sequence.rank[0])

    def _admit_ahead_of(self, priority: float, step: Step, used: float = -math.inf) -> None:
        """Those of higher priority, and those of this one whose tenants have used less."""
        while step.room and step.repeats == 1 and (first := self._waiting.first()):
            ahead = (first.rank[0], first.share.used) < (priority, used)
            if not (ahead and (room := self._room_for(first, step)) and self._admit(first)):
                break
            self._add_chunk(step, first, min(room, first.length - first.computed))

    def _admit(self, sequence: Sequence) -> bool:
        """Starts a tenant's first waiting sequence if it fits, leaving the running ones a page each to grow into."""
        returning = (s for s in self._leaving if not s.finished and s.rank < sequence.rank)
        if any(s.share is sequence.share or s.rank[0] < sequence.rank[0] for s in returning):
            return False
        if sequence.rank[0] == BACKGROUND and len(self.running) - self._first_background() >= self._background_slots:
            return False
        if len(self._slots) <= self._slots_to_spare(sequence) and not self._displaced_by(sequence):
            return False
        hits = self._cached_prefix(sequence)
        if hits is None:
            return False
        needed = self.pool.pages_for(sequence.length) - len(hits) + self.pool.unused(hits) + len(self.running)
        if not self._slots or needed > self.pool.available:
            if self._leaving or not (victim := self._displaced_by(sequence)):
                return False
            self._preempt(victim)
            return self._waiting.first() is sequence and self._admit(sequence)
        self._waiting.take(sequence)
        sequence.share.running += 1
        self.pool.share(hits)
        hits += self.pool.restore(sequence, len(hits))
        sequence.slot, sequence.pages, sequence.pages_named = self._slots.pop(), hits, len(hits)
        sequence.computed, sequence.borrowed = len(hits) * self.pool.page_size, bool(hits)
        prompt = sequence.request.prompt_token_ids
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.computed, len(prompt))
            if sequence.index == 0:  # a request's other samples find its own pages, which says nothing of the cache
                self.cache_queries += len(prompt)
                self.cache_hits += sequence.cached_tokens
        bisect.insort(self.running, sequence, key=lambda s: s.rank)
        sequence.outdated = True
        return True

    def _slots_to_spare(self, sequence: Sequence) -> int:
        """So that another tenant's request need not wait for a preemption."""
        return int(self._spares and sequence.request.tenant != "" and sequence.share.running > 0)

    def _cached_prefix(self, sequence: Sequence) -> list[int] | None:
        """The pages that it need not compute, or None if it should wait for one that is on its way.

        The last token is always computed, as are those whose successors are to be scored: logits are not cached.
        """
        hits: list[int] = []
        while len(hits) < self.pool.borrowable(sequence):
            name = sequence.page_name(len(hits), self.pool.page_size)
            if (page := self.pool.find(name)) is None:
                return None if self.pool.is_arriving(name) else hits
            hits.append(page)
        return hits

    def _add_chunk(self, step: Step, sequence: Sequence, count: int) -> None:
        assert sequence.slot is not None
        if sequence.outdated:
            sequence.outdated = False
            step.admissions.append(sequence.admission())
        draft = self._fit_draft(sequence, count, step.room) if sequence.draft else []
        sequence.pages += self.pool.allocate(self._pages_needed(sequence, count + len(draft)))
        start, end = sequence.computed, sequence.computed + count
        sent, new_pages = sequence.pages_sent, sequence.pages[sequence.pages_sent :]
        if sequence.decoding:
            chunk = Chunk(sequence.slot, FROM_SLOT, (FROM_SLOT,), sent, new_pages, True)
        else:
            chunk = self._prefill_chunk(sequence, start, end)._replace(first_page=sent, pages=new_pages)
            chunk = chunk._replace(token_ids=[*chunk.token_ids, *draft], drafts=len(draft)) if draft else chunk
            step.room -= len(chunk.token_ids)
            step.backlog_room = max(step.backlog_room - count * sequence.share.has_backlog, 0)
        sequence.computed, sequence.pages_sent = end, len(sequence.pages)
        sequence.decoding = chunk.samples and not draft
        sequence.tokens_in_flight += step.repeats * chunk.samples
        sequence.steps_in_flight += 1
        if self._waiting.metered and end > sequence.charged:
            sequence.share.used += min(count, end - sequence.charged) / sequence.share.weight
            sequence.charged = end
        sequence.due = self._turn + self.stages
        step.chunks.append(chunk)
        step.sequences.append(sequence)

    def _fit_draft(self, sequence: Sequence, count: int, room: int) -> list[int]:
        """Takes what fits of its draft. That leaves every running sequence a page, so it preempts none."""
        draft, sequence.draft = sequence.draft, []
        pages = len(sequence.pages) + max(self.pool.available - len(self.running), self._pages_needed(sequence, count))
        fits = min(room - count, pages * self.pool.page_size - sequence.length)
        return draft[:fits] if sequence.computed + count == sequence.length else []

    def _prefill_chunk(self, sequence: Sequence, start: int, end: int) -> Chunk:
        assert sequence.slot is not None
        # A layer stores all of a step's keys before it attends, so these pages can be shared within this very step.
        self._name_pages(sequence, end)
        first_unscored = sequence.length - sequence.unscored
        targets = sequence.tokens(first_unscored, end + 1) if sequence.unscored else []
        sequence.unscored -= len(targets)
        tokens = sequence.tokens(start, end)
        chunk = Chunk(sequence.slot, start, tokens, 0, (), end == sequence.length, targets, first_unscored - 1 - start)
        return chunk._replace(supplied=sequence.supplied_within(start, end)) if sequence.supplied else chunk

    def _name_pages(self, sequence: Sequence, tokens: int) -> None:
        while sequence.pages_named < tokens // self.pool.page_size:
            index = sequence.pages_named
            self.pool.name(sequence.pages[index], sequence.page_name(index, self.pool.page_size))
            sequence.pages_named += 1

    def _slide_window(self, sequence: Sequence, position: int) -> None:
        """Frees the pages that no query from `position` on can see."""
        if self._window:
            first_seen = (position - self._window + 1) // WINDOW_ALIGNMENT * WINDOW_ALIGNMENT
            if (freed := first_seen // self.pool.page_size) > sequence.pages_freed:
                self.pool.release(sequence.pages[sequence.pages_freed : freed])
                sequence.pages_freed = freed

    def _leave(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        sequence.share.running -= 1
        if sequence.steps_in_flight:
            self._leaving.add(sequence)
        else:
            self._vacate(sequence)

    def _vacate(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self.pool.release(sequence.pages[sequence.pages_freed :])
        self._slots.append(sequence.slot)
        sequence.slot, sequence.pages, sequence.decoding, sequence.void = None, [], False, False
        sequence.pages_sent = sequence.pages_named = sequence.pages_freed = sequence.computed = 0
        if not sequence.finished:
            self._waiting.put(sequence)
