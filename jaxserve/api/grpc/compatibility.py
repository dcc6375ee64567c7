"""Finds changes to the `.proto` that would break callers built against a released version of it.

The baseline has one line per fact that a caller can depend on: on the wire, in JSON or in generated code. A change is
compatible if every line still holds.
"""

from pathlib import Path

from google.protobuf import descriptor_pb2

BASELINE = Path(__file__).with_name("baseline.json")
_Field = descriptor_pb2.FieldDescriptorProto


def facts(file: descriptor_pb2.FileDescriptorProto) -> dict[str, str]:
    """What each RPC, field and enum value is, by its full name."""
    found = {}
    for service in file.service:
        for rpc in service.method:
            given, returned = "stream " * rpc.client_streaming, "stream " * rpc.server_streaming
            found[f"{file.package}.{service.name}/{rpc.name}"] = (
                f"{given}{rpc.input_type} -> {returned}{rpc.output_type}"
            )
    for enum in file.enum_type:
        found |= _enum_facts(file.package, enum)
    for message in file.message_type:
        found |= _message_facts(file.package, message)
    return found


def breaks(baseline: dict[str, str], current: dict[str, str]) -> list[str]:
    return [
        f"{name} was `{was}`, and is now " + (f"`{current[name]}`" if name in current else "gone")
        for name, was in baseline.items()
        if current.get(name) != was
    ]


def _enum_facts(scope: str, enum: descriptor_pb2.EnumDescriptorProto) -> dict[str, str]:
    return {f"{scope}.{enum.name}.{value.name}": str(value.number) for value in enum.value}


def _message_facts(scope: str, message: descriptor_pb2.DescriptorProto) -> dict[str, str]:
    name = f"{scope}.{message.name}"
    found = {name: "map entry" if message.options.map_entry else "message"}
    for field in message.field:
        label = "repeated " if field.label == _Field.LABEL_REPEATED else ""
        if field.proto3_optional:
            label = "optional "
        elif field.HasField("oneof_index"):
            label = f"oneof {message.oneof_decl[field.oneof_index].name} "
        kind = field.type_name or _Field.Type.Name(field.type).removeprefix("TYPE_").lower()
        json_name = f" as {field.json_name}" if field.json_name else ""  # stubs hold one only if the .proto sets it
        found[f"{name}.{field.name}"] = f"{label}{kind} = {field.number}{json_name}"
    for enum in message.enum_type:
        found |= _enum_facts(name, enum)
    for nested in message.nested_type:
        found |= _message_facts(name, nested)
    return found
