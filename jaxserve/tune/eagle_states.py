"""Has the engine answer prompts, and keeps the hidden states that it computed on the way, for a head to learn from."""

import hashlib
import logging
import os
from collections import abc
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from jaxserve.engine.config import EngineConfig
from jaxserve.engine.source import ModelSource
from jaxserve.engine.startup import Parts, start
from jaxserve.models.checkpoint import Safetensors
from jaxserve.protocol import ConfigError, GenerationFailed, Request, SamplingParams
from jaxserve.scheduler import Sequence

logger = logging.getLogger("jaxserve")

FILE_TOKENS = 8192  # a run that is stopped loses about so many


class Prompt(NamedTuple):
    tokens: tuple[int, ...]
    answer_tokens: int  # at most. With 0 it is a finished text, which is only read.


class Text(NamedTuple):
    token_ids: np.ndarray  # int32 [tokens]
    states: np.ndarray  # bfloat16 [tokens, taps * hidden]


class States:
    """A folder of files that each hold some of the texts. A text is a function of its prompt and its number."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._places = folder, dict[int, tuple[Safetensors, slice]]()
        for path in sorted(folder.glob("*.safetensors")):
            self._index(path)

    def __contains__(self, number: int) -> bool:
        return number in self._places

    def token_ids(self, number: int) -> np.ndarray:
        file, rows = self._places[number]
        return file.read("token_ids", (rows,))

    def states(self, number: int) -> np.ndarray:
        file, rows = self._places[number]
        return file.read("states", (rows,))

    def add(self, texts: abc.Mapping[int, Text]) -> None:
        ends = np.cumsum([len(text.token_ids) for text in texts.values()])
        tensors = {name: np.concatenate([getattr(text, name) for text in texts.values()]) for name in Text._fields}
        path = self.folder / f"{hashlib.sha256(repr(list(texts)).encode()).hexdigest()[:16]}.safetensors"
        partial = path.with_suffix(f".{os.getpid()}.partial")  # runs may share the folder
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            save_file(tensors | {"numbers": np.array(list(texts)), "ends": ends}, partial)
            partial.replace(path)
        except (OSError, SafetensorError) as error:
            raise ConfigError(f"cannot write {path}: {error}; set states to a folder on a disk with room") from None
        self._index(path)

    def _index(self, path: Path) -> None:
        file = Safetensors(self.folder, [path])
        numbers, ends = (file.read(name, ()).tolist() for name in ("numbers", "ends"))
        self._places |= {n: (file, slice(a, b)) for n, a, b in zip(numbers, [0, *ends], ends, strict=False)}


class Recording(NamedTuple):
    prompts: abc.Sequence[Prompt]
    taps: tuple[int, ...]
    temperature: float
    seed: int


def record(config: EngineConfig, source: ModelSource, recording: Recording, states: States) -> None:
    """Adds the texts that `states` lacks."""
    total = len(recording.prompts)
    if not (missing := [number for number in range(total) if number not in states]):
        return
    # A cached prefix lacks the pages behind a sliding window.
    config = replace(config, max_decode_steps=1, enable_prefix_caching=not all(source.config.windows))
    parts, texts = start(config, source, taps=recording.taps), dict[int, Text]()
    try:
        for done, (number, text) in enumerate(_run(parts, recording, missing), total - len(missing) + 1):
            texts[number] = text
            if done == total or sum(len(each.token_ids) for each in texts.values()) >= FILE_TOKENS:
                states.add(texts)
                texts.clear()
                logger.info("Recorded the model's hidden states for %d of %d examples", done, total)
    finally:
        parts.runner.close()


def _run(parts: Parts, recording: Recording, numbers: list[int]) -> Iterator[tuple[int, Text]]:
    """The engine's loop, cut down to one step at a time, after which the new hidden states are read."""
    shards, runner, shapes = parts.scheduler, parts.runner, parts.runner.shapes
    sampling = SamplingParams(temperature=recording.temperature)
    for number in numbers:
        tokens, answer_tokens = recording.prompts[number]
        request, seed = Request(prompt_token_ids=tokens, sampling=sampling), recording.seed << 32 | number
        shards.add([Sequence(request, 0, seed, max(answer_tokens, 1), b"", owner=number)])
    kept: dict[Sequence, list[np.ndarray]] = {}
    while step := shards.schedule(lambda _: 1):
        launched = runner.launch(step.plan)
        for _, part in step.parts:
            new = [(each, at) for each in part.sequences for at in range(len(kept.setdefault(each, [])), each.computed)]
            places = [each.pages[at // shapes.page_size] * shapes.page_size + at % shapes.page_size for each, at in new]
            for first in range(0, len(new), shapes.max_tokens):
                tile = slice(first, first + shapes.max_tokens)
                rows = np.asarray(runner.read_taps(places[tile], part.sequences[0].shard))[: len(new[tile])]
                for (each, _), row in zip(new[tile], rows.astype(ml_dtypes.bfloat16), strict=True):
                    kept[each].append(row)
        for each, result in shards.record(step, launched.result()):
            if not result.finite:
                raise GenerationFailed(f"the model's logits are not finite on example {each.owner + 1}")
            if each.output and (len(each.output) == each.budget or each.output[-1] in shapes.eos_token_ids):
                shards.finish(each)
                states = np.stack(kept.pop(each))
                yield each.owner, Text(np.array(each.tokens(0, len(states)), np.int32), states)
