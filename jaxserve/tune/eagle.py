"""Trains an EAGLE-3 head for a model, from hidden states that the engine computes once."""

import contextlib
import hashlib
import json
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import ml_dtypes
import numpy as np
from flax import nnx

from jaxserve.engine.config import EngineConfig
from jaxserve.engine.source import CONFIG, open_source
from jaxserve.models import eagle_files, loading
from jaxserve.models.decoder import CausalLM
from jaxserve.protocol import ConfigError, InvalidRequest
from jaxserve.tune import export, placement
from jaxserve.tune.batches import NO_TARGET, Example
from jaxserve.tune.blueprint import Blueprint, Weights
from jaxserve.tune.data import Data, TooLong, read_dataset
from jaxserve.tune.eagle_network import Frozen, HeadNetwork, Lesson, direction
from jaxserve.tune.eagle_states import Prompt, Recording, States, record
from jaxserve.tune.method import Draw, Method, Sums
from jaxserve.tune.start import Start
from jaxserve.tune.turns import ASSISTANT, messages_of, missing
from sharding import Layout

RATE_TIMES_WIDTH = 1.0  # the usual peak rate is this over the hidden size
CANDIDATES = 2048  # a row is trained on the logits of its own tokens, the commonest, and others at random
SAMPLED_TEXTS = 64  # from which the sizes of the inputs are measured
STATES_VERSION = 1  # part of the name of their folder


class Recorded(NamedTuple):
    tokens: np.ndarray
    number: int
    first: int  # the first position whose logits are learnt

    def example(self) -> Example:
        return Example(self.tokens, np.where(np.arange(len(self.tokens)) < self.first, NO_TARGET, 0))


