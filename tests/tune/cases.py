"""The inputs that `record.py` gives transformers and the tests give us, and the form in which gradients are kept."""

import re
import zlib
from pathlib import Path

import numpy as np

from jaxserve.models.peft import Adapter, LowRank
from tests import tiny

RECORDED = Path(__file__).with_name("gradients.json")
USUAL = "qwen3"
FAMILIES = [name for name, config in tiny.FAMILIES.items() if "quantization_config" not in config]
ADAPTED = [USUAL, "gemma2", "granite-moe"]
RANK, SCALE, BETA, TEMPERATURE, ADVANTAGES = 4, 1.5, 0.3, 0.8, (0.7, -1.2)

_random = np.random.RandomState(0)


def _tokens(count):
    return _random.randint(3, tiny.VOCAB_SIZE, count).tolist()


SEQUENCES = [(_tokens(count), start) for count, start in ((61, 1), (45, 30), (18, 5), (7, 6), (33, 9))]
PAIRS = [tuple(map(_tokens, counts)) for counts in ((20, 9, 14), (1, 3, 2), (12, 1, 6), (30, 11, 11))]


def _draw(name, *shape):
    return np.random.RandomState(zlib.crc32(name.encode())).normal(size=shape).astype(np.float32)


def score_head(hidden):
    return _draw("score", 1, hidden) / 8


def adapter(family):
    """Of every projection but one, so that a joined matrix has a gap."""
    projections = {
        name.removesuffix(".weight"): value.shape
        for name, value in tiny.weights(family).items()
        if re.search(r"\.(q|v|o|gate|up|down)_proj\.weight", name)
    }
    return Adapter(
        {
            name: LowRank(_draw(f"{name} a", RANK, inputs) / 10, _draw(f"{name} b", outputs, RANK) / 20, SCALE)
            for name, (outputs, inputs) in projections.items()
        }
    )


def sketch(gradients):
    """Of each tensor: its norm, and three sums with random normal weights. An error of norm e moves each by about e."""
    return {
        name: [float(f"{x:.7g}") for x in (np.linalg.norm(value), *_draw(name, 3, value.size) @ value.ravel())]
        for name, value in ((name, np.asarray(gradients[name], np.float64)) for name in sorted(gradients))
    }
