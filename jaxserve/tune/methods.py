"""The table of methods. Each is a subclass of `method.Method`, imported only when it runs."""

from typing import NamedTuple


class Entry(NamedTuple):
    home: str  # `MODULE:CLASS`
    settings: tuple[str, ...] = ()  # that other methods refuse, unless they list them too


METHODS = {
    "sft": Entry("jaxserve.tune.supervised:Supervised"),
    "pretrain": Entry("jaxserve.tune.supervised:Pretraining"),
    "dpo": Entry("jaxserve.tune.preference:DirectPreference", ("beta",)),
    "reward": Entry("jaxserve.tune.preference:RewardModelling"),
    "grpo": Entry(
        "jaxserve.tune.grpo:GroupRelative",
        ("beta", "reward", "reward_model", "prompts_per_step", "group_size", "max_tokens", "temperature"),
    ),
    "eagle": Entry(
        "jaxserve.tune.eagle:Drafting", ("max_tokens", "temperature", "draft_vocab_size", "quantization", "states")
    ),
}
