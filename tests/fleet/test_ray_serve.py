"""The Ray Serve application, on a local cluster."""

import subprocess
import sys
import textwrap

import pytest

from jaxserve.protocol import ConfigError
from jaxserve.ray_serve import build
from tests.batch.conftest import here  # noqa: F401
from tests.batch.test_ray import offline  # noqa: F401

SCRIPT = """
import functools, socket, sys, threading, time
import httpx, ray
from ray import serve
from jaxserve import ray_serve
from tests.fleet.cluster import chunks, text_of
from tests.fleet.drawn import Drawn, answer

ray_serve.local.loader = lambda _: functools.partial(Drawn, delay=0.05)
with socket.create_server(("127.0.0.1", 0)) as free:
    port = free.getsockname()[1]
ray.init("local", include_dashboard=False)
serve.start(http_options={"host": "127.0.0.1", "port": port})
scaling = {"max_replicas": "2", "target-requests": "2", "upscale_delay": "0", "downscale_delay": "1", "num_cpus": "0.5"}
serve.run(ray_serve.build({"model": "any", "api_key": "k"} | scaling))
http = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=100)
http.headers["authorization"] = "Bearer k"
assert http.get("/v1/models", headers={"authorization": ""}).status_code == 401
busy, right = True, []

def ask(seed):
    while busy:
        with http.stream("POST", "/v1/completions", json={"prompt": "p", "seed": seed, "stream": True}) as reply:
            right.append(text_of(chunks(reply)) == answer("p", seed, 16))

def reach(count):
    while serve.status().applications["default"].deployments["jaxserve"].replica_states != {"RUNNING": count}:
        time.sleep(0.2)

threads = [threading.Thread(target=ask, args=(seed,)) for seed in range(8)]
reach(1), [thread.start() for thread in threads], reach(2)
busy = False
[thread.join() for thread in threads], reach(1)
print("scaled up and down;", set(right))
serve.shutdown()
"""


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Ray's own
def test_a_setting_is_checked_before_any_engine_starts():
    for args, cause in (
        ({"port": "1"}, "unknown setting 'port'"),
        ({"max_replicas": "x"}, "must be an integer"),
        ({}, "no model"),
    ):
        with pytest.raises(ConfigError, match=cause):
            build(args)


@pytest.mark.slow
@pytest.mark.usefixtures("offline")
def test_engines_are_added_while_requests_queue_and_removed_afterwards(pytestconfig, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(SCRIPT)], capture_output=True, text=True, timeout=280)
    assert "scaled up and down; {True}" in done.stdout, done.stderr[-5000:]
