"""Keys, tiers, usage, and what one tenant can learn of another."""

import asyncio
import http.server
import itertools
import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from jaxserve import Client, SamplingParams
from jaxserve.api import calls, network
from jaxserve.api.access import Caller
from jaxserve.api.grpc import inference_pb2 as pb
from jaxserve.api.grpc.kserve import kserve_pb2
from jaxserve.api.http.edge import OPEN_PATHS
from jaxserve.fleet import fleet_pb2
from jaxserve.fleet.tenants import oidc
from jaxserve.fleet.tenants.usage import Usage, UsageLog
from jaxserve.protocol import Overloaded, Request
from tests.api.serving import make_identity
from tests.batch import test_kafka
from tests.fleet.cluster import bearer, hashed, tenants
from tests.fleet.drawn import Drawn, answer
from tests.scripted import ScriptedEncoder, wait_until


@pytest.fixture(params=["serve", "gateway"])
def front(request, cluster):
    """Makes the server that callers meet."""

    def make(*backends, **settings):
        backends = backends or (Drawn(), ScriptedEncoder())
        if request.param == "serve":
            return cluster.replica(*backends, **settings)
        node = cluster.gateway(cluster.replica(*backends), **settings)
        node.backend = backends[0]
        return node

    return make


def code_of(server, method, key):
    call = server.channel.stream_stream(method)(iter([b""]), metadata=tuple(bearer(key).items()), timeout=20)
    try:
        list(call)
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def test_every_route_and_rpc_refuses_no_key_a_wrong_key_and_a_key_of_another_kind(front):
    server = front(policy=tenants(a={}))
    routes = server.server.app._app.router.routes
    asked = [
        (m, re.sub(r"\{.*?\}", "x", r.path))
        for r in routes
        for m in getattr(r, "methods", ())
        if r.path not in OPEN_PATHS
    ]
    assert {"/v1/batches/x/cancel", "/admin/reload", "/v1/responses/x", "/tokenize"} <= {path for _, path in asked}
    for method, path in [*asked, ("GET", "/nowhere"), ("GET", "/health/other")]:
        other = "a" if path.startswith("/admin") or path.endswith("_lora_adapter") else "admin"
        replies = [
            server.http.request(method, path, headers=bearer(key)) for key in (None, "wrong", hashed("a"), other)
        ]
        assert [reply.status_code for reply in replies] == [401, 401, 401, 403], path
        spoilt = {"json": {"no such field": 1}} if method == "POST" else {}  # so that nothing happens
        own = server.http.request(method, path, **spoilt, headers=bearer("admin" if other == "a" else "a"))
        assert own.status_code not in (401, 403), path
        assert {reply.headers["cache-control"] for reply in (*replies, own)} == {"no-store"}
    for key, path in (*itertools.product((None, "wrong"), ("/v1/ws", "/relay")), ("a", "/relay")):
        with pytest.raises(InvalidStatus, match="403" if key == "a" else "401"):
            connect(f"ws{server.url[4:]}{path}", additional_headers=bearer(key), proxy=None)
    services = [
        service for file in (pb, kserve_pb2, fleet_pb2) for service in file.DESCRIPTOR.services_by_name.values()
    ]
    methods = [f"/{service.full_name}/{rpc.name}" for service in services for rpc in service.methods]
    for method in [*methods, "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"]:
        other = "a" if re.search("Admin|Replica", method) else "admin"
        codes = [code_of(server, method, key) for key in (None, "wrong", other)]
        assert codes == ["UNAUTHENTICATED", "UNAUTHENTICATED", "PERMISSION_DENIED"], method
    assert (
        code_of(server, "/jaxserve.v1.Admin/Status", "admin")
        == code_of(server, "/grpc.health.v1.Health/Check", None)
        == "OK"
    )


