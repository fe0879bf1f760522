import csv
import io
import re
from unittest.mock import Mock

import pytest

from shardmill.errors import ShardmillError, SourceError, UsageError
from shardmill.sources.content import CHUNK
from tests.support.building import build, column, write

TEXTS = ["NA", "null", "007", "a, b; c", 'say "hi"', "two\nlines", "cr\r\nlf", "é\u2028\u0085\x0c", "text"]


def table(texts=TEXTS, header=("id", "text", "n"), **style):
    out = io.StringIO()
    csv.writer(out, **style).writerows([header, *([number, text, "x"] for number, text in enumerate(texts))])
    return out.getvalue()


ORDINARY = {
    "a.csv": table().encode(),
    "bom.csv": table().encode("utf-8-sig"),
    "unicode text.txt": table(delimiter="\t").encode("utf-16"),
    "semicolons.csv": table(delimiter=";").encode(),
    "tabs.csv": table(delimiter="\t").encode(),
    "a.tsv": table(delimiter="\t").encode(),
    "all quoted.csv": table(quoting=csv.QUOTE_ALL).encode(),
    "unended.csv": table().rstrip().encode(),
    "blank lines.csv": ("\n" + table().replace("x\r\n", "x\r\n\r\n")).encode(),
    "title.csv": ("Export, by month\r\n\r\n" + table()).encode(),
    "padded title.csv": ("Export,,\r\n,,\r\n" + table()).encode(),
    "sep.csv": ("sep=|\r\n" + table(delimiter="|")).encode(),
    "grouped.csv": ("Details,,,Values\r\n" + table(header=("id", "text", "n", "m")).replace(",x\r", ",x,y\r")).encode(),
    "comma and space.csv": re.sub(r"(?m)^(\w+),(?=\S)", r"\1, ", table())
    .replace(",x", ", x")
    .replace(",n", ", n")
    .encode(),
    "capital.csv": table(header=("id", "Text", "n")).encode(),
    "spaces.csv": table(header=("id", " text ", "n")).encode(),
}


@pytest.mark.parametrize("name", ORDINARY)
@pytest.mark.parametrize("shard_size", ["128MiB", 23])
def test_ordinary_files_give_the_same_records(read, name, shard_size):
    found = read(name, ORDINARY[name], shard_size=shard_size)
    assert (found.texts, found.rejects) == (TEXTS, [])


def test_a_quoted_crlf_survives_a_block_edge(read):
    for shift in range(3):
        start = 'text,n\n"'
        text = "x" * (CHUNK - len(start) - shift) + "\r\nrest"
        assert read("a.csv", f'{start}{text}",1\nnext,2\n').texts == [text, "next"]


def test_a_stray_quote_in_an_unquoted_cell_is_text(read):
    assert read("a.csv", 'text,n\n5" disk,1\n"a\nb",2\nend",3\n', shard_size=9).texts == ['5" disk', "a\nb", 'end"']


def test_in_a_file_of_one_column_a_comma_is_text(read):
    assert read("a.csv", 'text\nHello, world\n"quoted, too"\n').texts == ["Hello, world", "quoted, too"]


@pytest.mark.parametrize("line", ['"never closed,2', '"closed" early,2', "short", "too,many,cells"])
def test_a_bad_row_is_rejected_alone(read, line):
    found = read("a.csv", f'text,n\n"fir\nst",1\n{line}\nthird,3\n"fourth",4\n')
    assert found.texts == ["fir\nst", "third", "fourth"]
    assert [(reject.position, reject.content) for reject in found.rejects] == [("line 4", line)]


def test_quotes_can_be_plain_text(read):
    assert read("a.tsv", 'text\tn\n"Hi" he said\t1\n"open\t2\n', no_quotes=True).texts == ['"Hi" he said', '"open']


