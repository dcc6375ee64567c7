"""Starts jaxserve or llama.cpp on loopback, times its start, and reads its memory."""

import contextlib
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import httpx

from jaxserve.protocol import JaxserveError

HOST = "127.0.0.1"
START_SECONDS = 600
STOP_SECONDS = 30


@dataclass(frozen=True)
class Server:
    address: str  # as the load generator takes it
    url: str  # of its HTTP port
    pid: int
    ready_seconds: float  # from the start of the process to the first healthy answer

    def memory(self) -> dict[str, int]:
        """Resident bytes, at their highest so far and now. Mapped files count."""
        status = dict(line.split(":", 1) for line in Path(f"/proc/{self.pid}/status").read_text().splitlines())
        return {name: int(status[key].split()[0]) * 1024 for name, key in (("peak", "VmHWM"), ("after", "VmRSS"))}


def jaxserve(model: str, flags: Sequence[str]) -> contextlib.AbstractContextManager[Server]:
    grpc_port, port = free_ports(2)
    command = [sys.executable, "-m", "jaxserve", "serve", model, *flags]
    return _serve([*command, "--grpc-port", str(grpc_port), "--port", str(port)], port, f"{HOST}:{grpc_port}")


def llama_server(program: Path, gguf: Path, flags: Sequence[str]) -> contextlib.AbstractContextManager[Server]:
    (port,) = free_ports(1)
    command = [str(program), "-m", str(gguf), *flags, "--offline", "--host", HOST, "--port", str(port)]
    return _serve(command, port, f"http://{HOST}:{port}")


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def _serve(command: list[str], port: int, address: str) -> Iterator[Server]:
    with tempfile.TemporaryFile() as log, httpx.Client(trust_env=False) as client:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            while not _healthy(client, port):
                if process.poll() is not None or time.perf_counter() - start > START_SECONDS:
                    log.seek(0)
                    ending = log.read()[-2000:].decode(errors="replace")
                    raise JaxserveError(f"`{' '.join(command)}` did not become ready. Its output ends:\n{ending}")
                time.sleep(0.1)
            yield Server(address, f"http://{HOST}:{port}", process.pid, time.perf_counter() - start)
        finally:
            process.terminate()
            try:
                process.wait(STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def _healthy(client: httpx.Client, port: int) -> bool:
    try:
        return client.get(f"http://{HOST}:{port}/health").status_code == 200
    except httpx.TransportError:
        return False