def test_no_tenant_reads_resumes_cancels_or_hits_anothers_data(front, shared):
    server = front(policy=tenants(a={}, b={}), **shared)

    def call(key, method, path, **options):
        return server.http.request(method, path, headers=bearer(key), **options)

    line = json.dumps({"custom_id": "1", "method": "POST", "url": "/v1/completions", "body": {"prompt": "p"}})
    file = call("a", "POST", "/v1/files", files={"file": line}, data={"purpose": "batch"}).json()["id"]
    batch = call("a", "POST", "/v1/batches", json={"input_file_id": file, "endpoint": "/v1/completions"}).json()["id"]
    wait_until(lambda: call("a", "GET", f"/v1/batches/{batch}").json()["status"] == "completed")
    output = call("a", "GET", f"/v1/batches/{batch}").json()["output_file_id"]
    done = call("a", "POST", "/v1/responses", json={"input": "secret", "max_output_tokens": 16}).json()
    server.backend.hold_at = 20
    running = call("a", "POST", "/v1/responses", json={"input": "secret", "background": True}).json()["id"]
    reads = [f"/v1/files/{file}", f"/v1/files/{output}/content", f"/v1/batches/{batch}", f"/v1/responses/{running}"]
    reads += [f"/v1/responses/{done['id']}", f"/v1/responses/{done['id']}/input_items"]
    attempts = [("GET", path, None) for path in (*reads, f"/v1/responses/{running}?stream=true")]
    attempts += [("DELETE", path, None) for path in (reads[0], reads[3], reads[4])]
    attempts += [("POST", f"{path}/cancel", None) for path in (reads[2], reads[3])]
    attempts += [
        ("POST", "/v1/batches", {"input_file_id": file, "endpoint": "/v1/completions"}),
        ("POST", "/v1/responses", {"input": "x", "previous_response_id": done["id"]}),
        ("POST", "/v1/responses", {"input": [{"type": "item_reference", "id": done["output"][0]["id"]}]}),
    ]
    assert {call("b", method, path, json=body).status_code for method, path, body in attempts} == {404}
    assert [call("b", "GET", path).json()["data"] for path in ("/v1/files", "/v1/batches")] == [[], []]
    assert {call("a", "GET", path).status_code for path in reads} == {200}
    assert call("a", "GET", reads[3]).json()["status"] == "in_progress"
    assert {request.tenant for request in server.backend.requests} == {"a"}

    keyed = {"headers": {"idempotency-key": "k"}, "stream": True}
    assert server.ask(key="a", **keyed).status_code == 200
    assert server.ask(key="b", last_event_id=0, **keyed).status_code == 404
    before = len(server.backend.requests)
    assert server.ask(key="b", **keyed).status_code == 200
    assert not any("cached_response" in server.ask(key=key, seed=1).json() for key in "ab")
    assert [request.tenant for request in server.backend.requests[before:]] == ["b", "a", "b"]


def test_a_tier_limits_requests_with_the_usual_headers(front, shared):
    server = front(policy=tenants(a={"requests_per_minute": 2, "tokens_per_minute": 1000}, b={}), **shared)
    first, second, third = (server.ask(key="a", max_tokens=8) for _ in range(3))
    told = [
        [reply.headers[f"x-ratelimit-remaining-{what}"] for what in ("requests", "tokens")]
        for reply in (first, second, third)
    ]
    assert told == [["1", "990"], ["0", "980"], ["0", "980"]]
    assert (third.status_code, third.json()["error"]["code"]) == (429, "rate_limit_exceeded")
    assert 50 < int(third.headers["retry-after"]) <= 61
    assert (first.headers["x-ratelimit-limit-requests"], first.headers["x-ratelimit-reset-tokens"][:2]) in (
        ("2", "60"),
        ("2", "61"),
    )
    with Client(server.address, api_key="a") as client, pytest.raises(Overloaded, match="requests_per_minute of 2"):
        server.run(anext(client.backend.generate(Request([1]))))
    assert "x-ratelimit-limit-requests" not in server.ask(key="b").headers


