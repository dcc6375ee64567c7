"""Replicas, gateways and Redis on loopback, and an HTTP caller."""

import asyncio
import contextlib
import hashlib
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from statistics import quantiles
from typing import Any

import aiohttp
import yaml

from benchmarks.servers import HOST, START_SECONDS, free_ports
from jaxserve.protocol import JaxserveError

Json = dict[str, Any]


class Refused(JaxserveError):
    def __init__(self, status: int, retry_after: str | None, text: str) -> None:
        super().__init__(text)
        self.status, self.retry_after = status, retry_after


class Node:
    def __init__(self, fleet: "Processes", command: Sequence[str]) -> None:
        self._fleet, (port, grpc_port) = fleet, free_ports(2)
        self.url, self.address = f"http://{HOST}:{port}", f"{HOST}:{grpc_port}"
        self._command = [sys.executable, "-m", *command, f"--port={port}", f"--grpc-port={grpc_port}"]
        self._log = fleet.folder / f"{port}.log"

    async def start(self) -> "Node":
        with self._log.open("ab") as log:
            self.process = self._fleet.spawn([*self._command, f"--data-dir={self._fleet.folder}/data"], log)
        end = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < end:
            with contextlib.suppress(aiohttp.ClientError):
                async with self._fleet.http.get(f"{self.url}/health") as reply:
                    if reply.ok:
                        return self
            await asyncio.sleep(0.1)
        raise JaxserveError(f"a server did not start:\n{self._log.read_text()[-2000:]}")

    async def ended(self) -> None:
        await asyncio.to_thread(self.process.wait)

    async def metric(self, pattern: str) -> float:
        """The sum of the series that start with it."""
        async with self._fleet.http.get(f"{self.url}/metrics") as reply:
            return sum(map(float, re.findall(rf"^{pattern}\S* (\S+)$", await reply.text(), re.M)))

    async def stream(self, body: Json, key: str = "", path: str = "completions") -> AsyncIterator[Json]:
        headers = {"authorization": f"Bearer {key}"}
        async with self._fleet.http.post(
            f"{self.url}/v1/{path}", json=body | {"stream": True}, headers=headers
        ) as reply:
            if not reply.ok:
                raise Refused(reply.status, reply.headers.get("retry-after"), await reply.text())
            async for line in reply.content:
                if line.startswith(b"data: {"):
                    if "error" in (chunk := json.loads(line[6:])):
                        raise Refused(200, None, chunk["error"]["message"])
                    yield chunk

    async def first_token(self, body: Json, key: str = "") -> float:
        """Its milliseconds. The stream is read to its end."""
        began = time.perf_counter()
        times = [time.perf_counter() async for _ in self.stream(body, key)]
        return 1000 * (times[0] - began)


class Processes:
    def __init__(self, model: str) -> None:
        self.model, self._cleanup = model, contextlib.AsyncExitStack()

    async def __aenter__(self) -> "Processes":
        self.folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()))
        session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(900))
        self.http = await self._cleanup.enter_async_context(session)
        self.redis = f"--redis=redis://{HOST}:{(port := free_ports(1)[0])}"
        self.spawn(["redis-server", "--bind", HOST, "--port", str(port), "--save", ""], subprocess.DEVNULL)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._cleanup.aclose()

    def spawn(self, command: list[str], log: Any) -> subprocess.Popen[bytes]:
        process = self._cleanup.enter_context(
            subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        )
        self._cleanup.callback(process.kill)
        return process

    async def replica(self, *flags: str) -> Node:
        return await Node(
            self, ["jaxserve", "serve", self.model, "--max-model-len=2048", "--num-pages=2048", *flags]
        ).start()

    async def gateway(self, replicas: Sequence[Node], *flags: str, tiers: Json | None = None, **policy: Any) -> Node:
        """Each of the `tiers` has a tenant, whose key is its name."""
        if tiers:
            keys = {name: f"sha256:{hashlib.sha256(name.encode()).hexdigest()}" for name in tiers}
            policy |= {"tiers": tiers, "tenants": {name: {"tier": name, "keys": [key]} for name, key in keys.items()}}
        (path := self.folder / f"{time.monotonic_ns()}.yaml").write_text(yaml.safe_dump(policy))
        listed = [f"--replica={each.address}" for each in replicas]
        return await Node(self, ["jaxserve", "gateway", *listed, f"--policy={path}", *flags]).start()


def percentiles(milliseconds: Sequence[float]) -> dict[str, float]:
    cuts = quantiles(milliseconds, n=20, method="inclusive")
    return {"p50 ms": round(cuts[9], 2), "p95 ms": round(cuts[18], 2)}
