"""The WebSocket, through the `websockets` client."""

import base64
import contextlib
import json
import socket
import ssl

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect as ws_connect

from jaxserve.api import in_flight
from jaxserve.api.http import payload, websocket_connection
from jaxserve.protocol import GenerationFailed
from tests.api.serving import make_identity, serving
from tests.api.several import Named
from tests.scripted import script, wait_until

KEY = "s3cret/+=,(?)~"


@pytest.fixture(scope="module")
def server():
    with serving(None) as running:
        yield running


@pytest.fixture(autouse=True)
def backend(server):
    fresh = Named("writer")
    server.server.gate.open([(fresh, fresh.model_info)])
    return fresh


@pytest.fixture
def ws(server):
    with connect(server) as connection:
        yield connection


def connect(server, buffer=None, **options):
    """Straight to the port, whatever proxy the environment names."""
    host, port = server.url.rpartition("/")[2].split(":")
    sock = socket.socket()
    if buffer:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer)
    sock.connect((host, int(port)))
    return ws_connect(server.url.replace("http", "ws", 1) + "/v1/ws", sock=sock, **options)


def completion(key, count=3, **body):
    body = {"prompt": "abc", "max_tokens": count, "stream": True} | body
    return {"type": "request", "id": key, "url": "/v1/completions", "body": body}


def send(ws, *messages):
    for message in messages:
        ws.send(message if isinstance(message, str | bytes) else json.dumps(message))


def receive(ws):
    return json.loads(ws.recv(20))


def brief(ws):
    """The next message's id, and its text or else its type."""
    message = receive(ws)
    return message["id"], message["data"]["choices"][0]["text"] if message["type"] == "chunk" else message["type"]


def texts(ws, count):
    """All that comes until `count` requests have ended, joined by id."""
    joined = {}
    while count:
        key, text = brief(ws)
        count -= len(text) > 1
        joined[key] = joined.get(key, "") + text
    return joined


def refusal(server, **options):
    with pytest.raises(InvalidStatus) as raised, connect(server, **options):
        pass
    return raised.value.response.status_code, json.loads(raised.value.response.body)["error"]["message"]


@pytest.mark.parametrize(
    ("url", "body"),
    [
        ("/v1/completions", {"prompt": ["abc", "de"], "logprobs": 1}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "漢"}], "n": 2}),
    ],
)
def test_replies_and_chunks_are_those_of_the_http_route(server, ws, url, body):
    def stable(reply):
        return {name: value for name, value in reply.items() if name not in ("id", "created")}

    body = body | {"max_tokens": 2}
    send(ws, {"id": 7, "url": url, "body": body})
    done = receive(ws)
    assert (done["type"], done["id"], stable(done["data"])) == ("done", 7, stable(server.post(url, body).json()))

    body |= {"stream": True, "stream_options": {"include_usage": True}}
    events = [line.removeprefix("data: ") for line in server.post(url, body).text.split("\n\n")[:-2]]
    send(ws, json.dumps({"id": 7, "url": url, "body": body}).encode())
    chunks = [json.dumps(stable(receive(ws)["data"])) for _ in range(5)]
    assert sorted(chunks) == sorted(json.dumps(stable(json.loads(event))) for event in events)
    assert receive(ws) == {"type": "done", "id": 7}


def test_many_requests_run_together_and_keep_their_own_text(ws, backend):
    backend.hold_at = 1
    send(ws, *(completion(str(length), 30, prompt="a" * length) for length in range(50)))
    wait_until(lambda: backend.active == 50)
    backend.release.set()
    assert texts(ws, 50) == {str(length): script(length + 1, 30) + "done" for length in range(50)}


def test_a_cancel_ends_one_request_once_and_frees_its_id(ws, backend):
    backend.hold_at = 1
    send(ws, completion("a"), completion("b", 2))
    assert sorted([brief(ws), brief(ws)]) == [("a", "e"), ("b", "e")]
    send(ws, *[{"type": "cancel", "id": key} for key in ("a", "a", "unknown")])
    assert (brief(ws), backend.cancelled, backend.active) == (("a", "cancelled"), 1, 1)
    backend.release.set()
    send(ws, completion("a", 1))
    assert texts(ws, 2) == {"a": "edone", "b": "fdone"}


def test_a_cancel_at_any_moment_gives_one_last_message_and_nothing_after_it(server, ws, backend):
    for key in range(120):
        send(ws, completion(key, 1 + key % 5, stream=key % 2 == 0), {"type": "cancel", "id": key - key % 3})
    ended = set()
    while len(ended) < 120:
        message = receive(ws)
        assert message["id"] not in ended
        if message["type"] != "chunk":
            assert message["type"] == "done" or (message["type"], message["id"] % 3) == ("cancelled", 0)
            ended.add(message["id"])
    send(ws, completion("last", 1))
    assert texts(ws, 1) == {"last": "edone"}
    wait_until(lambda: backend.active == server.server.gate.active == 0)