@pytest.mark.parametrize("size", [2000, 3 * CHUNK])
def test_an_oversized_cell_is_passed_over_whole(read, size):
    found = read("a.csv", table(["before", 'in,"side",x\n' * (size // 12), "after"]) + "bad\n", max_record_size=1000)
    assert found.texts == ["before", "after"]
    assert [reject.position for reject in found.rejects] == ["line 3", f"line {size // 12 + 5}"]


def test_a_legacy_encoding_is_never_guessed(read):
    data = table(["café", "plain"]).encode("cp1252")
    with pytest.raises(ShardmillError, match="--encoding"):
        read("a.csv", data, max_rejected=0.001)
    assert read("a.csv", data, encoding="cp1252").texts == ["café", "plain"]


def test_cells_stay_text_unless_a_type_is_given(read):
    assert read("a.csv", "a,b\n007,007\n,\n", keep=["a,b:int"]).rows == [{"a": "007", "b": 7}, {"a": "", "b": None}]


def test_a_cell_that_reads_text_is_not_taken_for_the_header(read):
    with pytest.raises(UsageError, match=r"Its columns: kind, full_text\.\nPass --keep full_text"):
        read("a.csv", "kind,full_text\nimage,a\ntext,b\n")


@pytest.mark.parametrize("shard_size", ["128MiB", "1MB"])
@pytest.mark.parametrize("ending", ["", '9,a "later" quote\n'])
def test_a_stray_quote_before_more_than_a_record_may_hold_fails_with_its_line(read, shard_size, ending):
    data = 'id,text\n1,fine\n2,"stray\n' + f"3,{'x' * 1000}\n" * 4000 + ending
    with pytest.raises(ShardmillError, match="past line 3, where a quote"):
        read("a.csv", data, max_record_size=10_000, shard_size=shard_size)


def test_a_resumed_build_whose_scan_for_cuts_fails_reads_no_row_twice(tmp_path, monkeypatch):
    texts = [f"row {number}" for number in range(100)]
    source, options = write(tmp_path / "a.csv", table(texts)), {"shard_size": 400, "keep": ["text:string"]}
    build(source, tmp_path / "out", **options)
    for file in sorted((tmp_path / "out/data/train").iterdir())[:2]:
        file.unlink()
    with monkeypatch.context() as broken:
        broken.setattr(
            "shardmill.tasks.plan.csv_cuts.find_cuts", Mock(side_effect=SourceError({str(source): "is unreadable."}))
        )
        with pytest.raises(ShardmillError, match=r"a.csv is unreadable"):
            build(source, tmp_path / "out", **options)
    assert build(source, tmp_path / "out", **options).built == 2
    assert column(tmp_path / "out", "text") == texts


@pytest.mark.parametrize("header", [",kind", ",,kind", ",0"])
@pytest.mark.parametrize("index", ["012", "abc"])
def test_a_header_over_pandas_index_is_no_title(read, header, index):
    lines = [f"{key}," * header.count(",") + kind for key, kind in zip(index, ["text", "image", "sound"], strict=True)]
    found = read("a.csv", "\n".join([header, *lines]), keep=[])
    assert [row[header.strip(",")] for row in found.rows] == ["text", "image", "sound"]


@pytest.mark.parametrize("data", ["1,one\n2,two\n", "1;one\n2;two\n", "a\tThe mill turns.\nb\tThe river runs.\n"])
def test_a_file_with_no_header_needs_columns(read, data):
    for keep in ([], ["text:string"]):
        with pytest.raises(UsageError, match="--columns"):
            read("a.csv", data, keep=keep)
    texts = [re.split("[,;\t]", line)[1] for line in data.splitlines()]
    assert read("a.csv", data, columns=["id,text"], shard_size=5).texts == texts
    assert read("a.txt", f"ID{data[1]}text\n{data}", columns=["id", "text"]).texts == texts


def test_years_may_name_columns(read):
    assert read("a.csv", "land,2019,2020\nde,1,2\n", keep=[]).rows == [{"land": "de", "2019": "1", "2020": "2"}]


@pytest.mark.parametrize("delimiter", ",\t")
def test_stray_quotes_that_pair_up_get_a_warning(read, delimiter):
    data = 'id,text\n1,"I never\n2,second\n3,third\n4,it ended."\n5,last\n'.replace(",", delimiter)
    assert ["line 2" in warning and "--no-quotes" in warning for warning in read("a.csv", data).warnings] == [True]
    assert read("a.csv", table(delimiter=delimiter)).warnings == []
