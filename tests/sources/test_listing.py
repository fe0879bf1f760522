import gzip
import re
from functools import partial
from http.server import SimpleHTTPRequestHandler

import pyarrow as pa
import pytest

from shardmill.errors import UsageError
from tests.support.building import build, column, jsonl, write
from tests.support.files import arrow, parquet, save_to_disk
from tests.support.proxy import http_server


def test_order_and_what_is_passed_over(place, tmp_path):
    noise = [".hidden", "README.md", "_SUCCESS", "sub/.git/config"]
    for name in [
        "z/b.jsonl",
        "z/a.jsonl",
        "z/sub/c.jsonl",
        "z/skip me.jsonl",
        "first.jsonl",
        *(f"z/{n}" for n in noise),
    ]:
        write(place / name, [name])
    write(place / "z/empty.jsonl", b"")
    manifest = build([place / "z", place / "first.jsonl"], tmp_path / "out", exclude=["skip*"]).manifest
    assert column(tmp_path / "out", "text") == ["z/a.jsonl", "z/b.jsonl", "z/sub/c.jsonl", "first.jsonl"]
    assert manifest.passed_over == [f"{place}/z/{name}" for name in noise]
    assert manifest.exclude == ["skip*"]


def test_the_output_is_never_a_source(place):
    write(place / "a.jsonl", ["one"])
    assert build(place, place / "out").is_new
    assert not build(place, place / "out").is_new
    with pytest.raises(UsageError, match="inside the output"):
        build(place, place)


def test_saved_folders_keep_their_order_and_splits(place, tmp_path):
    def tables(*names):
        return {f"{name}.arrow": pa.table({"text": [name]}) for name in names}

    save_to_disk(place / "dict/train", tables("b", "a"))
    save_to_disk(place / "dict/test", tables("t"))
    save_to_disk(place / "plain", tables("p"))
    write(place / "dict/dataset_dict.json", '{"splits": ["train", "test"]}')
    write(place / "plain/cache-123.arrow", arrow(pa.table({"text": ["stale"]})))
    build(place, tmp_path / "out")
    assert column(tmp_path / "out", "text") == ["b", "a", "p"]
    assert column(tmp_path / "out", "text", split="test") == ["t"]


def test_a_file_is_never_read_twice(tmp_path):
    train, held = write(tmp_path / "in/a.jsonl", ["a"]), write(tmp_path / "in/b.jsonl", ["b"])
    build(tmp_path / "in", tmp_path / "out", splits={"test": [held]})
    assert (column(tmp_path / "out", "text"), column(tmp_path / "out", "text", split="test")) == (["a"], ["b"])
    with pytest.raises(UsageError, match="doubled"):
        build([tmp_path / "in", train], tmp_path / "out")


class Files(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


class Ranges(Files):
    def do_GET(self):
        with open(self.translate_path(self.path), "rb") as file:
            data = file.read()
        start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        self.send_response(206)
        self.send_header("ETag", '"v1"')
        self.send_header("Content-Range", f"bytes {start}-{last}/{len(data)}")
        self.end_headers()
        self.wfile.write(data[start : last + 1])


@pytest.mark.parametrize("handler", [Files, Ranges])
def test_web_servers_with_and_without_ranges(tmp_path, handler):
    texts = [f"text {number}" for number in range(200)]
    files = {
        "a.jsonl": jsonl(texts),
        "b.jsonl.gz": gzip.compress(jsonl(texts)),
        "c.parquet": parquet(pa.table({"text": texts})),
    }
    for name, data in files.items():
        write(tmp_path / name, data)
    with http_server(partial(handler, directory=tmp_path)) as address:
        urls = [f"{address}/{name}" for name in files]
        first, second = (build(urls, tmp_path / "out", shard_size=1000) for _ in range(2))
    assert column(tmp_path / "out", "text") == texts * 3
    assert (first.built > 3, second.built) == (handler is Ranges, 0)


def test_excluding_a_path_with_brackets_leaves_its_namesake(tmp_path):
    bracketed, _ = write(tmp_path / "in/a[1].jsonl", ["out"]), write(tmp_path / "in/a1.jsonl", ["in"])
    build(tmp_path / "in", tmp_path / "out", exclude=[str(bracketed)])
    assert column(tmp_path / "out", "text") == ["in"]
