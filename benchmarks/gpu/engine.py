"""The whole engine beside transformers, on random weights in the shapes of Llama-3.1-8B and Qwen3-30B-A3B."""

import functools
import gc
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

from jaxserve import LLM, SamplingParams
from jaxserve.protocol.frontend import Frontend

LLAMA_8B: dict[str, Any] = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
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
QWEN_30B: dict[str, Any] = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 8192,
    "rope_theta": 1e6,
}
PROMPT, OUTPUT = 64, 128  # tokens of each stream
BATCHES = (1, 64)
Record = Callable[..., None]


def prompt(length: int, seed: int) -> dict[str, list[int]]:
    return {"prompt_token_ids": random.Random(seed).choices(range(LLAMA_8B["vocab_size"]), k=length)}


def greedy(tokens: int) -> SamplingParams:
    return SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)


def seconds(work: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def token_seconds(generate: Callable[[int, int], object], runs: int = 3, output: int = OUTPUT) -> float:
    """Per decode step: a long answer's time less a one-token answer's. `generate` takes a seed and a length."""
    generate(0, 4)
    gaps = [seconds(generate, 2 * i + 1, output + 1) - seconds(generate, 2 * i + 2, 1) for i in range(runs)]
    return statistics.median(gaps) / output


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


def streams(batch: int, seed: int) -> list[dict[str, list[int]]]:
    return [prompt(PROMPT, 1000 * (batch + seed) + i) for i in range(batch)]


def measure(record: Record, config: dict[str, Any], requests: int = 1000, **settings: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        start = time.perf_counter()
        llm = LLM(folder, load_format="dummy", **settings)

    def generate(batch: int, seed: int, tokens: int) -> object:
        return llm.generate(streams(batch, seed), greedy(tokens))

    with llm:
        info = llm.info()
        record(
            "start", seconds=time.perf_counter() - start, kernels=info.kernels, cached=info.num_pages * info.page_size
        )
        for batch in BATCHES:
            each = token_seconds(functools.partial(generate, batch), runs=3 if batch == 1 else 1)
            record(f"batch {batch}", ms_per_step=1e3 * each)
        took = min(seconds(llm.generate, prompt(4096, seed), greedy(1)) for seed in range(100, 103))
        record("prefill of 4096", tokens_per_s=4096 / took)
        record(f"offline, {requests} requests", **offline(llm, requests))
        if info.determinism == "exact":
            record("same tokens", **same_tokens(llm))


def llama(record: Record) -> None:
    measure(record, LLAMA_8B)


def llama_cublas(record: Record) -> None:
    """`--determinism fast` with every matmul left to XLA and cuBLAS, not only those that were tuned to be."""
    with mock.patch("pallas_kernels.matmul.triton.xla_is_faster", return_value=True):
        measure(record, LLAMA_8B, determinism="fast")


def qwen(record: Record) -> None:
    measure(record, QWEN_30B, requests=500, gpu_memory_utilization=0.95)


def transformers(record: Record) -> None:
    import torch
    import transformers

    def generate(model: Any, batch: int, seed: int, tokens: int) -> object:
        ids = torch.tensor([one["prompt_token_ids"] for one in streams(batch, seed)], device="cuda")
        return model.generate(ids, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False).cpu()

    for name, values in (("llama", LLAMA_8B), ("qwen", QWEN_30B)):
        with torch.device("cuda"):
            config = transformers.AutoConfig.for_model(**values)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16")
        for batch in BATCHES:
            each = token_seconds(functools.partial(generate, model, batch), runs=1, output=24)
            record(f"{name}, batch {batch}", ms_per_step=1e3 * each, transformers=transformers.__version__)
        del model
        gc.collect()
        torch.cuda.empty_cache()
