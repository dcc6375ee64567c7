"""The whole engine on random weights in the shape of Llama-3.1-8B, through `LLM`, beside transformers."""

import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxserve import LLM, SamplingParams
from jaxserve.protocol.frontend import Frontend

LLAMA_8B: dict[str, Any] = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000.0,
}
WEIGHT_BYTES = 15.01e9  # read for each token: all but the embedding
PROMPT, OUTPUT = 64, 128  # of the single stream


def prompt(length: int, seed: int) -> dict[str, list[int]]:
    return {"prompt_token_ids": random.Random(seed).choices(range(LLAMA_8B["vocab_size"]), k=length)}


def greedy(tokens: int) -> SamplingParams:
    return SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)


def seconds(work: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def token_seconds(generate: Callable[[int, int], object], runs: int = 3) -> float:
    """Per decoded token: a long answer's time less a one-token answer's. `generate` takes a seed and a length."""
    generate(0, 8)
    gaps = [seconds(generate, 2 * i + 1, OUTPUT + 1) - seconds(generate, 2 * i + 2, 1) for i in range(runs)]
    return statistics.median(gaps) / OUTPUT


def offline(llm: Frontend, requests: int = 1000, seed: int = 0) -> dict[str, float]:
    """Chat-like lengths, all submitted at once: exponential with means 220 in and 200 out, from 4 to 1,024."""
    draw = random.Random(seed)
    inputs, outputs = ([min(4 + int(draw.expovariate(1 / m)), 1024) for _ in range(requests)] for m in (220, 200))
    prompts = [prompt(length, draw.getrandbits(32)) for length in inputs]
    took = seconds(llm.generate, prompts, [greedy(length) for length in outputs])
    return {"output_tokens_per_s": sum(outputs) / took, "total_tokens_per_s": (sum(inputs) + sum(outputs)) / took}


def same_tokens(llm: Frontend) -> dict[str, int]:
    """Sampled requests with log-probabilities: alone, then among 300 others, cold and cached, and resumed halfway."""
    prompts = [prompt(length, length) for length in (1, 127, 128, 129, 700, 2500)]
    sampling = replace(greedy(24), temperature=1, top_p=0.95, seed=1, logprobs=2)
    alone = [llm.generate(one, sampling, cache_salt="alone")[0] for one in prompts]
    crowd = [prompt(5 + i, -i) for i in range(150)]
    equal = [a == b for _ in range(2) for a, b in zip(alone, llm.generate(crowd + prompts + crowd, sampling)[150:])]  # noqa: B905
    for one, whole in zip(prompts, (output.outputs[0] for output in alone), strict=True):
        events = llm.stream(one, sampling, output_token_ids=whole.token_ids[:12], cache_salt="resumed")
        equal.append([entry for event in events for entry in event.logprobs or ()] == (whole.logprobs or [])[12:])
    return {"comparisons": len(equal), "bit_equal": sum(equal)}


def measure(record: Callable[..., None], **settings: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(LLAMA_8B))
        start = time.perf_counter()
        llm = LLM(folder, load_format="dummy", **settings)
    with llm:
        name = f"{llm.info().kernels}, {llm.info().determinism}"
        record(f"{name}: start", seconds=time.perf_counter() - start)
        each = token_seconds(lambda seed, tokens: llm.generate(prompt(PROMPT, seed), greedy(tokens)))
        record(f"{name}: batch 1", ms_per_token=1e3 * each, weight_tb_per_s=WEIGHT_BYTES / each / 1e12)
        took = min(seconds(llm.generate, prompt(4096, seed), greedy(1)) for seed in range(100, 103))
        record(f"{name}: prefill of 4096", tokens_per_s=4096 / took)
        record(f"{name}: offline", **offline(llm))
        record(f"{name}: same tokens", **same_tokens(llm))


def measure_transformers(record: Callable[..., None]) -> None:
    import torch
    import transformers

    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**LLAMA_8B), dtype="bfloat16")

    def generate(seed: int, tokens: int) -> object:
        ids = torch.tensor([prompt(PROMPT, seed)["prompt_token_ids"]], device="cuda")
        return model.generate(ids, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False).cpu()

    each = token_seconds(generate, runs=1)
    record(f"transformers {transformers.__version__}: batch 1", ms_per_token=1e3 * each)


def run(record: Callable[..., None]) -> None:
    for determinism in ("exact", "fast"):
        measure(record, determinism=determinism)
    measure_transformers(record)
