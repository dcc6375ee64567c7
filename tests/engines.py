"""Real engines for tests. Compiling is most of their cost, so they compile only what they run, or share what is."""

import contextlib
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np

from jaxserve import LLM, SamplingParams
from jaxserve.engine.config import EngineConfig
from jaxserve.engine.local import LocalEngine
from jaxserve.engine.startup import start
from jaxserve.protocol.frontend import Frontend
from jaxserve.runner.programs import Programs
from jaxserve.scheduler import DataShards, PagePool, Scheduler

SMALL = {"max_num_seqs": 16, "max_num_batched_tokens": 16, "num_pages": 64}  # one bucket of each kind
_compile = Programs.compile


class _OnFirstUse(dict):
    def __init__(self, programs):
        self.programs = programs

    def __missing__(self, key):
        self.update(_compile(self.programs, [key]))
        return self[key]


def lazily():
    return mock.patch.object(Programs, "compile", lambda programs, keys: _OnFirstUse(programs))


def lazy_llm(model, **settings):
    with lazily():
        return LLM(model, **SMALL | settings)


def lazy_parts(model, **settings):
    with lazily():
        return start(EngineConfig(model, **SMALL | settings))


def borrow(parts, *, max_tokens=None, pages=None, caching=True, window=0, drafter=None):
    """An engine with a cold cache over a runner that outlives it, with smaller steps or a smaller pool if asked."""
    shapes = parts.runner.shapes
    pages, max_tokens = pages or shapes.num_pages, max_tokens or shapes.max_tokens
    sizes = {"max_sequences": min(shapes.max_sequences, max_tokens), "max_tokens": max_tokens, "stages": shapes.stages}
    pools = {i * shapes.max_sequences: PagePool(pages, shapes.page_size, caching=caching) for i in range(shapes.shards)}
    scheduler = DataShards([Scheduler(pool, **sizes, window=window, first_slot=slot) for slot, pool in pools.items()])
    shared = {name: getattr(parts.runner, name) for name in ("launch", "max_repeats", "expert_load", "shapes")}
    runner = SimpleNamespace(**shared, close=lambda: None)
    info = replace(parts.info, num_pages=pages * shapes.shards, prefix_caching=caching)
    parts = replace(parts, info=info, scheduler=scheduler, runner=runner)
    return Frontend(LocalEngine(EngineConfig(info.model), parts, drafter=drafter))


@contextlib.contextmanager
def no_compile():
    compiles = []

    def note(event, seconds, **details):
        compiles.extend([details] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield
        assert compiles == []
        jax.jit(lambda: 0)()
        assert compiles, "compiles are no longer reported under that name"
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


@contextlib.contextmanager
def held(llm):
    """The engine launches no step within the block, but takes calls and requests."""
    loop = llm.backend._loop

    def hold():
        loop._scheduler.schedule = lambda _: None
        loop._wait_for_work = lambda: loop._inbox.get()()

    def release():
        del scheduler.schedule, loop._wait_for_work

    scheduler = loop._scheduler
    loop.call(hold)
    try:
        yield
    finally:
        loop.call(release)


def ids(tokens):
    return {"prompt_token_ids": list(tokens)}


def compare_with_reference(llm, cases):
    """Asserts that greedy ids equal the reference's, and returns the largest error of any log-probability."""
    greedy = SamplingParams(max_tokens=32, temperature=0, ignore_eos=True, logprobs=5, prompt_logprobs=0)
    errors = []
    for case, output in zip(cases, llm.generate([ids(c["prompt_token_ids"]) for c in cases], greedy), strict=True):
        sample = output.outputs[0]
        assert sample.token_ids == case["token_ids"]
        ours = [sorted((entry.logprob for entry in position.values()), reverse=True) for position in sample.logprobs]
        errors += [*np.subtract(ours, case["top_logprobs"]).flat]
        errors += [*np.subtract(prompt_logprobs(output), case["prompt_logprobs"][1:])]
    return np.abs(errors).max()


def prompt_logprobs(output):
    pairs = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
    return [entries[token].logprob for token, entries in pairs]
