import os
import sys

import deltalake
import pyarrow as pa
import pytest

from shardmill.errors import UsageError
from tests.support.building import build, column, rows, write
from tests.support.files import parquet


def save(place, mode, **columns):
    options = {"aws_allow_http": "true", "aws_endpoint_url": os.environ["AWS_ENDPOINT_URL"]} if place.is_s3 else None
    settings = {"partition_by": ["part"], "schema_mode": "merge", "storage_options": options}
    deltalake.write_deltalake(place.url, pa.table(columns), mode=mode, **settings)


def test_a_delta_table_gives_its_current_version_however_it_is_named(place, tmp_path):
    save(place, "append", text=["gone", "gone too"], part=["a b", "c%"])
    save(place, "overwrite", text=["one"], part=["a b"])
    save(place, "append", text=["two"], part=["c%"], later=[2])
    build(place, tmp_path / "out", keep=["text,part,later"])
    assert rows(tmp_path / "out") == [
        {"text": "one", "part": "a b", "later": None},
        {"text": "two", "part": "c%", "later": 2},
    ]
    partition = next(name for name in place.walk() if name.startswith("part=a")).partition("/")[0]
    for number, (source, texts) in enumerate({partition: ["one"], "*/*.parquet": ["one", "two"]}.items()):
        build(place / source, tmp_path / str(number), keep=["text"])
        assert column(tmp_path / str(number), "text") == texts


def test_without_the_extra_the_error_gives_the_command(tmp_path, monkeypatch):
    deltalake.write_deltalake(tmp_path / "in/table", pa.table({"text": ["a"]}))
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(UsageError, match=r"is a Delta table.*pip install 'shardmill\[delta\]'"):
        build(tmp_path / "in", tmp_path / "out")


def test_column_mapping_is_refused(tmp_path):
    deltalake.write_deltalake(tmp_path / "in", pa.table({"text": ["a"]}))
    log = tmp_path / f"in/_delta_log/{0:020}.json"
    write(log, log.read_text().replace('"configuration":{}', '"configuration":{"delta.columnMapping.mode":"name"}'))
    with pytest.raises(UsageError, match=r"Delta table.*Write its current rows"):
        build(tmp_path / "in", tmp_path / "out")


@pytest.mark.parametrize(
    ("kind", "marker"), [("Iceberg", "metadata/v1.metadata.json"), ("Hudi", ".hoodie/hoodie.properties")]
)
@pytest.mark.parametrize("source", ["", "table", "table/data", "table/data/day=1/*.parquet"])
def test_other_tables_are_refused_by_name(tmp_path, kind, marker, source):
    write(tmp_path / "in/table" / marker, "{}")
    write(tmp_path / "in/table/data/day=1/a.parquet", parquet(pa.table({"text": ["a"]})))
    with pytest.raises(UsageError, match=f"table is an Apache {kind} table"):
        build(tmp_path / "in" / source, tmp_path / "out")
