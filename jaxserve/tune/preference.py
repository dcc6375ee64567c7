"""Learning from pairs of a chosen and a rejected reply: DPO, and a reward model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxserve.protocol import ConfigError, InvalidRequest
from jaxserve.tune import export, reward_model
from jaxserve.tune.batches import Batch, Branch, Example, per_example, shared_length
from jaxserve.tune.blueprint import Weights
from jaxserve.tune.method import Policy, Sums
from jaxserve.tune.start import Start
from jaxserve.tune.turns import Reply, Turns, missing, reply_chat

SIGNS = {"chosen": 1.0, "rejected": -1.0}
USUAL_BETA = 0.1


class Pairs(Policy):
    headline = "margin"

    def pair(self, branches: list[Branch]) -> list[Example]:
        return [self.fitting(Example.of_branches(branches), "with both replies, the example")]


class DirectPreference(Pairs):
    needs_reference = True

    def __init__(self, start: Start) -> None:
        super().__init__(start)
        self.beta = USUAL_BETA if self.settings.beta is None else self.settings.beta
        if not self.beta:
            raise ConfigError("with beta=0, dpo's loss is a constant; give a positive one, such as 0.1")

    def examples(self, row: dict[str, Any]) -> list[Example]:
        replies = zip(_replies(self.start.turns, row, end=True), SIGNS.values(), strict=True)
        return self.pair([Branch(reply.tokens[: reply.stop], reply.start, sign) for reply, sign in replies])

    def loss(self, trained: Weights, frozen: Weights, batch: Batch) -> Sums:
        gains = self.logprobs(trained, frozen, batch) - self.network.logprobs(frozen, batch)
        return _bradley_terry(batch, self.beta * gains)


class RewardModelling(Pairs):
    """The export is a whole model, with any adapter added in."""

    def __init__(self, start: Start) -> None:
        super().__init__(start)
        self.endings: set[int] = set()

    def examples(self, row: dict[str, Any]) -> list[Example]:
        replies = _replies(self.start.turns, row, end=False)
        self.endings.update(reply.tokens[-1] for reply in replies)
        pairs = zip(replies, SIGNS.values(), strict=True)
        return self.pair([reward_model.scored(reply.tokens, sign) for reply, sign in pairs])

    def parameters(self) -> tuple[Weights, Weights]:
        """The new head starts at zero, so that no pair is preferred by chance."""
        trained, frozen = super().parameters()
        for weights in (trained, frozen):
            weights.pop("head.weight", None)
        head = jax.device_put(np.zeros((1, self.start.config.hidden_size), np.float32), self.start.layout.sharding())
        return trained | {reward_model.HEAD: head}, frozen

    def loss(self, trained: Weights, frozen: Weights, batch: Batch) -> Sums:
        return _bradley_terry(batch, reward_model.scores(self.network, frozen | trained, batch, self.lora))

    def export(self, trained: Weights, frozen: Weights, folder: Path) -> None:
        tensors = self.tensors(trained, frozen) | {reward_model.HEAD: np.asarray(trained[reward_model.HEAD])}
        settings = export.plain_settings(self.start)
        export.write_model(self.start, reward_model.as_classifier(settings, self.endings), tensors, folder)


def _replies(turns: Turns, row: Mapping[str, Any], *, end: bool) -> list[Reply]:
    """Plain texts get an EOS with `end`. Without a prompt, what they share is taken for it."""
    if not SIGNS.keys() <= row.keys():
        raise missing(row, "chosen and rejected, and a prompt unless they include it")
    prompt, texts = row.get("prompt"), [row[name] for name in SIGNS]
    if prompt is None and all(isinstance(text, str) for text in texts):
        both = [turns.text(name, row[name], end=end) for name in SIGNS]
        if min(map(len, both)) < 2:
            raise InvalidRequest("without a prompt, chosen and rejected need two tokens or more")
        return [Reply(tokens, min(max(shared_length(*both), 1), len(tokens) - 1), len(tokens)) for tokens in both]
    if all(isinstance(text, str) for text in (prompt, *texts)):
        return [turns.completion(name, prompt, row[name], end=end) for name in SIGNS]
    chats = [reply_chat(name, prompt, row[name])[0] for name in SIGNS]
    if chats[0][:-1] != chats[1][:-1]:
        raise InvalidRequest("chosen and rejected must differ in their last message alone")
    return [turns.last_turn(row, chat) for chat in chats]


def _bradley_terry(batch: Batch, rewards: Array) -> Sums:
    """`rewards` are per token, and add up to a reply's."""
    margins, real = per_example(batch, rewards * batch.weights), per_example(batch, batch.branches) > 0
    each = {"loss": jax.nn.softplus(-margins), "margin": margins, "accuracy": (jnp.sign(margins) + 1) / 2}
    return {name: jnp.where(real, values, 0).sum() for name, values in each.items()} | {"count": real.sum()}