def test_a_tier_limits_concurrency_context_models_and_priority(front, shared):
    tier = {"concurrency": 1, "max_context": 10, "models": ["m"], "priority": 5, "weight": 3, "tokens_per_minute": 99}
    server = front(policy=tenants(a=tier), **shared)
    assert server.text(key="a", seed=1, priority=-9, max_tokens=100) == answer("p", 1, 8)
    assert (server.backend.requests[0].priority, server.backend.requests[0].weight) == (5, 3)
    assert server.ask("long prompt", key="a").json()["error"]["code"] == "context_length_exceeded"
    assert server.ask(key="a", n=20).json()["error"]["code"] == "request_too_large"
    assert server.http.post("/v1/embeddings", json={"input": "a"}, headers=bearer("a")).status_code == 403
    server.backend.hold_at = 1
    with server.stream(key="a") as stream:
        next(stream)
        assert "concurrency of 1" in server.ask(key="a").text
    wait_until(lambda: server.ask(key="a", max_tokens=1).status_code == 200)


def test_each_admitted_request_has_one_usage_record_abandoned_ones_too(front, cluster):
    server = front(policy=tenants(a={}), usage=True)
    server.text("four", key="a", n=2, max_tokens=5, request_id='x"\n')
    assert server.ask([999], key="a").status_code == 400
    server.http.post("/v1/embeddings", json={"input": ["a", "bc"]}, headers=bearer("a"))
    server.backend.hold_at = 3
    with pytest.raises(httpx.ReadTimeout):
        server.http.post("/v1/completions", json={"prompt": "p"}, headers=bearer("a"), timeout=0.5)
    names = ("tenant", "model", "task", "prompt_tokens", "completion_tokens", "outcome")
    records = cluster.usage(3)
    assert [tuple(map(record.get, names)) for record in records] == [
        ("a", "m", "generate", 5, 7, "finished"),
        ("a", "scripted/encoder", "embed", 5, 0, "finished"),
        ("a", "m", "generate", 2, 3, "abandoned"),
    ]
    assert records[0]["request_id"] == 'x"\n'


