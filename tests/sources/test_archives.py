import datetime
import gzip
import io
import tarfile
import tracemalloc
import zipfile
import zlib
from types import SimpleNamespace

import openpyxl
import pyarrow as pa
import pytest

from shardmill.common.text import MIB
from shardmill.errors import ShardmillError
from tests.support.building import build, column, jsonl, write
from tests.support.files import parquet


def zipped(members, method=zipfile.ZIP_DEFLATED):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return sink.getvalue()


def tarred(members):
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w") as archive:
        for name, data in members.items():
            entry = tarfile.TarInfo(f"./{name}")
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return sink.getvalue()


KINDS = {"zip": zipped, "tar": tarred, "tar.gz": lambda members: gzip.compress(tarred(members))}
LONG = [f"text {number} " * 40 for number in range(4000)]
MEMBERS = {
    "a.jsonl": jsonl(LONG),
    "b/c.csv.gz": gzip.compress(b"text,n\nc,1\n"),
    "d.parquet": parquet(pa.table({"text": ["d"]})),
    "e.tar": tarred({"e.json": b'{"data": [{"text": "e"}]}'}),
    "LICENSE": b"Use it.",
    "__MACOSX/._a.jsonl": bytes(9),
    "skip.jsonl": jsonl(["skipped"]),
}


@pytest.mark.parametrize("kind", KINDS)
def test_members_are_read_as_a_folder_would_be(place, tmp_path, kind):
    built = build(write(place / f"a.{kind}", KINDS[kind](MEMBERS)), tmp_path / "out", keep=["text"], exclude=["skip*"])
    assert column(tmp_path / "out", "text") == [*LONG, "c", "d", "e"]
    assert f"1 file: .parquet in .{kind} as Parquet" in built.summary


@pytest.mark.parametrize("kind", KINDS)
def test_members_names_give_splits_and_rejects_name_the_member(splits, read, kind):
    data = KINDS[kind]({"test.jsonl": jsonl(["held"]), "train.jsonl": jsonl(["taught"]) + b"oops\n"})
    assert splits({f"a.{kind}": data}, max_rejected=1) == {"test": ["held"], "train": ["taught"]}
    assert [(r.file.endswith(f"a.{kind}/train.jsonl"), r.position) for r in read(f"a.{kind}", data).rejects] == [
        (True, "line 2")
    ]


TWO = {"a.jsonl": jsonl(["a"]), "b.jsonl": jsonl(LONG[:9])}
DAMAGED = {
    "cut.zip": zipped(TWO)[:-30],
    "flipped.zip": zipped(TWO).replace(zipped(TWO)[40:42], b"zz", 1),
    "cut in a member.tar": tarred(TWO)[:3000],
    "cut between members.tar": tarred(TWO)[:1024],
    "bad header.tar": tarred(TWO).replace(b"b.jsonl", b"B.jsonl"),
    "joined.tar": tarred(TWO) * 2,
}


@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_archive_fails_the_build(read, name):
    with pytest.raises(ShardmillError, match=f"{name} can't be read as an archive"):
        read(name, DAMAGED[name])


def test_the_advice_to_exclude_a_damaged_file_leaves_a_source_and_keeps_other_exclusions(tmp_path, numbers):
    write(tmp_path / "in/cut.jsonl.gz", gzip.compress(jsonl(["1 2 3"] * 50_000))[:-9])
    with pytest.raises(ShardmillError, match="There is no other source file"):
        build(tmp_path / "in", tmp_path / "out", numbers)
    write(tmp_path / "in/whole.jsonl", ["1 2 3"])
    with pytest.raises(ShardmillError, match=r"To publish without it, pass: --exclude /[^ ]*cut.jsonl.gz\n"):
        build(tmp_path / "in", tmp_path / "out", numbers)
    write(tmp_path / "in/private.jsonl", ["4 5"])
    with pytest.raises(ShardmillError, match=r"pass: --exclude 'priv\*' --exclude /[^ ]*cut.jsonl.gz\n"):
        build(tmp_path / "in", tmp_path / "out", numbers, exclude=["priv*"])


