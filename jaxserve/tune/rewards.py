"""A user's reward function, which is called as TRL calls one."""

import math
import numbers
import pkgutil
import runpy
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxserve.protocol import ConfigError

GIVEN = ("prompts", "completions", "completion_ids")  # and a list for each other key of the data


class RewardFunction:
    def __init__(self, given: str | Callable[..., Any]) -> None:
        self.function = _find(given) if isinstance(given, str) else given
        self.name = given if isinstance(given, str) else getattr(given, "__name__", type(given).__name__)

    def __call__(self, keywords: Mapping[str, Sequence[Any]]) -> list[float]:
        try:
            values = self.function(**keywords)
        except Exception as error:
            hint = f"; it is called with {', '.join(keywords)}, so give it **others" * isinstance(error, TypeError)
            raise ConfigError(f"the reward {self.name} raised {_described(error)}{hint}") from error
        values, wanted = values.tolist() if hasattr(values, "tolist") else values, len(keywords["completions"])
        if not isinstance(values, list | tuple) or len(values) != wanted:
            raise ConfigError(f"the reward {self.name} must return a list of {wanted} numbers, got {values!r:.80}")
        values = [value.item() if getattr(value, "shape", None) == () else value for value in values]
        for value, completion in zip(values, keywords["completions"], strict=True):
            if not isinstance(value, numbers.Real) or not math.isfinite(value):
                raise ConfigError(f"the reward {self.name} gave {value!r:.40} for {completion!r:.200}; give a number")
        return [float(value) for value in values]


def _find(text: str) -> Callable[..., Any]:
    home, _, name = text.rpartition(":")
    if not home or not name:
        raise ConfigError(f"reward must be FILE.py:NAME or MODULE:NAME, got {text!r:.200}")
    try:
        in_file = home.endswith(".py")
        found = runpy.run_path(str(Path(home).expanduser())).get(name) if in_file else pkgutil.resolve_name(text)
    except Exception as error:
        raise ConfigError(f"cannot load the reward {text}: {_described(error)}") from error
    if not callable(found):
        raise ConfigError(f"{home} has no function {name!r:.80} to be the reward")
    return found


def _described(error: Exception) -> str:
    """With the line that raised it, since the command shows no traceback."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__)[1:] if not frame.filename.startswith("<")]
    where = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{where}"
