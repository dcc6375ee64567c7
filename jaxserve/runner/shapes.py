"""The static sizes that programs are compiled for."""

import bisect
from dataclasses import dataclass

MIN_BUCKET = 16


@dataclass(frozen=True)
class Shapes:
    """Sequences, tokens and pages are counted per data shard."""

    max_sequences: int
    max_tokens: int
    max_model_len: int
    max_repeats: int
    page_size: int
    num_pages: int
    vocab_size: int
    eos_token_ids: tuple[int, ...]
    coarse: bool  # on a CPU padding is skipped at almost no cost, so start-up time decides: few buckets
    shards: int = 1  # of the batch
    stages: int = 1  # of the pipeline
    max_draft: int = 0  # tokens, for one sequence in one step
    cache_dtype: str = ""  # if it is not the model's
    adapters: int = 0  # places for LoRA adapters
    adapter_rank: int = 0
    taps: tuple[int, ...] = ()  # the layers whose hidden states are kept for a drafter
    images: bool = False  # whether embeddings can be supplied

    @property
    def max_pages(self) -> int:
        return -(-self.max_model_len // self.page_size)

    @property
    def spare_slot(self) -> int:
        """Padding reads and writes this slot, so that no index is ever out of range."""
        return self.max_sequences

    @property
    def token_buckets(self) -> list[int]:
        return _ladder(MIN_BUCKET, self.max_tokens, 8 if self.coarse else 2)

    def row_buckets(self, extras: bool) -> list[int]:
        """The sampler's extras are XLA's own ops, which do not skip padding."""
        return _ladder(2 if extras and self.coarse else MIN_BUCKET, self.max_sequences, 8 if self.coarse else 4)

    def sequences(self, tokens: int) -> int:
        return min(tokens, max(self.max_sequences, MIN_BUCKET))


def fit(buckets: list[int], size: int) -> int:
    """The smallest bucket that holds `size`."""
    return buckets[bisect.bisect_left(buckets, size)]


def _ladder(first: int, last: int, factor: int) -> list[int]:
    last = max(last, MIN_BUCKET)
    return [first, *_ladder(first * factor, last, factor)] if first < last else [last]
