"""python -m benchmarks.adapters throughput|changes [--model MODEL] [--output FILE]

`throughput` runs 16 requests at once on an engine without adapters, on one that has eight which no request uses, and
on that one with two requests for each adapter. `changes` times the calls that change a live engine.
"""

import random
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import parts
from jaxserve import LLM, SamplingParams
from jaxserve.models.peft import Adapter
from jaxserve.tune.run import open_method
from jaxserve.tune.settings import TuneSettings

ADAPTERS, RANK, REQUESTS, ROUNDS = 8, 16, 16, 9
WORKLOADS = {"mixed": ((32, 224), (32, 160)), "decoding": ((8, 8), (64, 64))}  # ranges of tokens in, and out
OPTIONS: dict[str, Any] = {"max_model_len": 512, "enable_prefix_caching": False}


def random_adapters(model: str, count: int) -> list[Adapter]:
    """Of every projection."""
    method: Any = open_method(model, TuneSettings(lora_rank=RANK))
    like, draw = method.lora.initial(0, method.start.layout), np.random.default_rng(0)
    drawn = ({n: draw.standard_normal(w.shape, np.float32) / 20 for n, w in like.items()} for _ in range(count))
    return [method.lora.adapter(weights) for weights in drawn]


def seconds(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def throughput(model: str) -> object:
    with LLM(model, **OPTIONS) as plain, LLM(model, enable_lora=True, max_lora_rank=RANK, **OPTIONS) as llm:
        for number, adapter in enumerate(random_adapters(model, ADAPTERS)):
            llm.load_adapter(str(number), adapter)
        return {name: _compare(plain, llm, *lengths) for name, lengths in WORKLOADS.items()}


def _compare(plain: LLM, llm: LLM, inputs: tuple[int, int], outputs: tuple[int, int]) -> object:
    draw, names = random.Random(0), [str(number % ADAPTERS) for number in range(REQUESTS)]
    prompts: Any = [{"prompt_token_ids": draw.sample(range(100, 10_000), draw.randint(*inputs))} for _ in names]
    sampling = [SamplingParams(max_tokens=draw.randint(*outputs), seed=1, ignore_eos=True) for _ in names]
    base, together = plain.generate(prompts, sampling), llm.generate(prompts, sampling, lora_request=names)
    for at in range(ADAPTERS):
        [alone] = llm.generate(prompts[at], sampling[at], lora_request=names[at])
        if alone.outputs != together[at].outputs:
            raise SystemExit(f"adapter {at} gives other tokens alone")
        if alone.outputs == base[at].outputs:
            raise SystemExit(f"adapter {at} changes no token, so it shows nothing")
    calls = (
        lambda: plain.generate(prompts, sampling),
        lambda: llm.generate(prompts, sampling),
        lambda: llm.generate(prompts, sampling, lora_request=names),
    )
    without, unused, used = np.array([[seconds(call) for call in calls] for _ in range(ROUNDS)]).T
    rates = parts.spread(sum(each.max_tokens or 0 for each in sampling) / without)
    return {"tokens_per_second": rates, "unused": parts.spread(without / unused), "used": parts.spread(without / used)}


def changes(model: str) -> object:
    [adapter] = random_adapters(model, 1)
    with LLM(model, enable_lora=True, max_lora_rank=RANK, **OPTIONS) as llm:
        calls = {
            "load_adapter": lambda: llm.load_adapter("a", adapter),
            "unload_adapter": lambda: llm.unload_adapter("a"),
            "update_weights": lambda: llm.update_weights(model),
            "sleep": llm.sleep,
            "wake": llm.wake,
        }
        times = np.array([[seconds(call) for call in calls.values()] for _ in range(ROUNDS)]).T
    start = [seconds(lambda: LLM(model, enable_lora=True, restart_cache="off", **OPTIONS).close())]
    return dict(zip([*calls, "a new engine"], map(parts.spread, [*times, start]), strict=True))


if __name__ == "__main__":
    PARTS = {"throughput": throughput, "changes": changes}
    parts.main("benchmarks.adapters", PARTS, lambda part, model: PARTS[part](model))
