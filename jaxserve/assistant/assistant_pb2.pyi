from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class AssistantCall(_message.Message):
    __slots__ = ("id", "inner_id", "json", "data")
    ID_FIELD_NUMBER: _ClassVar[int]
    INNER_ID_FIELD_NUMBER: _ClassVar[int]
    JSON_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    id: str
    inner_id: str
    json: str
    data: bytes
    def __init__(self, id: _Optional[str] = ..., inner_id: _Optional[str] = ..., json: _Optional[str] = ..., data: _Optional[bytes] = ...) -> None: ...

class AssistantReply(_message.Message):
    __slots__ = ("json", "data")
    JSON_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    json: str
    data: bytes
    def __init__(self, json: _Optional[str] = ..., data: _Optional[bytes] = ...) -> None: ...
