"""hf://, through huggingface_hub's client, against a stand-in for the Hub and its CDN."""

import hashlib
import io
import json
import re
import time
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace
from urllib.parse import parse_qs, quote, unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill
from shardmill.errors import ShardmillError
from shardmill.sources.listing import list_sources
from shardmill.storage import Location
from shardmill.tasks.plan.planner import make_plan
from tests.support.building import build, column, job, jsonl
from tests.support.files import parquet
from tests.support.proxy import http_server

REPOSITORY = "hf://datasets/some/set"
TEXTS = [hashlib.sha256(b"%d" % number).hexdigest() * 8 for number in range(6000)]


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


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "dummy")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", False)
    state = SimpleNamespace(commits=[], counted=[], limits=[], fetched=0, epoch=0)
    handler = type("Handler", (Hub,), {"state": state})
    with http_server(handler) as address, http_server(handler) as state.cdn:
        state.options = {"endpoint": address}
        yield state


def test_a_build_fetches_little_more_than_the_file_and_asks_the_hub_only_a_few_times(hub, tmp_path):
    pq.write_table(pa.table({"text": TEXTS}), sink := io.BytesIO(), row_group_size=100, compression="none")
    data = sink.getvalue()
    hub.commits.append({"data/train-0.parquet": data, "data/test-0.jsonl": jsonl(["held out"]), "README.md": b"# Set"})
    plan = make_plan(job(REPOSITORY, tmp_path, source_options=hub.options))
    hub.fetched = 0
    build(plan=plan)
    assert (column(tmp_path, "text"), column(tmp_path, "text", split="test")) == (TEXTS, ["held out"])
    assert hub.fetched < 1.2 * len(data)
    assert len(hub.counted) < 10, hub.counted


def test_the_ranges_of_a_xet_file_cost_one_request_to_the_hub(hub):
    hub.commits.append({"a": bytes(range(100))})
    file = Location(f"{REPOSITORY}/a", hub.options)
    assert [file.read_range(start, start + 1)[0] for start in range(50)] == list(range(50))
    assert len(hub.counted) == 1


@pytest.mark.parametrize("glob", ["data/*/*.parquet", "**/*.parquet", "data/part-*"])
def test_a_glob_needs_no_listing_for_each_folder(hub, tmp_path, glob):
    hub.commits.append({f"data/part-{n:02}/a.parquet": parquet(pa.table({"text": [str(n)]})) for n in range(30)})
    assert len(list_sources(job(f"{REPOSITORY}/{glob}", tmp_path, source_options=hub.options)).files) == 30
    assert len([path for path in hub.counted if "/tree/" in path]) < 10, hub.counted

    hub.commits.append(hub.commits[0] | {"data/part-07/.hoodie/hoodie.properties": b"x"})
    with pytest.raises(ShardmillError, match="part-07 is an Apache Hudi table"):
        list_sources(job(f"{REPOSITORY}/{glob}", tmp_path, source_options=hub.options))


@pytest.mark.parametrize("source", ["some/set", "some/set/data", "set", "set@main", "set/data", "set/data/*"])
def test_text_files_beside_the_hubs_own_are_no_question(hub, tmp_path, source):
    """This is how roneneldan/TinyStories is laid out."""
    hub.commits.append(
        {
            "README.md": b"---\nlicense: cdla-sharing-1.0\n---\nStories",
            "Evaluation prompts.yaml": b"- Once",
            "Stories-train.txt": b"no",
            "Stories-valid.txt": b"no",
            "Stories_all_data.tar.gz": b"no",
            "data/train-00000-of-00001-2d5a.parquet": parquet(pa.table({"text": ["one"]})),
            "data/validation-00000-of-00001-869c.parquet": parquet(pa.table({"text": ["two"]})),
        }
    )
    built = build(f"hf://datasets/{source}", tmp_path, source_options=hub.options)
    assert {split: column(tmp_path, "text", split=split) for split in built.manifest.splits} == {
        "train": ["one"],
        "validation": ["two"],
    }
    assert not built.warnings


def test_a_build_reads_one_commit_and_the_next_build_sees_the_next(hub, tmp_path):
    options = {"source_options": hub.options, "shard_size": 100}
    hub.commits.append({"a.jsonl": jsonl(["same"]), "b.jsonl": jsonl(["old"])})
    plan = make_plan(job(f"{REPOSITORY}/*.jsonl", tmp_path, **options))
    hub.commits.append(hub.commits[0] | {"b.jsonl": jsonl(["new"]), "c.jsonl": jsonl(["more"])})
    hub.epoch += 1  # and the links that planning got have expired
    build(plan=plan)
    assert column(tmp_path, "text") == ["same", "old"]
    assert build(f"{REPOSITORY}/*.jsonl", tmp_path, **options).built == 2
    assert column(tmp_path, "text") == ["same", "new", "more"]
    build(f"{REPOSITORY}@{0:040}/b.jsonl", tmp_path / "first", **options)
    assert column(tmp_path / "first", "text") == ["old"]


@pytest.mark.parametrize("header", [{"Retry-After": 42}, {"RateLimit": '"resolvers";r=0;t=42'}])
def test_a_rate_limit_is_waited_out(hub, monkeypatch, header):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    hub.commits.append({"a": b"x"})
    hub.limits.append(header)
    assert (Location(f"{REPOSITORY}/a", hub.options).read(), waits) == (b"x", [42])


def test_a_dataset_that_was_uploaded_is_read_at_its_latest_version(hub, tmp_path):
    for version, texts in enumerate((["one"], ["one", "two"]), 1):
        (tmp_path / "in.jsonl").write_bytes(jsonl(texts))
        build(tmp_path / "in.jsonl", output := tmp_path / "out")
        hub.commits.append({name: (output / name).read_bytes() for name in Location(output).walk()})
        dataset = shardmill.Dataset(REPOSITORY, storage_options=hub.options)
        assert (dataset.version, dataset[version - 1]["text"]) == (version, texts[-1])


def test_mistakes_are_named(hub, tmp_path):
    hub.commits.append({"a.jsonl": jsonl(["one"])})
    for source, output, cause in (
        ("hf://datasets/some/other", tmp_path, "some/other.*credentials"),
        (f"{REPOSITORY}/b.jsonl", tmp_path, "doesn't exist"),
        (f"{REPOSITORY}/a.jsonl", f"{REPOSITORY}/out", "can only be read"),
    ):
        with pytest.raises(ShardmillError, match=f"(?s){cause}"):
            build(source, output, source_options=hub.options, output_options=hub.options)
