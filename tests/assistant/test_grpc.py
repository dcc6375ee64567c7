import json
from types import SimpleNamespace

import grpc
import pytest

from jaxserve.api.http.exchange import handler_of
from jaxserve.assistant import assistant_pb2 as pb
from jaxserve.assistant import rpc
from jaxserve.assistant.assistant_pb2_grpc import AssistantStub
from tests.assistant.conftest import RETRIEVAL, searching, texts
from tests.fleet.cluster import tenants
from tests.scripted import wait_until


def caller(node, key):
    def call(name, first="", inner="", data=b"", **body):
        message = pb.AssistantCall(id=first, inner_id=inner, json=json.dumps(body), data=data)
        reply = getattr(AssistantStub(node.channel), name)(message, metadata=[("authorization", f"Bearer {key}")])
        each = [reply] if isinstance(reply, pb.AssistantReply) else reply
        parsed = [json.loads(one.json, object_hook=lambda values: SimpleNamespace(**values)) for one in each]
        return parsed[0] if isinstance(reply, pb.AssistantReply) else parsed

    return call


def test_every_call_has_its_route(serve):
    routes = serve(RETRIEVAL).server.routes
    assert set(rpc.TWINS) | {"UploadFile", "Listen"} == set(rpc.SERVICE.methods_by_name)
    assert all(callable(handler_of(routes, *twin.split())) for twin in rpc.TWINS.values())


def test_a_turn_over_grpc_is_the_one_that_http_sees(serve):
    node = serve(RETRIEVAL, policy=tenants(acme={}, other={}))
    call = caller(node, "acme")
    file = call("UploadFile", data=b"Bees make honey.", filename="bees.txt")
    store, name = call("CreateVectorStore", file_ids=[file.id]).id, call("CreateConversation").id
    wait_until(lambda: call("GetStoreFile", store, file.id).status == "completed")
    assert call("SearchVectorStore", store, query="honey").data[0].filename == "bees.txt"
    events = call("StreamResponse", conversation=name, input="Honey?", tools=searching(store), background=True)
    assert events[-1].response.output[-1].content[0].text == "Fine."
    assert call("ResumeResponse", events[0].response.id, starting_after=3) == events[4:]
    assert call("ListItems", name, limit=1).data[0].role == "assistant"
    assert texts(node.client("acme"), name) == ["Honey?", "Fine."]
    for key, code in (("other", grpc.StatusCode.NOT_FOUND), ("wrong", grpc.StatusCode.UNAUTHENTICATED)):
        with pytest.raises(grpc.RpcError) as caught:
            caller(node, key)("GetConversation", name)
        assert caught.value.code() == code


def test_a_stage_that_is_off_says_so(serve):
    with pytest.raises(grpc.RpcError, match="not switched on"):
        caller(serve(), "none")("ListVectorStores")
