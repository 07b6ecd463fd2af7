"""A hub on loopback, for the real client. The `hub` fixture also gives it empty caches."""

import hashlib
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, parse_qsl, unquote, urlsplit

import huggingface_hub
import pytest

COMMIT = "c0" * 20


class MockHub(ThreadingHTTPServer):
    """org/m has `files` at `commit`, until something is published under that name."""

    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.commit, self.ranges = files, COMMIT, True
        self.downloads, self.failing, self.tokens = [], set(), set()
        self.damaging = set()
        self.repos, self.facts, self.sizes = {}, {}, {}
        self.reachable = {self.server_address}

    def publish(self, repo, files, ref="main", **facts):
        """Add a commit. `facts` are fields of the hub's description, such as `downloads`."""
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.repos.setdefault(repo, {}).update(dict.fromkeys((ref, commit), (commit, files)))
        self.facts[repo] = facts
        return commit

    def revision(self, repo, ref):
        if repo in self.repos:
            return self.repos[repo].get(ref or "main")
        return (self.commit if ref in (None, "main") else ref), self.files

    def describe(self, repo, ref=None):
        commit, files = self.revision(repo, ref)
        siblings = [{"rfilename": name} for name in files]
        return {"id": repo, "sha": commit, "siblings": siblings, **self.facts.get(repo, {})}

    def tree(self, repo, ref):
        """`sizes` lets a small file stand for a large one."""
        return [
            {"type": "file", "path": name, "size": self.sizes.get(name, len(content))}
            | hashes_of(name, content)
            for name, content in self.revision(repo, ref)[1].items()
        ]


def hashes_of(name, content):
    """Weights are in Git LFS, and so have a SHA-256 beside git's own hash."""
    hashes = {"oid": hashlib.sha1(f"blob {len(content)}\0".encode() + content).hexdigest()}
    if name.endswith((".safetensors", ".gguf")):
        lfs = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
        return hashes | {"lfs": lfs}
    return hashes


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        hub.tokens.add(self.headers["Authorization"])
        self.commit = hub.commit
        if url.path == "/api/models":
            found = [hub.describe(repo) for repo in hub.repos if query["search"] in repo.lower()]
            found.sort(key=lambda each: -each.get(query["sort"], 0))
            wanted = {"id", *parse_qs(url.query)["expand"]}
            found = [{key: each[key] for key in wanted & each.keys()} for each in found]
            return self.reply(200, json.dumps(found).encode())
        asked = re.fullmatch("/api/models/([^/]+/[^/]+)(?:/(?:revision|tree)/(.+))?()", url.path)
        asked = asked or re.fullmatch("/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", url.path)
        repo, ref, name = (part and unquote(part) for part in asked.groups())
        if repo not in ("org/m", *hub.repos):
            return self.reply(401, b"", "GatedRepo" if "gated" in repo else "RepoNotFound")
        if not (revision := hub.revision(repo, ref)):
            return self.reply(404, b"", "RevisionNotFound")
        self.commit, files = revision
        if not name:
            answer = hub.tree if "/tree/" in url.path else hub.describe
            self.reply(200, json.dumps(answer(repo, ref)).encode())
        elif name not in files:
            self.reply(404, b"", "EntryNotFound")
        elif self.command == "GET" and name in hub.failing:
            self.reply(403, b"")
        elif part := hub.ranges and re.fullmatch(r"bytes=0-(\d+)", self.headers["Range"] or ""):
            self.reply(206, files[name][: int(part[1]) + 1])
        else:
            hub.downloads += [name] if self.command == "GET" else []
            hashes = hashes_of(name, files[name])
            content = files[name][:-4] + b"junk" if name in hub.damaging else files[name]
            self.reply(200, content, etag=hashes.get("lfs", hashes)["oid"])

    do_HEAD = do_GET

    def reply(self, status, body, error=None, etag=""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{etag}"')
        self.send_header("X-Repo-Commit", self.commit)
        if error:
            self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def hub(sharded, tmp_path, monkeypatch):
    unused = {"pytorch_model.bin": b"x", "onnx/model.onnx": b"x", "README.md": b"x"}
    server = MockHub(files_of(sharded) | unused)
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", address)
    files = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "shared"))
    resolve = socket.getaddrinfo

    def only_the_mock(host, port, *args, **options):
        if (host, port) not in server.reachable:
            pytest.fail(f"the client tried to reach {host}")
        return resolve(host, port, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_the_mock)
    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield server
    server.shutdown()
    server.server_close()
    thread.join()


def go_offline(monkeypatch):
    """From here on, any use of the network fails the test."""

    def refuse(*args, **options):
        pytest.fail("the client used the network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(Handler, "reply", refuse)


@pytest.fixture(params=[True, False], ids=["links", "no links"])
def links(request, monkeypatch):
    """Whether the hub's client makes symbolic links. Windows lets few users make them."""
    if request.param and huggingface_hub.constants.HF_HUB_DISABLE_SYMLINKS:
        pytest.skip("needs symbolic links")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_SYMLINKS", not request.param)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_SYMLINKS_WARNING", True)
    return request.param
