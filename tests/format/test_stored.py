import hashlib
import json
import shutil
import subprocess
import sys

import duckdb
import polars
import pytest

import shardmill
from shardmill.errors import DatasetError
from shardmill.format import writer
from shardmill.format.index import encode_index, read_receipts
from shardmill.storage import Location
from tests.support.building import ROOT, build, column, counting, number_ids, parquet_files, write

TEXTS = counting([3, 50, 7, 200, 1] * 40)


@pytest.fixture
def built(tmp_path, numbers):
    build(write(tmp_path / "in.jsonl", TEXTS), tmp_path / "out", numbers)
    return tmp_path / "out"


def edit_manifest(output, **changes):
    path = output / "manifests/00000001.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(("encoding", "stored"), [("split", "BYTE_STREAM_SPLIT"), ("plain", "PLAIN")])
def test_other_readers_take_the_files_as_they_are(tmp_path, numbers, encoding, stored):
    build(write(tmp_path / "in.jsonl", TEXTS), tmp_path / "out", numbers, parquet_encoding=encoding)
    files = shardmill.Dataset(tmp_path / "out").files
    assert [ids for (ids,) in duckdb.read_parquet(files).fetchall()] == number_ids(TEXTS)
    assert polars.read_parquet(files)["input_ids"].to_list() == number_ids(TEXTS)
    assert stored in parquet_files(tmp_path / "out")[0].metadata.row_group(0).column(0).encodings


def test_a_row_group_ends_with_the_row_that_fills_it(tmp_path, numbers, monkeypatch):
    monkeypatch.setattr(writer, "GROUP_WEIGHT", 1000 * writer.TOKEN_WEIGHT)
    monkeypatch.setattr(writer, "GROUPS_PER_FILE", 4)
    texts = counting([99] * 95)
    build(write(tmp_path / "in.jsonl", texts), tmp_path / "out", numbers)
    groups = [
        [f.metadata.row_group(n).num_rows for n in range(f.num_row_groups)] for f in parquet_files(tmp_path / "out")
    ]
    assert groups == [[10] * 4, [10] * 4, [10, 5]]
    assert column(tmp_path / "out") == number_ids(texts)


def test_a_dataset_can_be_moved(built, tmp_path):
    shutil.move(built, tmp_path / "elsewhere")
    assert column(tmp_path / "elsewhere") == number_ids(TEXTS)


def test_unknown_fields_are_ignored_and_a_newer_format_is_refused(built):
    edit_manifest(built, added_later=[1])
    assert len(shardmill.Dataset(built)) == len(TEXTS)
    edit_manifest(built, format_version=3)
    with pytest.raises(DatasetError, match=r"format_version 3.*Upgrade"):
        shardmill.Dataset(built)


@pytest.mark.parametrize("path", ["../in.jsonl", "/in.jsonl", "data/../../in.jsonl", "file:///in.jsonl"])
def test_a_path_that_leaves_the_dataset_is_refused(built, path):
    root = Location(built)
    (receipt,) = read_receipts(root, shardmill.Dataset(built)._catalog.manifest)
    receipt.files[0].path = path
    index = write(built / "indexes/altered.parquet", encode_index([receipt])).read_bytes()
    for index_path in ("indexes/altered.parquet", path):
        edit_manifest(
            built, index={"path": index_path, "size": len(index), "sha256": hashlib.sha256(index).hexdigest()}
        )
        with pytest.raises(DatasetError, match="outside the dataset"):
            shardmill.Dataset(built)


def test_reading_fates_and_origins_starts_no_thread_of_arrow():
    """One that still held a buffer of Python's as the command ended would abort it."""
    script = """
import sys, psutil, pyarrow.parquet
from shardmill.format.fates import read_fates
from shardmill.format.index import read_receipts
from shardmill.format.manifest import read_manifest
from shardmill.format.origins import ShardOrigins
from shardmill.storage import Location
root = Location(sys.argv[1])
(receipt,) = read_receipts(root, read_manifest(root))
threads = psutil.Process().num_threads()
assert list(read_fates(root, receipt.fates)) and ShardOrigins(root, receipt.origins)
assert psutil.Process().num_threads() <= threads
"""
    subprocess.run([sys.executable, "-c", script, ROOT / "tests/format/format_3/clean"], check=True)
