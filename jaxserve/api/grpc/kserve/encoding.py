"""Embeddings, classes and scores as tensors."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxserve.api.grpc import rpcs
from jaxserve.api.grpc.kserve import kserve_pb2 as pb
from jaxserve.api.grpc.kserve import parameters, tensors
from jaxserve.api.grpc.kserve.tensors import Tensor
from jaxserve.protocol import Backend, Encoded, EncodeRequest, InvalidRequest, ModelInfo, Task, TextPair, checks

SETTINGS = ("truncate_prompt_tokens", "dimensions", "normalize", "use_activation")
TOKENS = Tensor("num_input_tokens", "UINT32", (-1,))

_NAMES: dict[Task, str] = {"embed": "embedding", "classify": "probabilities", "score": "score"}


def inputs(info: ModelInfo) -> list[Tensor]:
    pair = [Tensor("text_pair", "BYTES", (-1,), optional=info.tasks != ("score",))]
    return [Tensor("text_input", "BYTES", (-1,)), *(pair if info.tasks != ("embed",) else [])]


def outputs(info: ModelInfo) -> list[Tensor]:
    """The first axis is the inputs. `dimensions` makes an embedding narrower."""
    widths = {"embed": info.embedding_size, "classify": len(info.labels), "score": 1}
    return [*(Tensor(_NAMES[task], "FP32", (-1, widths[task])) for task in info.tasks), TOKENS]


@dataclass(frozen=True)
class Encoding:
    request: EncodeRequest
    named: Mapping[str, Mapping[str, Any]]
    labels: Sequence[str]

    async def responses(self, backend: Backend) -> AsyncGenerator[tuple[pb.ModelInferResponse, bool], None]:
        encoded = await backend.encode(self.request)
        yield await rpcs.convert(encoded.values.nbytes, lambda: self._response(encoded)), True

    def _response(self, encoded: Encoded) -> pb.ModelInferResponse:
        response, name = pb.ModelInferResponse(model_name=encoded.model), _NAMES[self.request.task]
        response.parameters["fingerprint"].string_param = encoded.fingerprint
        if top := self.named.get(name, {}).get("classification"):
            tensors.add_output(response, name, "BYTES", [self._classes(row, top) for row in encoded.values])
        elif not self.named or name in self.named:
            tensors.add_output(response, name, "FP32", encoded.values)
        if not self.named or TOKENS.name in self.named:
            tensors.add_output(response, TOKENS.name, TOKENS.datatype, encoded.prompt_tokens)
        return response

    def _classes(self, row: np.ndarray, top: int) -> list[str]:
        """Triton's classification extension."""
        return [f"{row[index]:f}:{index}:{self.labels[index]}" for index in np.argsort(-row, kind="stable")[:top]]


async def prepare(message: pb.ModelInferRequest, size: int, backend: Backend, info: ModelInfo) -> Encoding:
    return await rpcs.convert(size, lambda: _read(message, info))


def _read(message: pb.ModelInferRequest, info: ModelInfo) -> Encoding:
    given = tensors.read_inputs(message, inputs(info))
    named = tensors.requested_outputs(message, outputs(info), "classification")
    for name, options in named.items():
        if checks.integer("classification", options.get("classification", 0), 0, 2**31) and name != "probabilities":
            raise InvalidRequest(f"classification applies to probabilities, not to {name}; leave it out")
    texts = _pairs(given["text_input"], given["text_pair"]) if "text_pair" in given else given["text_input"]
    if len(asked := [task for task in info.tasks if _NAMES[task] in named]) > 1:
        raise InvalidRequest(f"a request gives one of {', '.join(_NAMES[task] for task in asked)}; name only one")
    suited = [task for task in info.tasks if task != ("embed" if "text_pair" in given else "score")]
    task = (asked or suited)[0]
    keywords, rest = parameters.split(message)
    return Encoding(EncodeRequest(task, texts, **parameters.settings(rest, SETTINGS), **keywords), named, info.labels)


def _pairs(queries: list[str], documents: list[str]) -> list[TextPair]:
    if len(queries) not in (1, len(documents)):
        raise InvalidRequest(
            f"text_input has {len(queries)} elements for the {len(documents)} of text_pair; give one, or one each"
        )
    return list(map(TextPair, queries * (len(documents) // len(queries)), documents))
