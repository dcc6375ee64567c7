from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class AdminRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class LoadAdapterRequest(_message.Message):
    __slots__ = ("name", "path", "model", "tenant", "replace")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    name: str
    path: str
    model: str
    tenant: str
    replace: bool
    def __init__(self, name: _Optional[str] = ..., path: _Optional[str] = ..., model: _Optional[str] = ..., tenant: _Optional[str] = ..., replace: bool = ...) -> None: ...

class UnloadAdapterRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class UpdateWeightsRequest(_message.Message):
    __slots__ = ("path", "model")
    PATH_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    path: str
    model: str
    def __init__(self, path: _Optional[str] = ..., model: _Optional[str] = ...) -> None: ...

class AdminResponse(_message.Message):
    __slots__ = ("json",)
    JSON_FIELD_NUMBER: _ClassVar[int]
    json: str
    def __init__(self, json: _Optional[str] = ...) -> None: ...

class InviteRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Invitation(_message.Message):
    __slots__ = ("port", "ticket", "proof", "answer")
    PORT_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    port: int
    ticket: str
    proof: str
    answer: str
    def __init__(self, port: _Optional[int] = ..., ticket: _Optional[str] = ..., proof: _Optional[str] = ..., answer: _Optional[str] = ...) -> None: ...

class Orders(_message.Message):
    __slots__ = ("orders", "ping", "heard")
    ORDERS_FIELD_NUMBER: _ClassVar[int]
    PING_FIELD_NUMBER: _ClassVar[int]
    HEARD_FIELD_NUMBER: _ClassVar[int]
    orders: _containers.RepeatedCompositeFieldContainer[Order]
    ping: bool
    heard: int
    def __init__(self, orders: _Optional[_Iterable[_Union[Order, _Mapping]]] = ..., ping: bool = ..., heard: _Optional[int] = ...) -> None: ...

class Order(_message.Message):
    __slots__ = ("id", "method", "request", "tenant", "weight", "marks", "share", "prefill_address", "prefill_name", "traceparent", "tracestate")
    ID_FIELD_NUMBER: _ClassVar[int]
    METHOD_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    MARKS_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    PREFILL_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_NAME_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    TRACESTATE_FIELD_NUMBER: _ClassVar[int]
    id: int
    method: str
    request: bytes
    tenant: str
    weight: float
    marks: _containers.RepeatedScalarFieldContainer[int]
    share: bytes
    prefill_address: str
    prefill_name: str
    traceparent: str
    tracestate: str
    def __init__(self, id: _Optional[int] = ..., method: _Optional[str] = ..., request: _Optional[bytes] = ..., tenant: _Optional[str] = ..., weight: _Optional[float] = ..., marks: _Optional[_Iterable[int]] = ..., share: _Optional[bytes] = ..., prefill_address: _Optional[str] = ..., prefill_name: _Optional[str] = ..., traceparent: _Optional[str] = ..., tracestate: _Optional[str] = ...) -> None: ...

class Reports(_message.Message):
    __slots__ = ("reports", "status")
    REPORTS_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    reports: _containers.RepeatedCompositeFieldContainer[Report]
    status: ReplicaStatus
    def __init__(self, reports: _Optional[_Iterable[_Union[Report, _Mapping]]] = ..., status: _Optional[_Union[ReplicaStatus, _Mapping]] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("id", "reply", "last", "failure")
    ID_FIELD_NUMBER: _ClassVar[int]
    REPLY_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    id: int
    reply: bytes
    last: bool
    failure: Failure
    def __init__(self, id: _Optional[int] = ..., reply: _Optional[bytes] = ..., last: bool = ..., failure: _Optional[_Union[Failure, _Mapping]] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("reason", "message", "retry_after")
    REASON_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    RETRY_AFTER_FIELD_NUMBER: _ClassVar[int]
    reason: str
    message: str
    retry_after: float
    def __init__(self, reason: _Optional[str] = ..., message: _Optional[str] = ..., retry_after: _Optional[float] = ...) -> None: ...

class ReplicaStatus(_message.Message):
    __slots__ = ("state", "models", "adapters", "changes")
    STATE_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    state: str
    models: _containers.RepeatedCompositeFieldContainer[HostedModel]
    adapters: _containers.RepeatedCompositeFieldContainer[HostedModel]
    changes: int
    def __init__(self, state: _Optional[str] = ..., models: _Optional[_Iterable[_Union[HostedModel, _Mapping]]] = ..., adapters: _Optional[_Iterable[_Union[HostedModel, _Mapping]]] = ..., changes: _Optional[int] = ...) -> None: ...

class HostedModel(_message.Message):
    __slots__ = ("info", "vocabulary", "template", "loaded", "role", "others", "progress", "marks", "updating")
    INFO_FIELD_NUMBER: _ClassVar[int]
    VOCABULARY_FIELD_NUMBER: _ClassVar[int]
    TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    LOADED_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    OTHERS_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    MARKS_FIELD_NUMBER: _ClassVar[int]
    UPDATING_FIELD_NUMBER: _ClassVar[int]
    info: bytes
    vocabulary: str
    template: str
    loaded: bool
    role: str
    others: int
    progress: int
    marks: _containers.RepeatedScalarFieldContainer[int]
    updating: bool
    def __init__(self, info: _Optional[bytes] = ..., vocabulary: _Optional[str] = ..., template: _Optional[str] = ..., loaded: bool = ..., role: _Optional[str] = ..., others: _Optional[int] = ..., progress: _Optional[int] = ..., marks: _Optional[_Iterable[int]] = ..., updating: bool = ...) -> None: ...

class PrefillRequest(_message.Message):
    __slots__ = ("model", "fingerprint", "token_ids", "cache_salt", "tenant", "weight", "priority", "first_page", "last_page")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    FIRST_PAGE_FIELD_NUMBER: _ClassVar[int]
    LAST_PAGE_FIELD_NUMBER: _ClassVar[int]
    model: str
    fingerprint: str
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    cache_salt: str
    tenant: str
    weight: float
    priority: int
    first_page: int
    last_page: int
    def __init__(self, model: _Optional[str] = ..., fingerprint: _Optional[str] = ..., token_ids: _Optional[_Iterable[int]] = ..., cache_salt: _Optional[str] = ..., tenant: _Optional[str] = ..., weight: _Optional[float] = ..., priority: _Optional[int] = ..., first_page: _Optional[int] = ..., last_page: _Optional[int] = ...) -> None: ...

class Pages(_message.Message):
    __slots__ = ("entries",)
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    entries: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, entries: _Optional[_Iterable[bytes]] = ...) -> None: ...
