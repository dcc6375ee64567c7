"""The settings of an evaluation. Each is a flag of `jaxserve eval` and a keyword of `evaluate`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jaxserve.batch.settings import InputSettings
from jaxserve.evaluation.answers import NORMALIZERS
from jaxserve.protocol import limits
from jaxserve.protocol.settings import check_settings, setting

USUAL_WINDOW = 2048
USUAL_CONCURRENCY = 32
WINDOWS = (2, 2**19)  # the greatest keeps a window's log-probabilities within one reply


@dataclass(frozen=True, kw_only=True)
class EvalSettings:
    tolerance: Mapping[str, float] | Sequence[str] | None = setting(
        None,
        list,
        "How much worse than the baseline is no regression: `0.02`, `METRIC=0.02` or `TASK/METRIC=0.02`. "
        "Can be repeated. Default: 0.01.",
        also=lambda value: isinstance(value, Mapping | tuple | str | int | float),
    )
    normalize: str = setting(
        "basic", str, "How answers are matched, where a line does not say.", choices=tuple(NORMALIZERS)
    )
    max_tokens: int = setting(64, int, "Most tokens in an answer, where a line does not say.", high=2**19)
    window: int | None = setting(
        None,
        int,
        f"Most tokens of a text that are scored together. Default: the baseline's, or {USUAL_WINDOW} if they fit.",
        low=WINDOWS[0],
        high=WINDOWS[1],
    )
    encoding: str | None = setting(None, str, "Of a suite that has no byte-order mark. Default: UTF-8.")
    max_concurrency: int | None = setting(
        None, int, f"Most requests in flight. Default: the engine's sequences, up to {USUAL_CONCURRENCY}.", high=4096
    )
    priority: int = setting(
        0, int, "Of the requests. Lower runs first.", low=-limits.BACKGROUND, high=limits.BACKGROUND
    )
    timeout: float = setting(
        600.0, float, "Seconds that one request may take, with any wait for room.", low=0.001, high=1_000_000
    )

    def __post_init__(self) -> None:
        check_settings(self)
        InputSettings(encoding=self.encoding)  # refuses an unknown one
