"""Same request, same tokens: seeded random requests give equal bits however they are served."""

import os
import pickle
import random
import subprocess
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from jaxserve import SamplingParams
from jaxserve.scheduler import Scheduler
from jaxserve.text.guide import Guide
from pallas_kernels.backends import cpu
from tests import tiny
from tests.drafters import Seer, always_draft
from tests.engines import borrow, ids, lazy_llm, lazy_parts
from tests.layouts import LAYOUTS

ROUNDS, QUICK = 3, ("default", "experts")
ENGINES = {
    "default": ("smollm", {}),
    "reference": ("qwen2", {"kernels": "reference"}),
    "experts": ("gpt-oss", {}),
    "every-axis": ("qwen3-moe", {"mesh": "data=2,pipeline=2,expert=2", "rules": "experts=data+expert"}),
    "caps": ("gemma2", {}),
    "fp8-cache": ("llama3", {"kv_cache_dtype": "fp8", "quantization": "int8", "mesh": "tensor=2"}),
    "reference-experts": ("granite-moe", {"kernels": "reference", "mesh": "tensor=2"}),
    "latents": ("deepseek-v3", {}),
    "latents-reference": ("kimi-k2", {"kernels": "reference"}),
    "latents-experts": ("deepseek-v3", {"mesh": "data=2,tensor=2", "rules": "experts=data+tensor"}),
    **{f"layout-{index}": (name, settings) for index, (name, settings) in enumerate(LAYOUTS)},
}
SCHEMA = {
    "properties": {"the_name": {"type": "string", "maxLength": 3}, "more": {"enum": [True, "the other one", "then"]}},
    "required": ["the_name", "more"],
    "type": "object",
}
GRAMMARS = [{"json": SCHEMA}, {"regex": "([0-9] and the rest, |x)+"}, {"choice": ["the first", "the last of them"]}]


def random_requests(seed, count=20):
    draw = random.Random(seed)

    def tokens(length):
        return draw.choices(range(3, tiny.VOCAB_SIZE), k=length)

    stems, prompts, samplings = [[], tokens(16), tokens(50), tokens(135)], [], []
    for index in range(count):
        plain = {"temperature": [0, 0.7, 1.5], "top_k": [0, 0, 7], "top_p": [1, 1, 0.8], "min_p": [0, 0, 0.05]}
        extras = {
            "logprobs": [0, 3],
            "prompt_logprobs": [None, None, 1],
            "logprobs_mode": ["raw", "processed"],
            "repetition_penalty": [1, 1.3],
            "frequency_penalty": [0, 0.37],
            "presence_penalty": [0, -0.21],
            "logit_bias": [None, {tiny.EOS_TOKEN_ID: 6.5, 77: 3.1}],
            "min_tokens": [0, 4],
            "stop": [(), "e"],
        }
        fields = {name: draw.choice(values) for name, values in (plain | (extras if index % 3 else {})).items()}
        fields["structured_outputs"] = draw.choice(GRAMMARS) if index % 5 < 2 else None
        if fields["structured_outputs"] and index % 4:  # tokens are forced only where none is scored
            fields |= {"logprobs": None, "prompt_logprobs": None}
        sizes = {"n": draw.choice([1, 1, 3]), "max_tokens": draw.randint(4, 24)}
        prompts.append(ids(draw.choice(stems) + tokens(draw.choice([1, 2, 14, 16, 33]))))
        samplings.append(SamplingParams(seed=draw.getrandbits(64) - 2**63, **sizes, **fields))
    return prompts, samplings


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=[pytest.mark.xdist_group(f"same-{name}"), *[pytest.mark.slow] * (name not in QUICK)])
        for name in ENGINES
    ],
)
def served(request, checkpoint):
    """An engine's parts, and rounds of requests with what each gives alone, from a cold cache, by masks alone."""
    name, settings = ENGINES[request.param]
    folder = checkpoint(name, dtype="bfloat16")
    parts = lazy_parts(
        folder, max_num_seqs=24, max_num_batched_tokens=200, num_pages=256, speculate="ngram", **settings
    )
    rounds = []
    with borrow(parts, caching=False) as llm:
        llm.backend.jump_forward = False
        for seed in range(ROUNDS):
            prompts, samplings = random_requests(seed)
            rounds.append(
                (prompts, samplings, [llm.generate(*pair)[0] for pair in zip(prompts, samplings, strict=True)])
            )
    yield SimpleNamespace(parts=parts, rounds=rounds, folder=folder, settings=settings)
    parts.runner.close()


def test_in_a_crowd_with_a_cold_and_then_a_warm_cache(served):
    for prompts, samplings, alone in served.rounds:
        with borrow(served.parts) as llm:
            cold, warm = llm.generate(prompts, samplings), llm.generate(prompts[::-1], samplings[::-1])[::-1]
            assert llm.backend.stats().forced_tokens > 20
        assert cold == alone
        assert warm == alone
        assert sum(o.num_cached_tokens for o in warm) > sum(o.num_cached_tokens for o in cold) > 0


@pytest.mark.parametrize("chunk", [1, 7, 16, 61, 128])
def test_under_any_chunk_size(served, chunk):
    prompts, samplings, alone = (part[: 6 if chunk == 1 else None] for part in served.rounds[chunk % ROUNDS])
    with borrow(served.parts, max_tokens=chunk) as llm:
        assert llm.generate(prompts, samplings) == alone


