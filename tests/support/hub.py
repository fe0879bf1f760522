"""A stand-in for the Hugging Face Hub and its CDN, with one dataset."""

import hashlib
import json
import re
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace
from urllib.parse import parse_qs, quote, unquote, urlsplit

from tests.support.proxy import http_server

REPOSITORY = "hf://datasets/some/set"


class Hub(BaseHTTPRequestHandler):
    """`state.commits` has each commit's files. A commit's id is its number, and main is the last."""

    state: SimpleNamespace

    def log_message(self, *_):
        pass

    def do_GET(self):
        path, state = unquote(urlsplit(self.path).path), self.state
        if found := re.fullmatch(r"/cdn/(\d+)/(\d+)/(.*)", path):
            return self.from_cdn(int(found[1]), state.commits[int(found[2])][found[3]])
        state.counted.append(path)
        if state.limits:
            return self.answer(429, headers=state.limits.pop())
        if re.match(r"(/api)?/datasets/set/(revision|tree|paths-info|resolve)/\w+", path):  # its name of old
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            return self.answer(307, headers={"Location": self.path.replace("/set/", "/some/set/", 1)})
        if not (found := re.fullmatch(r"(?:/api)?/datasets/some/set/([\w-]+)/(\w+)/?(.*)", path)):
            return self.answer(401, headers={"X-Error-Code": "RepoNotFound"})
        what, revision, name = found.groups()
        number = len(state.commits) - 1 if revision == "main" else int(revision)
        files = state.commits[number]
        entries = [
            {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for path, data in files.items()
        ]
        if what == "revision":
            return self.answer(200, {"id": "some/set", "sha": f"{number:040}"})
        if what == "paths-info":
            paths = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            return self.answer(200, [entry for entry in entries if entry["path"] in paths])
        if what == "tree" and (below := [e for e in entries if not name or e["path"].startswith(f"{name}/")]):
            return self.answer(200, below)
        if what == "resolve" and name in files:  # Every file is a Xet file.
            digest = hashlib.sha256(files[name]).hexdigest()
            headers = {"X-Linked-Etag": f'"{digest}"', "X-Linked-Size": len(files[name]), "X-Xet-Hash": digest}
            if self.headers.get("Accept") == "application/vnd.xet-fileinfo+json":
                return self.answer(200, {"hash": digest, "size": len(files[name])}, headers)
            return self.answer(
                302, headers=headers | {"Location": f"{state.cdn}/cdn/{state.epoch}/{number}/{quote(name)}"}
            )
        return self.answer(404, headers={"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_POST = do_GET

    def from_cdn(self, epoch, data):
        if epoch != self.state.epoch or "Authorization" in self.headers:
            return self.answer(403)
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            data = data[int(span[1]) : int(span[2]) + 1]
        self.state.fetched += len(data)
        return self.answer(206 if span else 200, data)

    def answer(self, status, body=b"", headers=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


@contextmanager
def serving_hub():
    """Yield the state of a new Hub. Its `options` have the endpoint."""
    state = SimpleNamespace(commits=[], counted=[], limits=[], fetched=0, epoch=0)
    handler = type("Handler", (Hub,), {"state": state})
    with http_server(handler) as address, http_server(handler) as state.cdn:
        state.options = {"endpoint": address}
        yield state
