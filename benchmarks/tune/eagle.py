"""Trains an EAGLE-3 head, and drafts with it for prompts of other forms and topics."""

from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.speculation import Workload, compare, run
from benchmarks.tune import prompts
from jaxserve import LLM, train
from jaxserve.engine.speculation import speculator

PROMPTS, DRAFT, ROUNDS = 2000, 4, 3
SETTINGS = {"max_length": 352, "weight_decay": 0.1, "max_tokens": 128, "temperature": 0.7, "epochs": 4, "remat": False}
SETTINGS |= {"draft_vocab_size": 8192, "held_out_share": 0.02, "save_every": 500}


def _longest(odds: Any, *_: Any) -> dict[Any, int]:
    """Left alone, the engine drafts less where a draft is likely to fail, which would flatter the head."""
    return {sequence: len(each) for sequence, each in odds.items() if each}


def measure(model: str, folder: Path) -> object:
    rows = [{"messages": [{"role": "user", "content": text}]} for text in prompts.training(PROMPTS)]
    result = train(model, rows, folder, method="eagle", states=folder.with_name("states"), **SETTINGS)
    figures: dict[str, Any] = {"held_out": result.after}
    options: dict[str, Any] = {"enable_prefix_caching": False, "num_speculative_tokens": DRAFT, "max_model_len": 512}
    with LLM(model, speculate=result.path, **options) as llm:
        engine: Any = llm.backend
        for name, temperature in (("greedy", 0), ("at 0.7", 0.7)):
            workload, before = Workload(prompts.HELD_OUT, temperature, 96), engine.stats()
            with mock.patch.multiple(speculator, choose_lengths=_longest, IDLE_SHARE=1e9):
                _, tokens = run(llm, workload)
            after = engine.stats()
            drafts, accepted = after.drafts - before.drafts, after.accepted_tokens - before.accepted_tokens
            figures[name] = {"tokens": sum(map(len, tokens)), "verifications": drafts}
            figures[name]["tokens_per_verification"] = round(1 + accepted / drafts, 3)
    with LLM(model, **options) as plain, LLM(model, speculate=result.path, **options) as llm:
        for name, temperature in (("greedy", 0), ("at 0.7", 0.7)):
            figures[name] |= compare(plain, {"head": llm}, Workload(prompts.HELD_OUT[:8], temperature, 96), ROUNDS)
    return figures
