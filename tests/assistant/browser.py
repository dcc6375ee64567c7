"""The system's Chromium, and a relay whose connections a test can cut."""

import contextlib
import shutil
import socket
import socketserver
import threading

import pytest

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    flags = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with (
        sync_playwright() as driver,
        contextlib.closing(driver.chromium.launch(executable_path=CHROMIUM, args=flags)) as browser,
    ):
        yield browser


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads, block_on_close = True, False

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), None)
        self.port, self.up, self.url, self._open = port, True, f"http://127.0.0.1:{self.server_address[1]}", []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def finish_request(self, near, _):
        if self.up:
            with socket.create_connection(("127.0.0.1", self.port)) as far:
                self._open += [near, far]
                threading.Thread(target=_copy, args=[near, far], daemon=True).start()
                _copy(far, near)

    def cut(self):
        self.up = False
        for each in self._open:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def __exit__(self, *_):
        self.shutdown()
        self.cut()
        self.server_close()


def _copy(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(2**16):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)
