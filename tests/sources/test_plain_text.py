import pytest

from shardmill.errors import UsageError

TEXT = "one\u2028still\x0cone\u0085\ntwo\n\n \nthree\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_each_unit_whatever_the_line_ends(read, encoding, newline):
    data = TEXT.replace("\n", newline).encode(encoding)
    assert read("a.txt", data, shard_size=5).texts == TEXT.split("\n")[:-1]
    assert read("a.txt", data, text_unit="paragraph").texts == ["one\u2028still\x0cone\u0085\ntwo", "three"]
    assert read("a.txt", data, text_unit="file").texts == [TEXT]


def test_prose_that_starts_with_a_bracket_is_text(read):
    assert read("a.txt", "[Illustration]\n{sic}\n").texts == ["[Illustration]", "{sic}"]


def test_an_oversized_or_undecodable_paragraph_is_rejected_alone(read):
    found = read("a.txt", b"a\n\n" + b"long\n" * 50 + b"\nb\xff\n\nc", text_unit="paragraph", max_record_size=100)
    assert found.texts == ["a", "c"]
    assert [reject.position for reject in found.rejects] == ["line 3", "line 54"]


@pytest.mark.parametrize(
    "lines",
    [
        ["Sound, text, and image"],
        ["A title", "Sound, text, and image"],
        ["Of all the media there are, text, he said", "came first, and stayed, as it would"],
        ["Sound, text, and image", "are media.", "He left, then.", "Nobody followed."],
    ],
)
def test_prose_with_the_word_text_between_commas_is_prose(read, lines):
    found = read("a.txt", "\n".join(lines))
    assert found.texts == lines
    assert "1 file: .txt as plain text, a record for each line" in found.summary


def test_a_text_file_is_a_table_only_if_it_plainly_is(read):
    assert (
        read("a.txt", "id, text\n1, one\n2, two\n").texts
        == read("a.dat", "a|text\nb|one\nc|two").texts
        == ["one", "two"]
    )
    with pytest.raises(UsageError, match="--format text or --format csv"):
        read("a.txt", "Sound, text, and image\nare media, he said, and left.\n")
