"""The RPCs of `inference.GRPCInferenceService`, over the models behind a gate."""

import asyncio
import contextlib
import reprlib
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace
from importlib import metadata
from typing import Any

import grpc

from jaxserve.api import calls
from jaxserve.api.gate import Gate
from jaxserve.api.grpc import rpcs, status, wire
from jaxserve.api.grpc.kserve import encoding, generating, parameters
from jaxserve.api.grpc.kserve import kserve_pb2 as pb
from jaxserve.api.grpc.kserve.tensors import VERSION, Tensor
from jaxserve.api.in_flight import InFlight
from jaxserve.api.long_prompts import in_turn
from jaxserve.protocol import Backend, DeadlineExceeded, InvalidRequest, JaxserveError, ModelInfo, NotFound, Unavailable

SERVICE = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]
NAME = "jaxserve"
EXTENSIONS = ("classification", "model_configuration", "parameters", "schedule_policy")
FINAL = "triton_final_response"

_DATA_TYPES = {"BOOL": pb.TYPE_BOOL, "UINT32": pb.TYPE_UINT32, "FP32": pb.TYPE_FP32, "BYTES": pb.TYPE_STRING}


class KServeService:
    def __init__(self, gate: Gate) -> None:
        self._gate = gate

    async def ServerLive(self, message: pb.ServerLiveRequest, context: Any) -> pb.ServerLiveResponse:
        return pb.ServerLiveResponse(live=self._gate.state != "failed")

    async def ServerReady(self, message: pb.ServerReadyRequest, context: Any) -> pb.ServerReadyResponse:
        return pb.ServerReadyResponse(ready=self._gate.serving)

    async def ModelReady(self, message: pb.ModelReadyRequest, context: Any) -> pb.ModelReadyResponse:
        try:
            await self._find(message.name, message.version)
        except (NotFound, Unavailable):
            return pb.ModelReadyResponse(ready=False)
        return pb.ModelReadyResponse(ready=True)

    async def ServerMetadata(self, message: pb.ServerMetadataRequest, context: Any) -> pb.ServerMetadataResponse:
        reply = pb.ServerMetadataResponse(name=NAME, extensions=EXTENSIONS)
        with contextlib.suppress(metadata.PackageNotFoundError):  # run from a checkout
            reply.version = metadata.version(NAME)
        return reply

    async def RepositoryIndex(self, message: pb.RepositoryIndexRequest, context: Any) -> pb.RepositoryIndexResponse:
        models = [{"name": info.model, "version": VERSION, "state": "READY"} for info in await self._gate.models()]
        return pb.RepositoryIndexResponse(models=models)

    async def ModelMetadata(self, message: pb.ModelMetadataRequest, context: Any) -> pb.ModelMetadataResponse:
        _, info = await self._find(message.name, message.version)
        reply = pb.ModelMetadataResponse(name=info.model, versions=[VERSION], platform=NAME)
        for field, tensors in zip((reply.inputs, reply.outputs), _tensors(info), strict=True):
            for tensor in tensors:
                field.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)
        return reply

    async def ModelConfig(self, message: pb.ModelConfigRequest, context: Any) -> pb.ModelConfigResponse:
        _, info = await self._find(message.name, message.version)
        config, (inputs, outputs) = pb.ModelConfig(name=info.model, platform=NAME, backend=NAME), _tensors(info)
        config.model_transaction_policy.decoupled = "generate" in info.tasks
        config.parameters["fingerprint"].string_value = info.fingerprint
        config.parameters["max_model_len"].string_value = str(info.max_model_len)
        for name, datatype, shape, optional in inputs:
            config.input.add(name=name, data_type=_DATA_TYPES[datatype], dims=shape, optional=optional)
        for name, datatype, shape, _ in outputs:
            config.output.add(name=name, data_type=_DATA_TYPES[datatype], dims=shape)
        return pb.ModelConfigResponse(config=config)

    async def ModelInfer(self, message: pb.ModelInferRequest, context: Any) -> pb.ModelInferResponse:
        async with contextlib.aclosing(self._infer(message, context, can_stream=False)) as responses:
            (response,) = [response async for response, _ in responses]
        return response

    async def ModelStreamInfer(self, context: Any) -> None:
        in_flight, writing = InFlight(), asyncio.Lock()  # gRPC allows one write at a time
        as_status = ("triton_grpc_error", "true") in map(tuple, context.invocation_metadata())
        fatal: list[JaxserveError] = []

        def end(error: JaxserveError) -> None:
            fatal.append(error)
            in_flight.stop()

        async def write(response: pb.ModelInferResponse, last: bool, error: str = "") -> None:
            response.parameters[FINAL].bool_param = last
            reply = pb.ModelStreamInferResponse(error_message=error, infer_response=response)
            async with writing:
                try:
                    if not fatal:  # or a write that stalled could still be under way
                        await rpcs.write(context, reply)
                except DeadlineExceeded as stall:
                    end(stall)

        async def answer(data: bytes) -> None:
            message = pb.ModelInferRequest()
            try:
                message = wire.decode(pb.ModelInferRequest, data)
                wire.refuse_unknown(message)
                async with contextlib.aclosing(self._infer(message, context, can_stream=True)) as responses:
                    async for response, last in responses:
                        await write(response, last)
            except rpcs.CALLER_LEFT:
                return
            except Exception as failure:
                error = rpcs.for_caller(failure, "ModelStreamInfer")
                if as_status:
                    return end(error)
                with contextlib.suppress(*rpcs.CALLER_LEFT):
                    await write(_failed(message, error), True, str(error) or type(error).__name__)

        async def read() -> None:
            while (data := await context.read()) is not grpc.aio.EOF:
                await in_flight.wait_for_room(len(data))  # flow control then holds the caller back
                in_flight.start(len(data), answer(data))
            await in_flight.finished()

        drained = await in_flight.serve(self._gate, read)
        if fatal:
            raise fatal[0]
        if drained:
            self._gate.admit()

    async def _infer(
        self, message: pb.ModelInferRequest, context: Any, *, can_stream: bool
    ) -> AsyncGenerator[tuple[pb.ModelInferResponse, bool], None]:
        if parameters.TRACE[0] in message.parameters:
            given = message.parameters
            calls.continue_trace(*(given[name].string_param for name in parameters.TRACE if name in given))
        backend, info = await self._find(message.model_name, message.model_version)
        size = message.ByteSize()
        prepare: Any = generating.prepare if "generate" in info.tasks else encoding.prepare
        work = await in_turn(size, lambda: prepare(message, size, backend, info))
        if not can_stream and getattr(work.request, "stream", False):
            raise InvalidRequest("ModelInfer replies once; call ModelStreamInfer, or set the input stream to false")
        if (timeout := rpcs.timeout(context, work.request.timeout)) != work.request.timeout:
            work = replace(work, request=replace(work.request, timeout=timeout))
        async with contextlib.aclosing(work.responses(backend)) as responses:
            async for response, last in responses:
                response.model_name = response.model_name or info.model
                response.model_version, response.id = VERSION, message.id
                yield response, last

    async def _find(self, name: str, version: str) -> tuple[Backend, ModelInfo]:
        backend, info = await self._gate.find(name)
        if version not in ("", VERSION):
            raise NotFound(f"model {info.model!r} has no version {reprlib.repr(version)}; it has only {VERSION!r}")
        return backend, info


def _tensors(info: ModelInfo) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    if "generate" in info.tasks:
        return generating.INPUTS, generating.OUTPUTS
    return encoding.inputs(info), encoding.outputs(info)


def _failed(message: pb.ModelInferRequest, error: JaxserveError) -> pb.ModelInferResponse:
    code = status.of(error)[0].name
    calls.refused(code, message.id)
    response = pb.ModelInferResponse(id=message.id)
    response.parameters["status"].string_param = code
    return response
