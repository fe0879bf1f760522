"""Emulators of Google Cloud Storage and Azure Blob Storage, on loopback."""

import base64
import io
import json
import os
import re
import tempfile
from contextlib import contextmanager
from functools import partial
from http.server import HTTPServer
from threading import Thread
from types import SimpleNamespace
from unittest import mock
from urllib.parse import urlsplit

import psutil
from gcp_storage_emulator import server as emulator
from gcp_storage_emulator.handlers.buckets import create_bucket
from gcp_storage_emulator.storage import Storage

from shardmill.storage import Location, remote
from tests.support.servers import free_port, running, wait_for


@contextmanager
def google():
    """The bucket gs://bucket. Yields its `requests`, and a `refusal`: a status with which to answer them all.

    As a role for objects alone would, it refuses the bucket's metadata. The emulator ignores ifGenerationMatch=0,
    so that is added here, as Google documents it. It serves one request at a time.
    """
    storage, state = Storage(use_memory_fs=True), SimpleNamespace(requests=[], refusal=None)
    create_bucket("bucket", storage)

    class Handler(emulator.RequestHandler):
        def parse_request(self):
            if not super().parse_request():
                return False
            state.requests.append((self.command, path := urlsplit(self.path).path))
            status = state.refusal or (403 if re.fullmatch(r".*/b/bucket/?", path) else None)
            if "ifGenerationMatch=0" in self.path:
                body = self.rfile.read(int(self.headers["Content-Length"]))
                self.rfile = io.BytesIO(body)
                name = re.search(rb'"name": "([^"]*)"', body)[1].decode()
                status = status or (412 if name in storage.objects.get("bucket", {}) else None)
            if status:
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps({"error": {"code": status, "message": "Invalid Credentials"}}).encode())
            return not status

    with HTTPServer(("127.0.0.1", 0), partial(Handler, storage)) as server:
        server.socket.listen(128)
        Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            with mock.patch.dict(os.environ, STORAGE_EMULATOR_HOST=f"http://127.0.0.1:{server.server_port}"):
                yield state
        finally:
            server.shutdown()
            remote.forget("gs://bucket")


@contextmanager
def azure(program):
    """The container abfs://container, on Azurite, with a made-up account."""
    port, key = free_port(), base64.b64encode(b"testing-secret").decode()
    flags = ["--blobHost", "127.0.0.1", "--blobPort", port, "--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    connection = f"AccountName=testing;AccountKey={key};BlobEndpoint=http://127.0.0.1:{port}/testing"
    with (
        tempfile.TemporaryDirectory() as folder,
        running([program, *flags], env={"AZURITE_ACCOUNTS": f"testing:{key}"}, cwd=folder) as process,
        mock.patch.dict(os.environ, AZURE_STORAGE_CONNECTION_STRING=connection),
    ):
        wait_for(psutil.Process(process.pid).net_connections)
        Location("abfs://container").fs.mkdir("container")
        try:
            yield
        finally:
            remote.forget("abfs://container")
