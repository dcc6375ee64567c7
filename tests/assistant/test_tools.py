import asyncio
import base64
import contextlib
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from jaxserve.assistant.config import Python
from jaxserve.assistant.tools.sandbox import Sandbox
from tests.assistant.conftest import RETRIEVAL, refused, searching, store_of
from tests.assistant.models import Reader, Talker, calling
from tests.fleet.cluster import tenants
from tests.media import cases

PYTHON, CODE = {"tools": {"python": {}, "max_calls": 3}}, {"type": "code_interpreter", "container": {"type": "auto"}}


@contextlib.contextmanager
def site(pages):
    """On loopback. A page is its bytes, or the place that it redirects to. Gives the host, and the paths asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            page = pages.get(self.path.partition("?")[0])
            self.send_response(500 if page is None else 302 if isinstance(page, str) else 200)
            self.send_header("location", page if isinstance(page, str) else "")
            self.end_headers()
            self.wfile.write(page if isinstance(page, bytes) else b"")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_the_sandbox_stops_what_it_should_and_goes_on(tmp_path):
    (own := tmp_path / "own.txt").write_text("private")
    with site({}) as (host, asked):
        expected = {
            "while True: pass": (False, "time limit of 0.3 s"),
            "x = []\nwhile True: x.append('a' * 10**6 + str(len(x)))": (False, "16 MB"),
            "'a' * 10**12": (False, "16 MB"),
            "9 ** 9 ** 9 ** 9": (False, "Error|Stopped"),
            "while True: print('a' * 50)": (False, "200 characters"),
            f"print(open({str(own)!r}).read())": (False, "no files"),
            f"from pathlib import Path\nPath({str(own)!r}).write_text('changed')": (False, "no files"),
            f"import socket\nsocket.create_connection(('127.0.0.1', {host.partition(':')[2]}))": (False, "network"),
            "import subprocess": (False, "processes"),
            "def f(): f()\nf()": (False, "RecursionError"),
            "print('so far')\n1 / 0": (False, "so far\nZeroDivisionError: division by zero (line 2)"),
            "def (": (False, "SyntaxError"),
            "import math\nx = 6\nprint('hi')\nmath.factorial(x)": (True, "hi\n720\n"),
            "y = 'é'; (y * 2)": (True, "'éé'\n"),
            "x": (False, "NameError"),
        }

        async def run():
            async with contextlib.AsyncExitStack() as stack:
                stack.push_async_callback((sandbox := Sandbox(Python(seconds=0.3, memory_mb=16), 200)).close)
                return [await sandbox.run(code) for code in expected]

        for (code, (done, told)), result in zip(expected.items(), asyncio.run(run()), strict=True):
            assert result[0] == done, (code, result)
            assert any(each in result[1] for each in told.split("|")), (code, result)
            assert "private" not in result[1]
        assert (own.read_text(), asked) == ("private", [])


def test_the_model_reads_what_its_code_printed_and_so_does_a_later_turn(serve):
    client = (node := serve(PYTHON, Talker(calling("run_python", code="6 * 7"), "It is 42."))).client()
    with client.responses.stream(model="talker", input="Six sevens?", tools=[CODE]) as stream:
        numbers, response = [event.sequence_number for event in stream], stream.get_final_response()
    call = response.output[0]
    assert (call.code, call.outputs[0].logs, response.output_text) == ("6 * 7", "42\n", "It is 42.")
    assert numbers == list(range(len(numbers)))
    assert response.usage.input_tokens == sum(map(len, node.backend.prompts))
    assert node.backend.prompts[1].endswith("<tool>42\n")
    client.responses.create(previous_response_id=response.id, input="Sure?", tools=[CODE])
    client.responses.create(input=[{"role": "user", "content": "Six sevens?"}, *response.output], tools=[CODE])
    assert all(each.startswith(node.backend.prompts[1]) for each in node.backend.prompts[2:])


@pytest.mark.parametrize(("options", "count"), [({}, 3), ({"max_tool_calls": 1}, 1), ({"max_tool_calls": 50}, 3)])
def test_a_model_that_never_stops_calling_is_made_to_answer(serve, options, count):
    client = serve(PYTHON, Talker(calling("run_python", "run_python", code="1"))).client()
    response = client.responses.create(input="Go", tools=[CODE], **options)
    assert [each.type for each in response.output] == ["code_interpreter_call"] * count + ["message"]
    assert response.status == "completed"


def test_the_callers_own_function_ends_the_loop(serve):
    client = serve(PYTHON, Talker(calling("run_python", "mine", code="1"))).client()
    response = client.responses.create(input="Go", tools=[CODE, {"type": "function", "name": "mine"}])
    assert sorted(each.type for each in response.output) == ["code_interpreter_call", "function_call"]


def test_a_tenant_has_only_its_tools(serve):
    node = serve(PYTHON | {"tenants": {"plain": {"tools": []}}}, policy=tenants(plain={}, acme={}))
    for key, tool in (
        ("plain", CODE),
        ("acme", {"type": "web_search"}),
        ("acme", {"type": "mcp", "server_label": "x"}),
    ):
        with refused(403, "the tools that you have"):
            node.client(key).responses.create(input="Go", tools=[tool])


def test_the_model_can_choose_its_own_search(serve):
    own = {"retrieval": RETRIEVAL["retrieval"] | {"searches": "model"}}
    node = serve(own, Talker(calling("search_files", query="honey"), "Bees [1]."), Reader())
    store, _ = store_of(node.client(), {"bees.txt": "Bees make honey."})
    search, message = node.client().responses.create(input="Who?", tools=searching(store)).output
    assert (search.queries, message.content[0].annotations[0].filename) == (["honey"], "bees.txt")
    assert node.backend.prompts[1].endswith("<tool>[1] bees.txt\nBees make honey.")


@pytest.mark.parametrize("provider", ["searxng", "brave"])
def test_web_results_are_read_and_cited(serve, provider):
    results = [
        {"url": url, "title": "The <b>Nile</b>", "content": "It flows north.", "description": "It flows north."}
        for url in ("javascript:alert(1)", "https://other.example/", "https://en.rivers.example/nile")
    ]
    pages = {
        "/s": json.dumps({"results": results} if provider == "searxng" else {"web": {"results": results}}).encode()
    }
    with site(pages) as (host, asked):
        own = {"tools": {"web_search": {"provider": provider, "url": f"http://{host}/s"}}}
        node = serve(own, Talker(*[calling("search_web", query="nile & more"), "North [1]."] * 2))
        tool = {"type": "web_search", "filters": {"allowed_domains": ["rivers.example"]}}
        (citation,) = node.client().responses.create(input="Where?", tools=[tool]).output[1].content[0].annotations
        assert (citation.url, citation.title) == ("https://en.rivers.example/nile", "The Nile")
        assert asked[0].startswith("/s?q=nile+%26+more&")
        pages.clear()
        response = node.client().responses.create(input="Where?", tools=[tool])
    assert (response.output[0].status, response.status) == ("failed", "completed")
    assert node.backend.prompts[-1].endswith("The search failed.")


def test_an_mcp_server_has_a_session_for_each_tenant_and_can_die(serve):
    listed = {
        "command": [sys.executable, str(Path(__file__).with_name("mcp_server.py"))],
        "allowed_tools": ["count", "die"],
    }
    node = serve({"tools": {"mcp": {"c": listed}}}, policy=tenants(acme={}, other={}))
    tool = {"type": "mcp", "server_label": "c", "require_approval": "never"}

    def call(key, name, **arguments):
        node.backend.replies = [calling(f"c_{name}", **arguments), "Done."]
        return node.client(key).responses.create(input="Go", tools=[tool]).output[0]

    assert [call(key, "count", step=10).output for key in ("acme", "acme", "other")] == [
        "count 10",
        "count 20",
        "count 10",
    ]
    assert [each["function"]["name"] for each in node.backend.requests[0].turn.tools] == ["c_count", "c_die"]
    assert [call("acme", "count", step="x").status, call("acme", "die").status] == ["failed", "failed"]
    assert call("other", "count", step=1).output == "count 2"
    with site({}) as (host, asked), refused(400, "only the operator's servers"):
        node.client("acme").responses.create(input="Go", tools=[tool | {"server_url": f"http://{host}/"}])
    assert not asked


def test_an_image_is_fetched_only_from_a_listed_host(serve):
    image = cases.saved(cases.picture((9, 9)))
    with (
        site({"/a": image}) as (unlisted, reached),
        site({"/a": image, "/b": "/a", "/c": f"http://{unlisted}/a"}) as (host, _),
    ):
        node = serve({"images": {"allowed_hosts": [host]}}, Talker(sees_images=True))

        def ask(url):
            content = [{"type": "image_url", "image_url": {"url": url}}]
            node.client().chat.completions.create(model="talker", messages=[{"role": "user", "content": content}])

        ask(f"http://{host}/b")
        node.client().responses.create(
            input=[{"role": "user", "content": [{"type": "input_image", "image_url": f"http://{host}/a"}]}]
        )
        ask(f"data:image/png;base64,{base64.b64encode(image).decode()}")
        assert [each.images[0].data for each in node.backend.requests] == [image] * 3
        for url in (f"http://{unlisted}/a", f"http://{host}/c", f"http://{host}@{unlisted}/a"):
            with refused(400, "allowed_hosts"):
                ask(url)
        image_at = {"type": "input_image", "image_url": f"http://{unlisted}/a"}
        name = node.client().conversations.create(items=[{"role": "user", "content": [image_at]}]).id
        node.client().responses.create(conversation=name, input="Go on")
        assert "no longer available" in node.backend.prompts[-1]
        assert not reached
