import datetime
import decimal
import json
import os
import random
import sys
from urllib.parse import quote

import deltalake
import pyarrow as pa
import pytest

from shardmill.errors import UsageError
from shardmill.storage import Location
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


COLUMNS = {
    "word": (pa.string(), ["a b", "c%20", "x=y", "é/:", None]),
    "count": (pa.int64(), [1, -2, None]),
    "flag": (pa.bool_(), [True, False, None]),
    "day": (pa.date32(), [datetime.date(2024, 2, 29), None]),
    "time": (pa.timestamp("us", "UTC"), [datetime.datetime(2024, 1, 2, 3, 4, 5, 6, datetime.UTC), None]),
    "price": (pa.decimal128(5, 2), [decimal.Decimal("1.50"), None]),
    "tags": (pa.list_(pa.string()), [["a"], [], None]),
    "about": (pa.struct({"n": pa.int64()}), [{"n": 1}, None]),
}


def write_history(folder, rng):
    """Write a table by random appends, overwrites, deletes, updates, compactions and checkpoints."""
    partitions = rng.sample(list(COLUMNS)[:6], rng.randint(0, 2))
    for step in range(rng.randint(1, 12)):
        action = rng.choice(["append"] * 6 + ["overwrite", "delete", "update", "compact", "checkpoint"])
        if action in ("append", "overwrite") or step == 0:
            names = dict.fromkeys([*partitions, *rng.sample(list(COLUMNS), rng.randint(0, 1))])
            columns = {name: pa.array(rng.choices(COLUMNS[name][1], k=4), COLUMNS[name][0]) for name in names}
            data = pa.table({"text": [f"{step}.{row}" for row in range(4)], **columns})
            mode = "overwrite" if action == "overwrite" else "append"
            deltalake.write_deltalake(folder, data, mode=mode, partition_by=partitions, schema_mode="merge")
        elif action == "delete":
            deltalake.DeltaTable(folder).delete(f"text like '%.{rng.randint(1, 3)}'")
        elif action == "update":
            deltalake.DeltaTable(folder).update({"text": "'new ' || text"}, predicate="text like '%.1'")
        elif action == "compact":
            deltalake.DeltaTable(folder).optimize.compact()
        else:
            deltalake.DeltaTable(folder).create_checkpoint()


def clone(original, target, prefix):
    """Make a shallow clone, whose log has the original's files under this prefix."""
    for name in original.walk("_delta_log/"):
        if name.endswith(".json"):
            actions = [json.loads(line) for line in (original / name).read().splitlines()]
            for file in (action[kind] for action in actions for kind in ("add", "remove") if kind in action):
                file["path"] = f"{prefix}/{file['path']}"
            write(target / name, actions)


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 40))])
def test_a_table_and_its_shallow_clone_have_the_rows_that_deltalake_reads(tmp_path, seed):
    original = tmp_path / "an original"
    write_history(original, random.Random(seed))
    path = quote(str(original))
    prefix = [path, f"file://{path}", f"file:{path}", "../an%20original"][seed % 4]
    clone(Location(original), tmp_path / "clone", prefix)
    table = deltalake.DeltaTable(tmp_path / "clone")
    own_row = pa.Table.from_pylist([{"text": "own"}], pa.schema(table.schema().to_arrow()))
    deltalake.write_deltalake(table, own_row, mode="append")

    for source in (original, tmp_path / "clone"):
        query = deltalake.QueryBuilder().register("t", deltalake.DeltaTable(source))
        expected = pa.table(query.execute("select * from t order by text").read_all()).to_pylist()
        build(source, output := tmp_path / f"{source.name} out")
        assert sorted(rows(output), key=lambda row: row["text"]) == expected


def test_a_column_that_few_files_have_gets_the_tables_type(tmp_path):
    table = Location(tmp_path / "in")
    save(table, "append", text=["a"] * 20, part=[str(part) for part in range(10, 50, 2)])
    save(table, "append", text=["b"], part=["11"], n=[7], about=[{"n": 1}])
    build(table, tmp_path / "out", keep=["n,about"])
    assert rows(tmp_path / "out")[:2] == [{"n": None, "about": None}, {"n": 7, "about": {"n": 1}}]


def test_a_shallow_clone_is_read_whole_or_refused(place, tmp_path):
    save(place / "original", "append", text=["one", "two"], part=["a", "b"])
    clone(place / "original", place / "clone", (place / "original").url.replace("s3://", "s3a://"))
    save(place / "clone", "append", text=["own"], part=["a"])
    build(place / "clone", tmp_path / "out", exclude=["part=b"])
    assert sorted(column(tmp_path / "out", "text")) == ["one", "own"]

    for source, cause in {"clone/part=a": "own folder", "clone/*/*.parquet": "own folder", "": "doubled"}.items():
        with pytest.raises(UsageError, match=cause):
            build(place / source, tmp_path / "refused")
    clone(place / "original", place / "lost", (place / "moved").url)
    with pytest.raises(UsageError, match="moved or vacuumed"):
        build(place / "lost", tmp_path / "refused")
    clone(place / "original", place / "far", f"file://{tmp_path}" if place.is_s3 else "s3://bucket")
    with pytest.raises(UsageError, match="in another store"):
        build(place / "far", tmp_path / "refused")


def test_without_the_extra_the_error_gives_the_command(tmp_path, monkeypatch):
    deltalake.write_deltalake(tmp_path / "in/table", pa.table({"text": ["a"]}))
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(UsageError, match=r"is a Delta table.*pip install '.\[delta\]'"):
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
