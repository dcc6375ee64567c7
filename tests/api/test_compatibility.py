"""The breaking-change check. `scripts/grpc_stubs.py --check` ties the stubs to the .proto."""

import json

import pytest
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

from jaxserve.api.grpc import inference_pb2 as pb
from jaxserve.api.grpc.compatibility import BASELINE, breaks, facts

RELEASED = json.loads(BASELINE.read_text())


@pytest.fixture
def file():
    return FileDescriptorProto.FromString(pb.DESCRIPTOR.serialized_pb)


def field(file, message, name):
    return next(f for m in file.message_type if m.name == message for f in m.field if f.name == name)


def test_the_stubs_are_the_released_api(file):
    assert facts(file) == RELEASED


def test_additions_are_compatible(file):
    file.message_type[0].field.add(name="more", number=99, type=FieldDescriptorProto.TYPE_BOOL)
    file.enum_type[0].value.add(name="MORE", number=99)
    file.service[0].method.add(name="More")
    assert breaks(RELEASED, facts(file)) == []


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda file: setattr(field(file, "Output", "text"), "number", 40), "Output.text was `string = 4`"),
        (lambda file: setattr(field(file, "Output", "text"), "name", "words"), "Output.text"),
        (lambda file: setattr(field(file, "Output", "text"), "json_name", "words"), "Output.text"),
        (lambda file: setattr(field(file, "Output", "index"), "type", FieldDescriptorProto.TYPE_SINT32), "index"),
        (lambda file: setattr(field(file, "Output", "index"), "label", FieldDescriptorProto.LABEL_REPEATED), "index"),
        (lambda file: field(file, "GenerateRequest", "text").ClearField("oneof_index"), "GenerateRequest.text"),
        (lambda file: field(file, "SamplingParams", "seed").Clear(), "SamplingParams.seed"),
        (lambda file: file.enum_type[1].value.pop(2), "FINISH_REASON_LENGTH was `2`, and is now gone"),
        (lambda file: setattr(file.service[0].method[0], "server_streaming", True), "Inference/Generate"),
    ],
)
def test_a_breaking_change_is_named(file, change, named):
    change(file)
    (message,) = breaks(RELEASED, facts(file))
    assert named in message