def test_usage_waits_for_a_log_that_cannot_be_written_and_goes_to_kafka_by_tenant(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxserve.fleet.tenants.usage.RETRY_SECONDS", 0.01)
    (folder := tmp_path / "logs").mkdir()
    log = UsageLog(str(folder / "usage"))
    folder.rename(tmp_path / "rotated")
    log.write(Usage("a", "1", "m", "generate"), "finished")
    time.sleep(0.05)
    assert log.waiting == 1
    folder.mkdir()
    log.close(20)
    assert json.loads((folder / "usage").read_text())["request_id"] == "1"

    kafka = test_kafka.Cluster(tmp_path)
    log = UsageLog(f"kafka://{kafka.brokers}/usage", str(kafka.properties))
    for tenant in "ab":
        log.write(Usage(tenant, "1", "m", "generate", 7), "abandoned")
    log.close(20)
    assert sorted((m.key(), json.loads(m.value())["prompt_tokens"]) for m in kafka.read("usage")) == [
        (b"a", 7),
        (b"b", 7),
    ]


def test_keys_and_features_follow_the_file_and_a_bad_file_changes_nothing(cluster):
    server = cluster.replica(Drawn(), policy=tenants(a={}), api_key="operator")
    with connect(f"ws{server.url[4:]}/v1/ws", additional_headers=bearer("a"), proxy=None) as socket:
        cluster.write_policy(tenants(b={"features": {"resumable_streams": False}}))
        wait_until(lambda: server.ask(key="b").status_code == 200)
        socket.send(json.dumps({"id": 1, "url": "/v1/completions", "body": {"prompt": "p"}}))
        assert json.loads(socket.recv())["status"] == server.ask(key="a").status_code == 401
    assert server.ask(key="b", idempotency_key="k").status_code == 403
    for text, cause in (
        ("", "one YAML mapping"),
        ("routes: {}", "would let anyone in"),
        ("tenants: [", "not valid YAML"),
    ):
        (cluster.folder / "policy.yaml").write_text(text)
        assert cause in server.http.post("/admin/reload", headers=bearer("admin")).text
        assert cause in server.http.get("/admin/status", headers=bearer("admin")).json()["policy"]["error"]
        assert [server.ask(key=key).status_code for key in ("b", "operator", None)] == [200, 200, 401]


class Issuer(http.server.ThreadingHTTPServer):
    def __init__(self):
        issuer, self.keys, self.down = self, {}, False

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                public = {
                    kid: jwt.algorithms.ECAlgorithm.to_jwk(key.public_key(), True) for kid, key in issuer.keys.items()
                }
                pages = {
                    "/.well-known/openid-configuration": {"jwks_uri": f"{issuer.url}/keys"},
                    "/keys": {"keys": [key | {"kid": kid} for kid, key in public.items()]},
                }
                self.send_response(500 if issuer.down else 200)
                self.end_headers()
                self.wfile.write(json.dumps(pages[self.path]).encode())

        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def token(self, kid="one", key=None, algorithm="ES256", **claims):
        own = self.keys.setdefault(kid, ec.generate_private_key(ec.SECP256R1()))
        claims = {"iss": self.url, "aud": "llm", "sub": "a", "exp": time.time() + 100} | claims
        signing = None if algorithm == "none" else key or own
        return jwt.encode({k: v for k, v in claims.items() if v is not None}, signing, algorithm, {"kid": kid})


def test_tokens_are_checked_against_their_issuers_keys(cluster, monkeypatch):
    monkeypatch.setattr(oidc, "LEAST_SECONDS_BETWEEN", 0)
    with Issuer() as issuer:
        trusted = {"issuer": issuer.url, "audience": "llm", "tier_claim": "plan"}
        server = cluster.replica(Drawn(), policy=tenants(a={"weight": 2}) | {"oidc": [trusted]})
        issuer.down = True
        assert server.ask(key=issuer.token()).status_code == 503
        issuer.down = False
        assert {server.ask(key=key).status_code for key in (issuer.token(), issuer.token("rotated", plan="a"))} == {200}
        assert [(each.tenant, each.weight) for each in server.backend.requests] == [
            (f"{issuer.url}#a", w) for w in (1, 2)
        ]
        bad = [{"exp": 1}, {"exp": None}, {"aud": "other"}, {"iss": "https://other.test"}, {"nbf": time.time() + 999}]
        bad += [
            {"key": ec.generate_private_key(ec.SECP256R1())},
            {"algorithm": "none"},
            {"algorithm": "HS256", "key": "k" * 32},
        ]
        assert {server.ask(key=key).status_code for key in (*(issuer.token(**each) for each in bad), "a.b.c")} == {401}
        assert {server.ask(key=issuer.token(**each)).status_code for each in ({"sub": None}, {"plan": "gold"})} == {403}
        issuer.shutdown()
    assert server.ask(key=issuer.token()).status_code == 200


def test_with_mutual_tls_a_replica_answers_only_a_caller_with_a_certificate(cluster, tmp_path):
    (own, own_key), (client, client_key), stranger = (
        make_identity(tmp_path, name) for name in ("replica", "gateway", "other")
    )
    replica = cluster.replica(Drawn(), ssl_certfile=own, ssl_keyfile=own_key, ssl_ca_certs=client)
    gateway = cluster.gateway(replica, replica_ca_file=own, replica_certfile=client, replica_keyfile=client_key)
    assert (gateway.text(seed=1), gateway.parts.status()["replicas"][0]["relay"]) == (answer("p", 1, 16), "websocket")
    for identity in ((None, None), stranger):
        settings = dict(zip(("replica_certfile", "replica_keyfile"), identity, strict=True))
        refused = cluster.gateway(replica, wait=False, replica_ca_file=own, **settings)
        wait_until(lambda: refused.state_of(replica) == "down")  # noqa: B023
    assert (replica.get("/health").status_code, replica.ask().status_code) == (200, 401)
    (context := network.trusting(own)).load_cert_chain(client, client_key)
    assert replica.get("/v1/models", verify=context).status_code == 200


def test_two_gateways_together_keep_to_a_tenants_limits(cluster, redis_server):
    only, policy = cluster.replica(Drawn()), tenants(a={"requests_per_minute": 10}, b={"concurrency": 3})
    gateways = [cluster.gateway(only, policy=policy, redis=redis_server.url) for _ in range(2)]
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda number: gateways[number % 3 == 0].ask(key="a"), range(40)))
        assert [reply.status_code for reply in replies].count(200) == 10
        only.backend.hold_at = 1
        asked = [pool.submit(gateways[number % 2].ask, key="b") for number in range(8)]
        wait_until(lambda: sum(each.done() for each in asked) + only.backend.active == 8)
        assert only.backend.active == 3
        only.backend.release.set()
    assert {gateways[number % 2].ask(key="b").status_code for number in range(10)} == {200}


