"""Decode speed on a CPU beside transformers, both in process, in float32 and in bfloat16.

    python -m benchmarks.transformers_cpu MODEL [--python PYTHON_WITH_TORCH] [--rounds 3] [--output FILE]

Prompts are distinct runs of the licence's text, so that a mixture of experts routes as it does on prose. A step's time
is a long answer's less a one-token answer's. Contenders take turns within each round; figures are medians.
"""

import argparse
import contextlib
import functools
import json
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median

from jaxserve import LLM, SamplingParams
from pallas_kernels.native.library import instruction_sets, thread_count

BATCHES, DTYPES, PROMPT, STEPS = (1, 16), ("float32", "bfloat16"), 8, 16
PEER = """
import json, sys, time, torch, transformers
torch.set_num_threads(int(sys.argv[3]))
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=sys.argv[2])
print(transformers.__version__, flush=True)
for line in sys.stdin:
    prompts, tokens = json.loads(line)
    ids, lengths = torch.tensor(prompts), {"max_new_tokens": tokens, "min_new_tokens": tokens}
    model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)
    print(flush=True)
"""
Generate = Callable[[list[list[int]], int], object]


def ours(llm: LLM, prompts: list[list[int]], tokens: int) -> object:
    sampling = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)
    return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling)


def theirs(peer: "subprocess.Popen[str]", prompts: list[list[int]], tokens: int) -> object:
    assert peer.stdin
    print(json.dumps([prompts, tokens]), file=peer.stdin, flush=True)
    return reply(peer)


def reply(peer: "subprocess.Popen[str]") -> str:
    if not (line := peer.stdout and peer.stdout.readline()):
        sys.exit("error: transformers stopped; --python must have torch and transformers")
    return line.strip()


def tokens_per_second(generate: Generate, prompts: list[list[int]]) -> float:
    def seconds(tokens: int) -> float:
        start = time.perf_counter()
        generate(prompts, tokens)
        return time.perf_counter() - start

    return len(prompts) * STEPS / (seconds(STEPS + 1) - seconds(1))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.transformers_cpu", description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("--python", default=sys.executable, help="one that has torch and transformers")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--output", type=Path, help="a JSON file for every round's figures")
    given = parser.parse_args()
    contenders: dict[str, Generate] = {}
    rates: dict[int, dict[str, list[float]]] = {batch: defaultdict(list) for batch in BATCHES}
    with contextlib.ExitStack() as stack:
        for dtype in DTYPES:
            command = [given.python, "-c", PEER, given.model, dtype, str(thread_count())]
            peer = stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            )
            llm = stack.enter_context(LLM(given.model, dtype=dtype, max_model_len=64, enable_prefix_caching=False))
            contenders |= {
                f"jaxserve {dtype}": functools.partial(ours, llm),
                f"transformers {dtype}": functools.partial(theirs, peer),
            }
            version = reply(peer)
        text = llm.tokenize(" ".join((Path(__file__).parents[1] / "LICENSE").read_text().split()))
        prompts = [list(text[start : start + PROMPT]) for start in range(0, 100 * max(BATCHES), 100)]
        for generate in contenders.values():
            generate(prompts, 2)
        for turn in range(given.rounds):
            for batch in BATCHES:
                for name in list(contenders)[:: -1 if turn % 2 else 1]:
                    rates[batch][name].append(round(tokens_per_second(contenders[name], prompts[:batch]), 2))
    for batch, found in rates.items():
        for name, values in found.items():
            print(f"batch {batch}, {name}: {median(values):.1f} tokens/s ({min(values):.1f}–{max(values):.1f})")
    if given.output:
        machine = {"cpu": f"{thread_count()} cores, {instruction_sets()[-1]}", "transformers": version}
        given.output.write_text(
            json.dumps({"model": given.model, **machine, "tokens_per_second": rates}, indent=1) + "\n"
        )


if __name__ == "__main__":
    main()
