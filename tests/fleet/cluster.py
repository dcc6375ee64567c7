"""Real replicas and gateways on free loopback ports, with one event loop on a thread."""

import asyncio
import contextlib
import functools
import hashlib
import json
import threading
from dataclasses import fields

import httpx
import yaml

from jaxserve.batch.service.routes import Batches
from jaxserve.batch.storage import Place
from jaxserve.fleet.folders import Folders
from jaxserve.fleet.gateway import Gateway
from jaxserve.fleet.parts import ReplicaParts
from jaxserve.fleet.settings import FleetConfig, GatewayConfig
from tests.api.serving import Running
from tests.scripted import wait_until


def hashed(key):
    return f"sha256:{hashlib.sha256(key.encode()).hexdigest()}"


def tenants(**tiers):
    """A policy in which each tenant has a tier of its own, and its name as its key."""
    listed = {name: {"tier": name, "keys": [hashed(name)]} for name in tiers}
    return {"tiers": tiers, "tenants": listed, "admin_keys": [hashed("admin")]}


def bearer(key):
    return {"authorization": f"Bearer {key}"} if key else {}


def chunks(reply):
    for line in reply.iter_lines():
        if line.startswith("data: {"):
            yield json.loads(line[6:])


def text_of(some, index=0):
    return "".join(c["text"] for chunk in some for c in chunk["choices"] if c["index"] == index)


class Node(Running):
    def __init__(self, cluster, server, parts, backends=()):
        super().__init__(cluster.loop, server)
        self.parts, self.backend, self.stopped = parts, backends[0] if backends else None, False
        self.http = httpx.Client(base_url=self.url, trust_env=False, verify=False, timeout=30)

    def ask(self, prompt="p", key=None, headers=None, **body):
        return self.http.post("/v1/completions", json={"prompt": prompt} | body, headers=bearer(key) | (headers or {}))

    def text(self, *arguments, **body):
        reply = self.ask(*arguments, **body)
        assert reply.status_code == 200, reply.text
        return reply.json()["choices"][0]["text"]

    @contextlib.contextmanager
    def stream(self, prompt="p", key=None, headers=None, **body):
        options = {"json": {"prompt": prompt, "stream": True} | body, "headers": bearer(key) | (headers or {})}
        with self.http.stream("POST", "/v1/completions", **options) as reply:
            assert reply.status_code == 200, reply.read()
            kept = chunks(reply)  # dropping it would close the connection
            yield kept

    def state_of(self, replica):
        known = self.parts.fleet.replicas.get(replica.address)
        return known and known.state

    def kill(self):
        """As a gateway sees a death."""

        async def vanish():
            for connection in list(self.server._http._server.server_state.connections):
                connection.transport.abort()
            await self.server._grpc._server.stop(0)

        self.run(vanish())
        self.stop()

    def stop(self):
        if not self.stopped:
            self.stopped = True
            self.http.close()
            self.channel.close()
            self.run(self.server.stop(0.01))


class Cluster:
    def __init__(self, folder):
        self.folder, self.nodes, self.loop = folder, [], asyncio.new_event_loop()
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()

    def replica(self, *backends, **settings):
        async def start():
            parts = ReplicaParts(self._take(FleetConfig, settings), Folders(settings.pop("weights_dirs", ())))
            server = parts.server(**self._ports(settings))
            await server.start()
            await server.open(*backends)
            return server, parts

        return self._add(start(), backends)

    def gateway(self, *replicas, wait=True, **settings):
        async def start():
            settings.setdefault("replica", [each.address for each in replicas])
            parts = Gateway(self._take(FleetConfig, settings), self._take(GatewayConfig, settings))
            server = parts.server(**self._ports(settings))
            await server.start()
            parts.start(lambda: parts.join(server))
            return server, parts

        node = self._add(start())
        wait_until(
            lambda: not wait or (node.server.gate.serving and all(node.state_of(r) == "serving" for r in replicas))
        )
        return node

    def write_policy(self, policy):
        (self.folder / "policy.yaml").write_text(yaml.safe_dump(policy))
        return str(self.folder / "policy.yaml")

    def usage(self, count):
        path = self.folder / "usage.jsonl"
        wait_until(lambda: path.read_text().count("\n") >= count)
        return [json.loads(line) for line in path.read_text().splitlines()]

    def close(self):
        async def stop():
            await asyncio.gather(*(node.server.stop(0.01) for node in self.nodes if not node.stopped))
            await asyncio.gather(
                *(t for t in asyncio.all_tasks() - {asyncio.current_task()} if t.cancel()), return_exceptions=True
            )

        for node in self.nodes:
            node.http.close()
            node.channel.close()
        asyncio.run_coroutine_threadsafe(stop(), self.loop).result(20)
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()

    def _take(self, group, settings):
        if isinstance(settings.get("policy"), dict):
            settings["policy"] = self.write_policy(settings["policy"])
        if settings.pop("usage", False):
            settings["usage_log"] = str(self.folder / "usage.jsonl")
        return group(**{spec.name: settings.pop(spec.name) for spec in fields(group) if spec.name in settings})

    def _ports(self, settings):
        batches = functools.partial(Batches, Place.at(self.folder / f"data-{len(self.nodes)}"), 10**8)
        return {"host": "127.0.0.1", "port": 0, "grpc_port": 0, "services": [batches]} | settings

    def _add(self, starting, backends=()):
        self.nodes.append(Node(self, *asyncio.run_coroutine_threadsafe(starting, self.loop).result(20), backends))
        return self.nodes[-1]
