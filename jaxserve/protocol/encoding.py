"""Work for an encoder: embeddings, class probabilities, or the scores of pairs."""

import math
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from jaxserve.protocol import checks, limits
from jaxserve.protocol.errors import InvalidRequest
from jaxserve.protocol.sampling import INT32_MAX

if TYPE_CHECKING:
    import numpy as np

Task = Literal["generate", "embed", "classify", "score"]

MAX_INPUTS = 4096  # in one request
MAX_INPUT_SIZE = limits.MAX_PROMPT_CHARS  # characters and token ids, in all the inputs of one request
_FORMS = {
    "embed": "a text or a list of token ids",
    "classify": "a text, a pair of texts or a list of token ids",
    "score": "a pair of texts",
}


class TextPair(NamedTuple):
    query: str
    document: str


Input = str | TextPair | Sequence[int]


@dataclass(frozen=True)
class EncodeRequest(checks.Checked):
    task: Task  # `score` takes pairs, `embed` texts or lists of token ids, and `classify` any of them
    inputs: Sequence[Input]
    truncate_prompt_tokens: int | None = None  # -1 is the model's limit; unset, a longer input is refused
    dimensions: int | None = None  # keep so many leading values of an embedding
    normalize: bool | None = None  # embeddings to unit length; unset follows the checkpoint
    use_activation: bool = True  # False gives a classifier's or a cross-encoder's logits
    request_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    priority: int = 0
    timeout: float | None = None
    return_token_ids: bool = False
    tenant: str = ""  # as in a `Request`
    weight: float = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.task, str) or self.task not in _FORMS:
            checks.refuse("task", "embed, classify or score", self.task)
        cut, timeout = self.truncate_prompt_tokens, self.timeout
        checked = {
            "inputs": _inputs(self.task, self.inputs),
            "truncate_prompt_tokens": None
            if cut is None
            else checks.integer("truncate_prompt_tokens", cut, -1, INT32_MAX),
            "dimensions": None
            if self.dimensions is None
            else checks.integer("dimensions", self.dimensions, 1, INT32_MAX),
            "normalize": None if self.normalize is None else checks.flag("normalize", self.normalize),
            "use_activation": checks.flag("use_activation", self.use_activation),
            "request_id": checks.text("request_id", self.request_id, limits.MAX_NAME_CHARS),
            "priority": checks.integer("priority", self.priority, -INT32_MAX, INT32_MAX),
            "timeout": None if timeout is None else checks.number("timeout", timeout, 0, math.inf),
            "tenant": checks.text("tenant", self.tenant, limits.MAX_NAME_CHARS),
            "weight": checks.number("weight", self.weight, *limits.WEIGHTS),
            "return_token_ids": checks.flag("return_token_ids", self.return_token_ids),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if self.truncate_prompt_tokens == 0:
            checks.refuse("truncate_prompt_tokens", "positive, or -1 for the model's limit", 0)
        for name in ("dimensions", "normalize"):
            if self.task != "embed" and checked[name] is not None:
                raise InvalidRequest(f"{name} applies only to embeddings; leave it out to {self.task}")
        if self.task == "embed" and not self.use_activation:  # vLLM's newer name for it
            if self.normalize:
                raise InvalidRequest("use_activation=false asks for embeddings as they are pooled; leave out normalize")
            object.__setattr__(self, "normalize", False)


@dataclass(frozen=True, eq=False)
class Encoded:
    values: "np.ndarray"  # float32 [inputs, width]: an embedding, a value per label, or one score
    prompt_tokens: tuple[int, ...]  # per input
    fingerprint: str
    prompt_token_ids: Sequence[Sequence[int]] = ()  # per input, if they were asked for
    model: str = ""  # that answered, if a fleet chose it


def check_input(task: str, index: int, given: Any) -> Input:
    name = f"input {index}"
    if isinstance(given, TextPair) and task != "embed":
        return TextPair(*(checks.text(f"a text of {name}", text, MAX_INPUT_SIZE) for text in given))
    if task == "score" or isinstance(given, TextPair | bytes | Mapping) or not isinstance(given, Iterable):
        checks.refuse(name, _FORMS[task], given)
    if isinstance(given, str):
        return checks.text(name, given, MAX_INPUT_SIZE)
    if not (ids := checks.token_ids(name, given, MAX_INPUT_SIZE)):
        raise InvalidRequest(f"{name} is empty; give at least one token")
    return ids


def size_of(checked: Input) -> int:
    """In characters or token ids."""
    return sum(map(len, checked)) if isinstance(checked, TextPair) else len(checked)


def _inputs(task: str, given: Any) -> tuple[Input, ...]:
    inputs, size = [], 0
    for index, each in enumerate(checks.items("inputs", given, MAX_INPUTS)):
        inputs.append(check_input(task, index, each))
        if (size := size + size_of(inputs[-1])) > MAX_INPUT_SIZE:
            raise InvalidRequest(
                f"the inputs hold over {MAX_INPUT_SIZE} characters and token ids; send fewer at a time"
            )
    if not inputs:
        raise InvalidRequest("there are no inputs; give at least one")
    return tuple(inputs)
