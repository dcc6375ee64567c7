"""python -m benchmarks.speculation MODEL [--drafter ngram|MODEL ...] [--only WORKLOAD] [--rounds N] [--output FILE]"""

import argparse
import contextlib
import json
import time
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.parts import spread
from jaxserve import LLM, SamplingParams

CODE = '''def moving_average(values, window):
    """The mean of each run of neighbouring values."""
    if window < 1:
        raise ValueError("the window must hold at least one value")
    total = sum(values[:window])
    means = [total / window]
    for index in range(window, len(values)):
        total += values[index] - values[index - window]
        means.append(total / window)
    return means
'''
LETTER = (
    "Thank you for your letter of the fourth of March. We have now recieved the two crates of glassware, but six of "
    "the tall jars were cracked when we opened them. Please send replacements before the end of the month, and charge "
    "the carriage to our usual account. We would also like a copy of your new catalouge, as our own is three years old."
)
# The opening of the Gettysburg Address, which is in the public domain.
SPEECH = (
    "Four score and seven years ago our fathers brought forth on this continent, a new nation, conceived in Liberty, "
    "and dedicated to the proposition that all men are created equal. Now we are engaged in a great civil war, testing "
    "whether that nation, or any nation so conceived and so dedicated, can long endure. We are met on a great "
    "battle-field of that war."
)
EDITS = [
    f"Rename the variable `total` to `running_sum` in this function, and give only the code.\n```python\n{CODE}```",
    f"Correct the spelling in this letter, and give only the corrected letter.\n\n{LETTER}",
    f"Repeat this passage word for word.\n\n{SPEECH}",
]
TOPICS = ["tides", "bread", "chess", "glaciers", "bees", "the violin", "volcanoes", "maps"]
STORIES = [f"Write {form} about {topic}." for form in ("a short story", "an essay") for topic in TOPICS]


class Workload(NamedTuple):
    prompts: list[str]
    temperature: float
    max_tokens: int
    together: bool = False


WORKLOADS = {
    "editing": Workload(EDITS, 0, 96),
    "writing": Workload(STORIES[7:9], 0, 96),
    "sampled": Workload(STORIES[7:9], 1, 96),
    "16 clients": Workload(STORIES, 0.7, 64, together=True),
}


def run(llm: LLM, workload: Workload) -> tuple[float, list[list[int]]]:
    """Output tokens per second, prefill included, and those tokens."""
    chats = [[{"role": "user", "content": prompt}] for prompt in workload.prompts]
    sampling = SamplingParams(temperature=workload.temperature, seed=1, max_tokens=workload.max_tokens)
    began = time.perf_counter()
    outputs = llm.chat(chats, sampling) if workload.together else [llm.chat(chat, sampling)[0] for chat in chats]
    tokens = [output.outputs[0].token_ids for output in outputs]
    return sum(map(len, tokens)) / (time.perf_counter() - began), tokens


def compare(plain: LLM, others: dict[str, Any], workload: Workload, rounds: int) -> dict[str, Any]:
    before = {name: llm.backend.stats() for name, llm in others.items()}
    rates, ratios = [], {name: list[float]() for name in others}
    for _ in range(rounds):
        rate, tokens = run(plain, workload)
        rates.append(rate)
        for name, llm in others.items():
            other, same = run(llm, workload)
            if same != tokens:
                raise SystemExit(f"drafting with {name} changed the tokens")
            ratios[name].append(other / rate)
    result: dict[str, Any] = {"tokens_per_second": spread(rates)}
    for name, llm in others.items():
        stats = llm.backend.stats()
        counts = {key: getattr(stats, key) - getattr(before[name], key) for key in ("draft_tokens", "accepted_tokens")}
        result[name] = {"ratio": spread(ratios[name]), **counts}
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--drafter", action="append")
    parser.add_argument("--only", choices=WORKLOADS, action="append")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    results: dict[str, Any] = {"model": arguments.model}
    with contextlib.ExitStack() as stack:

        def engine(drafter: str | None) -> LLM:
            llm = stack.enter_context(LLM(arguments.model, speculate=drafter, enable_prefix_caching=False))
            run(llm, Workload(STORIES[:1], 0, 16))
            return llm

        plain, others = engine(None), {name: engine(name) for name in arguments.drafter or ["ngram"]}
        for name in arguments.only or WORKLOADS:
            results[name] = compare(plain, others, WORKLOADS[name], arguments.rounds)
            print(name, json.dumps(results[name]), flush=True)
    if arguments.output:
        arguments.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
