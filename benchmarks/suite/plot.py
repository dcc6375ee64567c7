"""`python -m benchmarks.suite.plot` draws the stored results: each ratio's median, its range, and its target."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from matplotlib import rc_context
from matplotlib.figure import Figure

RESULTS, PICTURE = Path(__file__).parents[1] / "results", Path(__file__).parents[2] / "docs/performance.svg"
LLAMA_CPP = {
    "16-bits": "16 bits, beside F16",
    "bf16": "16 bits, beside BF16",
    "int8": "int8, beside Q8_0",
    "int4": "int4, beside Q4_0",
}
LLAMA_CPP_TARGETS = {"single stream": 1.3, "prefill": 1.5, "16 clients": 2.5, "shared prefix": None}
TIER_TARGETS = {"device": 20, "host": 10, "disk": 5, "redis": None}
MET, MISSED, PLAIN = "#0b6bb5", "#d1491b", "#666666"


class Ratio(NamedTuple):
    """More is better."""

    name: str
    rounds: Sequence[float]
    target: float | None


def over(above: Sequence[float], below: Sequence[float]) -> list[float]:
    return [a / b for a, b in zip(above, below, strict=True)]


def panels(results: Path) -> Iterator[tuple[str, list[Ratio]]]:
    def read(name: str) -> Any:
        return json.loads((results / f"{name}.json").read_text())

    for width, title in LLAMA_CPP.items():
        rates = read(f"llama-cpp-{width}")["tokens_per_second"]
        ratios = {work: over(rates[work]["jaxserve"], rates[work]["llama.cpp"]) for work in LLAMA_CPP_TARGETS}
        yield f"llama.cpp: {title}", [Ratio(work, ratios[work], LLAMA_CPP_TARGETS[work]) for work in ratios]

    kl = {name: [each["kl"]] for name, each in read("quality")["figures"].items()}
    pairs = {"int8": "Q8_0", "int4": "Q4_0"}
    closer = [Ratio(f"{b} over {a}", over(kl[f"llama.cpp {b}"], kl[f"jaxserve {a}"]), 1) for a, b in pairs.items()]
    yield "KL divergence from float32: llama.cpp's over ours", closer

    (rates,) = read("transformers-mixed")["tokens_per_second"].values()
    best = max((found for name, found in rates.items() if name.startswith("transformers")), key=median)
    yield "transformers", [Ratio("16 mixed requests", over(rates["jaxserve bfloat16"], best), 6)]

    works = {work: found for work, found in read("speculation").items() if work != "model"}
    drafted = [
        Ratio(f"{drafter if drafter == 'ngram' else 'model'}, {work}", each["ratio"]["rounds"], 0.95)
        for work, found in works.items()
        for drafter, each in found.items()
        if "ratio" in each
    ]
    drafted = [each._replace(target=2) if each.name == "ngram, editing" else each for each in drafted]
    yield "Speculation, over plain decoding", sorted(drafted, key=lambda each: each.name.startswith("model"))

    times = read("cache-tiers")["rounds"]
    hits = [
        Ratio(tier, over(times["cold none"], times[tier]), at) for tier, at in TIER_TARGETS.items() if tier in times
    ]
    yield "First token after a cached prefix, over a cold one", hits

    starts = {model: found for model, found in read("restart").items() if "/" in model}
    seconds = {model.split("-")[1]: found["seconds_to_first_token"]["second"] for model, found in starts.items()}
    limits = [Ratio(f"second start, {size}: 5 s", [5 / each for each in found], 1) for size, found in seconds.items()]
    idle = read("host-time")["ms_per_step"]["idle, mean"]
    yield "A limit, over the time measured", [*limits, Ratio("host time: 0.3 ms", [0.3 / each for each in idle], 1)]


def draw(results: Path, picture: Path) -> None:
    found = list(panels(results))
    heights = [len(ratios) + 0.6 for _, ratios in found]
    figure = Figure(figsize=(8, 0.24 * sum(heights) + 0.35 * len(found) + 0.6), layout="constrained")
    all_axes = figure.subplots(len(found), sharex=True, height_ratios=heights)
    for axes, (title, ratios) in zip(all_axes, found, strict=True):
        for row, (_, rounds, target) in enumerate(ratios):
            middle = median(rounds)
            colour = PLAIN if target is None else MET if middle >= target else MISSED
            axes.plot([min(rounds), max(rounds)], [row, row], color=colour)
            axes.plot(middle, row, "o" if colour != MISSED else "X", color=colour, markersize=6)
            place = (max(*rounds, target or 0), row)
            axes.annotate(f"{middle:.3g}", place, (8, 0), textcoords="offset points", va="center", color=colour)
            if target:
                axes.plot(target, row, "|", color="black", markersize=12)
        axes.axvline(1, color="#cccccc", zorder=0)
        axes.set_yticks(range(len(ratios)), [each.name for each in ratios])
        axes.set(xscale="log", ylim=(len(ratios) - 0.3, -0.7), xmargin=0.1)
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.spines[["top", "right"]].set_visible(False)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_xlabel("Median and range of the rounds. | is the target, and a cross misses it.")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "jaxserve"}):
        figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    draw(RESULTS, PICTURE)
