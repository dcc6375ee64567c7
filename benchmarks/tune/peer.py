"""Beside transformers and PEFT: the time of a step, and whether each reads the other's files to the same logits."""

import contextlib
import json
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.parts import spread
from benchmarks.transformers_cpu import reply
from benchmarks.tune.orders import chats
from jaxserve import LLM, SamplingParams, train
from jaxserve.tune.run import open_method
from jaxserve.tune.settings import TuneSettings
from jaxserve.tune.stepper import Stepper
from pallas_kernels.native.library import thread_count

ROWS, LENGTH, RANK, ROUNDS = 2, 256, 16, 5
CASES = {"lora": (RANK, False), "lora, remat": (RANK, True), "full": (None, False), "full, remat": (None, True)}


@contextlib.contextmanager
def _peer(python: str, model: str) -> Iterator[Callable[..., Any]]:
    command = [python, "-P", str(Path(__file__).with_name("in_torch.py")), model, str(thread_count())]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def call(*arguments: Any) -> Any:
            print(json.dumps(arguments), file=process.stdin, flush=True)
            return json.loads(reply(process))

        yield call


def _our_step(model: str, rows: list[list[int]], rank: int | None, remat: bool) -> Callable[[], float]:
    settings = TuneSettings(method="pretrain", lora_rank=rank, remat=remat, batch_size=ROWS, max_length=LENGTH)
    method = open_method(model, settings)
    weights, frozen = method.parameters()
    stepper = Stepper(method, weights, 100)
    state, packed = stepper.initial(weights), [method.examples({"token_ids": row}) for row in rows]

    def step() -> float:
        nonlocal state
        began = time.perf_counter()
        state = stepper.update(state, stepper.gradient(state.weights, frozen, method.batches(packed)))
        return time.perf_counter() - began

    return step


def step_times(model: str, folder: Path, python: str) -> object:
    """Rows are full and every token is a target, so neither packing nor skipped logits help us."""
    rows = np.random.default_rng(0).integers(100, 10_000, (ROWS, LENGTH)).tolist()
    with _peer(python, model) as call:
        figures = {"versions": call("versions")}
        for name, case in CASES.items():
            call("prepare", *case)
            step = _our_step(model, rows, *case)
            ours, theirs = np.array([(step(), call("step", rows)) for _ in range(1 + ROUNDS)])[1:].T
            figures[name] = {"seconds": spread(ours), "peer": spread(theirs), "times_as_fast": spread(theirs / ours)}
    return figures


def agreement(model: str, folder: Path, python: str) -> object:
    """The largest difference in a log-probability, in float32, and how far the adapter moves one."""
    settings = {"lora_rank": 8, "max_length": 128, "steps": 3, "learning_rate": 1e-3, "held_out_share": 0}
    ours = train(model, chats(8), folder / "run", **settings).path.rename(folder / "ours")
    merged = train(model, chats(8), folder / "run", merge=True, **settings).path.rename(folder / "merged")
    with _peer(python, model) as call:
        call("make_adapter", str(theirs := folder / "theirs"))
        with LLM(model, dtype="float32", lora_modules={"ours": ours, "theirs": theirs}, max_model_len=256) as llm:
            tokens, scoring = llm.tokenize(json.dumps(chats(2))), SamplingParams(max_tokens=1, prompt_logprobs=0)

            def served(name: str | None) -> np.ndarray:
                out: Any = llm.generate({"prompt_token_ids": tokens}, scoring, lora_request=name)[0]
                return np.array([at[t].logprob for at, t in zip(out.prompt_logprobs[1:], tokens[1:], strict=True)])

            return {
                path.name: {
                    "largest_error": float(np.abs(served(name) - call("logprobs", str(path), list(tokens))).max()),
                    "largest_effect": float(np.abs(served(name) - served(None)).max()),
                }
                for path, name in ((theirs, "theirs"), (ours, "ours"), (merged, "ours"))
            }
