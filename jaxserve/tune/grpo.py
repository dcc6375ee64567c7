"""GRPO: sample a group of replies to each prompt, and move towards those that score above their group's mean."""

import copy
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxserve.protocol import ConfigError, InvalidRequest, SamplingParams, limits
from jaxserve.protocol.outputs import CompletionOutput
from jaxserve.tune.batches import NO_TARGET, Batch, Branch, Example, pack
from jaxserve.tune.blueprint import Weights
from jaxserve.tune.data import TooLong
from jaxserve.tune.method import Draw, Policy, Sums
from jaxserve.tune.reward_model import RewardModel
from jaxserve.tune.rewards import GIVEN, RewardFunction
from jaxserve.tune.sampler import Sampler
from jaxserve.tune.start import Start
from jaxserve.tune.turns import ASSISTANT, messages_of, missing

SPREAD_FLOOR = 1e-4  # joins a group's standard deviation


class Prompt(NamedTuple):
    tokens: list[int]
    given: Any  # text, or messages
    row: dict[str, Any]  # the line's other keys


class GroupRelative(Policy):
    """Each step samples with the current weights and updates them once, so there is no ratio to clip."""

    headline = "reward"

    def __init__(self, start: Start) -> None:
        super().__init__(start)
        settings = self.settings
        if settings.reward is None and settings.reward_model is None:
            raise ConfigError("method grpo needs a reward or a reward_model, or both to add them up")
        if settings.accumulation > 1:
            raise ConfigError("grpo accumulates over all of a step's samples; set prompts_per_step, not accumulation")
        if settings.max_tokens >= start.length:
            raise ConfigError(f"max_tokens={settings.max_tokens} leaves no room for a prompt in {start.length} tokens")
        if settings.group_size * settings.max_tokens * 3 > limits.MAX_REPLY_ENTRIES:
            raise ConfigError(f"group_size times max_tokens must be at most {limits.MAX_REPLY_ENTRIES // 3:,}")
        self.beta, self.needs_reference = settings.beta or 0.0, bool(settings.beta)
        self.function = None if settings.reward is None else RewardFunction(settings.reward)
        name = settings.reward_model
        self.reward_model = None if name is None else RewardModel(name, start, self.batch_size)
        self.sampler = Sampler(start)
        self.columns: dict[str, None] = {}

    def examples(self, row: dict[str, Any]) -> list[Prompt]:
        if (key := next((key for key in ("prompt", "messages") if key in row), None)) is None:
            raise missing(row, "prompt or messages")
        given, turns = row[key], self.start.turns
        if isinstance(given, str):
            tokens = turns.text(key, given)
        elif (given := messages_of(key, given))[-1]["role"] == ASSISTANT:
            raise InvalidRequest(f"{key} ends with the assistant's message; put an answer to check under another key")
        else:
            tokens = turns.chat(row, given, open_reply=True)
        if not tokens:
            raise InvalidRequest(f"{key} is empty")
        if (total := len(tokens) + self.settings.max_tokens) > self.start.length:
            raise TooLong(total, self.start.length, "with max_tokens, the prompt")
        others = {str(name): value for name, value in row.items() if name != key}
        if taken := [name for name in GIVEN if name in others]:
            raise InvalidRequest(f"the reward is given its own {taken[0]}; rename that key")
        self.columns |= dict.fromkeys(others)
        return [Prompt(tokens, given, others)]

    def arrange(self, examples: list[Prompt]) -> list[Prompt]:
        return examples

    @property
    def items_per_step(self) -> int:
        return self.settings.prompts_per_step

    def draw(self, step: int, trained: Weights, frozen: Weights) -> Draw:
        prompts = self.items(step)
        groups, rewards = self._sample(prompts, self.settings.group_size, step, trained, frozen)
        spreads = rewards.std(axis=1, ddof=1, keepdims=True)
        advantages = (rewards - rewards.mean(axis=1, keepdims=True)) / (spreads + SPREAD_FLOOR)
        examples = []
        for prompt, group, own, spread in zip(prompts, groups, advantages, np.ptp(rewards, axis=1), strict=True):
            if spread or self.beta:  # equal rewards teach nothing
                examples += self._in_rows(prompt, group, own)
        rows = pack(examples, self.start.length, packing=self.settings.packing)
        return Draw(self.batches(rows), _summary(groups, rewards) | {"reward_spread": float(spreads.mean())})

    def draw_held_out(self, trained: Weights, frozen: Weights) -> Draw:
        """One sample of each prompt, with the same noise every time."""
        return Draw([], _summary(*self._sample(self.held, 1, "held out", trained, frozen)))

    def loss(self, trained: Weights, frozen: Weights, batch: Batch) -> Sums:
        """Its value is minus the mean advantage of a token, and its gradient the policy gradient."""
        temperature, real = self.settings.temperature, batch.targets != NO_TARGET
        logprobs = self.logprobs(trained, frozen, batch, temperature)
        each = {"loss": -batch.weights * jnp.exp(logprobs - lax.stop_gradient(logprobs)), "count": 1}
        if self.beta:
            lost = self.network.logprobs(frozen, batch, temperature=temperature) - logprobs
            each["kl"] = jnp.expm1(lost) - lost
            each["loss"] += self.beta * each["kl"]
        sums = {name: jnp.where(real, values, 0).sum() for name, values in each.items()}
        return sums | {"max_sampler_gap": jnp.abs(logprobs - batch.sampled).max()}

    def close(self) -> None:
        self.sampler.close()

    def _sample(
        self, prompts: Sequence[Prompt], count: int, occasion: int | str, trained: Weights, frozen: Weights
    ) -> tuple[list[list[CompletionOutput]], np.ndarray]:
        """The samples, and their rewards: `[prompts, count]`."""
        settings = self.settings
        shared: dict[str, Any] = {"max_tokens": settings.max_tokens, "logprobs": 0, "logprobs_mode": "processed"}
        sampling = [
            SamplingParams(n=count, temperature=settings.temperature, seed=_seed(settings.seed, occasion, i), **shared)
            for i in range(len(prompts))
        ]
        weights = self.lora.adapter(trained) if self.lora else self.tensors(trained, frozen)
        groups = self.sampler.sample(weights, [prompt.tokens for prompt in prompts], sampling)
        each = [(prompt, sample) for prompt, group in zip(prompts, groups, strict=True) for sample in group]
        given, rows = [prompt.given for prompt, _ in each], [prompt.row for prompt, _ in each]
        replies = [s.text if isinstance(p.given, str) else [{"role": ASSISTANT, "content": s.text}] for p, s in each]
        rewards = np.zeros(len(each))
        if self.reward_model:
            rewards += self.reward_model(given, replies, rows)
        if self.function:
            keywords: dict[str, Any] = dict(
                zip(GIVEN, (given, replies, [sample.token_ids for _, sample in each]), strict=True)
            )
            keywords |= {name: [row.get(name) for row in rows] for name in self.columns}
            rewards += self.function(copy.deepcopy(keywords))
        return groups, rewards.reshape(len(prompts), count)

    def _in_rows(self, prompt: Prompt, group: Sequence[CompletionOutput], advantages: np.ndarray) -> list[Example]:
        """As many samples as fit a row share one copy of the prompt."""
        parts: list[list[Branch]] = []
        room = 0
        for sample, advantage in zip(group, advantages, strict=True):
            if len(sample.token_ids) > room or not self.settings.packing:
                parts.append([])
                room = self.start.length - (len(prompt.tokens) - 1)
            sampled = [
                entry[token].logprob for entry, token in zip(sample.logprobs or (), sample.token_ids, strict=True)
            ]
            parts[-1].append(Branch(prompt.tokens + sample.token_ids, len(prompt.tokens), float(advantage), sampled))
            room -= len(sample.token_ids)
        return [Example.of_branches(part) for part in parts]


def _seed(*parts: Any) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:6])


def _summary(groups: Sequence[Sequence[CompletionOutput]], rewards: np.ndarray) -> dict[str, float]:
    lengths = [len(sample.token_ids) for group in groups for sample in group]
    return {"reward": float(rewards.mean()), "sample_tokens": float(np.mean(lengths))}
