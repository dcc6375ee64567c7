"""A reward model: a decoder whose last hidden state is multiplied by one row, as in transformers' classifiers."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxserve.engine.source import find
from jaxserve.models import families
from jaxserve.models.storage import FLOAT_TYPES
from jaxserve.protocol import ConfigError
from jaxserve.tune import ops
from jaxserve.tune.batches import NO_TARGET, Batch, Branch, Example, pack, per_example, to_batches
from jaxserve.tune.blueprint import Weights
from jaxserve.tune.lora import Lora
from jaxserve.tune.network import Network
from jaxserve.tune.start import Start

HEAD = "score.weight"
CAUSAL, CLASSIFIER = "ForCausalLM", "ForSequenceClassification"


def scored(tokens: Sequence[int], weight: float = 1.0) -> Branch:
    """The score is read at the last token, which is marked by having a target."""
    return Branch([*tokens, 0], len(tokens), weight)


def scores(network: Network, weights: Weights, batch: Batch, lora: Lora | None = None) -> Array:  # [rows, length]
    hidden = network.states(weights, batch, lora).hidden.astype(jnp.float32)
    return jnp.where(batch.targets == NO_TARGET, 0, ops.einsum("rlh,h->rl", hidden, weights[HEAD][0]))


def as_classifier(settings: Mapping[str, Any], endings: Container[int]) -> dict[str, Any]:
    """transformers scores the last token that is not padding, so a token that ends examples must not count as that."""
    names = [name.replace(CAUSAL, CLASSIFIER) for name in settings.get("architectures") or ()]
    changes = {"architectures": names, "id2label": {"0": "reward"}, "label2id": {"reward": 0}}
    return {**settings, **changes} | ({"pad_token_id": None} if settings.get("pad_token_id") in endings else {})


def _as_causal(settings: dict[str, Any]) -> dict[str, Any]:
    """Tied, since it has no head to load."""
    names = [str(each).replace(CLASSIFIER, CAUSAL) for each in settings.get("architectures") or ()]
    return settings | {"architectures": names, "tie_word_embeddings": True}


class RewardModel:
    """It has a tokenizer and a template of its own, and lies on the policy's mesh."""

    def __init__(self, name: str, policy: Start, batch_size: int) -> None:
        files = find(name, None, _as_causal)
        # Its tokenizer may need more tokens than the policy's for the same text.
        length = min(policy.length + policy.length // 4 + 16, families.configure(files.settings).max_positions)
        settings = replace(policy.settings, max_length=length, chat_template=None, from_scratch=False)
        self.start, self.batch_size = Start(name, files, settings, policy.layout), batch_size
        if HEAD not in self.start.checkpoint.entries:
            raise ConfigError(f"{name} has no {HEAD}, so it is not a reward model; train one with method reward")
        self.start.checkpoint.check(HEAD, (1, self.start.config.hidden_size), FLOAT_TYPES)
        self.weights: Weights = {}
        self._scores = jax.jit(lambda weights, batch: per_example(batch, scores(self.start.network, weights, batch)))

    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any], rows: Sequence[Any]) -> list[float]:
        """Both are texts, or lists of messages. Of what does not fit a row, the end is kept."""
        start, examples = self.start, []
        if not self.weights:
            head = start.checkpoint.read(HEAD, ()).astype(np.float32)
            self.weights = start.load(start.frozen_dtype) | {HEAD: jax.device_put(head, start.layout.sharding())}
        for prompt, completion, row in zip(prompts, completions, rows, strict=True):
            if isinstance(prompt, str):
                tokens = start.turns.text("the sample", prompt + completion)
            else:
                tokens = start.turns.chat(row, [*prompt, *completion], open_reply=False)
            examples.append(Example.of_branches([scored(tokens[-start.length :])]))
        packed = pack(examples, start.length)
        batches = jax.device_put(to_batches(packed, self.batch_size, start.length), start.layout.sharding("batch"))
        values = np.concatenate([self._scores(self.weights, batch) for batch in batches])
        found = {id(each): float(values[r, e]) for r, row in enumerate(packed) for e, each in enumerate(row)}
        return [found[id(each)] for each in examples]