def test_under_any_thread_count(served):
    """The C++ kernels have their own threads. XLA sizes its pool once, so the reference needs another process."""
    prompts, samplings, alone = served.rounds[0]
    if served.parts.info.kernels == "reference":
        script = """
import pickle, sys
from tests.engines import lazy_llm
folder, settings, prompts, samplings = pickle.load(sys.stdin.buffer)
pickle.dump(lazy_llm(folder, **settings, max_decode_steps=1).generate(prompts, samplings), sys.stdout.buffer)
"""
        given = pickle.dumps((served.folder, served.settings, prompts[1:3], samplings[1:3]))
        devices = served.parts.runner.executor.programs.layout.mesh.size
        environment = os.environ | {"PJRT_NPROC": "1", "JAX_NUM_CPU_DEVICES": str(devices)}
        result = subprocess.check_output([sys.executable, "-c", script], input=given, env=environment)
        assert pickle.loads(result) == alone[1:3]
        return
    usual = cpu.thread_count()
    try:
        for threads in (1, 3):
            cpu.set_thread_count(threads)
            with borrow(served.parts) as llm:
                assert llm.generate(prompts, samplings) == alone
    finally:
        cpu.set_thread_count(usual)


@pytest.mark.parametrize("caching", [True, False])
def test_through_preemption(served, caching, monkeypatch):
    """Beyond what a small pool causes, the last sequence is preempted at random moments. Some masks are late."""
    prompts, samplings, alone = served.rounds[caching]
    schedule, follow = Scheduler.schedule, Guide._follow
    draw, delays = random.Random(0), random.Random(1)  # one for each thread

    def preempt_and_schedule(scheduler, max_repeats):
        if len(scheduler.running) > 1 and draw.random() < 0.35:
            scheduler._preempt(scheduler.running[-1])
        return schedule(scheduler, max_repeats)

    def dawdle_and_follow(*arguments):
        time.sleep(0.02 * (delays.random() < 0.2))
        return follow(*arguments)

    monkeypatch.setattr(Scheduler, "schedule", preempt_and_schedule)
    monkeypatch.setattr(Guide, "_follow", dawdle_and_follow)
    with borrow(served.parts, pages=24, max_tokens=40, caching=caching) as llm:
        assert llm.generate(prompts, samplings) == alone
        assert llm.backend.stats().preemptions > 4  # how many depends on when masks arrive


@pytest.mark.parametrize("pages", [None, 24])
def test_with_drafts_that_are_right_or_wrong(served, pages, monkeypatch):
    """In small groups, since a step with drafts has no prefill. Some of the drafts' masks are late."""
    prompts, samplings, alone = served.rounds[bool(pages)]
    preview, draw = Guide._preview, random.Random(0)
    monkeypatch.setattr(Guide, "_preview", lambda *given: time.sleep(0.02 * (draw.random() < 0.1)) or preview(*given))
    always_draft(monkeypatch)
    size = 3 if served.parts.runner.shapes.stages == 1 else 1
    with borrow(served.parts, pages=pages, drafter=Seer(alone, tiny.VOCAB_SIZE)) as llm:
        for group in (slice(start, start + size) for start in range(0, len(prompts), size)):
            assert llm.generate(prompts[group], samplings[group]) == alone[group]
        stats = llm.backend.stats()
    assert stats.draft_tokens > stats.accepted_tokens > 20


def test_resumed_from_every_offset(served):
    with borrow(served.parts) as llm:
        for prompt, sampling, alone in list(zip(*served.rounds[0], strict=True))[:9]:
            whole, sampling = alone.outputs[0], replace(sampling, n=1)
            for offset in range(len(whole.token_ids) + 1):
                events = list(llm.stream(prompt, sampling, output_token_ids=whole.token_ids[:offset]))
                assert [t for event in events for t in event.token_ids] == whole.token_ids[offset:]
                assert [p for event in events for p in event.logprobs or ()] == (whole.logprobs or [])[offset:]
                assert whole.text.endswith("".join(event.text for event in events))
                assert (events[0].offset, events[-1].finish_reason) == (offset, whole.finish_reason)


@pytest.mark.slow
def test_on_a_replica_with_other_limits(served):
    limits = {"max_num_seqs": 5, "max_num_batched_tokens": 48, "max_decode_steps": 3}
    with lazy_llm(served.folder, **limits, **served.settings) as llm:
        for prompts, samplings, alone in served.rounds:
            assert llm.generate(prompts, samplings) == alone


def test_over_many_key_blocks_while_pages_behind_a_window_are_freed(checkpoint, tmp_path):
    folder = tiny.edited(checkpoint("mistral"), tmp_path, max_position_embeddings=1280, sliding_window=100)
    parts, draw = lazy_parts(folder, max_num_batched_tokens=77, num_pages=400), random.Random(0)
    stem = draw.choices(range(3, 380), k=600)
    prompts = [ids(stem[:shared] + [7 + own] * own) for shared in (0, 255, 257, 600) for own in (1, 300)]
    sampling = SamplingParams(seed=1, max_tokens=300, ignore_eos=True, logprobs=0)
    with borrow(parts, caching=False) as llm:
        alone = [llm.generate(prompt, sampling)[0] for prompt in prompts]
    with borrow(parts, pages=80, max_tokens=50, window=100) as llm:
        assert llm.generate(prompts, sampling, priority=[draw.randint(0, 2) for _ in prompts]) == alone
        assert llm.backend.stats().preemptions > 0
    parts.runner.close()
