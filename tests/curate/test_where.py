"""--where on the sources' columns, against DuckDB."""

import csv
import datetime
import random

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardmill.errors import ShardmillError, UsageError
from tests.support.building import build, column, rows, write
from tests.support.crawls import funnel_of

CHOICES = {
    "stars": [1, 2, 10, -3, 2**53 + 1, 2**53, None],
    "share": [0.1, 0.7, 0.018, 1e-5, None],
    "lang": ["en", "de", "en US", "7", None],
    "is_open": [True, False, None],
    "day": [datetime.date(2024, 1, 1), datetime.date(2025, 6, 30), None],
}
CONDITIONS = {
    "stars>=2": "stars >= 2",
    " stars < -1 ": "stars < -1",
    f"stars={2**53 + 1}": f"stars = {2**53 + 1}",
    "share >= 0.7": "share >= 0.7",
    "share>1e-5": "share > 1e-5",
    "lang == en": "lang = 'en'",
    "Lang = 'en US'": "lang = 'en US'",
    "lang == 7": "lang = '7'",
    "is_open == True": "is_open",
    "is_open != true": "not is_open",
    "stars == null": "stars is null",
    "lang != null": "lang is not null",
    "day >= 2025-01-01": "day >= '2025-01-01'",
}


@pytest.fixture(scope="module")
def table():
    rng = random.Random(0)
    records = [{"text": str(n)} | {name: rng.choice(values) for name, values in CHOICES.items()} for n in range(1, 200)]
    return pa.Table.from_pylist(records)


def save(table, path):
    if path.suffix == ".parquet":
        pq.write_table(table.set_column(2, "share", table["share"].cast("float32")), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([table.column_names, *(row.values() for row in table.to_pylist())])
    else:
        write(path, table.set_column(5, "day", table["day"].cast("string")).to_pylist())
    return path


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_each_format_keeps_the_rows_that_sql_does(tmp_path, table, suffix):
    source = save(table, tmp_path / f"in.{suffix}")
    for number, (condition, sql) in enumerate(CONDITIONS.items()):
        build(source, tmp_path / str(number), where=condition, keep="text")
        expected = [text for (text,) in duckdb.from_arrow(table).filter(sql).select("text").fetchall()]
        assert column(tmp_path / str(number), "text") == expected, condition


def test_each_condition_is_a_reason_and_comes_before_deduplication(tmp_path):
    records = [
        {"text": "a", "meta": {"n": n, "lang": lang}} for n, lang in [(1, "en"), (5, "de"), (6, "en"), (7, "en")]
    ]
    source = write(tmp_path / "in.jsonl", records)
    built = build(source, tmp_path / "out", where=["meta.n>4", "meta.lang=en"], dedup="exact", keep="meta.n")
    assert rows(tmp_path / "out") == [{"meta.n": 6}]
    assert funnel_of(built)["where"] == (4, 2, {"not meta.n > 4": 1, "not meta.lang == en": 1})
    assert not build(
        source, tmp_path / "out", where=["meta.n > 4", "meta.lang == en"], dedup="exact", keep="meta.n"
    ).is_new


def test_records_need_no_text_and_the_text_may_be_compared(tmp_path, numbers):
    build(write(tmp_path / "a.jsonl", [{"n": 1}, {"n": 2}]), tmp_path / "a", where="n>1")
    assert rows(tmp_path / "a") == [{"n": 2}]
    build(write(tmp_path / "b.jsonl", ["1", "2"]), tmp_path / "b", numbers, where="text != '1'")
    assert column(tmp_path / "b") == [[2, 0]]


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("stars", "a shell takes >"),
        ("stars => 1", "is not COLUMN OP VALUE"),
        ("share >= 0,5", "one value"),
        ("stars > 1 and share < 1", "once for each"),
        ("1 < stars < 5", "one value"),
        ("stars == __import__('os').getpid()", "one value"),
        ("share > high", "needs a number"),
        ("starz > 1", 'no column "starz"'),
    ],
)
def test_mistakes_are_named(tmp_path, table, condition, message):
    with pytest.raises(UsageError, match=message):
        build(save(table, tmp_path / "in.jsonl"), tmp_path / "out", where=condition)


@pytest.mark.parametrize("value", ["0,5", [1]])
def test_a_value_that_cannot_be_compared_stops_the_build(tmp_path, value):
    source = write(tmp_path / "in.jsonl", [{"text": "a", "n": 1}, {"text": "b", "n": value}])
    with pytest.raises(ShardmillError, match=r"in\.jsonl has .* at line 2, and --where n > 0 needs"):
        build(source, tmp_path / "out", where="n>0", keep="text")
