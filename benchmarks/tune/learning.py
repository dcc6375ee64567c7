"""Each method on the orders, with an adapter: a held-out measurement before and after, and the time that it took."""

import json
import time
from pathlib import Path
from typing import Any

from benchmarks.tune.orders import CITIES, asked, chats, orders
from jaxserve import LLM, SamplingParams, train

HELD_OUT = 32
SHARED = {"lora_rank": 16, "max_length": 256, "remat": False, "eval_every": 10**6}


def _trained(model: str, rows: list[Any], folder: Path, **settings: Any) -> dict[str, Any]:
    folder.parent.mkdir(parents=True, exist_ok=True)
    (held := folder.with_suffix(".jsonl")).write_text("".join(json.dumps(row) + "\n" for row in rows[:HELD_OUT]))
    began = time.perf_counter()
    result = train(model, rows[HELD_OUT:], folder, held_out=held, **SHARED | settings)
    figures = {"seconds": round(time.perf_counter() - began), "before": result.before, "after": result.after}
    gaps = [row["max_sampler_gap"] for row in result.history if "max_sampler_gap" in row]
    return figures | ({"max_sampler_gap": max(gaps)} if gaps else {})


def sft(model: str, folder: Path) -> object:
    rows = chats(300)
    figures = _trained(model, rows, folder, steps=30, learning_rate=1e-3)
    prompts, answers = zip(
        *((row["messages"][:1], row["messages"][1]["content"]) for row in rows[:HELD_OUT]), strict=True
    )
    with LLM(model, lora_modules={"tuned": folder / "model"}, max_model_len=256) as llm:
        for when, name in (("before", None), ("after", "tuned")):
            outputs = llm.chat(list(prompts), SamplingParams(temperature=0, max_tokens=40), lora_request=name)
            figures[when]["exact"] = (
                sum(o.outputs[0].text == a for o, a in zip(outputs, answers, strict=True)) / HELD_OUT
            )
    return figures


def dpo(model: str, folder: Path) -> object:
    """The rejected reply names another city."""
    rows = []
    for number, order in enumerate(orders(300)):
        other = [city for city in CITIES if city != order.fields["city"]][number % (len(CITIES) - 1)]
        replies = {"chosen": f"It goes to {order.fields['city']}.", "rejected": f"It goes to {other}."}
        rows.append({"prompt": asked(order, "Where does it go?"), **replies})
    return _trained(model, rows, folder, method="dpo", steps=30, learning_rate=3e-4)


def names_the_city(completions: list[Any], city: list[str], **others: Any) -> list[bool]:
    return [own in reply[0]["content"] for reply, own in zip(completions, city, strict=True)]


def grpo(model: str, folder: Path) -> object:
    """A reply is right if it names the order's city within six tokens."""
    rows = [{"prompt": asked(order, "Where does it go?"), "city": order.fields["city"]} for order in orders(300)]
    sampling = {"prompts_per_step": 4, "group_size": 8, "max_tokens": 6, "dtype": "float32"}
    return _trained(model, rows, folder, method="grpo", reward=names_the_city, steps=20, learning_rate=5e-4, **sampling)
