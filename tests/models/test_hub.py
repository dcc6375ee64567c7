import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants, hf_api

from jaxserve.models import hub
from jaxserve.protocol import ConfigError

FILES = {"config.json": b"{}", "voice/weights.bin": b"weights", "README.md": b"unwanted"}
WANTED = ["*.json", "voice/*"]


class Mirror(BaseHTTPRequestHandler):
    """Has the branch `main` of org/model, and names a commit for it that it cannot list."""

    def do_GET(self):
        path = urlsplit(self.path).path
        name = path.removeprefix("/org/model/resolve/main/")
        if path in ("/api/models/org/model", "/api/models/org/model/revision/main"):
            self.reply(200, json.dumps({"id": "org/model", "sha": "a" * 40}).encode())
        elif path == "/api/models/org/model/tree/main":
            listed = [{"type": "file", "path": name, "size": len(body), "oid": "0"} for name, body in FILES.items()]
            self.reply(200, json.dumps(listed).encode())
        elif name in FILES:
            self.reply(200, FILES[name], self.server.commits.get(name, "b" * 40))
        else:
            self.reply(self.server.otherwise, b"")

    do_HEAD = do_GET

    def reply(self, status, body, commit=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if commit:
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.commits, server.otherwise = {}, 404
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_a_mirror_that_keeps_only_branches_gives_the_files_asked_for_and_they_open_offline(mirror, monkeypatch):
    folder = hub.fetch("org/model", None, WANTED)
    found = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    assert found == {"config.json": b"{}", "voice/weights.bin": b"weights"}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert hub.fetch("org/model", None, WANTED) == folder


def test_files_of_two_commits_are_never_mixed(mirror):
    mirror.commits["voice/weights.bin"] = "c" * 40
    with pytest.raises(ConfigError, match="changed on the hub meanwhile; try again"):
        hub.fetch("org/model", None, WANTED)


def test_a_refusal_is_reported_and_nothing_is_downloaded(mirror, tmp_path):
    mirror.otherwise = 403
    with pytest.raises(ConfigError, match=r"could not be downloaded: .*403"):
        hub.fetch("org/model", None, WANTED)
    assert not list(tmp_path.rglob("config.json"))
