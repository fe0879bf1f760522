"""A kept value is stored as it was, or its record is rejected."""

import json

import numpy as np
import pyarrow as pa
import pytest

import shardmill
from shardmill.errors import UsageError
from tests.support.building import build, column, jsonl, parquet_files, rejects, rows, write
from tests.support.files import parquet


def test_files_of_different_types_give_text(tmp_path):
    write(tmp_path / "in/a.parquet", parquet(pa.table({"code": [1]})))
    write(tmp_path / "in/b.csv", "code,n\n007,1\n0x10,2\n")
    build(tmp_path / "in", tmp_path / "out", keep=["code"])
    assert column(tmp_path / "out", "code") == ["1", "007", "0x10"]


@pytest.mark.parametrize(
    ("first", "late"),
    [(1, "007"), (1, "0x10"), (1, "+1"), (0.5, "1.50"), (0.5, 2**60 + 1), ([1], ["007"]), (True, "1")],
)
def test_a_late_value_that_would_change_is_rejected(read, first, late):
    found = read("a.jsonl", [{"x": first}] * 1500 + [{"x": late}], keep=["x"])
    assert found.rows == [{"x": first}] * 1500
    assert ["a.jsonl" in r.reason and "--keep x:string" in r.reason for r in found.rejects] == [True]


def test_a_given_type_takes_decimal_numbers_only(read):
    found = read("a.csv", "code,n\n007,1\n0x10,2\n12,3\n", keep=["code:int64"])
    assert (found.rows, [reject.position for reject in found.rejects]) == ([{"code": 7}, {"code": 12}], ["line 3"])


@pytest.mark.parametrize(
    ("values", "stored"),
    [([1, 2**63, 2**64 - 1], None), ([-1, 2**63], str), ([1, 10**30], str), ([0.5, 2**60 + 1], str), ([1.0, "a"], str)],
)
def test_long_integers_are_kept_exactly(read, values, stored):
    found = read("a.jsonl", [{"id": value} for value in values], keep=["id"])
    assert [row["id"] for row in found.rows] == (list(map(stored, values)) if stored else values)


def test_a_new_file_never_retypes_a_published_column(tmp_path):
    def run(**options):
        return build(tmp_path / "in", tmp_path / "out", **{"keep": ["id,x"]} | options)

    write(tmp_path / "in/b.jsonl", [{"id": 1, "x": 0.5}])
    schema = run().manifest.schema
    write(tmp_path / "in/a.jsonl", [{"id": "2", "x": 3}])
    assert (run().manifest.schema, column(tmp_path / "out", "id")) == (schema, [2, 1])
    write(tmp_path / "in/0.jsonl", [{"id": "007", "x": 3}])
    with pytest.raises(UsageError, match=r"int64 in version 2.*0\.jsonl, line 1.*--keep id:string"):
        run()
    run(keep=["id:string,x"])
    assert column(tmp_path / "out", "id") == ["007", "2", "1"]


@pytest.mark.parametrize("options", [{}, {"validation_fraction": 1e-9}, {"transform": "t.py:f"}])
def test_nanoseconds_survive(tmp_path, monkeypatch, options):
    monkeypatch.chdir(write(tmp_path / "t.py", "f = dict").parent)
    times = np.array([1_700_000_000_123_456_789, 5], "datetime64[ns]")
    build(write(tmp_path / "a.parquet", parquet(pa.table({"at": times}))), "out", **options)
    assert [row["at"] for row in shardmill.Dataset("out")] == list(times)


@pytest.mark.parametrize("depth", [40, 200, 900, 990, 5000])
@pytest.mark.parametrize("nest", [("[", "]"), ('{"a":', "}")])
def test_deep_json_is_kept_or_rejected(tmp_path, depth, nest):
    deep = nest[0] * depth + "1" + nest[1] * depth
    source = write(
        tmp_path / "a.jsonl", jsonl(["before"]) + f'{{"text": "deep", "x": {deep}}}\n'.encode() + jsonl(["after"])
    )
    build(source, tmp_path / "out", max_rejected=1)
    kept = [row["x"].replace(" ", "") for row in shardmill.Dataset(tmp_path / "out") if row.get("x")]
    assert (kept, len(rejects(tmp_path / "out"))) in ([([deep], 0), ([], 1)] if depth > 200 else [([deep], 0)])
    assert column(tmp_path / "out", "text")[:: len(kept) + 1] == ["before", "after"]


@pytest.mark.parametrize("name", ["c{}", ""])
def test_a_very_wide_table_is_refused(read, name):
    names = ["text", *(name.format(number) for number in range(50_000))]
    with pytest.raises(shardmill.ShardmillError, match="columns"):
        read("a.csv", ",".join(names) + "\n" + "," * 50_000 + "x\n", keep=[])
    with pytest.raises(UsageError, match=r"50,000 columns.*--keep"):
        read("a.jsonl", json.dumps(dict.fromkeys(range(50_000), 1)), keep=[])


@pytest.mark.parametrize("code", ["f = dict", "f = lambda b: {name: values[1:] for name, values in b.items()}"])
def test_times_in_any_form_pass_through_a_transform_exactly(tmp_path, code):
    at = pa.array([1, 1001], pa.timestamp("ns", "Europe/Berlin"))
    table = pa.table(
        {"at": at, "for": at.cast("int64").cast(pa.duration("ns")), "time": at.cast("int64").cast(pa.time64("ns"))}
    )
    table = table.append_column("in", pa.StructArray.from_arrays([at], ["at"]))
    build(
        write(tmp_path / "a.parquet", parquet(table)), tmp_path / "out", transform=f"{write(tmp_path / 't.py', code)}:f"
    )
    assert parquet_files(tmp_path / "out")[0].read().equals(table[code != "f = dict" :])


def test_strings_in_views_are_read_at_any_depth(tmp_path):
    """Polars and DataFusion write these."""
    view = pa.string_view()
    types = {"text": view, "tags": pa.list_(view), "about": pa.struct({"data": pa.binary_view(), "name": view})}
    records = [{"text": text, "tags": [text], "about": {"data": b"x", "name": text}} for text in ("a", "b" * 999, "c")]
    table = pa.Table.from_pylist(records, pa.schema(types))
    with pa.ipc.new_file(str(tmp_path / "in.arrow"), table.schema) as file:
        file.write_table(table)
    build(tmp_path / "in.arrow", tmp_path / "out", max_record_size=500, max_rejected=1)
    assert rows(tmp_path / "out") == [records[0], records[2]]