BAD = {
    "is not valid JSON": ("{", None),
    "must be a JSON object": ("[]", None),
    "is not valid UTF-8": (b"\xff", None),
    "nested deeper": ('{"type": "request", "id": 5, "body": ' + "[" * 1000, 5),
    "lone surrogate": (completion("a", prompt="\ud800"), "a"),
    "a lone surrogate": ({"body": {"id": "inner", "prompt": "\ud800"}, "id": "a"}, None),
    "id is required": ({"url": "/v1/completions"}, None),
    "id must be a string or an integer": (completion([1]), None),
    "got True": (completion(True), None),
    "id has 129 characters": (completion("a" * 129), None),
    "type must be one of request, cancel": ({"type": "stop", "id": "a"}, "a"),
    "url is required": ({"id": "a"}, "a"),
    "url must be one of /v1/completions": (completion("a") | {"url": ["/v1/models"]}, "a"),
    "body must be an object": (completion("a") | {"body": "text"}, "a"),
    "no field 'stream'": (completion("a") | {"stream": True}, "a"),
    "temperature must be": (completion("a", temperature=-1), "a"),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_message_gets_an_error_and_the_socket_stays_open(ws, cause):
    message, key = BAD[cause]
    send(ws, message)
    error = receive(ws)
    assert (error["type"], error["id"], error["status"]) == ("error", key, 400)
    assert cause in error["error"]["message"]
    send(ws, completion("a", 1))
    assert texts(ws, 1) == {"a": "edone"}


def test_an_error_about_a_running_id_does_not_end_that_request(ws, backend):
    backend.hold_at = 0
    send(ws, completion("a", 1), completion("a", 2))
    error = receive(ws)
    assert (error["id"], "'a' is still running" in error["error"]["message"]) == (None, True)
    backend.release.set()
    assert texts(ws, 1) == {"a": "edone"}


def test_the_engines_errors_keep_their_status(ws, backend):
    send(ws, completion("a", model="other"))
    assert receive(ws)["status"] == 404
    for error, message in ((GenerationFailed("no logit"), "no logit"), (OSError("secret"), "its log has the cause")):
        backend.fail_at = 1, error
        send(ws, completion("a"))
        assert brief(ws) == ("a", "e")
        ending = receive(ws)
        assert (ending["id"], ending["status"], ending["error"]["message"].endswith(message)) == ("a", 500, True)
    backend.capacity = 0
    send(ws, completion("a"))
    assert receive(ws).items() >= {"id": "a", "status": 429, "retry_after": 2.5}.items()


def test_a_request_past_the_limit_is_refused_and_a_cancel_makes_room(ws, backend, monkeypatch):
    monkeypatch.setattr(in_flight, "MAX_REQUESTS", 2)
    backend.hold_at = 0
    send(ws, *(completion(key, 1) for key in "abc"))
    assert receive(ws).items() >= {"id": "c", "status": 429}.items()
    send(ws, {"type": "cancel", "id": "a"})
    assert brief(ws) == ("a", "cancelled")
    send(ws, completion("c", 1))
    wait_until(lambda: backend.active == 2)
    backend.release.set()
    assert texts(ws, 2) == {"b": "edone", "c": "edone"}


def test_an_oversized_message_closes_the_socket_from_its_header_alone(ws):
    ws.socket.sendall(b"\x81\xff" + (payload.MAX_BODY_BYTES + 1).to_bytes(8, "big") + b"mask")
    with pytest.raises(ConnectionClosed) as raised:
        ws.recv(20)
    assert raised.value.rcvd.code == 1009


@pytest.mark.parametrize("abruptly", [False, True])
def test_closing_stops_every_request_quietly(server, backend, caplog, abruptly):
    backend.hold_at, backend.delay = 1, 0.002
    with connect(server, max_queue=None) as ws:
        send(ws, completion("a"), completion("b", stream=False), completion("c", 4000, priority=-1))
        wait_until(lambda: backend.active == 3 and backend.tokens > 5)
        if abruptly:
            ws.socket.shutdown(socket.SHUT_RDWR)
    wait_until(lambda: backend.cancelled == 3 and server.server.gate.active == 0)
    assert not [each for each in caplog.records if not each.name.startswith(("websockets.client", "opentelemetry"))]


def stall(ws, backend):
    """Asks for 200,000 chunks of 1 KB, and reads none."""
    backend.hold_at = 0
    send(ws, *(completion(f"{'k' * 120}{index}", 4000, logprobs=20) for index in range(50)))
    wait_until(lambda: backend.active == 50)
    backend.release.set()


def test_a_caller_that_stops_reading_is_buffered_little_and_dropped(server, backend, monkeypatch):
    monkeypatch.setattr(websocket_connection, "STALL_SECONDS", 0.2)
    with connect(server, buffer=4096, max_queue=1, close_timeout=0) as stalled:
        stall(stalled, backend)
        wait_until(lambda: backend.cancelled == 50)
    assert backend.tokens < 20_000  # the kernel buffers a few MB


def test_it_holds_up_nobody_and_cannot_pile_up_pongs(server, ws, backend):
    with connect(server, buffer=4096, max_queue=1, close_timeout=0) as stalled:
        stall(stalled, backend)
        send(ws, completion("other", 50))
        assert (texts(ws, 1), backend.active) == ({"other": script(4, 50) + "done"}, 50)

        def pings_end_it():
            with contextlib.suppress(OSError):
                stalled.socket.sendall(b"\x89\x80mask" * 100)
            return backend.cancelled == 50

        wait_until(pings_end_it)


def test_a_message_can_come_in_fragments_up_to_a_limit(ws, monkeypatch):
    message = json.dumps(completion("a", 1))
    monkeypatch.setattr(websocket_connection, "MAX_FRAGMENTS", len(message) + 1)  # the client ends with an empty one
    ws.send(list(message))
    assert texts(ws, 1) == {"a": "edone"}
    ws.socket.sendall(b"\x01\x80mask" + b"\x00\x80mask" * (len(message) + 5))
    with pytest.raises(ConnectionClosed) as raised:
        ws.recv(20)
    assert (raised.value.rcvd.code, "fragments" in raised.value.rcvd.reason) == (1009, True)


def test_a_request_that_lost_its_upgrade_header_is_told_so(server):
    reply = server.get("/v1/ws")
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "upgrade_required")


