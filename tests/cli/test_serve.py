"""`jaxserve serve` as a process. Importing JAX fails in it, so these also show that the API and the CLI need none."""

import contextlib
import json
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from jaxserve import Client, SamplingParams
from jaxserve.cli.demo import lines_to_paste
from jaxserve.protocol import Unavailable
from tests.scripted import script, wait_until

FIVE = SamplingParams(max_tokens=5)


def started_stream(client):
    stream = client.stream("abc", FIVE)
    assert [next(stream).text for _ in range(2)] == ["e", "f"]
    return stream


@contextlib.contextmanager
def http_stream(server):
    """The data of its events."""
    body = {"prompt": "abc", "max_tokens": 5, "stream": True}
    with httpx.stream("POST", f"{server.url}/v1/completions", json=body, trust_env=False, timeout=60) as response:
        yield (line.removeprefix("data: ") for line in response.iter_lines() if line)


def test_sigterm_under_load_fails_health_at_once_and_lets_running_requests_finish(spawn, tmp_path):
    (tmp_path / "hold").touch()
    server = spawn("serve", tmp_path).ready()
    with Client(server.address) as client, ThreadPoolExecutor() as pool, http_stream(server) as events:
        streams = [started_stream(client) for _ in range(7)]
        unary = pool.submit(client.generate, "abc", FIVE)
        wait_until(lambda: re.search(r"num_requests_running\S+ \S+ 9.0", server.metrics()))
        server.send_signal(signal.SIGTERM)
        server.read_until("Draining 9 requests")
        assert server.state() == "draining"
        with pytest.raises(Unavailable, match="draining"):
            client.generate("abc")
        (tmp_path / "release").touch()
        assert ["".join(event.text for event in stream) for stream in streams] == ["ghi"] * 7
        *chunks, end = events
        assert ("".join(json.loads(chunk)["choices"][0]["text"] for chunk in chunks), end) == ("efghi", "[DONE]")
        assert unary.result()[0].outputs[0].text == "efghi"
        assert server.finish() == 0


@pytest.mark.parametrize(("grace", "signals"), [(0.1, 1), (600, 2)], ids=["grace period ends", "second Ctrl-C"])
def test_requests_that_cannot_be_waited_for_end_as_unavailable(spawn, tmp_path, grace, signals):
    (tmp_path / "hold").touch()
    server = spawn("serve", tmp_path, "--grace-period", grace).ready()
    with Client(server.address) as client, http_stream(server) as events:
        stream = started_stream(client)
        server.send_signal(signal.SIGINT)
        server.read_until("Draining 2 requests")
        if signals == 2:
            server.send_signal(signal.SIGINT)
        with pytest.raises(Unavailable, match="the server closed before"):
            next(stream)
        assert json.loads(list(events)[-1])["error"]["code"] == "unavailable"
    assert server.finish() == 0


def test_a_dead_engine_fails_health_and_ends_the_process_even_if_closing_hangs(spawn, tmp_path):
    for name in ("hold", "stuck"):
        (tmp_path / name).touch()
    server = spawn("serve", tmp_path).ready()
    with Client(server.address) as client:
        stream = started_stream(client)
        (tmp_path / "dead").touch()
        server.read_until("error: the engine has failed.*a step has hung")
        assert server.state() == "failed"
        with pytest.raises(Unavailable):
            next(stream)
    assert server.finish() == 1


def test_a_loading_server_answers_health_and_stops_on_a_signal(spawn, tmp_path):
    (tmp_path / "loading").touch()
    server = spawn("serve", tmp_path).listening()
    assert server.state() == "loading"
    server.send_signal(signal.SIGTERM)
    assert server.finish() == 0


def test_a_port_in_use_gives_one_line_and_a_failing_status(spawn, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        server = spawn("serve", tmp_path, "--grpc-port", port)
        assert server.finish() == 1
    assert re.fullmatch(f"error: port {port} on 127.0.0.1 is already in use;.* --grpc-port\n", server.seen)


def test_the_demo_streams_an_answer_prints_lines_that_work_and_keeps_serving(spawn, tmp_path, pytestconfig):
    server = spawn("serve", tmp_path, "--demo").ready()
    server.read_until("Serving until Ctrl-C")
    assert script(len('<user>"In two sentences, why is the sky blue?"'), 96) in server.seen
    lines = [line for line in server.seen.splitlines() if line.startswith("  ")]
    assert len(lines) >= 4
    pasted = subprocess.run(
        ["sh", "-e", "-c", "\n".join(lines)],
        cwd=pytestconfig.rootpath,
        input="Hi\n",
        capture_output=True,
        text=True,
    )
    assert pasted.returncode == 0, pasted.stderr
    assert pasted.stdout.count(script(len('<user>"Name three planets."'), 64) + "\n") == 1  # from Python
    assert "16 requests in" in pasted.stdout
    assert pasted.stdout.endswith(script(len('<user>"Hi"'), 512) + "\n")
    assert "Traceback" not in pasted.stderr
    assert server.state() == "serving"


def test_a_model_with_no_chat_template_gets_no_line_that_chats():
    assert not [line for line in lines_to_paste("127.0.0.1:1", "http://127.0.0.1:2", False) if "chat" in line]


def test_a_plain_server_starts_without_the_libraries_of_oidc_and_with_the_collector_on(pytestconfig):
    program = """
import gc, sys
from jaxserve.cli.importing import import_quickly
import_quickly("jaxserve.fleet.parts")
print(gc.isenabled(), *sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", program], cwd=pytestconfig.rootpath, text=True)
    collecting, *loaded = output.split()
    assert collecting == "True"
    assert "jaxserve.fleet.tenants.keys" in loaded
    assert not {"jwt", "cryptography", "httpx"} & set(loaded)


def test_no_module_of_the_api_the_client_or_the_cli_imports_jax(pytestconfig):
    program = """
import importlib, pkgutil, sys
import jaxserve.api, jaxserve.cli, jaxserve.protocol
from jaxserve import AsyncClient, Client, RequestOutput, SamplingParams
for package in (jaxserve.api, jaxserve.cli, jaxserve.protocol):
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        importlib.import_module(module.name)
print(*sys.modules)
"""
    loaded = set(subprocess.check_output([sys.executable, "-c", program], cwd=pytestconfig.rootpath, text=True).split())
    assert {"jaxserve.api.grpc.server", "jaxserve.api.http.app", "jaxserve.cli.load"} <= loaded
    assert not loaded & {"jax", "jaxlib", "flax", "pallas_kernels", "sharding"}
