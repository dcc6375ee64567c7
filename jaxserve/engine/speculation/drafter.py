"""What the engine asks of a drafter. Every call is made in the engine's thread."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

from jaxserve.runner.launched import Launched
from jaxserve.runner.runner import Runner
from jaxserve.scheduler import Sequence


class Outlook(NamedTuple):
    odds: list[float]  # for each next token in turn: that it is guessed right, if those before it are
    unread: int = 0  # tokens that the drafter must first read


class Drafter(ABC):
    cost = 0.0  # of drafting one token, in steps of the model. It is a first guess, until that has been timed.
    taps: tuple[int, ...] = ()  # the layers whose hidden states the model must keep, for `Runner.read_taps`

    def attach(self, runner: Runner) -> None:  # noqa: B027
        """Before the first step, and whenever the model's runner, weights or KV cache have been replaced."""

    @abstractmethod
    def outlook(self, sequence: Sequence, most: int) -> Outlook:
        """It must be quick and use no device. The sequence may have steps in flight."""

    @abstractmethod
    def propose(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        """Up to so many tokens to follow each sequence, just after its `outlook`. No step is in flight."""

    def launched(self, step: Launched) -> None:  # noqa: B027
        """After each of the model's steps, prefill too. Programs queued now can read its `Executor.hidden`."""

    def verified(self, sequence: Sequence, drafted: int, accepted: int) -> None:  # noqa: B027
        """The first `drafted` tokens of its proposal were checked."""

    def close(self) -> None:  # noqa: B027
        """Frees its devices' memory."""


class NoDrafter(Drafter):
    def outlook(self, sequence: Sequence, most: int) -> Outlook:
        return Outlook([])

    def propose(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        return {}