class Drafting(Method):
    headline = "agreement"

    def __init__(self, start: Start) -> None:
        super().__init__(start)
        if stray := [name for name in ("lora_rank", "from_scratch") if getattr(self.settings, name)]:
            raise ConfigError(f"method eagle trains a new head for a model that stays as it is; leave out {stray[0]}")
        if self.settings.learning_rate is None:
            self.settings = replace(self.settings, learning_rate=RATE_TIMES_WIDTH / start.config.hidden_size)
        size = min(self.settings.draft_vocab_size, start.config.vocab_size)
        self.described = eagle_files.describe(start.config, size)
        config = eagle_files.configure(self.described, start.config)
        self.head = HeadNetwork(config, start.config, self.network.run, start.length)
        self._closing = contextlib.ExitStack()

    def examples(self, row: dict[str, Any]) -> list[Prompt]:
        """A prompt, or a chat that the assistant has not ended, is answered by the model. Other text is only read."""
        turns, length = self.start.turns, self.start.length
        if "messages" in row or isinstance(row.get("prompt"), list):
            messages = messages_of(name := "messages" if "messages" in row else "prompt", row[name])
            is_open = messages[-1]["role"] != ASSISTANT
            tokens = turns.chat(row, messages, open_reply=is_open)
        elif "prompt" in row:
            tokens, is_open = turns.text("prompt", row["prompt"]), True
        elif "text" in row:
            tokens = turns.text("text", row["text"]) if row["text"] != "" else []
            return [Prompt(tuple(tokens[at : at + length]), 0) for at in range(0, len(tokens) - 1, length)]
        else:
            raise missing(row, "messages, prompt or text")
        if not tokens:
            raise InvalidRequest("the prompt has no tokens")
        if len(tokens) + is_open > length:
            raise TooLong(len(tokens) + is_open, length)
        return [Prompt(tuple(tokens), min(self.settings.max_tokens, length - len(tokens)) * is_open)]

    def read(self, data: Data) -> str:
        dataset = read_dataset(data, self.examples, self.settings)
        prompts, count = [*dataset.training, *dataset.held_out], len(dataset.training)
        self.states = self._recorded(prompts)
        texts = [
            Recorded(self.states.token_ids(number), number, (len(prompt.tokens) - 1) * bool(prompt.answer_tokens))
            for number, prompt in enumerate(prompts)
        ]
        self.training, self.held = self.arrange(texts[:count]), self.arrange(texts[count:])
        self.counts, self._sampled = (count, len(texts) - count), texts[: min(count, SAMPLED_TEXTS)]
        uses = np.bincount(np.concatenate([t.tokens for t in texts[:count]]), minlength=self.start.config.vocab_size)
        uses[list(self.start.eos_token_ids)] += count  # they are drawn, but never read
        # Among tokens that are as common, a tokenizer has the commoner first.
        self.vocabulary = np.argsort(-uses, kind="stable")[: self.head.config.draft_vocab_size].astype(np.int32)
        return dataset.digest

    def parameters(self) -> tuple[Weights, Frozen]:
        start, model = self.start, CausalLM(self.start.config, Layout(), 1)
        outer = Blueprint(nnx.Dict(embedding=model.embedding, head=model.head, norm=model.norm))
        loaded = outer.load(loading.reader(start.checkpoint), start.layout, start.frozen_dtype)
        embedding, norm = loaded["embedding.weight"][0], loaded["norm.weight"][0]
        table = loaded["head.weight"][0] if model.head else embedding
        # A text's first state is an attention sink, many times the size of the others.
        states = [self.states.states(text.number)[len(text.tokens) > 1 :] for text in self._sampled]
        inputs = np.concatenate(states)[:, : -start.config.hidden_size].astype(np.float32)
        scales = 1 / np.sqrt(inputs.var(axis=0) + 1e-3 * np.median(inputs**2) + 1e-12)
        sizes = jax.device_put((scales, direction(inputs.mean(axis=0) * scales)), start.layout.sharding())
        rows = (np.asarray(each[self.vocabulary[:CANDIDATES]], np.float32) for each in (embedding, table))
        initial = self.head.initial(self.settings.seed, *rows)
        homes = {n: placement.matrix_sharding(start.layout, w.shape, [None] * w.ndim) for n, w in initial.items()}
        return jax.device_put(initial, homes), Frozen(embedding, table, norm, *sizes)

    def draw(self, step: int, trained: Weights, frozen: Any) -> Draw:
        random, count = np.random.default_rng([self.settings.seed, step]), min(CANDIDATES, len(self.vocabulary))

        def candidates(tokens: np.ndarray) -> np.ndarray:
            order = random.random(len(self.vocabulary))
            order[np.isin(self.vocabulary, tokens)] -= 1
            order[: count // 2] = -2
            return self.vocabulary[np.argsort(order)[:count]]

        return Draw([self._lesson(rows, candidates) for rows in self._divided(self.items(step))])

    def draw_held_out(self, trained: Weights, frozen: Any) -> Draw:
        return Draw([self._lesson(rows, lambda _: self.vocabulary) for rows in self._divided(self.held)])

    def loss(self, trained: Weights, frozen: Frozen, batch: Any) -> Sums:
        return self.head.loss(trained, frozen, batch)

    def export(self, trained: Weights, frozen: Frozen, folder: Path) -> None:
        ids, model = np.sort(self.vocabulary), self.start.config
        table = np.asarray(frozen.table[ids], np.float32)[None] * model.logits_scale
        tensors = self.head.blueprint.tensors(self.head.served(trained, frozen) | {"head.weight": table})
        maps = {"d2t": ids - np.arange(len(ids), dtype=np.int64), "t2d": np.isin(np.arange(model.vocab_size), ids)}
        (folder / CONFIG).write_text(json.dumps(self.described, indent=2) + "\n")
        export.write_tensors(tensors | maps, folder / "model.safetensors")

    def close(self) -> None:
        self._closing.close()

    def _recorded(self, prompts: list[Prompt]) -> States:
        """In a folder that is named by all that decides them, so that no run can take up another's by mistake."""
        start, settings = self.start, self.settings
        recording = Recording(
            prompts, (*self.head.config.taps, start.config.layers - 1), settings.temperature, settings.seed
        )
        config = EngineConfig(
            start.name, dtype=settings.dtype, quantization=settings.quantization, mesh=start.layout.mesh
        )
        facts = [
            STATES_VERSION,
            start.identity(),
            start.files.settings,
            settings.dtype,
            settings.quantization,
            recording,
        ]
        parent = settings.states or self._closing.enter_context(tempfile.TemporaryDirectory(prefix="jaxserve-states-"))
        states = States(Path(parent).expanduser() / hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16])
        record(replace(config, max_model_len=start.length), open_source(config, start.files), recording, states)
        return states

    def _divided(self, rows: Sequence[Sequence[Recorded]]) -> list[Sequence[Sequence[Recorded]]]:
        return [rows[first : first + self.batch_size] for first in range(0, len(rows), self.batch_size)]

    def _lesson(self, rows: Sequence[Sequence[Recorded]], candidates: Callable[[np.ndarray], np.ndarray]) -> Any:
        [text] = self.batches([[each.example() for each in row] for row in rows])
        width = (len(self.head.config.taps) + 1) * self.start.config.hidden_size
        states = np.zeros((*text.tokens.shape, width), ml_dtypes.bfloat16)
        for place, row in zip(states, rows, strict=False):
            place[: sum(len(each.tokens) for each in row)] = np.concatenate([self.states.states(t.number) for t in row])
        return Lesson(text, states, np.stack([candidates(tokens) for tokens in text.tokens]))