def test_a_word_document_is_not_read_as_its_xml(read):
    with pytest.raises(ShardmillError, match="office document"):
        read("a.docx", zipped({"[Content_Types].xml": "<a/>", "word/document.xml": "<b/>"}))


def test_a_workbooks_sheets_are_read_as_csv_is(read):
    book, sink = openpyxl.Workbook(), io.BytesIO()
    for row in (["Export"], [], ["text", "n", "day"], ['a, "b"\nc', 7, datetime.date(2024, 1, 2)], [], ["007", 0.5]):
        book.active.append(row)
    book.create_sheet("Empty")
    book.create_sheet("Notes").append(["nothing", "of use"])
    book.save(sink)
    with pytest.raises(ShardmillError, match=r"a\.xlsx/Notes has no column"):
        read("a.xlsx", sink.getvalue())
    found = read("a.xlsx", sink.getvalue(), keep=[], exclude=["Notes"])
    assert found.rows == [{"text": 'a, "b"\nc', "n": "7", "day": "2024-01-02"}, {"text": "007", "n": "0.5", "day": ""}]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("extra", [{"t/_delta_log/0.json": b"{}"}, {"t/README.md": b"---\nconfigs:\n- {}\n---"}])
def test_an_archive_of_a_table_or_a_hub_dataset_must_be_unpacked(read, kind, extra):
    with pytest.raises(ShardmillError, match="Unpack it"):
        read(f"a.{kind}", KINDS[kind]({"t/a.jsonl": jsonl(["stale"])} | extra))


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("again", ["a.jsonl", "b/../a.jsonl"])
def test_two_members_of_one_name_are_refused_if_they_are_data(read, kind, again):
    def archive(*members):
        return KINDS[kind](SimpleNamespace(items=lambda: members))

    with pytest.raises(ShardmillError, match=r"more than one member named a\.jsonl"):
        read(f"a.{kind}", archive(("a.jsonl", jsonl(["first"])), (again, jsonl(["second"]))))
    assert read(f"a.{kind}", archive(("LICENSE", b"1"), ("a.jsonl", jsonl(["a"])), ("LICENSE", b"2"))).texts == ["a"]


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_every_method_of_zip_gives_the_same_records_and_notices_damage(read, method):
    data = zipped(MEMBERS | {"empty.jsonl": b"", "README.md": b"Hello"}, method)
    assert read("a.zip", data, exclude=["skip*"]).texts == [*LONG, "c", "d", "e"]
    checksum = zlib.crc32(MEMBERS["a.jsonl"]).to_bytes(4, "little")
    for damaged in (data.replace(checksum, bytes(4)), data[:900] + bytes(9) + data[909:]):
        with pytest.raises(ShardmillError, match=r"a\.zip .*Copy it again"):
            read("a.zip", damaged)


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_member_that_is_packed_very_well_is_unpacked_a_little_at_a_time(read, method):
    data = zipped({"a.jsonl": b"x" * 80 * MIB + b"\n" + jsonl(["after"])}, method)
    tracemalloc.start()
    try:
        assert read("a.zip", data, format="jsonl", max_record_size="1MiB").texts == ["after"]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 40 * MIB


@pytest.mark.parametrize("cell", ["AZ1048576", "XFD5000"])
def test_a_workbook_with_a_far_cell_is_refused_within_the_memory(read, cell):
    book, sink = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["text"])
    book.active[cell] = "x"
    book.save(sink)
    with pytest.raises(ShardmillError, match=r"a\.xlsx takes more than the 144.* MiB .* stray cell"):
        read("a.xlsx", sink.getvalue(), worker_memory="400MiB")


def test_a_damaged_workbook_is_named(read):
    with pytest.raises(ShardmillError, match=r"a\.xlsx can't be read as a workbook"):
        read("a.xlsx", zipped({"xl/workbook.xml": "<cut"}))
