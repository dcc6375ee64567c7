"""Generation with the tensors of Triton's vLLM back end."""

import contextlib
import json
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jaxserve.api.grpc import rpcs, wire
from jaxserve.api.grpc.kserve import kserve_pb2 as pb
from jaxserve.api.grpc.kserve import parameters, tensors
from jaxserve.api.grpc.kserve.tensors import Tensor
from jaxserve.protocol import Backend, Event, InvalidRequest, ModelInfo, Request, SamplingParams

OUTPUTS = (  # the first axis is the n samples
    Tensor("text_output", "BYTES", (-1,)),
    Tensor("finish_reason", "BYTES", (-1,), optional=True),
    Tensor("cumulative_logprob", "FP32", (-1,), optional=True),
    Tensor("logprobs", "BYTES", (-1,), optional=True),
    Tensor("num_input_tokens", "UINT32", (1,), optional=True),
    Tensor("num_output_tokens", "UINT32", (-1,), optional=True),
)
INPUTS = (
    Tensor("text_input", "BYTES", (1,)),
    Tensor("stream", "BOOL", (1,), optional=True),
    Tensor("sampling_parameters", "BYTES", (1,), optional=True),
    Tensor("exclude_input_in_output", "BOOL", (1,), optional=True),
    *(Tensor(f"return_{output.name}", "BOOL", (1,), optional=True) for output in OUTPUTS if output.optional),
)
BYTES_PER_LOGPROB = 64


@dataclass(frozen=True)
class Generation:
    request: Request
    outputs: Sequence[Tensor]
    echo: str  # goes before each sample's text
    with_logprobs: bool  # the caller asked for them; the request also has them when only their sum is wanted

    async def responses(self, backend: Backend) -> AsyncGenerator[tuple[pb.ModelInferResponse, bool], None]:
        """Each response, and whether it is the last."""
        count = self.request.sampling.n
        finishes: list[str | None] = [None] * count
        sums = [0.0] * count
        unsent: list[Event] = []
        async with contextlib.aclosing(backend.generate(self.request)) as events:
            async for event in events:
                unsent.append(event)
                finishes[event.index] = event.finish_reason
                for token, entries in zip(event.token_ids, event.logprobs or (), strict=False):
                    sums[event.index] += entries[token].logprob
                if (last := all(finishes)) or self.request.stream:
                    entries_count = sum(len(entries) for each in unsent for entries in each.logprobs or ())
                    size = BYTES_PER_LOGPROB * entries_count + len(self.echo) * count
                    yield await rpcs.convert(size, lambda: self._response(unsent, finishes, sums)), last
                    unsent.clear()

    def _response(self, events: list[Event], finishes: list[str | None], sums: list[float]) -> pb.ModelInferResponse:
        samples: list[list[Event]] = [[] for _ in finishes]
        for event in events:
            samples[event.index].append(event)
        response = pb.ModelInferResponse()
        response.parameters["seed"].int64_param = events[0].seed
        response.parameters["fingerprint"].string_param = events[-1].fingerprint
        if origin := events[-1].origin:
            response.model_name = origin.model
            response.parameters["inexact_failover"].bool_param = origin.inexact_failover
        values: Any
        for output in self.outputs:
            match output.name:
                case "text_output":
                    values = [self.echo + "".join(event.text for event in sample) for sample in samples]
                case "finish_reason":
                    values = [str(finish) for finish in finishes]  # "None" until then, as Triton has it
                case "cumulative_logprob":
                    values = sums
                case "logprobs":
                    values = [_logprobs(sample) if self.with_logprobs else "null" for sample in samples]
                case "num_input_tokens":
                    values = [len(self.request.prompt_token_ids)]
                case _:
                    values = [sum(len(event.token_ids) for event in sample) for sample in samples]
            tensors.add_output(response, output.name, output.datatype, values)
        return response


async def prepare(message: pb.ModelInferRequest, size: int, backend: Backend, info: ModelInfo) -> Generation:
    inputs, sampling, keywords = await rpcs.convert(size, lambda: _read(message))
    named = tensors.requested_outputs(message, OUTPUTS)
    made = [output for output in OUTPUTS if not output.optional or inputs.get(f"return_{output.name}")]
    outputs = [output for output in made if not named or output.name in named]
    stream = inputs.get("stream", False)
    exclude = inputs.get("exclude_input_in_output", stream)
    if stream and not exclude:
        raise InvalidRequest("a stream never repeats its prompt; set exclude_input_in_output to true, or leave it out")
    if not exclude and sampling.n * (echoed := len(inputs["text_input"].encode())) > wire.MAX_REQUEST_BYTES:
        raise InvalidRequest(f"n={sampling.n} copies of {echoed} bytes are too many; set exclude_input_in_output")
    with_logprobs = sampling.logprobs is not None
    if not with_logprobs and any(output.name == "cumulative_logprob" for output in outputs):
        sampling = replace(sampling, logprobs=0)
    ids = await backend.tokenize(inputs["text_input"])
    rpcs.check_room(len(ids), info)
    request = Request(ids, sampling, stream=stream, **keywords)
    return Generation(request, outputs, "" if exclude else inputs["text_input"], with_logprobs)


def _read(message: pb.ModelInferRequest) -> tuple[dict[str, Any], SamplingParams, dict[str, Any]]:
    inputs = {name: values[0] for name, values in tensors.read_inputs(message, INPUTS).items()}
    keywords, given = parameters.split(message)
    given |= wire.from_json("sampling_parameters", inputs.get("sampling_parameters", ""), dict) or {}
    sampling, salt = parameters.sampling(given)
    if sampling.prompt_logprobs is not None:
        raise InvalidRequest("no tensor holds prompt_logprobs; leave it out, or call jaxserve.v1.Inference")
    return inputs, sampling, keywords | {"cache_salt": salt}


def _logprobs(events: list[Event]) -> str:
    positions = [
        {
            token: {"logprob": entry.logprob, "rank": entry.rank, "decoded_token": entry.decoded_token}
            for token, entry in entries.items()
        }
        for event in events
        for entries in event.logprobs or ()
    ]
    return f"[{','.join(map(json.dumps, positions))}]"  # one call for them all would hold the GIL throughout