def test_draining_lets_running_requests_finish_and_then_closes(server, ws, backend):
    backend.hold_at = 1
    send(ws, completion("old", 2))
    assert brief(ws) == ("old", "e")
    server.server.gate.state = "draining"
    send(ws, completion("new"))
    assert receive(ws).items() >= {"id": "new", "status": 503}.items()
    assert refusal(server)[0] == 503
    backend.release.set()
    assert texts(ws, 1) == {"old": "fdone"}
    with pytest.raises(ConnectionClosed) as raised:
        ws.recv(20)
    assert (raised.value.rcvd.code, "draining" in raised.value.rcvd.reason) == (1012, True)


def test_a_page_from_another_origin_is_refused_by_default(server):
    assert refusal(server, origin="https://app.example.com")[0] == 403
    with connect(server, origin=server.url) as own:
        assert own.response.status_code == 101


def test_the_key_comes_in_a_header_or_a_subprotocol_over_tls_and_from_allowed_origins(backend, tmp_path):
    def offering(key):
        return ["jaxserve", "api-key." + base64.urlsafe_b64encode(key.encode()).decode().rstrip("=")]

    certificate, private_key = make_identity(tmp_path, "ws")
    settings = {"ssl_certfile": certificate, "ssl_keyfile": private_key, "allowed_origins": "https://a.example"}
    tls = {"ssl": ssl.create_default_context(cafile=certificate)}
    # This client reads on one thread while it writes on another. Under TLS 1.3 its handshake now and then hangs.
    tls["ssl"].maximum_version = ssl.TLSVersion.TLSv1_2
    with serving(backend, api_key=KEY, **settings) as keyed:
        for wrong in (None, offering("wrong"), ["jaxserve", "api-key.a"], ["jaxserve", "api-key._w"]):
            assert refusal(keyed, subprotocols=wrong, **tls)[0] == 401
        assert refusal(keyed, subprotocols=offering(KEY), origin="https://b.example", **tls)[0] == 403
        assert "'jaxserve' too" in refusal(keyed, subprotocols=offering(KEY)[1:], **tls)[1]
        browser = {"subprotocols": offering(KEY), "origin": "https://a.example"}
        for options, agreed in (
            ({"additional_headers": {"authorization": f"Bearer {KEY}"}}, None),
            (browser, "jaxserve"),
        ):
            with connect(keyed, **options, **tls) as ws:
                send(ws, completion("a", 1))
                assert (ws.subprotocol, texts(ws, 1)) == (agreed, {"a": "edone"})
