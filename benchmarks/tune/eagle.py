"""Trains an EAGLE-3 head, and drafts with it for prompts that it has not seen."""

from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.speculation import Workload, compare, run
from benchmarks.tune import prompts
from jaxserve import LLM, train
from jaxserve.engine.speculation import speculator

PROMPTS, DRAFT, ROUNDS = 2000, 4, 7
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
    alike = prompts.training(PROMPTS + len(prompts.HELD_OUT))[PROMPTS:]
    held_out = {"of the training forms": alike, "of other forms and topics": prompts.HELD_OUT}
    for name, texts in held_out.items():
        with LLM(model, speculate=result.path, **options) as llm:
            each = {f"at {t}": _per_verification(llm, Workload(texts, t, 96)) for t in (0, 0.7)}
        with LLM(model, **options) as plain, LLM(model, speculate=result.path, **options) as llm:
            speed = compare(plain, {"head": llm}, Workload(texts[:4], 0, 96), ROUNDS)
        figures[name] = {"tokens_per_verification": each, **speed}
    return figures


def _per_verification(llm: Any, workload: Workload) -> float:
    before = llm.backend.stats()
    with mock.patch.multiple(speculator, choose_lengths=_longest, IDLE_SHARE=1e9):
        run(llm, workload)
    after = llm.backend.stats()
    return round(1 + (after.accepted_tokens - before.accepted_tokens) / (after.drafts - before.drafts), 3)
