"""A generated task whose answers can be checked: a shop's orders, written as sentences."""

import json
import random
from typing import Any, NamedTuple

ITEMS = "lamps chairs kettles ladders blankets mirrors baskets candles pillows brushes clocks rugs".split()  # noqa: SIM905
COLOURS = ["red", "blue", "green", "white", "black", "yellow", "grey"]
CITIES = ["Lisbon", "Oslo", "Dublin", "Vienna", "Madrid", "Prague", "Athens", "Lyon", "Turin"]
FORMS = [
    "Please send {count} {colour} {item} to {city}.",
    "Our {city} shop needs {item}: {count} of them, in {colour}.",
    "We would like {item} in {colour} for {city}. Make it {count}.",
    "{city} has run out of {colour} {item} and asks for {count} more.",
]


class Order(NamedTuple):
    text: str
    fields: dict[str, Any]


def orders(count: int) -> list[Order]:
    """Distinct ones, so that none that is held out is also trained on."""
    draw, found = random.Random(0), dict[str, Order]()
    while len(found) < count:
        chosen = {"item": ITEMS, "colour": COLOURS, "count": range(2, 60), "city": CITIES}
        fields = {name: draw.choice(values) for name, values in chosen.items()}
        found[json.dumps(fields)] = Order(draw.choice(FORMS).format(**fields), fields)
    return list(found.values())


def asked(order: Order, question: str = "Record this order.") -> list[dict[str, str]]:
    return [{"role": "user", "content": f"{order.text} {question}"}]


def chats(count: int) -> list[dict[str, Any]]:
    return [{"messages": [*asked(o), {"role": "assistant", "content": json.dumps(o.fields)}]} for o in orders(count)]
