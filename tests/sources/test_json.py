import json

import pytest

from shardmill.errors import ShardmillError, UsageError
from tests.support.building import build, column, jsonl, rejects, write

TEXTS = ["plain", "2024-01-02T03:04:05", "007", "a\u2028b\u0085c\x0cd", 'q"\\', "cr\r\nlf", "Привет 😀"]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)

ORDINARY = {
    "a.jsonl": LINES.encode(),
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "crlf.jsonl": LINES.replace("\n", "\r\n").encode(),
    "cr.jsonl": LINES.replace("\n", "\r").encode(),
    "unended.jsonl": LINES.rstrip().encode(),
    "blank lines.jsonl": ("\n" + LINES.replace("\n", "\n \n\n")).encode(),
    "capital.jsonl": LINES.replace('"text"', '" Text "').encode(),
    "lines.json": LINES.encode(),
    "lines [без].txt": LINES.encode(),
    "array.json": json.dumps(RECORDS).encode(),
    "array.jsonl": json.dumps(RECORDS, indent=2).encode("utf-8-sig"),
    "objects.json": "\n".join(json.dumps(record, indent=1) for record in RECORDS).encode(),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_files_give_the_same_records(read, name):
    found = read(name, ORDINARY[name])
    assert (found.texts, found.rejects) == (TEXTS, [])


def test_an_unused_field_may_hold_anything(read):
    values = ["1", '"x"', "NaN", "[{}]", "-Infinity", '"\\ud800"', "1e999"]
    found = read("a.jsonl", "".join(f'{{"other": {value}, "text": "t"}}\n' for value in values))
    assert found.texts == ["t"] * len(values)


def test_a_record_may_be_longer_than_the_read_block(read):
    texts = ["before", "long " * 700_000, "after"]
    assert read("a.jsonl", texts, shard_size="1MB").texts == texts
    assert read("a.json", json.dumps([{"text": text} for text in texts])).texts == texts


@pytest.mark.parametrize("escape", ["\\ud83d", "\\ude00"])
def test_a_lone_surrogate_is_replaced_and_counted(read, escape):
    found = read("a.jsonl", f'{{"text": "a{escape}b"}}\n{{"text": "\\ud83d\\ude00"}}\n')
    assert (found.texts, found.counts.surrogates) == (["a\ufffdb", "😀"], 1)


BAD = {
    "not valid JSON": b'{"text": "cut',
    "Extra data": b'{"text": "one"}{"text": "two"}',
    "not a JSON object": b"[1]",
    'no field "text"': b'{"body": "1"}',
    "is not text": b'{"text": 5}',
    "--encoding": b'{"text": "caf\xe9"}',
    "nested too deeply": b'{"text": "1", "x": ' + b"[" * 1_000_000 + b"}",
    "--max-record-size": b'{"text": "' + b"1 " * 1_500_000 + b'"}',
}


@pytest.mark.parametrize("reason", BAD)
def test_a_bad_record_is_rejected_alone(tmp_path, numbers, reason):
    source = write(tmp_path / "a.jsonl", jsonl(["1", " "]) + BAD[reason] + b"\n" + jsonl(["2", {"text": None}]))
    counts = build(source, tmp_path / "out", numbers, max_rejected=1, max_record_size="1MiB").counts
    assert (counts.read, counts.accepted, counts.skipped, counts.rejected, counts.tokens) == (5, 2, 2, 1, 4)
    (reject,) = rejects(tmp_path / "out")
    assert (reject.file, reject.position) == (str(source), "line 3")
    assert reason in reject.reason
    assert 0 < len(reject.content) < 1100


def test_a_reject_in_a_later_part_of_a_file_has_its_byte_offset(read):
    good = jsonl(["some text"] * 100)
    (reject,) = read("a.jsonl", good + b"oops\n" + good, shard_size=500).rejects
    assert (reject.position, reject.content) == (f"byte {len(good)}", "oops")


def test_a_cut_off_array_fails_the_build(read):
    with pytest.raises(ShardmillError, match=r"a\.json is cut off"):
        read("a.json", json.dumps(RECORDS)[:-1])


def test_kept_columns_get_one_type_and_a_misfit_names_the_flag(read):
    first = [{"n": 1, "x": 1, "tags": ["a"], "meta": {"url": "u", "k": [1]}}, {"n": 2, "x": 0.5, "meta": {"other": 1}}]
    found = read("a.jsonl", first + [{"n": 3}] * 1000 + [{"n": 1.5}, {"n": True}], keep=["n,x,tags", "meta,meta.url"])
    assert found.rows[:2] == [
        {"n": 1, "x": 1.0, "tags": ["a"], "meta": '{"url": "u", "k": [1]}', "meta.url": "u"},
        {"n": 2, "x": 0.5, "tags": None, "meta": '{"other": 1}', "meta.url": None},
    ]
    assert ["--keep n:TYPE" in reject.reason for reject in found.rejects] == [True, True]


def test_passing_all_columns_through_never_drops_a_late_one(read):
    found = read("a.jsonl", [{"a": "x" * 1000}] * 1500 + [{"a": "y", "late": "x"}], keep=[])
    assert len(found.rows) == 1500
    assert "late" in found.rejects[0].reason


@pytest.mark.parametrize("options", [{"text_column": "meta.bdy"}, {"text_column": "meta.body", "keep": ["urll"]}])
def test_a_misspelt_column_lists_the_real_ones(tmp_path, numbers, options):
    source = write(tmp_path / "a.jsonl", [{"url": "u", "meta": {"body": "1"}}])
    with pytest.raises(UsageError, match=r"Its columns: url, meta, meta\.body"):
        build(source, tmp_path / "out", numbers, **options)


BY_COLUMN = {name: {str(number): record[name] for number, record in enumerate(RECORDS)} for name in RECORDS[0]}
TABLES = {
    "columns": BY_COLUMN,
    "named rows": {name: {f"r{key}": value for key, value in cells.items()} for name, cells in BY_COLUMN.items()},
    "index": dict(enumerate(RECORDS)),
    "named index": {f"r{number}": record for number, record in enumerate(RECORDS)},
    "split": {"columns": ["id", "text"], "index": list(range(7)), "data": [list(r.values()) for r in RECORDS]},
    "table": {"schema": {"fields": [{"name": "id"}, {"name": "text"}]}, "data": RECORDS},
    "lists": {name: list(cells.values()) for name, cells in BY_COLUMN.items()},
    "wrapped": {"version": 1, "links": [{"to": "x"}], "posts": RECORDS, "after": "x" * 70_000},
    "wrapped late": {"before": ["x"] * 70_000, "data": RECORDS},
}


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("indent", [None, 2])
def test_a_table_in_one_object(read, name, indent):
    assert read("a.json", json.dumps(TABLES[name], indent=indent), keep=[]).rows == RECORDS


@pytest.mark.parametrize(
    "record", [{"text": "a", "data": [{"b": 1}]}, {"messages": [{"role": "user"}]}, {"x": [1] * 70_000}]
)
@pytest.mark.parametrize("copies", [1, 3])
def test_a_record_with_a_list_in_it_stays_a_record(read, record, copies):
    assert [list(row) for row in read("a.json", [record] * copies, keep=[]).rows] == [list(record)] * copies


def test_records_under_two_keys_are_refused(read):
    with pytest.raises(ShardmillError, match="under both train and test"):
        read("a.json", json.dumps({"train": RECORDS, "test": RECORDS}))


@pytest.mark.parametrize(("format", "columns"), [("auto", "id,text"), ("json-table", "id,text"), ("json", "data")])
def test_a_transform_gets_a_tables_records_unless_told_otherwise(read, tmp_path, format, columns):
    code = write(tmp_path / "t.py", "f = lambda b: {'text': [','.join(b)]}")
    assert read("a.json", json.dumps({"data": RECORDS}), transform=f"{code}:f", format=format).texts == [columns]


def test_rows_that_are_lists_need_columns(read):
    data = json.dumps([list(record.values()) for record in RECORDS])
    with pytest.raises(ShardmillError, match="--columns"):
        read("a.json", data, max_rejected=0)
    assert read("a.json", data, keep=[], columns=["id,text"]).rows == RECORDS


@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a": ', "}")])
def test_a_deep_line_among_long_ones_is_rejected_alone(tmp_path, opening, closing):
    long_texts = ["word " * 2000] * 3
    deep = f'{{"text": "deep", "x": {opening * 5000}1{closing * 5000}}}\n'.encode()
    build(write(tmp_path / "a.jsonl", jsonl(long_texts) + deep), tmp_path / "out", keep=["text"], max_rejected=1)
    assert column(tmp_path / "out", "text") == long_texts
    assert [reject.reason for reject in rejects(tmp_path / "out")] == ["nested too deeply"]