def test_outputs_that_a_caller_supplies_count_as_its_prompt(cluster):
    server = cluster.replica(Drawn(), policy=tenants(a={"tokens_per_minute": 200}), usage=True)
    request = pb.GenerateRequest(
        text="p", sampling={"max_tokens": 101, "seed": 1}, output_token_ids=[{"ids": [7] * 100}]
    )
    server.stub.Generate(request, metadata=tuple(bearer("a").items()))
    with pytest.raises(grpc.RpcError, match="tokens_per_minute"):
        server.stub.Generate(request, metadata=tuple(bearer("a").items()))
    assert [(record["prompt_tokens"], record["completion_tokens"]) for record in cluster.usage(1)] == [(102, 1)]


def test_a_tenant_that_does_not_read_holds_up_only_itself_and_pays_for_all_that_was_made(cluster, monkeypatch):
    monkeypatch.setattr("jaxserve.fleet.routing.replica.MAX_UNREAD_BYTES", 10_000)
    only = cluster.replica(Drawn())
    gateway = cluster.gateway(only, policy=tenants(a={}, b={}), usage=True)

    async def stall():
        calls.act_for(Caller("a"))
        backend, _ = await gateway.server.gate.find()
        await anext(events := backend.generate(Request([1], SamplingParams(max_tokens=1000))))
        return events

    events = gateway.run(stall())
    wait_until(lambda: gateway.parts.fleet.replicas[only.address].link.idle)
    assert [gateway.ask(key=key).status_code for key in "ab"] == [429, 200]
    gateway.run(asyncio.wait_for(events.aclose(), 20))
    assert [(r["completion_tokens"], r["outcome"]) for r in cluster.usage(2) if r["tenant"] == "a"] == [
        (1000, "abandoned")
    ]


def test_one_tenants_responses_do_not_push_out_anothers(cluster, monkeypatch):
    monkeypatch.setattr("jaxserve.fleet.parts.QUOTA_BYTES", 20_000)
    server, body = cluster.replica(Drawn(), policy=tenants(a={}, b={})), {"input": "x", "max_output_tokens": 16}
    made = [
        (key, server.http.post("/v1/responses", json=body, headers=bearer(key)).json()["id"]) for key in "b" + "a" * 40
    ]
    assert [server.http.get(f"/v1/responses/{name}", headers=bearer(key)).status_code for key, name in made[:2]] == [
        200,
        404,
    ]


def test_a_ticket_for_the_relay_opens_nothing_without_the_answer(cluster):
    server = cluster.replica(Drawn(), api_key="k")
    invitation = server.run(server.parts._service.Invite(None, None))
    assert code_of(server, "/jaxserve.v1.Replica/Invite", invitation.ticket) == "UNAUTHENTICATED"
    with connect(f"ws{server.url[4:]}/relay", additional_headers=bearer(invitation.ticket), proxy=None) as socket:
        socket.send(socket.recv())
        with pytest.raises(ConnectionClosed):
            socket.recv(20)
